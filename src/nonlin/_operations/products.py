"""Just enough algebra to see through the order and grouping of factors and terms. Coefficients are exact."""

import math
from collections import Counter
from fractions import Fraction
from typing import TypeAlias

from nonlin._ir.expr import Expr

DEPTH = 8  # how far below a node any of this looks, which keeps the work on a large formula linear

Polynomial: TypeAlias = dict[int, Fraction]  # the coefficients that are not 0, by degree


def number(expr: Expr) -> Fraction | None:
    """A constant that is finite and not 0, or the root of one."""
    if expr.op == "sqrt" and expr.args[0].op == "const" and 0 < expr.args[0].attr < math.inf:
        return Fraction(math.sqrt(expr.args[0].attr))
    return Fraction(expr.attr) if expr.op == "const" and 0 < abs(expr.attr) < math.inf else None


def factors(expr: Expr, depth: int = DEPTH) -> tuple[Fraction, Counter[Expr]]:
    """`expr` as a number times other factors."""
    if (value := number(expr)) is not None:
        return value, Counter()
    if depth and expr.op in ("mul", "neg", "div"):
        k, rest = factors(expr.args[0], depth - 1)
        if expr.op == "neg":
            return -k, rest
        other, more = factors(expr.args[1], depth - 1)
        if expr.op == "mul" or not more:
            return k * other if expr.op == "mul" else k / other, rest + more
    return Fraction(1), Counter([expr])


def factored(expr: Expr) -> tuple[int, Expr, int, Expr] | None:
    """(s, a, t, f) with the signs s and t, if the sum `expr` is s·a·(1 + t·f)."""
    if expr.op not in ("add", "sub"):
        return None
    sign = 1 if expr.op == "add" else -1
    for outer, (a, b) in ((1, expr.args), (sign, expr.args[::-1])):
        (j, common), (k, more) = factors(a), factors(b)
        if abs(j) == abs(k) and common <= more and (more - common).total() == 1:
            return outer, a, sign * int(k / j), next(iter(more - common))
    return None


def polynomial(u: Expr, x: Expr, depth: int = DEPTH) -> Polynomial | None:
    """`u` as a polynomial in the node `x`, of degree 3 at most."""
    if u is x:
        return {1: Fraction(1)}
    if (value := number(u)) is not None:
        return {0: value}
    if not depth or u.op not in ("add", "sub", "mul", "div", "neg"):
        return None
    if (a := polynomial(u.args[0], x, depth - 1)) is None:
        return None
    b = {0: Fraction(-1)} if u.op == "neg" else polynomial(u.args[1], x, depth - 1)
    if b is None or (u.op == "div" and set(b) != {0}):
        return None
    if u.op in ("add", "sub"):
        terms = [*a.items(), *((j, d if u.op == "add" else -d) for j, d in b.items())]
    else:
        terms = [(i + j, c / d if u.op == "div" else c * d) for i, c in a.items() for j, d in b.items()]
    sums = {degree: sum((c for i, c in terms if i == degree), Fraction()) for degree, _ in terms}
    return sums if all(sums.values()) and max(sums) <= 3 else None


def is_close(a: Fraction, b: Fraction | int) -> bool:
    """Whether they differ by no more than a few roundings to float64."""
    return abs(a / b - 1) <= Fraction(1, 2**50)
