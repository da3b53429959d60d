"""Expressions as text, for people to read."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nonlin._ir.expr import ONE, Expr, label, node
from nonlin._ir.primitives import SCALED
from nonlin._ir.reductions import FOLDS, ONWARD
from nonlin._ir.walk import topological, transform

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
          "and": "&", "or": "|"}  # fmt: skip
_PREFIX = {"neg": "-", "not": "~"}
# As nonlin.math spells them.
_NAMES = {"select": "where", "gate": "sigmoid", "times": "scale", "root": "sqrt_square_plus",
          "tanhshrink": "x_minus_tanh", "expm1_excess": "expm1_minus_x"}  # fmt: skip
SHOWN_MARKS = {"squeezed": "squeeze", "unsqueezed": "unsqueeze"}
_LONGEST_INLINE = 60
_LOOPS = "ijklmnpqrs"


def _dims(axes: Sequence[Any]) -> str:
    return str(axes[0]) if len(axes) == 1 else f"({', '.join('...' if k == ONWARD else str(k) for k in axes)})"


def loop_names(loops: Iterable[int]) -> str:
    """A frame's loops are i, j, k and so on."""
    return " ".join(_LOOPS[loop] if loop < len(_LOOPS) else f"i{loop}" for loop in loops)


def _spell_shaped(expr: Expr, args: list[str]) -> str | None:
    """The nodes that know of axes or of loops."""
    match expr.op:
        case "sum" | "mean" | "amax" | "count":
            dims, groups = expr.attr
            return f"{expr.op}({args[0]}, dim={_dims(dims)}{'' if groups is None else f', groups={groups}'})"
        case "squeeze" | "unsqueeze" | "squeezed" | "unsqueezed":
            return f"{SHOWN_MARKS.get(expr.op, expr.op)}({args[0]}, dim={_dims(expr.attr)})"
        case "loop_count":
            return f"count({loop_names(expr.attr)})"
        case "loop_random":
            return f"random({args[0]}, stream={expr.attr[0]}, along {loop_names(expr.attr[1])})"
    return f"{expr.op.removeprefix('loop_')}({args[0]}, over {loop_names(expr.attr)})" if expr.op in FOLDS else None


def _spell(expr: Expr, args: list[str]) -> str:
    if shaped := _spell_shaped(expr, list(map(_bare, expr.args, args))):
        return shaped
    if expr.op == "const":
        return repr(float(expr.attr)).removesuffix(".0")
    if not args:
        return hex(expr.attr) if expr.op == "bits" else label(expr)
    if expr.op in _INFIX:
        return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
    if expr.op in _PREFIX:
        return _PREFIX[expr.op] + args[0]
    name, bare = _NAMES.get(expr.op, expr.op), list(map(_bare, expr.args, args))
    if expr.op in SCALED:
        bare = bare[1:] if expr.args[0] is ONE else [bare[1], f"times={bare[0]}"]
    return f"{name}({', '.join(bare if expr.attr is None else [*bare, str(expr.attr)])})"


def _bare(expr: Expr, text: str) -> str:
    return text[1:-1] if expr.op in _INFIX and text.startswith("(") else text


def _with_means(roots: Sequence[Expr]) -> list[Expr]:
    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "div" and args[0].op == "sum" and args[1] is node("count", args[0].args, args[0].attr):
            return node("mean", args[0].args, args[0].attr)
        return node(expr.op, tuple(args), expr.attr)

    return transform(roots, visit)


def inline(expr: Expr, depth: int = 8) -> str:
    """An expression on one line, with an ellipsis for what lies more than `depth` operations down."""

    def spelled(expr: Expr, depth: int) -> str:
        return _spell(expr, [spelled(arg, depth - 1) for arg in expr.args]) if depth or not expr.args else "(...)"

    (expr,) = _with_means([expr])
    return _bare(expr, spelled(expr, depth))


def listing(results: Mapping[str, Expr]) -> str:
    """One assignment for each result, after one for each subexpression that is shared or long."""
    results = dict(zip(results, _with_means([*results.values()]), strict=True))
    order = topological(results.values())
    uses = Counter(arg for expr in order for arg in expr.args)
    lines: list[str] = []
    text: dict[Expr, str] = {}
    for expr in order:
        text[expr] = _spell(expr, [text[arg] for arg in expr.args])
        if expr.args and uses[expr] and (uses[expr] > 1 or len(text[expr]) > _LONGEST_INLINE):
            lines.append(f"t{len(lines)} = {_bare(expr, text[expr])}")
            text[expr] = f"t{len(lines) - 1}"
    return "\n".join([*lines, *(f"{name} = {_bare(expr, text[expr])}" for name, expr in results.items())])
