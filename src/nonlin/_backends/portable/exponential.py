"""eᵘ in two factors, so that a large multiplier can lift a result whose exponential alone would underflow."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from nonlin._backends.portable.split import Split
from nonlin._ir.expr import ONE, Expr, apply, real, select
from nonlin._ir.primitives import LN2
from nonlin._numerics import coefficients
from nonlin._numerics.exponential import far_limit, near_limit
from nonlin._numerics.machine import at_least, at_most
from nonlin._numerics.precision import Precision


def native(name: str, *args: Expr) -> Expr:
    """A call of the library's own function."""
    return apply("native", *args, attr=name)


def polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    """Lowest order first. The even and the odd terms are separate chains, since a fused loop waits on the longest."""

    def horner(chain: Sequence[float]) -> Expr:
        return reduce(lambda value, term: value * (x * x) + term, reversed(chain[:-1]), real(chain[-1]))

    return horner(terms[1::2]) * x + horner(terms[::2])


class Exponential(NamedTuple):
    """eᵘ = head·rest. The rest is 1 unless |u| is so large that the head is negligible beside 1, or 1 beside it."""

    head: Expr
    rest: Expr = ONE

    def times(self, a: Expr, head: Expr | None = None) -> Expr:
        """a·eᵘ, in which a vanished exponential wins over an infinite factor. `head` replaces the exponential's."""
        lifted = a * self.rest
        if a.op != "const" and self.rest is not ONE:  # no negated comparison, which TensorFlow would invert despite NaN
            lifted = select((self.rest != 0) | (abs(a) < math.inf), lifted, 0)
        return lifted * (self.head if head is None else head)


def from_native(u: Expr, precision: Precision, *, decaying: bool, split: bool) -> Exponential:
    """With the library's exp. Far from 0 each factor is e^(u/2). `decaying` says that u ≤ 0."""
    if not split:
        return Exponential(native("exp", u))
    limit = near_limit(precision)
    far = u < -limit if decaying else abs(u) > limit
    half = u / 2 if decaying else at_most(u / 2, math.log(precision.largest) - 0.01)  # finite, beside a factor of 0
    root = native("exp", select(far, half, u))
    return Exponential(root, select(far, root, 1))


def _power_of_two(n: Expr) -> Expr:
    return apply("power_of_two", n)


def _reduced(u: Expr, precision: Precision) -> tuple[Expr, Expr]:
    """(n, q) with eᵘ = 2ⁿ·(1 + q). The first product of the reduction is exact, whether or not it is fused."""
    ln2, n = Split.of_constant(LN2, precision), native("round", u * (1 / LN2))
    r = (u - n * ln2.hi) - n * ln2.lo
    return n, r * r * polynomial(r, coefficients.EXPM1[precision.name]) + r


def _two_powers(u: Expr, precision: Precision, *, decaying: bool) -> tuple[Expr, Expr, Expr]:
    """(2ᵏ, n − k, q) with eᵘ = 2ⁿ·(1 + q), where k is n unless that would leave the normal range."""
    limit, reach = far_limit(precision), precision.reach
    n, q = _reduced(at_least(u if decaying else at_most(u, limit), -limit), precision)
    k = at_least(n if decaying else at_most(n, reach), -reach)
    return _power_of_two(k), n - k, q


def from_polynomial(u: Expr, precision: Precision, *, decaying: bool, split: bool) -> Exponential:
    """In a fused loop this is faster than a library's exp with the far range handled around it."""
    if decaying and not split:
        n, q = _reduced(at_least(u, -precision.max_exponent * LN2), precision)
        return Exponential(q * _power_of_two(n) + _power_of_two(n))
    power, beyond, q = _two_powers(u, precision, decaying=decaying)
    return Exponential(q * power + power, _power_of_two(beyond))


def expm1_from_polynomial(u: Expr, precision: Precision) -> tuple[Expr, Expr]:
    """Two factors of eᵘ − 1. The first is 2ᵏ·q + (2ᵏ − 1), whose second term is exact for as long as the 1 matters."""
    power, beyond, q = _two_powers(u, precision, decaying=False)
    return q * power + (power - 1), _power_of_two(at_least(beyond, 0))
