"""NumPy's and SciPy's operations by name. They have NumPy's values, and the slopes of their twins in PyTorch."""

import math
import operator
import sys
from collections.abc import Collection
from typing import Any

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._ir.expr import Expr, FormulaError, real
from nonlin._ir.mistakes import IN_PLACE
from nonlin._operations import axes, kinks, pytorch, reducing
from nonlin._operations.casts import cast, filled
from nonlin._operations.pytorch import Entry, by_name


def _as_in_pytorch(names: str) -> dict[str, Entry]:
    return {name: pytorch.FUNCTIONS[name] for name in names.split()}


def _nan_to_num(x: Expr, copy: bool = True, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    if not copy:
        raise FormulaError(f"{IN_PLACE}: drop copy=False, and use the result")
    return kinks.nan_to_num(x, nan, posinf, neginf)


def _clip(x: Expr, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expr:
    bounds = min if a_min is None else a_min, max if a_max is None else a_max
    return kinks.clip(x, *(None if bound is None else real(bound) for bound in bounds))


FUNCTIONS = _as_in_pytorch("""
    add subtract multiply divide floor_divide remainder fmod negative positive reciprocal square sqrt hypot deg2rad
    rad2deg absolute copysign maximum minimum fmax fmin floor ceil trunc fix round real exp exp2 expm1 log log2 log10
    log1p logaddexp logaddexp2 sin cos tan sinc arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
    not_equal less less_equal greater greater_equal isclose isnan isinf isposinf isneginf isfinite signbit logical_not
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor where
""") | by_name({
    "power float_power":  kinks.c_power,
    "cbrt":               m.cbrt,
    "conjugate copy":     lambda x: x,
    "radians":            pytorch.FUNCTIONS["deg2rad"],
    "degrees":            pytorch.FUNCTIONS["rad2deg"],
    "fabs":               kinks.absolute,
    "sign":               lambda x: kinks.sign(x, at_nan=math.nan),
    "heaviside":          lambda x, at_zero: kinks.heaviside(x, at_zero, at_nan=math.nan),
    "rint":               m.round,
    "around":             kinks.rounded,
    "clip":               _clip,
    "nan_to_num":         _nan_to_num,
    "select":             lambda condlist, choicelist, default=0: kinks.select(condlist, choicelist, default),
    "equal":              operator.eq,
    "invert":             operator.invert,
    "zeros_like":         lambda x, dtype=None: filled(x, 0, dtype),
    "ones_like":          lambda x, dtype=None: filled(x, 1, dtype),
    "full_like":          lambda x, fill_value, dtype=None: filled(x, fill_value, dtype),
    "split":              lambda x, chunks, axis=0: pytorch.halves(x, chunks, axis),
})  # fmt: skip

# Those of scipy.special.
SPECIAL = _as_in_pytorch("""
    expit logit erf erfc erfinv ndtr log_ndtr entr xlogy xlog1py exp2 expm1 log1p
""") | by_name({
    "log_expit":          catalog.logsigmoid,
    "cbrt":               m.cbrt,
})  # fmt: skip

# An array's other element-wise methods are a tensor's too.
METHODS = by_name({
    "astype":             lambda x, dtype, *, copy=True: cast(x, dtype),
    "copy":               lambda x: x,
})  # fmt: skip


def _axis(axis: Any) -> Any:
    if isinstance(axis, tuple) and not axis:
        raise FormulaError("axis=() reduces nothing, so leave the call out")
    return axis


def _summing(entry: Entry) -> Entry:
    return lambda x, axis=None, dtype=None, *, keepdims=False: entry(x, _axis(axis), keepdims, dtype=dtype)


def _extremum(entry: Entry) -> Entry:
    return lambda x, axis=None, *, keepdims=False: entry(x, _axis(axis), keepdims)


def _spread(measure: Entry) -> Entry:
    def entry(
        x: Expr, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, correction: Any = None
    ) -> Expr:
        lost = ddof if correction is None else correction
        return reducing.along(lambda x, dim: measure(x, dim, lost), x, _axis(axis), keepdims, dtype)

    return entry


SHAPED_FUNCTIONS = by_name({
    "sum":                _summing(reducing.total),
    "mean":               _summing(reducing.mean),
    "max amax":           _extremum(reducing.amax),
    "min amin":           _extremum(reducing.amin),
    "var":                _spread(reducing.variance),
    "std":                _spread(reducing.deviation),
    "expand_dims":        lambda x, axis: axes.unsqueeze(x, axis),
})  # fmt: skip

LINALG = by_name({
    "norm":               lambda x, ord=None, axis=None, keepdims=False: reducing.linalg_norm(x, ord, axis, keepdims),
})  # fmt: skip


def method(name: str, keywords: Collection[str]) -> Entry | None:
    """An array's method, where its keywords tell it from a tensor's of the same name. A tensor takes axis= too."""
    is_spelled_so = not {"axis", "keepdims", "ddof"}.isdisjoint(keywords)
    if name not in ("var", "std"):
        return SHAPED_FUNCTIONS[name] if name in ("max", "min") and is_spelled_so else None
    is_told = not {"ddof", "correction", "unbiased", "dim", "keepdim"}.isdisjoint(keywords)
    if not is_told and (is_spelled_so or "torch" not in sys.modules):
        raise FormulaError(f".{name}() divides by n in NumPy and by n − 1 in PyTorch: give ddof= or correction=")
    return SHAPED_FUNCTIONS[name] if "ddof" in keywords else None
