"""Textbook forms in PyTorch's and NumPy's calls: what they become, how accurate that is, and what stays as written."""

import itertools
import math
from functools import reduce
from operator import mul

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from support.operations import using
from support.references import mp
from support.ulp import same_bits, ulp_errors

import nonlin
from nonlin import activation
from nonlin import math as m
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import variable
from nonlin._ir.tracing import Trace, tracing
from nonlin._ir.walk import topological
from nonlin._numerics import precision
from nonlin._numerics.lower import lower
from nonlin._operations.stable import stabilized

X, Y = variable("x"), variable("y")
C = math.sqrt(2 / math.pi)


def written_and_rewritten(f, *args):
    with tracing(trace := Trace()):
        written = f(*args)
    return written, *stabilized([written], trace.translated)


def tanh_gelu(x):
    return nonlin.gelu(x, "tanh")


SPELLINGS = {
    nonlin.silu: [
        lambda x: x * torch.sigmoid(x),
        lambda x: x.sigmoid().mul(x),
        lambda x: x * scipy.special.expit(x),
        lambda x: x / (1 + np.exp(-x)),
        lambda x: x * (1 / (torch.exp(-x) + 1)),
        lambda x: x * (1 + x.neg().exp()).reciprocal(),
        lambda x: x * x.exp() / (1 + x.exp()),
        lambda x: 0.5 * x * (1 + torch.tanh(x / 2)),
    ],
    nonlin.quick_gelu: [lambda x: x * torch.sigmoid(1.702 * x), lambda x: x / (1 + torch.exp(-1.702 * x))],
    nonlin.sigmoid: [lambda x: 1 / (1 + torch.exp(-x)), lambda x: np.exp(x) / (np.exp(x) + 1)],
    nonlin.softplus: [lambda x: torch.log(1 + torch.exp(x)), lambda x: np.log1p(np.exp(x))],
    nonlin.logsigmoid: [lambda x: torch.sigmoid(x).log(), lambda x: np.log(1 / (1 + np.exp(-x)))],
    nonlin.mish: [
        lambda x: x * torch.tanh(F.softplus(x)),
        lambda x: torch.log(torch.exp(x) + 1).tanh() * x,
        lambda x: x * np.tanh(np.log1p(np.exp(x))),
        lambda x: x * np.tanh(np.logaddexp(0, x)),
    ],
    nonlin.gelu: [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: x * (0.5 * (torch.erf(x * 0.7071067811865476) + 1)),
        lambda x: x * (1 + scipy.special.erf(x / np.sqrt(2))) / 2,
        lambda x: x * (0.5 + 0.5 * torch.erf(x / x.new_tensor(2.0).sqrt())),
        lambda x: 0.5 * x + 0.5 * x * torch.erf(x * 2**-0.5),
        lambda x: x / 2 * torch.erfc(-x / math.sqrt(2)),
        lambda x: x * torch.special.ndtr(x),
    ],
    tanh_gelu: [
        lambda x: 0.5 * x * (1.0 + torch.tanh(C * (x + 0.044715 * torch.pow(x, 3.0)))),
        lambda x: x * 0.5 * (1.0 + torch.tanh(C * x * (1 + 0.044715 * x * x))),
        lambda x: (np.tanh((x**3 * 0.044715 + x) * C) + 1) * x / 2,
        lambda x: x * torch.sigmoid(2 * C * (x + 0.044715 * x**3)),
        lambda x: x / 2 - torch.tanh(-C * x - C * 0.044715 * x * x * x) * x / 2,
    ],
}
EACH = [pytest.param(f, each, id=f"{f.__name__}-{k}") for f in SPELLINGS for k, each in enumerate(SPELLINGS[f])]


@pytest.mark.parametrize(("f", "spelling"), EACH)
@pytest.mark.parametrize("x", [X, X + Y, X * Y, 3 * X, X / Y, m.sin(X)], ids=range(6))
def test_a_spelling_is_the_catalogs_function(f, spelling, x):
    assert written_and_rewritten(spelling, x)[1] is written_and_rewritten(f, x)[0]


def test_factors_come_in_any_order_and_grouping():
    steps = {nonlin.gelu: lambda x: 1 + torch.erf(x / math.sqrt(2)), nonlin.silu: lambda x: 2 * x.sigmoid()}
    groupings = [
        lambda *all: reduce(mul, all),
        lambda a, b, c, d: a * b * (c * d),
        lambda a, b, c, d: a * (b * (c * d)),
    ]
    for (f, step), grouping, order in itertools.product(steps.items(), groupings, itertools.permutations(range(4))):
        _, got = written_and_rewritten(lambda: grouping(*([0.5, X, Y, step(X)][k] for k in order)))  # noqa: B023
        gated, _ = written_and_rewritten(f, X)
        assert got is gated * Y or got is Y * gated, order


def test_a_formula_has_the_catalogs_bits_in_value_and_gradient():
    x = np.concatenate([np.linspace(-110, 110, 1001), [np.inf, -np.inf, np.nan]]).astype(np.float32)
    f = activation(lambda x: x * torch.sigmoid(x))
    assert same_bits(f(x), nonlin.silu(x)) and same_bits(f.grad(x[::-1], x), nonlin.silu.grad(x[::-1], x))


def logistic(u):
    return 1 / (1 + mp.exp(-u))


def cubic_gelu(k, c):
    return lambda x: x * logistic(2 * mp.mpf(k) * x * (1 + mp.mpf(c) * x * x))


@pytest.mark.parametrize(
    ("spelling", "exact", "reach", "ulp"),
    [
        (lambda x: x * torch.sigmoid(1.5 * x), lambda x: x * logistic(1.5 * x), 60, 8),
        (lambda x: x / (1 + torch.exp(0.03 * x)), lambda x: x * logistic(-0.03 * x), 2900, 8),
        (lambda x: torch.log(1 + torch.exp(x)), lambda x: mp.log1p(mp.exp(x)), 100, 8),
        (lambda x: x * (1 - torch.tanh(x)), lambda x: 2 * x * logistic(-2 * x), 42, 8),
        (lambda x: 3 / (1 + torch.exp(2 * x)), lambda x: 3 * logistic(-2 * x), 42, 8),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
         cubic_gelu(0.7978845608, 0.044715), 9.9, 8),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.001 * x**3))), cubic_gelu(0.8, 0.001), 29, 8),
        # The rounding of k·x is magnified x² times.
        (lambda x: x * 0.5 * (1 + torch.erf(x / 1.41421)), lambda x: x * mp.erfc(-x / 1.41421) / 2, 12.5, 200),
    ],
)  # fmt: skip
def test_the_tails_are_right_and_a_constant_keeps_its_value(spelling, exact, reach, ulp):
    f, x = activation(spelling), np.linspace(reach / 3, reach, 25, dtype=np.float32)
    x = np.concatenate([-x, x])
    with mp.workprec(300):
        values = [exact(mp.mpf(float(each))) for each in x]
        slopes = [mp.diff(exact, mp.mpf(float(each))) for each in x]
    assert ulp_errors(f(x), values).max() <= ulp and ulp_errors(f.derivative(x), slopes).max() <= ulp
    np.testing.assert_allclose(f(x.astype(float)), np.array(values, float), rtol=1e-13)
    ends = np.array([-np.inf, -3e38, 3e38, np.inf], np.float32)
    assert not np.isnan([f(ends), f.derivative(ends)]).any()


def gelu_cdf(x):
    return 0.5 * (1 + torch.tanh(C * (x + 0.044715 * x**3)))


AS_WRITTEN = [
    lambda x, y: m.log(1 + m.exp(x)) + torch.sin(x),
    lambda x, y: torch.mul(x, m.sigmoid(x)),
    lambda x, y: x * nonlin.sigmoid(x) + torch.sin(x),
    lambda x, y: x * m.tanh(F.softplus(x)),
    lambda x, y: x * torch.sigmoid(x).detach(),
    lambda x, y: x.detach() * torch.sigmoid(x),
    lambda x, y: x * torch.sigmoid(x.detach()),
    lambda x, y: x * m.surrogate(torch.sigmoid(x), x),
    lambda x, y: x * torch.sigmoid(x).half(),
    lambda x, y: torch.log(1 + torch.exp(x).detach()),
    lambda x, y: torch.sigmoid(x) * y + torch.sigmoid(y) * torch.tanh(x),
    lambda x, y: torch.sigmoid(x) / x,
    lambda x, y: (y * torch.erf(x) - y) * torch.sigmoid(y),
    lambda x, y: y * (1 + torch.tanh(x)) + x * gelu_cdf(x) + y * gelu_cdf(x),
    lambda x, y: torch.log(2 + torch.exp(x)) + torch.log(2 + 2 * torch.exp(y)),
    lambda x, y: x / (1 - torch.exp(-x)),
    lambda x, y: (torch.exp(x) - 1) / (torch.exp(x) + 1),
    lambda x, y: x * torch.tanh(F.softplus(x, threshold=2)) + y * torch.tanh(F.softplus(y, beta=2)),
    lambda x, y: x * torch.tanh(F.softplus(2 * x)),
    lambda x, y: x * (1 + torch.tanh(x)) * (1 - torch.tanh(x) ** 2),
    lambda x, y: nonlin.softsign(torch.exp(x)) + nonlin.xielu(torch.tanh(x), 1, 1) + nonlin.mish(torch.sigmoid(y)),
]


@pytest.mark.parametrize("f", AS_WRITTEN)
def test_what_stays_as_written(f):
    written, rewritten = written_and_rewritten(f, X, Y)
    assert rewritten is written


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x * torch.sigmoid(y * x),
        lambda x, y: x * torch.sigmoid(x) + y * torch.sigmoid(x),
        lambda x, y: x * torch.sigmoid(1.702 * x) * (y + 1),
        lambda x, y: y / (1 + torch.exp(-x)) / (1 + torch.exp(y)),
        lambda x, y: reduce(lambda h, k: h + h * torch.tanh(y + h * k), range(1, 12), x),
        lambda x, y: x * (1 + torch.tanh(y * x)),
        lambda x, y: x * (1 + torch.erf(y * x)),
    ],
)
def test_no_kernel_gets_markedly_longer(f):
    def cost(root):
        """The operations of the value and of the slope, for inputs that are not far out."""
        kernels = [lower([each], precision.FLOAT32) for each in (root, derivative(root, X))]
        return [len(topological(each, lambda e: e.args[2:] if e.op == "shortcut" else e.args)) for each in kernels]

    before, after = map(cost, written_and_rewritten(f, X, Y))
    assert after[0] <= 1.25 * before[0] and after[1] <= 1.25 * before[1], (before, after)


def random_formula(rng):
    """Mostly near misses of the stable forms: with any signs, constants and sharing."""
    program = [(rng.integers(13), *rng.integers(1, 5, 2), rng.choice([1, 1, 1, 0.5, 2, -1])) for _ in range(7)]

    def f(x, y):
        values = [y, x, y, x]
        for op, i, j, k in program:
            a, b, k = values[-i], values[-j], float(k)
            choices = [
                lambda a, b, k: a * b, lambda a, b, k: k * a * torch.sigmoid(b * k), lambda a, b, k: a.tanh() - k,
                lambda a, b, k: k - torch.erf(a), lambda a, b, k: a * (k + b.tanh()), lambda a, b, k: -a * k,
                lambda a, b, k: a / (abs(k) + torch.exp(-b)), lambda a, b, k: a * b.erf() - k * a,
                lambda a, b, k: torch.log(abs(k) + a.exp()), lambda a, b, k: (abs(k) * a.sigmoid()).log(),
                lambda a, b, k: a * F.softplus(b).tanh(), lambda a, b, k: a * b.exp() / (k + k * b.exp()),
                lambda a, b, k: a.erfc() * b.detach() / (2 + a * a),
            ]  # fmt: skip
            values.append(choices[op](a, b, k))
        return values[-1] + values[-2] * values[-3]

    return f


@pytest.mark.parametrize("count", [30, pytest.param(600, marks=pytest.mark.long)])
def test_rewriting_random_formulas_changes_only_rounding(count):
    rng = np.random.default_rng(0)
    args = [torch.tensor(each, requires_grad=True) for each in rng.uniform(-1.5, 1.5, (2, 8))]
    for _ in range(count):
        f = random_formula(rng)
        with using("portable"):
            results = activation(f)(*args), f(*args)
            got, expected = ((y, *torch.autograd.grad(y.sum(), args, materialize_grads=True)) for y in results)
        torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-10)
