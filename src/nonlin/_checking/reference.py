"""Expressions in mpmath, by the textbook's formulas, at whatever precision their cancellations need."""

import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from nonlin._extras import optional
from nonlin._ir.expr import Expr

_PRECISIONS = (192, 768, 3072)  # bits; the last can lose the whole range of float64
_KEPT_BITS = 96
_HUGE = 4096  # in bits of magnitude; mpmath's cost grows with it, and x³ stays below it
_ALL = 1 << 20  # bits that are lost when a sum cancels to 0


@cache
def context(precision: int) -> Any:
    mp = optional("mpmath", "check", "nonlin.check").MPContext()
    mp.prec = precision
    return mp


def constant(mp: Any, value: Any) -> Any:
    return mp.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else mp.mpf(value)


def _exp(mp: Any, u: Any) -> Any:
    if mp.mag(u) > _HUGE:
        return mp.inf if u > 0 else mp.zero
    return mp.exp(u)


def _series(mp: Any, x: Any, power: int, divisor: int, function: Callable[[Any], Any]) -> Any:
    """A function that starts as xᵖ/divisor, and whose formula loses as many bits as that is small."""
    if not x or mp.mag(x) < -mp.prec:
        return x**power / divisor
    with mp.extraprec(power * max(-mp.mag(x), 0) + 8):
        return function(x)


def _divide(mp: Any, a: Any, b: Any) -> Any:
    return a / b if b else a * mp.inf


def _log(mp: Any, x: Any) -> Any:
    return mp.nan if x < 0 else mp.log(x)


def _log1p(mp: Any, x: Any) -> Any:
    return _series(mp, x, 1, 1, lambda x: _log(mp, 1 + x))


def _sqrt(mp: Any, x: Any) -> Any:
    return mp.nan if x < 0 else mp.sqrt(x)


def _tanh(mp: Any, x: Any) -> Any:
    return mp.sign(x) if abs(x) > mp.prec else _series(mp, x, 1, 1, mp.tanh)


def _erfc(mp: Any, x: Any) -> Any:
    if abs(x) < 2**16:
        return mp.erfc(x) if mp.mag(x) > -mp.prec else mp.one
    return 2 * mp.one if x < 0 else _exp(mp, -x * x) / (x * mp.sqrt(mp.pi)) * (1 - 1 / (2 * x * x))


def _power(mp: Any, x: Any, n: Any) -> Any:
    if not n or x == 1:
        return mp.one
    magnitude = _exp(mp, n * mp.log(abs(x)))
    return magnitude if x >= 0 else mp.nan if not mp.isint(n) else magnitude if mp.isint(n / 2) else -magnitude


def _sin(mp: Any, x: Any) -> Any:
    return mp.zero if mp.mag(x) > _HUGE else _series(mp, x, 1, 1, mp.sin)


def _cos(mp: Any, x: Any) -> Any:
    return mp.one if abs(mp.mag(x)) > _HUGE else mp.cos(x)


def _erf(mp: Any, x: Any) -> Any:
    if mp.mag(x) < -mp.prec:
        return 2 * x / mp.sqrt(mp.pi)
    return mp.sign(x) if abs(x) > 64 else mp.erf(x)


def _sigmoid(mp: Any, u: Any) -> Any:
    return 1 / (1 + _exp(mp, -u))


def _softplus(mp: Any, u: Any) -> Any:
    return max(u, 0) + _log1p(mp, _exp(mp, -abs(u)))


def _mish_slope(mp: Any, x: Any) -> Any:
    ramp = _softplus(mp, x)
    bump = 4 * _sigmoid(mp, 2 * ramp) * _sigmoid(mp, -2 * ramp) * _sigmoid(mp, x)
    return _tanh(mp, ramp) + (x * bump if bump else 0)


def _erfinv(mp: Any, x: Any) -> Any:
    if mp.mag(x) < -mp.prec:
        return x * mp.sqrt(mp.pi) / 2
    return mp.nan if abs(x) > 1 else mp.erfinv(x)


def _scaled(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """a·f(u), which is 0 where f has vanished, whatever a is."""
    return lambda mp, a, u: a * value if (value := function(mp, u)) else mp.zero


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add":             lambda mp, a, b: a + b,
    "sub":             lambda mp, a, b: a - b,
    "mul":             lambda mp, a, b: a * b,
    "div":             _divide,
    "fma":             lambda mp, a, b, c: a * b + c,
    "times":           lambda mp, k, x: k * x if k else k,
    "times_plus":      lambda mp, k, x, c: k * x + c if k else c,
    "neg":             lambda mp, x: -x,
    "abs":             lambda mp, x: abs(x),
    "wide":            lambda mp, x: x,
    "stored":          lambda mp, x: x,
    "floor":           lambda mp, x: mp.floor(x),
    "round":           lambda mp, x: mp.nint(x),
    "sqrt":            _sqrt,
    "root":            lambda mp, x, b: _sqrt(mp, x * x + b),
    "pow":             _power,
    "scaled_pow":      lambda mp, a, x, n: a * power if a and (power := _power(mp, x, n)) else mp.zero,
    "mod":             lambda mp, a, b: a - b * mp.floor(a / b) if b else mp.nan,
    "log":             _log,
    "log2":            lambda mp, x: _log(mp, x) / mp.ln2,
    "log10":           lambda mp, x: _log(mp, x) / mp.ln10,
    "exp2":            lambda mp, x: _exp(mp, x * mp.ln2),
    "log1p":           _log1p,
    "tanh":            _tanh,
    "half_tanh":       lambda mp, u: _tanh(mp, u / 2),
    "tanhshrink":      lambda mp, x: _series(mp, x, 3, 3, lambda x: x - _tanh(mp, x)),
    "expm1_excess":    lambda mp, x: _series(mp, x, 2, 2, lambda x: _exp(mp, x) - 1 - x) if x < mp.inf else x,
    "erf":             _erf,
    "erfc":            _erfc,
    "erfinv":          _erfinv,
    "erfinv_slope":    lambda mp, x: mp.sqrt(mp.pi) / 2 * mp.exp(_erfinv(mp, x) ** 2),
    "ramp":            lambda mp, x, z, width: (x if z > 0 else 0) + width * _softplus(mp, -abs(z)),
    "mish":            lambda mp, x: x * gate if (gate := _tanh(mp, _softplus(mp, x))) else gate,
    "mish_slope":      _mish_slope,
    "sin":             _sin,
    "cos":             _cos,
    "sin_squared":     lambda mp, x: _sin(mp, x) ** 2,
    "atan":            lambda mp, x: mp.sign(x) * mp.pi / 2 if mp.mag(x) > mp.prec else _series(mp, x, 1, 1, mp.atan),
    "exp":             _scaled(_exp),
    "expm1":           _scaled(lambda mp, u: _series(mp, u, 1, 1, lambda u: _exp(mp, u) - 1)),
    "gate":            _scaled(_sigmoid),
    "bell":            _scaled(lambda mp, u: _sigmoid(mp, u) * _sigmoid(mp, -u)),
    "softplus_excess": _scaled(lambda mp, u: _log1p(mp, _exp(mp, -abs(u)))),
    "gaussian":        _scaled(lambda mp, u: _exp(mp, -u * u / 2)),
    "normal_cdf":      _scaled(lambda mp, u: _erfc(mp, -u / mp.sqrt(2)) / 2),
}  # fmt: skip
CONDITIONS: dict[str, Callable[..., Any]] = {
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "not": operator.not_, "signbit": lambda x: x < 0,
}  # fmt: skip


class Evaluation:
    """The values at one point. Only the arms that are taken are evaluated."""

    def __init__(self, inputs: Mapping[Expr, Any], precision: int) -> None:
        self.mp = context(precision)
        self.values: dict[Expr, Any] = {leaf: self.mp.mpf(value) for leaf, value in inputs.items()}
        self.lost = dict.fromkeys(inputs, 0)  # bits that cancellation has taken from each value

    def needs(self, expr: Expr) -> Sequence[Expr]:
        if expr.op != "select":
            return expr.args
        test = expr.args[0]
        return (expr.args[1 if self.values[test] else 2],) if test in self.values else (test,)

    def __getitem__(self, root: Expr) -> Any:
        values, stack = self.values, [root]
        while stack:
            if (expr := stack[-1]) in values:
                stack.pop()
            elif waiting := [arg for arg in self.needs(expr) if arg not in values]:
                stack += waiting
            else:
                values[expr], self.lost[expr] = self._evaluate(expr, self.needs(expr))
        return values[root]

    def _evaluate(self, expr: Expr, operands: Sequence[Expr]) -> tuple[Any, int]:
        mp, op, args = self.mp, expr.op, [self.values[each] for each in operands]
        if op == "const":
            return constant(mp, expr.attr), 0
        if op == "truth" or op in CONDITIONS:
            return expr.attr if op == "truth" else CONDITIONS[op](*args), 0
        lost = [self.lost[each] for each in operands]
        if op == "select":
            return args[0], lost[0]
        value = mp.nan if any(map(mp.isnan, args)) else FUNCTIONS[op](mp, *args)
        if op in ("fma", "times_plus"):
            return value, self._cancelled(value, [args[0] * args[1], args[2]], [max(lost[:2]), lost[2]])
        if op in ("add", "sub"):
            return value, self._cancelled(value, args, lost)
        near_1 = op in ("log", "log2", "log10") and abs(value) < 1
        return value, self._cancelled(value, [mp.one], lost) if near_1 else max(lost)

    def _cancelled(self, total: Any, terms: Sequence[Any], lost: Sequence[int]) -> int:
        mp = self.mp
        if not all(terms) or not mp.isfinite(total):
            return max(lost)
        if not total:
            return _ALL
        return int(max(0, max(mp.mag(term) + bits for term, bits in zip(terms, lost, strict=True)) - mp.mag(total)))


def evaluate(roots: Sequence[Expr], inputs: Mapping[Expr, Any]) -> Evaluation:
    """`roots` are free of declared derivatives, as `values_only` leaves them."""
    for precision in _PRECISIONS:
        evaluation = Evaluation(inputs, precision)
        for root in roots:
            evaluation[root]
        if all(evaluation.lost[root] <= precision - _KEPT_BITS for root in roots):
            break
    return evaluation
