"""The fuser by itself, on nodes that are only strings."""

import numpy as np

from nonlin import math as m
from nonlin._frontends.numpy import FRONTEND
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import ONE, ZERO, variable
from nonlin._ir.tracing import Requirement
from nonlin._kernels.dtypes import FLOAT64
from nonlin._kernels.fusion import Spec, Step, applied, passes
from nonlin._kernels.op import Op

a, b, u = map(variable, "abu")
PRODUCT = Op("product", (a, b), (a * b,), (None,), (None, None))
FULL, ROW = Spec((2, 3), FLOAT64), Spec((3,), FLOAT64)


def test_applying_gives_every_output_and_carries_requirements():
    outputs = (m.with_derivative(m.round(a), {a: 1}), a + b)
    op = Op("pair", (a, b), outputs, (None, None), (None, None), requirements=(Requirement(b > 0, "b is positive"),))
    (rounded, total), (requirement,) = applied(op, {a: u, b: -u})
    assert total is u + -u and derivative(rounded, u) is ONE
    assert requirement.condition is (-u > 0) and requirement.message == "in pair, b is positive"
    (bare, _), _ = applied(op, {a: u, b: -u}, declarations=False)
    assert bare is m.round(u) and derivative(bare, u) is ZERO


def test_equal_stretches_around_a_step_of_the_callers_share_one_op():
    def step(op, *args):
        return Step(op, args, FLOAT64, None)

    steps = {"p": step(PRODUCT, "x", "w"), "q": step(PRODUCT, "p", 2.0), "heavy": step(None, "q")}
    steps |= {"r": step(PRODUCT, "heavy", "v"), "s": step(PRODUCT, "r", 3.0), "unread": step(PRODUCT, "s", "s")}
    first, heavy, last = passes(["s"], steps, dict.fromkeys([*steps, "x"], FULL) | {"w": ROW, "v": ROW})
    assert (first.results, heavy.results, last.results) == (("q",), ("heavy",), ("s",))
    assert heavy.op is None and first.op is last.op and last.args == ("heavy", "v", 3.0)
    x, w = np.arange(6.0).reshape(2, 3), np.arange(3.0)
    np.testing.assert_array_equal(FRONTEND.apply(last.op, [x, w, 3.0])[0], x * w * 3)
