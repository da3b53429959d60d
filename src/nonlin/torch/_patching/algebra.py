"""Element-wise arithmetic as a sum of products, in which the order and grouping of a spelling no longer show.

Like terms are never collected, so nothing cancels: (x + c) − c, which rounds, is not x.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nonlin.torch._patching.purity import refuse
from nonlin.torch._patching.tracing import Step

_ROUNDING = 2.0**-24  # √(2/π) and the like are often written out to float32's precision
_MOST_PARTS = 6  # terms in a sum or factors in a term; matching tries their permutations


class Coefficient(NamedTuple):
    """A number times some parameters, over others. In a form, a parameter is a name that matches any coefficient."""

    number: float
    over: tuple[Any, ...] = ()
    under: tuple[Any, ...] = ()

    def close_to(self, other: Coefficient) -> bool:
        return self[1:] == other[1:] and math.isclose(self.number, other.number, rel_tol=_ROUNDING)


class Factor(NamedTuple):
    """A function of sums and of options such as "tanh", or with the name "variable", the step that it stands for."""

    name: str
    args: tuple[Any, ...]


class Term(NamedTuple):
    coefficient: Coefficient
    factors: tuple[Factor, ...] = ()

    def times(self, other: Term) -> Term:
        a, b = self.coefficient, other.coefficient
        return Term(Coefficient(a.number * b.number, a.over + b.over, a.under + b.under), self.factors + other.factors)


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        if len(self.terms) > _MOST_PARTS or any(len(term.factors) > _MOST_PARTS for term in self.terms):
            refuse("its arithmetic is not that of a known activation")

    def __add__(self, other: Sum | float) -> Sum:
        return Sum(self.terms + as_sum(other).terms)

    def __sub__(self, other: Sum | float) -> Sum:
        return self + as_sum(other) * -1

    def __mul__(self, other: Sum | float) -> Sum:
        return Sum(tuple(a.times(b) for a in self.terms for b in as_sum(other).terms))

    def __truediv__(self, other: Sum | float) -> Sum:
        divisor = as_sum(other).coefficient()
        if divisor is None or not divisor.number:
            refuse("it divides by a function of its input")
        return self * Sum((Term(Coefficient(1 / divisor.number, divisor.under, divisor.over)),))

    def __pow__(self, exponent: Any) -> Sum:
        if exponent not in (2, 3):
            refuse("it takes a power other than 2 or 3")
        return self * self if exponent == 2 else self * self * self

    __radd__, __rmul__ = __add__, __mul__

    def coefficient(self) -> Coefficient | None:
        """The whole sum, if it does not depend on a variable."""
        return self.terms[0].coefficient if len(self.terms) == 1 and not self.terms[0].factors else None

    def factor(self) -> Factor | None:
        """The whole sum, if it is one function call."""
        (coefficient, factors), *others = self.terms
        return factors[0] if not others and coefficient == Coefficient(1) and len(factors) == 1 else None

    def without(self, factor: Factor | None) -> Sum | None:
        """The sum divided by a factor that each term has once."""
        if any(term.factors.count(factor) != 1 for term in self.terms):
            return None
        return Sum(tuple(Term(c, tuple(each for each in factors if each != factor)) for c, factors in self.terms))


def as_sum(value: Any) -> Sum:
    if isinstance(value, Sum):
        return value
    if not isinstance(value, int | float):
        refuse("its arithmetic is not that of a known activation")
    return Sum((Term(Coefficient(value)),))


def parameter(source: Step | str) -> Sum:
    return Sum((Term(Coefficient(1, (source,))),))


def call(name: str, *args: Any) -> Sum:
    return Sum((Term(Coefficient(1), (Factor(name, args),)),))


Bindings = dict[str, Coefficient]
_Matcher = Callable[[Any, Any, Bindings], Iterator[Bindings]]


def match(form: Sum, found: Sum) -> Bindings | None:
    """Values for the form's named parameters that make the two the same, if there are any."""
    return next(_match_argument(form, found, {}), None)


def _match_all(
    each: _Matcher, forms: Sequence[Any], found: Sequence[Any], bound: Bindings, ordered: bool
) -> Iterator[Bindings]:
    if len(forms) != len(found):
        return
    if not forms:
        yield bound
        return
    for k in range(1 if ordered else len(found)):
        for extended in each(forms[0], found[k], bound):
            yield from _match_all(each, forms[1:], [*found[:k], *found[k + 1 :]], extended, ordered)


def _match_argument(form: Any, found: Any, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(form, Sum) and isinstance(found, Sum):
        yield from _match_all(_match_term, form.terms, found.terms, bound, ordered=False)
    elif form == found:
        yield bound


def _match_term(form: Term, found: Term, bound: Bindings) -> Iterator[Bindings]:
    expected, coefficient = form.coefficient, found.coefficient
    if expected.over:
        (name,) = expected.over
        coefficient = coefficient._replace(number=coefficient.number / expected.number)
        bound = {name: coefficient} | bound
        expected = bound[name]
    if expected.close_to(coefficient):
        yield from _match_all(_match_factor, form.factors, found.factors, bound, ordered=False)


def _match_factor(form: Factor, found: Factor, bound: Bindings) -> Iterator[Bindings]:
    if form.name == found.name:
        yield from _match_all(_match_argument, form.args, found.args, bound, ordered=True)
