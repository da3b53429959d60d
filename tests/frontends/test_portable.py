"""The portable backend on eager libraries, against mpmath."""

import numpy as np
import pytest
from support.cases import CASES
from support.portable import assert_like_the_kernels, eagerly, special_inputs, worst_errors
from support.references import mp
from support.ulp import ulp_errors

import nonlin
from nonlin import math as m
from nonlin._backends import portable
from nonlin._frontends import numpy as numpy_frontend
from nonlin._frontends.numpy_library import NUMPY, NumPyLibrary
from nonlin._ir.expr import variable
from nonlin._kernels import dtypes


class Bare(NumPyLibrary):
    lacks = frozenset({"expm1", "log1p", "tanh"})

    def function(self, name):
        assert name not in self.lacks
        return super().function(name)


LIBRARIES = pytest.mark.parametrize("library", [NUMPY, Bare(np)], ids=["numpy", "bare"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy_and_special_values(case, dtype):
    for library in (NUMPY, Bare(np)):
        worst = worst_errors(case, np.dtype(dtype), 50, 3, eagerly(case, library, np.asarray, 3))
        assert max(error for error, _ in worst) <= 16, worst
        x = special_inputs(dtype)
        assert_like_the_kernels(case, x, eagerly(case, library, np.asarray, 2)(x))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_accuracy_under_pytorch(case):
    import torch

    from nonlin._frontends.torch.portable import CPU_LIBRARY

    worst = worst_errors(case, np.dtype(np.float32), 50, 3, eagerly(case, CPU_LIBRARY, torch.from_numpy, 3))
    assert max(error for error, _ in worst) <= 16, worst


_THIRD = m.constant("0.333333333333333333333333")
PRIMITIVES = {
    "erf": (m.erf, mp.erf, -5, 5),
    "erfc": (m.erfc, mp.erfc, -5, 9),
    "exp": (lambda x: m.exp(x, times=x), lambda x: x * mp.exp(x), -92, 84),
    "small factor": (lambda x: m.exp(x, times=2.0**-60), lambda x: mp.exp(x) / 2**60, -40, 130),
    "large factor": (lambda x: m.exp(x, times=2.0**60), lambda x: mp.exp(x) * 2**60, -128, 40),
    "wide exp": (lambda x: m.exp(m.wide(1 - _THIRD * x * x)), lambda x: mp.exp(1 - x * x / 3), -16, 16),
    "wide expm1": (lambda x: m.expm1(m.wide(_THIRD * x)), lambda x: mp.expm1(x / 3), -9, 250),
    "wide value": (lambda x: m.wide(x * x - 2), lambda x: x * x - 2, 1.39, 1.41),
    "log1p": (m.log1p, mp.log1p, -0.99, 2),
    "atan": (m.atan, mp.atan, -9, 9),
    "cos": (m.cos, mp.cos, -9, 9),
    "pow": (lambda x: x**1.25, lambda x: x**1.25, 0, 9),
    "floor": (lambda x: m.floor(x) + m.round(x), lambda x: mp.floor(x) + mp.nint(x), -4, 4),
}


@LIBRARIES
@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_that_the_catalog_does_not_reach(name, library):
    formula, reference, low, high = PRIMITIVES[name]
    x, leaf = np.linspace(low, high, 161, dtype=np.float32), variable("x")
    with np.errstate(all="ignore"):
        (got,) = portable.evaluate_expressions([formula(leaf)], {leaf: x}, library, dtypes.FLOAT32)
    assert ulp_errors(got, [reference(mp.mpf(float(each))) for each in x]).max() <= 8


def test_a_host_that_cannot_compile_gets_the_same_calls(monkeypatch):
    x = np.linspace(-4, 4, 24, dtype=np.float32).reshape(4, 6).T
    alpha, g = np.linspace(0.5, 2, 4, dtype=np.float32), np.cos(x)

    def calls():
        gated = nonlin.activation(lambda x, dim=0: m.halves(x, dim)[0] * m.tanh(m.halves(x, dim)[1]))
        ramp = nonlin.activation(lambda x, alpha: nonlin.scaled_softplus(x, alpha))
        clamp = nonlin.activation(integers=True)(lambda x, top: m.minimum(x, top))
        with pytest.raises(ValueError, match="alpha must be positive"):
            ramp(x, -alpha)
        out = np.empty_like(x)
        assert ramp(x, 2, out=out) is out
        wanted = ramp.grad(g, x, alpha, wrt=("x", "alpha"))
        return [out, *wanted, gated(x), gated.grad(g[:3], x), ramp(1.5, 2), clamp(np.arange(5, dtype=np.int8), 2)]

    expected = calls()
    monkeypatch.setattr(numpy_frontend, "can_compile", lambda: False)
    monkeypatch.setattr(numpy_frontend, "Plan", None)
    for got, wanted in zip(calls(), expected, strict=True):
        assert (type(got), got.dtype, got.strides) == (type(wanted), wanted.dtype, wanted.strides)
        np.testing.assert_allclose(got, wanted, rtol=2e-6, atol=1e-6)
