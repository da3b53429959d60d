"""Expressions as text, for people to read."""

from collections import Counter
from collections.abc import Mapping

from nonlin._ir.expr import Expr
from nonlin._ir.walk import topological

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
          "and": "&", "or": "|"}  # fmt: skip
_PREFIX = {"neg": "-", "not": "~"}
_LONGEST_INLINE = 60


def _spell(expr: Expr, args: list[str]) -> str:
    if expr.op == "const":
        return repr(float(expr.attr)).removesuffix(".0")
    if not args:
        return hex(expr.attr) if expr.op == "bits" else str(expr.attr)
    if expr.op in _INFIX:
        return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
    if expr.op in _PREFIX:
        return _PREFIX[expr.op] + args[0]
    return f"{expr.op}({', '.join(args if expr.attr is None else [*args, str(expr.attr)])})"


def inline(expr: Expr) -> str:
    """A small expression on one line."""
    text = _spell(expr, [f"({inline(arg)})" if arg.op in _INFIX else inline(arg) for arg in expr.args])
    return text[1:-1] if expr.op in _INFIX else text


def listing(results: Mapping[str, Expr]) -> str:
    """One assignment for each result, after one for each subexpression that is shared or long."""
    order = topological(results.values())
    uses = Counter(arg for expr in order for arg in expr.args)
    lines: list[str] = []
    text: dict[Expr, str] = {}
    for expr in order:
        text[expr] = _spell(expr, [text[arg] for arg in expr.args])
        if expr.args and uses[expr] and (uses[expr] > 1 or len(text[expr]) > _LONGEST_INLINE):
            lines.append(f"t{len(lines)} = {text[expr]}")
            text[expr] = f"t{len(lines) - 1}"
    return "\n".join([*lines, *(f"{name} = {text[expr]}" for name, expr in results.items())])
