"""Traversal and rewriting. Nothing here recurses, so a formula may be as deep as it is large."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from nonlin._ir.expr import FALSE, Expr, apply, covering, node, select

T = TypeVar("T")
Children = Callable[[Expr], Sequence[Expr]]

# These evaluate to their first argument. The others only say how to differentiate it, compute it or store it.
ANNOTATIONS = frozenset({"stop", "declared", "surrogate", "from_output", "when_narrow", "typed"})
# So do these, which say what shape that has or must have. They last until an op gets its frame.
MARKS = frozenset({"squeezed", "unsqueezed", "broadcast", "shaped", "per_channel", "drawn_like", "plural"})
# A `half` is a leaf to everything but the code that finds the packed array behind it.
INPUTS = frozenset({"var", "flag", "half"})


def arguments(expr: Expr) -> Sequence[Expr]:
    return expr.args


def evaluated_arguments(expr: Expr) -> Sequence[Expr]:
    return expr.args[:1] if expr.op in ANNOTATIONS or expr.op in MARKS else () if expr.op in INPUTS else expr.args


def post_order(roots: Iterable[T], children: Callable[[T], Sequence[T]]) -> list[T]:
    """Every node under `roots`, once, each after its children."""
    done: dict[T, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [] if stack[-1] in done else [child for child in children(stack[-1]) if child not in done]
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def topological(roots: Iterable[Expr], children: Children = arguments) -> list[Expr]:
    return post_order(roots, children)


def length(roots: Sequence[Expr]) -> int:
    """How many operations it takes to compute these."""
    return sum(bool(expr.args) for expr in topological(roots, evaluated_arguments))


def variables(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in topological(roots) if expr.op in ("var", "flag")]


def alternatives(condition: Expr) -> list[Expr]:
    """The conditions of which this one is the "or". FALSE has none."""
    terms = topological([condition], lambda expr: expr.args if expr.op == "or" else ())
    return [term for term in terms if term.op != "or" and term is not FALSE]


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` over new arguments, simplified again."""
    if all(new is old for new, old in zip(args, expr.args, strict=True)):
        return expr
    if expr.op == "select":
        return select(*args)
    if expr.op in ("from_output", "shortcut"):  # these mix conditions and reals
        return node(expr.op, tuple(args), expr.attr)
    return apply(expr.op, *args, attr=expr.attr)


def rebuilt_whole(expr: Expr, args: Sequence[Expr]) -> Expr:
    """As `rebuild`, and in a trace that keeps shapes with that of each argument."""
    return covering(rebuild(expr, args), *args)


def transform(
    roots: Sequence[Expr], visit: Callable[[Expr, list[Expr]], Expr], children: Children = arguments
) -> list[Expr]:
    """Map each node to `visit(node, its mapped children)`, leaves first."""
    mapped: dict[Expr, Expr] = {}
    for expr in topological(roots, children):
        mapped[expr] = visit(expr, [mapped[child] for child in children(expr)])
    return [mapped[root] for root in roots]


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    return transform(
        roots,
        lambda expr, args: replacements[expr] if expr in replacements else rebuild(expr, args),
        lambda expr: () if expr in replacements else expr.args,
    )


def values_only(roots: Sequence[Expr], *, narrow: bool = False) -> list[Expr]:
    """The same values without what was declared about them. `narrow` takes their cheaper forms."""

    def children(expr: Expr) -> Sequence[Expr]:
        return expr.args[1:] if narrow and expr.op == "when_narrow" else evaluated_arguments(expr)

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        return args[0] if expr.op in ANNOTATIONS or expr.op in MARKS else rebuild(expr, args) if args else expr

    return transform(roots, visit, children)


def inputs_of(roots: Iterable[Expr]) -> list[Expr]:
    """The variables, mask bits and halves of packed arrays that the values of `roots` depend on."""
    return [expr for expr in topological(roots, evaluated_arguments) if expr.op in INPUTS]
