"""PyTorch's operations by name. Nothing here imports PyTorch, so x.exp() needs none.

An entry has PyTorch's parameters, and gets an expression for each but the options that `calls` lists. Its first
may also be given as `input`, and its second as `other`. Names on one line are aliases.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from nonlin import _activations as catalog
from nonlin import _functions as functions
from nonlin import math as m
from nonlin._ir.expr import ONE, TRUE, Expr, FormulaError
from nonlin._ir.primitives import PI
from nonlin._ir.reductions import reduced
from nonlin._operations import axes, casts, kinks, reducing, special
from nonlin._operations.casts import cast, filled
from nonlin._operations.kinks import truth

Entry: TypeAlias = Callable[..., Any]


def by_name(rows: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entry for names, entry in rows.items() for name in names.split()}


def halves(x: Expr, chunks: int, dim: int = 0) -> tuple[Expr, Expr]:
    if chunks != 2:
        raise FormulaError(f"a formula can split its first argument in 2, got {chunks}")
    return m.halves(x, dim)


def _unbind(x: Any, dim: int = 0) -> tuple[Expr, ...]:
    if dim != 0:
        raise FormulaError(f"the entries of an argument lie along dim 0, got {dim}")
    return tuple(x)


def _detach(x: Expr) -> Expr:
    return x if x.is_condition or x.op == "const" else m.stop_gradient(x)


def _add(x: Expr, other: Expr, *, alpha: Expr = ONE) -> Expr:
    return kinks.add(x, other if alpha is ONE else alpha * other)


# Functions of torch, torch.special or torch.nn.functional that are methods of a tensor too.
_BOTH = by_name({
    "add":                       _add,
    "sub subtract":              lambda x, other, *, alpha=1: x - alpha * other,
    "mul multiply":              kinks.multiply,
    "div divide":                kinks.divide,
    "true_divide":               operator.truediv,
    "floor_divide":              operator.floordiv,
    "remainder":                 operator.mod,
    "fmod":                      m.fmod,
    "pow float_power":           kinks.power,
    "neg negative":              operator.neg,
    "positive conj":             lambda x: x,
    "conj_physical":             lambda x: x,
    "reciprocal":                lambda x: 1 / x,
    "square":                    lambda x: x * x,
    "sqrt":                      m.sqrt,
    "rsqrt":                     m.rsqrt,
    "hypot":                     m.hypot,
    "addcmul":                   lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv":                   lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "lerp":                      m.lerp,
    "ldexp":                     lambda x, other: x * m.exp2(other),
    "deg2rad":                   lambda x: PI / 180 * x,
    "rad2deg":                   lambda x: 180 / PI * x,

    "abs absolute":              kinks.absolute,
    "sign sgn":                  lambda x: kinks.sign(x),
    "copysign":                  kinks.copysign,
    "angle":                     lambda x: m.where(x < 0, PI, m.where(x >= 0, 0, m.stop_gradient(x))),
    "heaviside":                 lambda x, values: kinks.heaviside(x, values),
    "maximum":                   kinks.maximum,
    "minimum":                   kinks.minimum,
    "max":                       reducing.extremum(kinks.maximum, reducing.amax),
    "min":                       reducing.extremum(kinks.minimum, reducing.amin),
    "fmax":                      kinks.fmax,
    "fmin":                      kinks.fmin,
    "clamp clip":                kinks.clamp,
    "clamp_min":                 lambda x, min: kinks.clamp(x, min=min),
    "clamp_max":                 lambda x, max: kinks.clamp(x, max=max),
    "masked_fill":               lambda x, mask, value: m.where(mask, value, x),
    "nan_to_num":                kinks.nan_to_num,
    "floor":                     m.floor,
    "ceil":                      m.ceil,
    "trunc fix":                 m.trunc,
    "round":                     kinks.rounded,
    "frac":                      lambda x: x - m.trunc(x),

    "exp":                       m.exp,
    "exp2":                      m.exp2,
    "expm1":                     m.expm1,
    "log":                       m.log,
    "log2":                      m.log2,
    "log10":                     m.log10,
    "log1p":                     m.log1p,
    "logaddexp":                 special.logaddexp,
    "logaddexp2":                special.logaddexp2,
    "logit":                     special.logit,
    "xlogy":                     special.xlogy,
    "sin":                       lambda x: m.fma(0, x, m.sin(x)),  # NaN at ±inf
    "cos":                       lambda x: m.fma(0, x, m.cos(x)),
    "tan":                       m.tan,
    "sinc":                      special.sinc,
    "asin arcsin":               m.asin,
    "acos arccos":               m.acos,
    "atan arctan":               m.atan,
    "atan2 arctan2":             m.atan2,
    "sinh":                      m.sinh,
    "cosh":                      m.cosh,
    "asinh arcsinh":             m.asinh,
    "acosh arccosh":             m.acosh,
    "atanh arctanh":             m.atanh,
    "erf":                       m.erf,
    "erfc":                      m.erfc,
    "erfinv":                    m.erfinv,
    "tanh":                      catalog.tanh,
    "sigmoid":                   catalog.sigmoid,
    "relu":                      catalog.relu,
    "prelu":                     catalog.prelu,
    "hardshrink":                catalog.hardshrink,

    "eq":                        operator.eq,
    "ne not_equal":              operator.ne,
    "lt less":                   operator.lt,
    "le less_equal":             operator.le,
    "gt greater":                operator.gt,
    "ge greater_equal":          operator.ge,
    "isclose":                   kinks.is_close,
    "isnan":                     lambda x: x != x,
    "isinf":                     lambda x: abs(x) == m.inf,
    "isposinf":                  lambda x: x == m.inf,
    "isneginf":                  lambda x: x == -m.inf,
    "isfinite":                  kinks.is_finite,
    "isreal":                    lambda x: TRUE,
    "signbit":                   kinks.signbit,
    "logical_not":               lambda x: ~truth(x),
    "logical_and":               lambda x, other: truth(x) & truth(other),
    "logical_or":                lambda x, other: truth(x) | truth(other),
    "logical_xor":               lambda x, other: truth(x) ^ truth(other),
    "bitwise_not":               operator.invert,
    "bitwise_and":               operator.and_,
    "bitwise_or":                operator.or_,
    "bitwise_xor":               operator.xor,

    "detach":                    _detach,
    "clone":                     lambda x: x,
    "chunk":                     halves,
    "unbind":                    _unbind,
})  # fmt: skip

FUNCTIONS = _BOTH | by_name({
    "rsub":                      lambda x, other, *, alpha=1: other - alpha * x,
    "real":                      lambda x: x,
    "where":                     lambda condition, input, other: m.where(condition, input, other),
    "expit":                     catalog.sigmoid,
    "ndtr":                      m.normal_cdf,
    "log_ndtr":                  special.log_ndtr,
    "entr":                      special.entr,
    "xlog1py":                   special.xlog1py,

    "celu":                      catalog.celu,
    "elu":                       catalog.elu,
    "gelu":                      catalog.gelu,
    "glu":                       catalog.glu,
    "hardsigmoid":               catalog.hardsigmoid,
    "hardswish":                 catalog.hardswish,
    "hardtanh":                  catalog.hardtanh,
    "leaky_relu":                catalog.leaky_relu,
    "logsigmoid":                catalog.logsigmoid,
    "mish":                      catalog.mish,
    "relu6":                     catalog.relu6,
    "rrelu":                     catalog.rrelu,
    "selu":                      catalog.selu,
    "silu":                      catalog.silu,
    "softplus":                  lambda x, beta=1, threshold=20: catalog.softplus(x, beta, threshold),
    "softshrink":                catalog.softshrink,
    "softsign":                  catalog.softsign,
    "tanhshrink":                catalog.tanhshrink,
    "threshold":                 catalog.threshold,

    "zeros_like":                lambda x, *, dtype=None, device=None: filled(x, 0, dtype, device),
    "ones_like":                 lambda x, *, dtype=None, device=None: filled(x, 1, dtype, device),
    "full_like":                 lambda x, fill_value, *, dtype=None, device=None: filled(x, fill_value, dtype, device),
    "fill":                      lambda x, value: filled(x, value),
})  # fmt: skip

# Functions that need no tensor to make one.
FACTORIES = by_name({
    "tensor":                    lambda data, *, dtype=None, device=None: cast(_detach(data), dtype, device),
    "as_tensor scalar_tensor":   lambda data, dtype=None, device=None: cast(data, dtype, device),
    "zeros":                     lambda size, *, dtype=None, device=None: filled(None, 0, dtype, device, size),
    "ones":                      lambda size, *, dtype=None, device=None: filled(None, 1, dtype, device, size),
    "full":                      lambda size, fill_value, *, dtype=None, device=None:
                                     filled(None, fill_value, dtype, device, size),
})  # fmt: skip

METHODS = _BOTH | by_name({
    "where":                     lambda x, condition, other: m.where(condition, x, other),
    "contiguous":                lambda x: x,
    "to":                        casts.to,
    "type":                      lambda x, dtype: cast(x, dtype),
    "type_as":                   lambda x, other: cast(x, casts.dtype_of(other)),
    "double":                    lambda x: cast(x, "float64"),
    "float":                     lambda x: cast(x, "float32"),
    "half":                      lambda x: cast(x, "float16"),
    "bfloat16":                  lambda x: cast(x, "bfloat16"),
    "bool":                      truth,
    "expand_as":                 lambda x, other: x,
    "new_zeros":                 lambda x, size, *, dtype=None, device=None: filled(x, 0, dtype, device, size),
    "new_ones":                  lambda x, size, *, dtype=None, device=None: filled(x, 1, dtype, device, size),
    "new_full":                  lambda x, size, fill_value, *, dtype=None, device=None:
                                     filled(x, fill_value, dtype, device, size),
    "new_tensor":                lambda x, data, *, dtype=None, device=None:
                                     filled(x, _detach(data), dtype, device),
})  # fmt: skip

ATTRIBUTES = by_name({
    "dtype":                     casts.dtype_of,
    "device":                    lambda x: casts.DEVICE,
    "data":                      _detach,
})  # fmt: skip

# What follows knows of shapes, and has the shape that it says.
_SHAPED_BOTH = by_name({
    "sum":                       reducing.total,
    "mean":                      reducing.mean,
    "amax":                      reducing.amax,
    "amin":                      reducing.amin,
    "var":                       reducing.spread(reducing.variance),
    "std":                       reducing.spread(reducing.deviation),
    "norm":                      reducing.norm,
    "logsumexp":                 functions.logsumexp,
    "softmax":                   reducing.exponential(functions.softmax),
    "log_softmax":               reducing.exponential(functions.log_softmax),
    "unsqueeze":                 axes.unsqueeze,
    "numel":                     lambda x: reduced("count", x, (0, ...)),
})  # fmt: skip

SHAPED_FUNCTIONS = _SHAPED_BOTH | by_name({
    "var_mean":                  reducing.spread(reducing.variance, with_mean=True),
    "std_mean":                  reducing.spread(reducing.deviation, with_mean=True),
    "softmin":                   reducing.exponential(functions.softmax, -1),
    "normalize":                 reducing.normalize,
    "layer_norm":                reducing.layer_norm,
    "rms_norm":                  reducing.rms_norm,
    "group_norm":                functions.group_norm,
})  # fmt: skip

SHAPED_METHODS = _SHAPED_BOTH | {"size": axes.size}

# Of torch.nn.functional alone: torch's functions of these names have other parameters.
FUNCTIONAL = by_name({
    "batch_norm":                reducing.batch_norm,
    "instance_norm":             reducing.instance_norm,
    "dropout":                   reducing.dropout,
})  # fmt: skip

LINALG: dict[str, Entry] = {"vector_norm": reducing.vector_norm, "norm": reducing.linalg_norm}

# The entry behind each operator: Python's `operator.add`, and a tensor's `__add__` and `__radd__`.
OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder",
    "pow": "pow", "neg": "neg", "pos": "positive", "abs": "abs", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "invert": "bitwise_not", "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt",
    "ge": "ge",
}  # fmt: skip
