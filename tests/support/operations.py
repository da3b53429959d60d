"""For the tests of the table of operations: formulas of any number of arguments, and inputs at every kink."""

import inspect
import itertools
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

import nonlin

KINKS = [0.0, 1e-9, 0.25, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 20.0, 21.0, np.inf]
VALUES = [*KINKS, *(-each for each in KINKS), np.nan]
# Compiling three kernels for each of several hundred calls takes minutes. What is compiled is the same expression.
BACKENDS = ["portable", pytest.param("kernels", marks=pytest.mark.long)]
# Compiled, these give 0 for −0, and the remainder has NumPy's zero.
KERNELS_OWN_ZERO = {"expm1", "log1p", "log_ndtr", "remainder", "sin", "xlog1py"}


def using(backend):
    stack = ExitStack()
    if backend == "portable":
        for module in ("numpy", "torch.devices"):
            stack.enter_context(mock.patch(f"nonlin._frontends.{module}.can_compile", lambda: False))
    return stack


def formula(function, count):
    """An activation of `count` data inputs."""
    spellings = lambda a: function(a), lambda a, b: function(a, b), lambda a, b, c: function(a, b, c)
    return nonlin.activation(inputs=count, name="formula")(spellings[count - 1])


def grid(count):
    """Every combination of `VALUES`, as one array for each of `count` arguments."""
    return list(np.array([*itertools.product(VALUES, repeat=count)]).T.copy())


def arity(function):
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())


def plain_call(entry):
    """A call that passes an array for each parameter that the entry requires."""
    return [lambda f, a: f(a), lambda f, a, b: f(a, b), lambda f, a, b, c: f(a, b, c)][arity(entry) - 1]


def assert_same(got, expected, inputs, what, *, where=True, rtol=1e-12, atol=0.0):
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(got, expected, rtol=rtol, atol=atol, equal_nan=True) & where
    rows = np.stack([*inputs, got, expected], axis=1)[wrong]
    assert not wrong.any(), f"{what} at {len(rows)} points; inputs, got, expected:\n{rows[:: len(rows) // 8 + 1]}"
