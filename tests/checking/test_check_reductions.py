"""`nonlin.check` and `gradient_error` on formulas with reductions."""

import numpy as np
import pytest
import torch
from support.plain import FUNCTIONS

import nonlin
from nonlin import math as m
from nonlin._checking.array_reference import ArrayEvaluation
from nonlin._checking.shapes import Shaped

X = np.random.default_rng(0).normal(size=(2, 4, 3))


def polynorm(x, w=(0.3, 0.4, 0.5), b=0.1, eps=1e-6):
    return b + sum(w[k] * x ** (k + 1) * m.rsqrt(m.mean(x ** (2 * k + 2), -1) + eps) for k in range(3))


@nonlin.activation(static="groups", examples={"groups": 3})
def grouped(x, groups, w, b):
    return nonlin.silu(nonlin.group_norm(x, groups, w, b))


OWN = {
    "polynorm": polynorm,
    "grouped": grouped,
    "l2": lambda x, dim=0: x * m.rsqrt(m.sum(x * x, dim)),
    "largest": lambda x: x / m.amax(abs(x), (0, 2)),
    "held": lambda x: x * m.stop_gradient(m.rsqrt(m.mean(x * x, -1))),
    "masked": lambda x, mask: nonlin.log_softmax(m.where(mask, -m.inf, x)),
    "packed": lambda x: nonlin.rms_norm(nonlin.glu(x), 6),
    "residual": lambda x, r, w: (h := r + nonlin.dropout(x, 0.1), nonlin.layer_norm(h, (2, 4), w)),
    "evaluation": lambda x, mean, var, a: nonlin.prelu(nonlin.batch_norm(x, mean, var), a),
    "narrow": lambda x: nonlin.softmax(x, -1, "bfloat16"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", [*FUNCTIONS, *OWN])
def test_sound_formulas_pass(name):
    report = nonlin.check(OWN.get(name) or getattr(nonlin, name), order=2)
    assert report.ok, report
    assert len({each.dtype for each in report.errors if each.quantity.startswith("d²/dx²")}) == 4


def test_weights_and_running_statistics_are_measured():
    report = nonlin.check(nonlin.batch_norm, x=X, dtypes="float32")
    assert report.ok, report
    errors = {each.quantity: each.ulp for each in report.errors}
    assert all(0 < errors[name] < 4 for name in ("value", "d/dx", "d/dweight", "new running_mean", "new running_var"))


def test_the_reference_is_pytorchs_in_float64():
    shaped = Shaped(grouped._formula, {"x": X, "groups": 2})
    arrays = [X, *np.random.default_rng(1).normal(size=(2, 4))]
    x, w, b = leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    y = torch.nn.functional.silu(torch.nn.functional.group_norm(x, 2, w, b))
    (root,) = shaped.op.outputs
    exact = ArrayEvaluation([root], dict(zip(shaped.leaves, arrays, strict=True)), X.dtype)
    got = [exact.values[root], *exact.gradients([(root, X)], shaped.leaves)]
    for ours, theirs in zip(got, [y, *torch.autograd.grad(y, leaves, x.detach())], strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.detach().numpy(), rtol=1e-11, strict=True)


def one_pass(x):
    mean = m.mean(x, -1)
    return (x - mean) * m.rsqrt(m.mean(x * x, -1) - mean * mean + 1e-5)


def forgets_the_sum(x):
    scale = m.rsqrt(m.sum(x * x, -1))
    return m.with_derivative(x * scale, {x: scale})


def forgets_a_factor(x, k=1.0):
    return m.sum(m.with_derivative(m.tanh(k * x), {x: 1 - m.tanh(k * x) ** 2}), -1)


def wrong_from_output(x):
    y = x - m.mean(x, -1)
    return m.from_output(y, {x: 1})


@pytest.mark.parametrize(
    ("f", "order", "kinds", "quantity", "said"),
    [
        (one_pass, 0, {"cancellation", "nan"}, "value", "mean(x * x, dim=-1) - "),
        (lambda x: m.exp(x) / m.sum(m.exp(x), -1), 0, {"nan"}, "value", "exp(x) overflows"),
        (forgets_the_sum, 1, {"gradient"}, "d/dx", "another slope"),
        (forgets_a_factor, 1, {"gradient"}, "d/dx", "other parameters"),
        (wrong_from_output, 1, {"gradient"}, "d/dx from the output", "m.from_output"),
    ],
)
def test_faults_are_named(f, order, kinds, quantity, said):
    fault = nonlin.check(f, dtypes="float32" if order == 0 else "float64", order=order).faults[-1]
    assert fault.kind in kinds and fault.quantity == quantity and said in fault.detail


def test_a_domain_holds_the_data_and_a_static_argument_needs_a_value():
    def entropy(x, dim):
        return -m.sum(x * m.log(x), dim)

    assert not nonlin.check(entropy, dim=1, dtypes="float64", order=0)
    assert nonlin.check(entropy, dim=1, dtypes="float64", order=0, domain=(0, 1))
    with pytest.raises(TypeError, match="needs a value for dim"):
        nonlin.check(entropy)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_gradient_error(array):
    x, w, mean, variance = map(array, (X, X[0, :, 0], np.zeros(4), np.ones(4)))
    assert nonlin.gradient_error(nonlin.batch_norm, x, mean, variance, w, None, True) < 1e-5
    assert not mean.any() and (variance == 1).all()
    assert nonlin.gradient_error(nonlin.softmax, x, (0, 2)) < 1e-5
    assert nonlin.gradient_error(lambda x, dim: nonlin.logsumexp(x, dim), x, 1) < 1e-5
    assert nonlin.gradient_error(nonlin.activation(forgets_the_sum), x) > 0.1


def test_gradient_error_drops_the_same_elements_each_time():
    assert nonlin.gradient_error(nonlin.dropout, torch.tensor(X), 0.5) < 1e-3
