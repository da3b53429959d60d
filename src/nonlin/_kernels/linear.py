"""Derivatives through reductions.

The tangents of a formula are a linear function of its inputs' tangents. That function is held as a graph whose nodes
are the values at which paths meet, are reduced or are broadcast. Between two of them lies an element-wise stretch with
one argument, whose slope comes from `derivative`, with all its care for tails and flat pieces. Forward mode runs up the
graph and reverse mode down, so a norm's backward pass takes its activation's slope once.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from nonlin._ir import primitives
from nonlin._ir.derivative import cleared, derivative, differentiated_arguments, product, split_flat, total
from nonlin._ir.expr import FALSE, MINUS_ONE, ONE, TRUE, ZERO, Expr, select
from nonlin._ir.reductions import FOLDS, loop_count, loop_max, loop_sum
from nonlin._ir.walk import alternatives, evaluated_arguments, inputs_of, topological
from nonlin._kernels.frames import Span, Spans


class Link(NamedTuple):
    """A node's tangent is the sum of slope·(the tangent below) over its links, and over its loops if it is a fold."""

    below: Expr
    slope: Expr


def loops_of(expr: Expr) -> Span:
    return frozenset(expr.attr if expr.op in FOLDS else ())


def _share(peak: Expr) -> Expr:
    """Ties share a maximum's gradient evenly, as in PyTorch. They are found against a maximum of their own, since one
    that was kept from another kernel need not equal any term."""
    term = peak.args[0]
    again = loop_max(primitives.stop(term), peak.attr)
    ties = loop_sum(select(term == again, 1, 0), peak.attr)
    return select(term < again, 0, select(ties == 0, math.nan, 1 / ties))


class Linear:
    """The derivatives of `roots` along `leaves`. `links` has each node after those below it."""

    def __init__(self, roots: Sequence[Expr], leaves: Collection[Expr], spans: Spans) -> None:
        self.spans = spans
        order, moving, nodes = topological(roots, differentiated_arguments), set(leaves), {*leaves, *roots}
        for expr in order:
            if args := [arg for arg in differentiated_arguments(expr) if arg in moving]:
                moving.add(expr)
                nodes.update(arg for arg in args if spans[arg] < spans[expr])
        nearest: dict[Expr, list[Expr]] = {leaf: [leaf] for leaf in leaves}
        self.links: dict[Expr, list[Link]] = {leaf: [] for leaf in leaves}
        for expr in order:
            if expr in moving and expr not in nearest:
                below = [
                    *dict.fromkeys(each for arg in differentiated_arguments(expr) for each in nearest.get(arg, ()))
                ]
                if expr in nodes or len(below) > 1 or expr.op in FOLDS:
                    self.links[expr] = [
                        link for each in below if (link := self._link(expr, each, below)).slope is not ZERO
                    ]
                nearest[expr] = [expr] if expr in self.links else below
        self._depths: dict[Expr, int] = {}

    @staticmethod
    def _link(expr: Expr, below: Expr, others: Sequence[Expr]) -> Link:
        slope = derivative(expr.args[0] if expr.op in FOLDS else expr, below, held=others)
        return Link(below, product(_share(expr), slope) if expr.op == "loop_max" else slope)

    def under(self, root: Expr) -> list[Expr]:
        """The nodes that the tangent of `root` passes through, in order."""
        return topological([root], lambda expr: [link.below for link in self.links[expr]]) if root in self.links else []

    def tangents(self, given: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
        """Those of all the nodes, from those of the leaves."""
        tangents = defaultdict(lambda: ZERO, given)
        for expr, links in self.links.items():
            if expr not in given:
                tangents[expr] = self._summed(
                    [product(slope, tangents[below]) for below, slope in links], loops_of(expr)
                )
        return tangents

    def gradients(self, flows: Sequence[tuple[Expr, Expr]], *, zeros_win: bool = False) -> dict[Expr, Expr]:
        """Those of the leaves, from (a root, its gradient). With `zeros_win` a gradient of 0 may mean that a value is
        not used, so no slope can make a NaN of it."""
        terms, gradients = defaultdict[Expr, list[Expr]](list), defaultdict(lambda: ZERO)
        summed = set[Expr]()  # statistics, whose gradient may be a sum of nothing, or of flat pieces alone

        def weighted(expr: Expr, slope: Expr, g: Expr) -> Expr:
            if slope.op == "mul" and slope.args[0].op == "const" and self.spans[g] < self.spans[slope]:
                slope, g = slope.args[1], product(slope.args[0], g)  # once for a row
            wins = zeros_win or (expr in summed and self.spans[slope] <= self.spans[expr] and inputs_of([slope]))
            if not wins or slope.op == "const":
                return product(slope, g)
            flat, live = split_flat(product(slope, g))
            return select(flat, 0, cleared(live, g == 0))

        for root, g in flows:
            terms[root].append(self._sum(g, self.spans[g] - self.spans[root]))
        for expr, links in reversed(self.links.items()):
            gradients[expr] = reduce(_plus, sorted(terms[expr], key=lambda term: len(self.spans[term])), ZERO)
            spread = self.spans[expr] | loops_of(expr)
            for below, slope in links:
                loops = spread - self.spans[below]
                whole = self._sum(weighted(expr, slope, gradients[expr]), loops)
                apart = self._summed([weighted(expr, slope, term) for term in terms[expr]], loops) if loops else whole
                if loops or (expr in summed and not loops_of(expr)):
                    summed.add(below)
                terms[below].append(min(whole, apart, key=self._depth))
        return gradients

    def _depth(self, root: Expr) -> int:
        """How many passes over the data it takes."""
        depths = self._depths
        for expr in topological([root], lambda expr: () if expr in depths else evaluated_arguments(expr)):
            if expr not in depths:
                depths[expr] = max(map(depths.__getitem__, evaluated_arguments(expr)), default=0) + (expr.op in FOLDS)
        return depths[root]

    def _summed(self, terms: Sequence[Expr], loops: Span) -> Expr:
        return total(*(self._sum(term, loops) for term in terms))

    def _sum(self, term: Expr, loops: Span) -> Expr:
        """Factors are taken out of the sum where they can be. It then waits for no other sum, and equals more."""
        flat, live = split_flat(term)
        if not loops or flat is TRUE:
            return term
        reasons = alternatives(flat)
        if rows := [each for each in reasons if self.spans[each].isdisjoint(loops)]:
            rest = reduce(Expr.__or__, (each for each in reasons if each not in {*rows}), FALSE)
            return select(reduce(Expr.__or__, rows), 0, self._sum(select(rest, 0, live), loops))  # it stays flat
        inner = loops
        for factor in topological([live], _factors):
            inner = inner - self.spans[factor] or inner
        outside, inside = self._factored(live, inner)
        inside = select(flat, 0, inside)
        along = inner & self.spans[inside]
        summed = product(loop_count(inner - along), loop_sum(inside, along))
        scaled = product(outside, summed)
        # An empty batch has statistics of NaN, and a row of flat pieces may have any.
        return self._sum(scaled if outside.op == "const" else cleared(scaled, summed == 0), loops - inner)

    def _factored(self, root: Expr, loops: Span) -> tuple[Expr, Expr]:
        """(what is constant along the loops, the rest). Numbers stay inside, where other readers have them too."""
        parts: dict[Expr, tuple[Expr, Expr]] = {}

        def is_outside(expr: Expr) -> bool:
            return self.spans[expr].isdisjoint(loops) and bool(
                self.spans[expr] or self._depth(expr) or expr is MINUS_ONE
            )

        for expr in topological([root], lambda expr: () if is_outside(expr) else _factors(expr)):
            if is_outside(expr) or not _factors(expr):
                parts[expr] = (expr, ONE) if is_outside(expr) else (ONE, expr)
            elif expr.op == "neg":
                parts[expr] = -parts[expr.args[0]][0], parts[expr.args[0]][1]
            else:
                combine = Expr.__mul__ if expr.op == "mul" else Expr.__truediv__
                outside, inside = (
                    reduce(combine, pair) for pair in zip(*map(parts.__getitem__, expr.args), strict=True)
                )
                parts[expr] = outside, inside
        return parts[root]


def _plus(a: Expr, b: Expr) -> Expr:
    """With as few roundings as may be, since the terms of a norm's gradient cancel."""
    if a.op == b.op == "mul":
        for common, p in (a.args, a.args[::-1]):
            for other, q in (b.args, b.args[::-1]):
                if other is common and common.op != "const":
                    return common * (q - p.args[0] if p.op == "neg" else p - q.args[0] if q.op == "neg" else p + q)
    for term, rest in ((b, a), (a, b)):
        if term.op == "mul" and rest is not ZERO:
            return primitives.fma(term.args[0], term.args[1], rest)
    return total(a, b)


def _factors(expr: Expr) -> Sequence[Expr]:
    return expr.args if expr.op in ("mul", "div", "neg") else ()
