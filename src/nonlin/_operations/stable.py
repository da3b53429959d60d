"""Rewrites of the textbook forms that overflow or cancel in a tail. They change rounding and nothing else.

All but the logarithms are a product with a smooth step in it: σ(u), Φ(u) or mish's gate, however that is spelled. If
another factor is the x that u is made of, the two become one of the catalog's functions, or its like.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._ir import primitives as p
from nonlin._ir.expr import MINUS_ONE, ONE, Expr
from nonlin._ir.reductions import knows_shapes
from nonlin._ir.tracing import Trace, tracing
from nonlin._ir.walk import rebuilt_whole, topological
from nonlin._operations.products import DEPTH, factored, factors, is_close, number, polynomial

_UNIT = Fraction(1)
_QUICK = Fraction("1.702")
_LINEAR, _CUBIC = 2 * p.SQRT2 / p.SQRT_PI, Fraction("0.044715")  # tanh-gelu is x·σ(_LINEAR·(x + _CUBIC·x³))


class _Step(NamedTuple):
    """scale·S(rate·u)"""

    kind: Literal["sigmoid", "normal", "mish"]
    u: Expr
    rate: Fraction = _UNIT
    scale: Fraction = _UNIT
    overflows: bool = False  # as written. Any other is rewritten only with its x, since alone it would cost more


class _Over(NamedTuple):
    divisor: Expr


_Factor: TypeAlias = Expr | _Step | _Over
_Scaled: TypeAlias = tuple[Fraction, Expr]  # a number is kept apart, so that gelu's ½ can still cancel its 2


def _gated(step: _Step, x: Expr, u: Expr, written: Expr) -> tuple[int, Expr] | None:
    """x·S(rate·u), with 0 for a function of the catalog and more for less. `written` is x before any rewrite."""
    terms = {degree: step.rate * c for degree, c in (polynomial(step.u, written) or {}).items()}
    k, cubic = terms.get(1, _UNIT), terms.get(3, _UNIT)
    match step.kind, sorted(terms):
        case "mish", [1] if k == 1:
            return 0, catalog.mish(x)
        case "normal", [1]:
            return (0, catalog.gelu(x)) if is_close(k, 1) else (1, m.normal_cdf(k * x, times=x))
        case "sigmoid", [1] if is_close(k, 1) or is_close(k, _QUICK):
            return 0, catalog.silu(x) if is_close(k, 1) else catalog.quick_gelu(x)
        case "sigmoid", [1]:
            return 1, m.sigmoid(m.wide(k * x), times=x)
        case "sigmoid", [1, 3] if is_close(k, _LINEAR) and is_close(cubic, _LINEAR * _CUBIC):
            return 0, catalog.gelu(x, "tanh")
        case "sigmoid", [1, 3] if 1 <= k / cubic < 2**20:  # where the wide sum is cheap
            exponent = m.wide(cubic * (x * (k / cubic + x * x)))
            return 1, m.sigmoid(p.sloped(exponent, (x, m.fma(3 * cubic, x * x, k))), times=x)
    is_made_of_x = terms or written in factors(step.u)[1]
    return (2, m.sigmoid(step.rate * u, times=x)) if is_made_of_x and _is_sigmoid(step) else None


class _Rewriting:
    def __init__(self, roots: Sequence[Expr], anchors: Collection[Expr]) -> None:
        self._anchors, self._order = anchors, topological(roots)
        self._users: defaultdict[Expr, list[Expr]] = defaultdict(list, {root: [ONE] for root in roots})
        for expr in self._order:
            for arg in expr.args:
                self._users[arg].append(expr)
        self._splits: dict[Expr, tuple[Expr, _Factor]] = {}  # each product that has yet to meet its x, in two
        self._depths: dict[Expr, int] = {}  # how far below each of those its nearest step lies
        self._scaled: dict[Expr, _Scaled] = {}
        self.new: dict[Expr, Expr] = {}

    def run(self) -> None:
        for expr in self._order:
            if split := self._split(expr):
                self._splits[expr] = split
                self._depths[expr] = 1 + min(map(self._depth, split))
            if scaled := self._logarithm(expr) or (split and self._product(expr, *split)):
                self._scaled[expr], self.new[expr] = scaled, scaled[0] * scaled[1]
            else:
                self.new[expr] = rebuilt_whole(expr, [self.new[arg] for arg in expr.args])

    # What a node is

    def _argument(self, expr: Expr, op: str) -> Expr | None:
        """u, if a call of PyTorch or NumPy has made `expr` as this primitive of u."""
        value = expr.args[0] if expr.op == "from_output" else expr
        return value.args[-1] if expr in self._anchors and value.op == op and _is_unscaled(value) else None

    def _is_shared(self, expr: Expr) -> bool:
        return len(self._users[expr]) > 1

    def _depth(self, factor: _Factor) -> int:
        if isinstance(factor, Expr):
            return self._depths.get(factor, DEPTH + 1)
        return 0 if isinstance(factor, _Step) else DEPTH + 1

    def _serves_only(self, expr: Expr, user: Expr) -> bool:
        while expr is not user and not self._is_shared(expr):
            (expr,) = self._users[expr]
        return expr is user

    def _one_plus_exp(self, expr: Expr) -> tuple[Fraction, Expr, Expr] | None:
        """(c, eᵘ, u), if `expr` is c·(1 + eᵘ)."""
        outer, a, inner, f = factored(expr) or (0, ONE, 0, ONE)
        c, u = number(a), self._argument(f, "exp")
        return (outer * c, f, u) if inner == 1 and c is not None and u is not None else None

    def _softplus(self, expr: Expr) -> Expr | None:
        """u, if `expr` is softplus(u). From 20 on, its threshold makes no difference to mish."""
        if expr.op == "log1p":
            return self._argument(expr.args[0], "exp")
        if expr.op == "log":
            found = self._one_plus_exp(expr.args[0])
            return found[2] if found and found[0] == 1 else None
        if expr.op == "from_output" and len(expr.args) > 2 and expr is catalog.softplus(expr.args[2]):
            return expr.args[2]
        if expr.op == "select" and expr.args[0].op == "lt":
            limit, u = expr.args[0].args
            return u if (number(limit) or 0) >= 20 and expr is catalog.softplus(u, 1, limit) else None
        return None

    def _split(self, expr: Expr) -> tuple[Expr, _Factor] | None:
        """A step is left as written where its tanh, erf or exp has to be computed anyway."""
        if expr.op in ("mul", "neg"):
            return expr.args[0], expr.args[1] if expr.op == "mul" else MINUS_ONE
        if expr.op == "div":
            return self._quotient(*expr.args) or (expr.args[0], _Over(expr.args[1]))
        if (found := factored(expr)) and found[3] in self._anchors and self._serves_only(found[3], expr):
            outer, a, inner, f = found
            if (u := self._argument(f, "tanh")) is not None:
                return a, _Step("sigmoid", u, Fraction(2 * inner), Fraction(2 * outer))
            if (u := self._argument(f, "erf")) is not None:
                return a, _Step("normal", u, p.SQRT2 * inner, Fraction(2 * outer))
        if (u := self._argument(expr, "gate")) is not None:
            return ONE, _Step("sigmoid", u)
        if (u := self._argument(expr, "normal_cdf")) is not None:
            return ONE, _Step("normal", u)
        if (u := self._argument(expr, "erfc")) is not None:
            return ONE, _Step("normal", u, -p.SQRT2, Fraction(2))
        if (ramp := self._argument(expr, "tanh")) is not None and (u := self._softplus(ramp)) is not None:
            return ONE, _Step("mish", u)
        return None

    def _quotient(self, a: Expr, b: Expr) -> tuple[Expr, _Step] | None:
        """a/(1 + eᵘ) is a·σ(−u), and a·eᵘ/(1 + eᵘ) is a·σ(u)."""
        if (found := self._one_plus_exp(b)) is None or any(user.op not in ("div", "log") for user in self._users[b]):
            return None
        c, e, u = found
        if not self._is_shared(e):
            return a, _Step("sigmoid", u, -_UNIT, 1 / c, overflows=True)
        rest = [each for each in (a.args if a.op == "mul" else (a, ONE)) if each is not e]
        if len(rest) == 1 and len(self._users[e]) == 2:
            return rest[0], _Step("sigmoid", u, _UNIT, 1 / c, overflows=True)
        return None

    def _within(self, factor: _Factor, depth: int = DEPTH) -> Iterator[tuple[_Factor, tuple[_Factor, ...]]]:
        """Each factor of a product at any level, the whole first, with the factors that stand beside it."""
        yield factor, ()
        if depth and isinstance(factor, Expr) and (split := self._splits.get(factor)):
            for part, other in (split, split[::-1]):
                if isinstance(other, _Step) and not other.overflows:
                    continue  # taking the other part out would rewrite this step without its x
                for inner, beside in self._within(part, depth - 1):
                    if not (isinstance(inner, _Step) and self._is_shared(factor)) or _is_sigmoid(inner):
                        yield inner, (*beside, other)

    # What it becomes

    def _logarithm(self, expr: Expr) -> _Scaled | None:
        if expr.op in ("log", "log1p") and (u := self._softplus(expr)) is not None:
            return _UNIT, catalog.softplus(self.new[u])
        match self._splits.get(expr.args[0]) if expr.op == "log" else None:
            case (Expr() as a, _Step("sigmoid") as step) if (number(a) or 0) * step.scale == 1:
                return _UNIT, catalog.logsigmoid(step.rate * self.new[step.u])
        return None

    def _product(self, expr: Expr, a: Expr, b: _Factor) -> _Scaled | None:
        """Products are visited from the inside out, so a step and its x first meet in different halves of one."""
        pairs = [
            (found, step, (*beside_step, *beside_x))
            for one, other in ((b, a), (a, b)) if self._depth(one) <= DEPTH
            for step, beside_step in self._within(one) if isinstance(step, _Step)
            for x, beside_x in self._within(other) if isinstance(x, Expr) and x.op != "const"
            if (found := _gated(step, self.new[x], self.new[step.u], x))
        ]  # fmt: skip
        if pairs:
            (_, gated), step, beside = min(pairs, key=lambda pair: pair[0][0])
            del self._splits[expr]
            return self._times((step.scale, gated), beside)
        if isinstance(b, _Step):
            return self._times((_UNIT, ONE), (a, b)) if b.overflows else None
        is_pending = any(isinstance(each, Expr) and self._scaled.get(each, (1,))[0] != 1 for each in (a, b))
        return self._times((_UNIT, ONE), (a, b)) if is_pending else None

    def _times(self, product: _Scaled, others: Sequence[_Factor]) -> _Scaled:
        k, value = product
        for each in others:
            if isinstance(each, _Over):
                value = value / self.new[each.divisor]
                continue
            j, factor = self._apart(each)
            k, value = k * j, value * factor
        return k, value

    def _apart(self, factor: Expr | _Step) -> _Scaled:
        if isinstance(factor, _Step):
            return factor.scale, catalog.sigmoid(factor.rate * self.new[factor.u])
        if factor in self._scaled:
            return self._scaled[factor]
        if (k := _movable(factor)) is not None:
            return k, ONE
        if factor.op == "mul" and (k := _movable(factor.args[0])) is not None:
            return k, self.new[factor.args[1]]
        return _UNIT, self.new[factor]


def _movable(factor: Expr) -> Fraction | None:
    """A number that may be applied last. A very large or small one may be what keeps a product in range."""
    k = number(factor)
    return k if k is not None and 1 / 256 <= abs(k) <= 256 else None


def _is_unscaled(primitive: Expr) -> bool:
    return primitive.op not in p.SCALED or primitive.args[0] is ONE


def _is_sigmoid(step: _Step) -> bool:
    """Whether it was written as one. A factor is then free, since σ(u) and x·σ(u) are lowered from one exponential."""
    return step.kind == "sigmoid" and abs(step.rate) == 1


def stabilized(roots: Sequence[Expr], anchors: Collection[Expr]) -> list[Expr]:
    """`roots` in their stable forms. Only an exp, sigmoid, tanh, erf or Φ that is among `anchors` starts a rewrite."""
    trace = Trace(keeps_shapes=knows_shapes(roots))
    with tracing(trace):  # the catalog's functions declare their requirements to one
        rewriting = _Rewriting(roots, anchors)
        rewriting.run()
    return [rewriting.new[root] for root in roots]
