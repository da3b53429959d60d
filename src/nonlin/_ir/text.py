"""Expressions as text, for people to read."""

from collections import Counter
from collections.abc import Mapping

from nonlin._ir.expr import ONE, Expr, label
from nonlin._ir.primitives import SCALED
from nonlin._ir.walk import topological

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
          "and": "&", "or": "|"}  # fmt: skip
_PREFIX = {"neg": "-", "not": "~"}
# As nonlin.math spells them.
_NAMES = {"select": "where", "gate": "sigmoid", "times": "scale", "root": "sqrt_square_plus",
          "tanhshrink": "x_minus_tanh", "expm1_excess": "expm1_minus_x"}  # fmt: skip
_LONGEST_INLINE = 60


def _spell(expr: Expr, args: list[str]) -> str:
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


def inline(expr: Expr, depth: int = 8) -> str:
    """An expression on one line, with an ellipsis for what lies more than `depth` operations down."""

    def spelled(expr: Expr, depth: int) -> str:
        return _spell(expr, [spelled(arg, depth - 1) for arg in expr.args]) if depth or not expr.args else "(...)"

    return _bare(expr, spelled(expr, depth))


def listing(results: Mapping[str, Expr]) -> str:
    """One assignment for each result, after one for each subexpression that is shared or long."""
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
