"""Numbers beside integer data, for a formula that only compares and selects."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from nonlin._ir.expr import COMPARISONS, FALSE, TRUE, Expr, Number, condition, const, node
from nonlin._ir.walk import evaluated_arguments, rebuild, transform, values_only
from nonlin._kernels.dtypes import DType

EXACT = 2**53  # a float64 holds every integer up to here


def limits(dtype: DType) -> tuple[int, int]:
    span = 1 << 8 * dtype.size
    return (-span // 2, span // 2 - 1) if dtype.kind == "int" else (0, span - 1)


def as_bound(value: Number, dtype: DType) -> int:
    """A number as a bound for integer data: truncated toward zero, and limited to the data's range. NaN becomes 0."""
    least, most = limits(dtype)
    return int(min(max(value, least), most)) if value == value else 0


def needs_an_array(value: Any) -> bool:
    """Whether passing this Python number as a float64, as kernels take them, could change the bound that it is."""
    return isinstance(value, int) and abs(value) > EXACT and -(2**63) <= value < 2**64


def _compared(op: str, a: Expr, b: Expr, dtype: DType) -> Expr:
    """A comparison of a constant with the data, by a constant that the data's type holds."""
    is_left = a.op == "const"
    value, (least, most) = (a if is_left else b).attr, limits(dtype)
    if op in ("eq", "ne"):
        return node(op, (a, b)) if value == as_bound(value, dtype) else condition(op == "ne")
    if not least <= value <= most:
        return TRUE if (value < least if is_left else value > most) else FALSE
    whole = const(Fraction(math.floor(value) if is_left is (op == "lt") else math.ceil(value)))
    return node(op, (whole, b) if is_left else (a, whole))


def for_integers(roots: Sequence[Expr], dtype: DType) -> list[Expr]:
    """The values of `roots`. A constant is compared exactly, and one that may become a result is a bound."""

    def bound(expr: Expr) -> Expr:
        return const(Fraction(as_bound(expr.attr, dtype))) if expr.op == "const" else expr

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op in COMPARISONS and (args[0].op == "const") != (args[1].op == "const"):
            return _compared(expr.op, args[0], args[1], dtype)
        return rebuild(expr, [*map(bound, args)] if expr.op == "select" else args) if args else expr

    return [*map(bound, transform(values_only(roots), visit, evaluated_arguments))]
