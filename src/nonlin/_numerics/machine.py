"""The operations that lowered code may use beyond arithmetic, comparison and select.

Bit operations read and write the bits of the compute type, so lowered code has no separate integer type.
"""

import math
from collections.abc import Sequence

from nonlin._ir.expr import Expr, Number, Real, apply, node, real, select
from nonlin._ir.primitives import fma
from nonlin._numerics.precision import Precision


def bits(pattern: int) -> Expr:
    return node("bits", attr=pattern)


def shift_left(x: Expr, places: int) -> Expr:
    return apply("shift_left", x, attr=places)


def shift_right(x: Expr, places: int) -> Expr:
    """A logical shift."""
    return apply("shift_right", x, attr=places)


def signbit(x: Expr) -> Expr:
    return apply("signbit", x)


def flip_sign(x: Expr, by: Expr, precision: Precision) -> Expr:
    """x, negated where `by` has its sign bit set."""
    return apply("bit_xor", x, apply("bit_and", by, bits(1 << precision.width - 1)))


def scaled(factor: Expr, power: Expr) -> Expr:
    """factor·power. A power that has vanished makes that the limit, 0, even if the factor is not finite."""
    if factor.op == "const":
        return factor * power
    return select((power == 0) & ~(abs(factor) < math.inf), 0, factor * power)


def at_least(x: Expr, bound: Real) -> Expr:
    """Keeps a NaN in x. The strict comparison makes it one instruction on x86."""
    return select(x < bound, bound, x)


def at_most(x: Expr, bound: Real) -> Expr:
    return select(x > bound, bound, x)


def shortcut(rare: Expr, general: Real, usual: Real) -> Expr:
    """`general`, which has the very bits of the cheaper `usual` wherever `rare` is false.

    A backend may test `rare` once for many elements and skip the general form, or ignore the hint.
    """
    return node("shortcut", (rare, real(general), real(usual)))


def horner(x: Expr, coefficients: Sequence[Number]) -> Expr:
    """The polynomial with these coefficients, lowest order first."""
    value = real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = fma(value, x, coefficient)
    return value
