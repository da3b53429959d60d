"""Numbers carried as an unevaluated sum hi + lo, for arguments whose rounding an exponential would magnify."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from nonlin._ir.expr import ZERO, Expr, Number, const, select
from nonlin._ir.primitives import fma
from nonlin._numerics.machine import flip_sign
from nonlin._numerics.precision import Precision


class Pair(NamedTuple):
    """Where `hi` is not finite, `lo` means nothing.

    The argument of an exponential or a sine stands for rate·(hi + lo). Its reduction takes that positive constant into
    its own, at no cost and with no rounding. Pairs that are added or multiplied have none.
    """

    hi: Expr
    lo: Expr = ZERO
    rate: Fraction = Fraction(1)

    @staticmethod
    def of_constant(value: Number, precision: Precision) -> Pair:
        if not math.isfinite(precision.round(value)):
            return Pair(const(precision.round(value)))
        hi, lo = precision.split(value, 2)
        return Pair(const(hi), const(lo))

    def negated(self) -> Pair:
        return Pair(-self.hi, ZERO if self.lo is ZERO else -self.lo, self.rate)

    def minus_magnitude(self, precision: Precision) -> Pair:
        """−|self|, the same nodes for a pair and its negation."""
        if self.hi.op == "neg":
            return self.negated().minus_magnitude(precision)
        return Pair(-abs(self.hi), ZERO if self.lo is ZERO else -flip_sign(self.lo, self.hi, precision), self.rate)

    def beyond(self, limit: float, precision: Precision) -> Expr:
        """Whether the magnitude exceeds `limit`."""
        return abs(self.hi) > precision.round(Fraction(limit) / self.rate)

    def plus(self, other: Pair) -> Pair:
        hi = self.hi + other.hi
        share = hi - self.hi
        lo = (self.hi - (hi - share)) + (other.hi - share)  # Knuth's two-sum: exactly what `hi` lost
        for term in (self.lo, other.lo):
            lo = lo if term is ZERO else lo + term
        return Pair(hi, lo)

    def times(self, other: Pair) -> Pair:
        hi = self.hi * other.hi
        return Pair(hi, self._with_cross_terms(other, fma(self.hi, other.hi, -hi)))

    def times_plus(self, other: Pair, constant: Number, precision: Precision) -> Pair:
        """self·other + constant, at half the cost of a two-sum.

        The constant's leading word is cut short, so that subtracting the sum from it is exact unless the product is
        more than 2⁸ times as large. A second fma then yields the rounding error of the first.
        """
        quantum = Fraction(2) ** (math.frexp(constant)[1] - (precision.fraction_bits - 7))
        head = round(Fraction(constant) / quantum) * quantum
        hi = fma(self.hi, other.hi, head)
        lo = self._with_cross_terms(other, const(precision.round(Fraction(constant) - head)))
        return Pair(hi, fma(self.hi, other.hi, head - hi) + lo)

    def _with_cross_terms(self, other: Pair, lo: Expr) -> Expr:
        for a, b in ((self.hi, other.lo), (other.hi, self.lo)):
            lo = lo if b is ZERO else fma(a, b, lo)
        return lo

    def rounded(self) -> Expr:
        return self.hi if self.lo is ZERO else select(abs(self.lo) < math.inf, self.hi + self.lo, self.hi)
