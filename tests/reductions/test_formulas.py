"""Reductions beside each other feature of formulas, against plain PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.plain import assert_near, assert_same_derivatives, both, noise, tangents
from support.ulp import same_bits

import nonlin
from nonlin import math as m

X = (3, 4, 6)
# Each formula, and the shapes of its arguments.
FORMULAS = {
    "packed": (lambda n, x, w: n.layer_norm(n.glu(x), (3,), w), [X, (3,)]),
    "packed along a reduced axis": (lambda n, x: n.softmax(n.halves(x, 1)[0], 1) * n.mean(n.halves(x, 1)[1], 1), [X]),
    "packed into halves of one": (lambda n, x: n.sum(n.glu(x), (0, 1)), [(3, 2)]),
    "packed in groups": (lambda n, x, w: n.group_norm(n.glu(x, 1), 2, w), [(2, 8, 3), (4,)]),
    "a vector": (lambda n, x, c: c[0] * n.rms_norm(x, (6,)) + c[1] * n.rms_norm(x * x, (6,)) + c[2], [X, (3,)]),
    "a vector of weights": (lambda n, x, c: n.group_norm(x, 2, c[0], c[1]), [X, (2, 4)]),
    "results of three shapes": (lambda n, x, r: (n.softmax(x + r), n.logsumexp(x, (0, 2)), r * 2), [X, (6,)]),
    "one result twice": (lambda n, x: (y := n.softmax(x), y, x), [X]),
    "a residual stream": (lambda n, x, r, w: (n.rms_norm(x + r, (6,), w), x + r), [X, X, (6,)]),
    "a declared slope": (lambda n, x: n.sin(n.with_derivative(n.amax(x, 0), [(n.mean(x, 0), 3.0)])) * x, [X]),
    "a declared slope under a sum": (lambda n, x: n.mean(n.with_derivative(n.tanh(x), [(x, 2.0)]) * x, 1), [X]),
    "a surrogate that is a reduction": (lambda n, x: n.surrogate(n.amax(x, 1), n.logsumexp(x, 1, True)) * x, [X]),
    "prelu": (lambda n, x, a, w: n.prelu(n.group_norm(x, 2, w), a), [X, (4,), (4,)]),
    "prelu under a sum": (lambda n, x, a: n.softmax(n.prelu(x, a)), [X, (1,)]),
    "evaluation": (lambda n, x, u, v, w: n.silu(n.batch_norm(x, u, n.exp(v), w, u)), [X, (4,), (4,), (4,)]),
    "an outer product": (lambda n, x, y: n.softmax(x * y, 0) * n.amax(x + y, 1), [(3, 1), (5,)]),
    "a small first argument": (lambda n, t, x: n.log_softmax(x * t, 1), [(), X]),
    "an unread argument": (lambda n, x, y: n.mean(x * x, 0), [X, (7,)]),
    "a single value": (lambda n, x: n.sum(x * x, 0) + n.softmax(x, -1) + n.logsumexp(x, 0), [()]),
    "a dropped axis": (lambda n, x, y: n.softmax(n.logsumexp(x, 1) * y, 0), [X, (3, 6)]),
    "a reduced weight": (lambda n, x, w: n.layer_norm(x, (6,), n.softmax(w), w - n.mean(w, 0)), [X, (6,)]),
    "norm upon norm": (lambda n, x: n.batch_norm(n.group_norm(n.tanh(x), 2), None, None, training=True), [X]),
    "groups of one": (lambda n, x: n.amax(x, (1, 2), groups=4) * n.mean(x, 1, groups=1) * x, [X]),
    "ties": (lambda n, x: n.amax(n.where(x > 0.3, 0.3 + 0 * x, x) + x - n.stop_gradient(x), 2) * x, [X]),
    "a dead branch": (lambda n, x: n.mean(n.where(x > 0, n.log(n.where(x > 0, x, 1.0)), x), -1) * x, [X]),
    "ones_like": (lambda n, x, w: n.sum(torch.ones_like(x) * w, 0) + n.softmax(torch.zeros_like(x)) * x, [X, (6,)]),
    "a count": (lambda n, x: x / n.sum(torch.full_like(x, 2), 1) + n.sum(torch.ones_like(x > 0), 2), [X]),
    "a power of 0": (lambda n, x, w: sum(n.sum(x**k * w, -1) for k in range(3)), [X, ()]),
    "equal branches": (lambda n, x, w: n.sum(n.where(x > 0, w, w), 0), [X, (6,)]),
}
QUICK = ("results of three shapes",)


@pytest.mark.parametrize(
    ("name", "order"),
    [*((name, 1) for name in QUICK), *(pytest.param(name, 3, marks=pytest.mark.long) for name in FORMULAS)],
)
def test_derivatives_in_both_modes(name, order):
    formula, shapes = FORMULAS[name]
    (f, plain), args = both(formula), [noise(shape, k) for k, shape in enumerate(shapes)]
    assert_same_derivatives((f, plain), args, order)
    assert_near(tangents(f, args), tangents(plain, args))


def test_a_called_formula_has_the_shape_of_arguments_that_it_does_not_read():
    second = nonlin.activation(lambda x, y: y)
    assert nonlin.activation(lambda x, y: m.sum(second(x, y), 0))(np.zeros(5), 2.0) == [10]


def test_nothing_in_a_branch_that_is_not_taken_reaches_a_gradient():
    """Rows of zeros and of NaN, whose norms have no finite slope."""
    f = nonlin.activation(lambda x, w: m.where(m.amax(x, 1) > 0, w * x * m.rsqrt(m.sum(x * x, 1)), 0))
    x, w = np.array([[3, 4], [0, 0], [np.nan, 1]]), np.array([1.0, 2.0])
    dx, dw = f.grad(np.ones((3, 2)), x, w, wrt=("x", "w"))
    assert np.allclose(dx, [[-0.064, 0.048], [0, 0], [0, 0]]) and np.allclose(dw, [0.6, 0.8])
    f = nonlin.activation(lambda x: m.where(x > 0, x * m.rsqrt(m.sum(x * x, 1)), 0))
    assert np.allclose(f.grad(np.ones((2, 2)), x[:2]), [[0.032, -0.024], [0, 0]])


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_function_means_the_same_inside_a_formula(dtype):
    x, w = noise(X, dtype=dtype) * 0.01, noise(4, 1, torch.float32)
    for call in (
        lambda x, w: nonlin.softmax(x, 1),
        lambda x, w: nonlin.softmax(x, dtype=torch.float32),
        lambda x, w: nonlin.log_softmax(x),
        lambda x, w: nonlin.logsumexp(x, (0, 2)),
        lambda x, w: nonlin.rms_norm(x, [4, 6]),
        lambda x, w: nonlin.layer_norm(x, 6, eps=1e-3),
        lambda x, w: nonlin.group_norm(x, 2, w, w),
        lambda x, w: nonlin.batch_norm(x, None, None, w, training=True),
    ):
        inside, outside = nonlin.activation(call)(x, w), call(x, w)
        torch.testing.assert_close(inside, outside, rtol=torch.finfo(dtype).eps, atol=0)


def test_the_methods_for_gradients():
    x, g = noise(X).numpy(), noise(X, 1).numpy()
    for f, true in (nonlin.softmax, F.softmax), (nonlin.log_softmax, F.log_softmax):
        _, expected = torch.autograd.functional.vjp(lambda x, true=true: true(x, 1), noise(X), noise(X, 1))
        assert_near([f.grad(g, x, 1), f.grad_from_output(g, f(x, 1), dim=1)], [expected] * 2)
    with pytest.raises(ValueError, match="layer_norm: the output does not determine"):
        nonlin.layer_norm.grad_from_output(g, x, 6)
    with pytest.raises(TypeError, match=r"softmax: .* has no derivative element by element"):
        nonlin.softmax.derivative(x)
    with pytest.raises(ValueError, match=r"logsumexp: g must have shape \(4, 6\)"):
        nonlin.logsumexp.grad(g, x, 0)


def test_high_precision_rounds_once():
    x, w = noise((5, 300), dtype=torch.float32), noise(300, 1, torch.float32)
    true = F.layer_norm(x.double(), (300,), w.double()).float()
    assert same_bits(nonlin.layer_norm(x, 300, w, precision="high"), true)


def test_lists_numbers_and_integers():
    true = F.layer_norm(torch.tensor([[1.0, 2, 4]], dtype=torch.float64), (3,)) * 2 + torch.arange(3)
    for x in [[1, 2, 4]], np.array([[1, 2, 4]], np.int8):
        assert_near([nonlin.layer_norm(x, np.array([3]), 2, [0, 1, 2])], [true])
    assert nonlin.softmax(3) == 1 and nonlin.logsumexp(3.0, 0) == 3


def test_static_values_that_are_equal_but_differ():
    f = nonlin.activation(static="k")(lambda x, k: x * len(repr(k)))
    values = [1, True, 1.0, 0.0, -0.0, 0.0, 1, 1.0]
    assert [f(np.ones(()), k) for k in values] == [len(repr(k)) for k in values]
    with pytest.raises(TypeError, match="k is static"):
        f(1.0, {})
