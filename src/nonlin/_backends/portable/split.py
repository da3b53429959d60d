"""Extra precision without an fma, for the arguments whose rounding an exponential would magnify.

A compiler may or may not contract a product and a sum, and moves constants across sums. So every product that matters
here is exact, and no error term is recovered by subtracting a constant.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from nonlin._ir.expr import ZERO, Expr, Number, apply, const, select
from nonlin._numerics.precision import Precision


def _sum(*terms: Expr) -> Expr:
    present = [term for term in terms if term is not ZERO]
    return sum(present[1:], present[0]) if present else ZERO


def _negated(term: Expr) -> Expr:
    return ZERO if term is ZERO else -term


class Split(NamedTuple):
    """hi + lo, with one and a half times the bits of the compute type. Where it overflows, `lo` is not finite."""

    hi: Expr
    lo: Expr = ZERO
    short: bool = False  # hi has half a significand, so that a product of two is exact

    @staticmethod
    def of_constant(value: Number, precision: Precision) -> Split:
        if not math.isfinite(precision.round(value)):
            return Split(const(value), short=True)
        quantum = Fraction(2) ** (math.frexp(value)[1] - (precision.fraction_bits + 1) // 2)
        hi = round(Fraction(value) / quantum) * quantum
        return Split(const(hi), const(Fraction(value) - hi), short=True)

    def shortened(self) -> Split:
        hi = apply("truncate", self.hi)
        return self if self.short else Split(hi, _sum(self.hi - hi, self.lo), short=True)

    def negated(self) -> Split:
        return Split(-self.hi, _negated(self.lo), self.short)

    def times(self, other: Split) -> Split:
        a, b = self.shortened(), other.shortened()
        return Split(a.hi * b.hi, a.hi * b.lo + a.lo * _sum(other.hi, other.lo))

    def plus(self, other: Split) -> Split:
        """Dekker's two-sum. Selects hide any constant term, and keep later sums from mingling with what cancels."""
        hi, first = self.hi + other.hi, abs(self.hi) > abs(other.hi)
        large, small = select(first, self.hi, other.hi), select(first, other.hi, self.hi)
        error = select(abs(hi) < math.inf, small - (hi - large), hi)
        return Split(hi, _sum(error, self.lo, other.lo))

    def rounded(self) -> Rounded:
        value = self.hi + self.lo
        return Rounded(value, (self.hi - value) + self.lo)


class Rounded(NamedTuple):
    """A value, and what its rounding lost."""

    value: Expr
    lost: Expr = ZERO

    def negated(self) -> Rounded:
        return Rounded(-self.value, _negated(self.lost))

    def scaled(self, power_of_two: float) -> Rounded:
        return Rounded(power_of_two * self.value, ZERO if self.lost is ZERO else power_of_two * self.lost)

    def minus_magnitude(self) -> Rounded:
        """−|self|, the same nodes for a value and its negation."""
        if self.value.op == "neg":
            return self.negated().minus_magnitude()
        return Rounded(-abs(self.value), select(self.value < 0, self.lost, _negated(self.lost)))
