"""Formulas unlike the catalog's, and the mistakes that people make in them."""

import functools
import math
from importlib import import_module

import numpy as np
import pytest
from support.cases import DTYPES

import nonlin
from nonlin import activation, graph
from nonlin import math as m
from nonlin._backends.cpu import jit
from nonlin._ir.tracing import MAX_OPERATIONS

X = np.linspace(-3, 3, 12).reshape(2, 3, 2)
ONES = np.ones_like(X)


def close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=1e-13, atol=1e-15, strict=True)


def scaled_by(k):
    return activation(lambda x: k * x)


@pytest.mark.parametrize(
    ("formula", "value", "slope"),
    [
        (lambda x: 2, 2 * ONES, 0 * ONES),
        (lambda x: np.float32(0.5), ONES / 2, 0 * ONES),
        (lambda x: x, X, ONES),
        (lambda x: x > 0, (X > 0) * 1.0, 0 * ONES),
        (lambda x: (x > 0) * x - ((x < -1) | (x > 2)), np.maximum(X, 0) - ((X < -1) | (X > 2)), (X > 0) * 1.0),
        (lambda x: np.sqrt(2) * x + np.int64(1) - (np.float32(0) < x), 2**0.5 * X + 1 - (X > 0), 2**0.5 * ONES),
        (lambda x: x % 2 + x // 0.7, X % 2 + X // 0.7, ONES),
        (lambda x: sum(x**k / math.factorial(k) for k in range(4)), 1 + X + X**2 / 2 + X**3 / 6, 1 + X + X**2 / 2),
        (lambda x: x * nonlin.softplus(0.0) + m.exp(1), X * math.log(2) + math.e, math.log(2) * ONES),
        (lambda x: nonlin.leaky_relu(-1.0, x), -X, -ONES),
        (lambda x, unused=3.0: -x, -X, -ONES),
        (lambda x, *, n=3: x**n, X**3, 3 * X**2),
        (lambda x, gain=2: x * (1 if gain in ("auto", None) else gain), 2 * X, 2 * ONES),
        (lambda x: scaled_by(2)(x) + scaled_by(3)(x), 5 * X, 5 * ONES),
        (functools.partial(lambda x, k: k * x, k=4), 4 * X, 4 * ONES),
        (lambda x: m.surrogate(m.round(x), x), np.round(X), ONES),
        (lambda x: m.surrogate(x > 0, m.tanh(x)), (X > 0) * 1.0, np.cosh(X) ** -2),
        (lambda x: x * m.stop_gradient(x), X * X, X),
    ],
)
def test_value_and_gradient(formula, value, slope):
    f = activation(formula)
    close(f(X), value)
    close(f.grad(ONES, X), slope)


def test_a_slope_at_a_kink():
    f = activation(lambda x: m.with_derivative(m.abs(x), {x: m.where(x < 0, -1, m.where(x == 0, 0.25, 1))}))
    close(f.derivative(np.array([-1.0, 0, 1])), np.array([-1, 0.25, 1]))


def test_a_declared_slope_leaves_mixed_derivatives_right():
    f = activation(lambda x, k: m.with_derivative(m.sin(k * x), {x: k * m.cos(k * x)}))
    x, k = graph.placeholder("x"), graph.placeholder("k")
    for first, second in ((x, k), (k, x)):
        (mixed,) = graph.gradients(graph.gradients(f(x, k), [first])[0], [second])
        close(graph.Executor(mixed).run({x: X, k: 2 * ONES}), np.cos(2 * X) - 2 * X * np.sin(2 * X))


def test_several_inputs_and_a_per_channel_parameter():
    @activation(inputs=3, channelwise="w")
    def blend(a, b, c, w, unused=0.0):
        return m.sin(a * w) * b + c

    w, c = np.array([1.0, 2, 3]), X[0, 0]
    u = X * w[:, None]
    close(blend(X, 2 * X, c, w), np.sin(u) * 2 * X + c)
    da, db, dc = blend.grad(ONES, X, 2 * X, c, w)
    dw, nothing = blend.grad(ONES, X, 2 * X, c, w, np.zeros(2), wrt=("w", "unused"))
    expected = 2 * u * np.cos(u), np.sin(u), np.full(2, 6.0), (2 * X * X * np.cos(u)).sum((0, 2)), np.zeros(2)
    for got, true in zip((da, db, dc, dw, nothing), expected, strict=True):
        close(got, true)
    close(blend.derivative(X, 1.0, c, 2.0, order=5, wrt="a"), 32 * np.cos(2 * X))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_formula_that_calls_an_activation_has_its_bits(dtype):
    x = X.astype(dtype)
    np.testing.assert_array_equal(activation(lambda x: -nonlin.mish(-x))(x), -nonlin.mish(-x), strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tanh_beside_its_slope_keeps_its_tails(dtype):
    x = np.array([-6e4, -100, -20, -1e-3, 0.5, 20, 100, 6e4]).astype(dtype)
    slope = activation(lambda x: x * (1 + m.tanh(x))).grad(np.ones_like(x), x)
    exact = np.clip(x.astype(float), -300, 300)
    true = 1 + np.tanh(exact) + exact / np.cosh(exact) ** 2
    np.testing.assert_allclose(slope.astype(float), true, rtol=2.0 ** (-7 if dtype.itemsize == 2 else -21), atol=1e-7)


def test_calls_are_inlined_into_one_kernel(monkeypatch):
    inner = activation(lambda x, k: nonlin.gelu(k * x, "tanh"))
    outer, compiled, code = activation(lambda x: nonlin.relu6(inner(x, 2) + inner(-x, x))), [], jit.Code
    monkeypatch.setattr(jit, "Code", lambda text: compiled.append(text) or code(text))
    result = outer(X)
    assert sum("@kernel" in text or '@"kernel"' in text for text in compiled) == 1
    close(result, nonlin.relu6(inner(X, 2) + inner(-X, X)))


def test_autograd_reaches_every_argument_to_the_second_order():
    torch = import_module("torch")
    f = activation(lambda x, beta: x * m.erf(m.softplus(beta * x)) + m.atan(m.log1p(x * x)) ** beta)
    args = torch.tensor(X, requires_grad=True), torch.tensor([0.7, 1.3], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(f, args) and torch.autograd.gradgradcheck(f, args)


def test_each_definition_of_a_name_keeps_its_own_kernels():
    versions = []
    for k in range(3):
        cell = {"activation": activation}
        exec(f"@activation\ndef f(x):\n    return x + {k}", cell)
        versions.append(cell["f"])
        assert [each(0.0) for each in versions] == list(range(k + 1))


def branching(x):
    if x > 0:
        return x
    return 0


def assigning(x):
    x[x < 0] = 0
    return x


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (branching, r"m\.where"),
        (lambda x: max(x, 0), r"m\.maximum"),
        (lambda x: m.where(0 < x < 1, x, 0), "&"),
        (lambda x: m.where(x > 0 & x < 1, x, 0), r"\(x > 0\) & \(x < 1\)"),
        (lambda x: np.median(x), "the reductions of PyTorch and NumPy"),
        (lambda x: np.asarray(x), "cannot be made an array"),
        (lambda x: math.exp(x), r"m\.exp"),
        (lambda x: x.cumsum(0), r"no \.cumsum: write it with operators"),
        (lambda x: x / len(x.shape), "write the axes out"),
        (assigning, "is no array"),
        (lambda x: x * X, "make it an argument"),
        (lambda x: X * x, "make it an argument"),
        (lambda x: nonlin.prelu(x, [1, 2, 3]), "make it an argument"),
        (lambda x: X, "make it an argument"),
        (lambda x, n=2: sum(x for _ in range(n)), "enclosing function"),
        (lambda x: None, "returns an expression or a tuple of them, got NoneType"),
        (lambda x: (x, (x, x)), "or a tuple of them, got tuple"),
        (lambda x: (), "or a tuple of them, got tuple"),
        (lambda x: x[..., ::2], "slice an array before the call"),
        (lambda x: x[x > 0], r"m\.where"),
        (lambda x: x[0][0], "only once"),
        (lambda x: x[0] * x, "x is indexed, so it cannot be used as a whole"),
    ],
)
def test_a_mistake_is_told_what_to_write(formula, advice):
    with pytest.raises(TypeError, match=f"^mine: .*{advice}"):
        activation(name="mine")(formula)(X)


def test_so_is_one_made_with_pytorch_or_jax():
    torch, jnp = import_module("torch"), import_module("jax.numpy")
    weight = torch.nn.Parameter(torch.tensor(1.0))
    for formula, advice in [
        (lambda x: torch.cumsum(x, 0), "PyTorch's cumsum .* write it with operators"),
        (lambda x: weight * x, "make it an argument"),
        (lambda x: x * weight, "make it an argument"),
        (lambda x: jnp.tanh(x), r"nonlin\.math"),
    ]:
        with pytest.raises(TypeError, match=advice):
            activation(formula)(X)


def test_mistakes_around_a_formula():
    @activation
    def again(x):
        return 2 * again(x)

    with pytest.raises(TypeError, match=r"^again: a formula cannot call itself"):
        again(X)
    with pytest.raises(TypeError, match=r"under @nonlin\.activation"):
        m.exp(X)
    with pytest.raises(TypeError, match="options as keywords"):
        activation(2)
    with pytest.raises(ZeroDivisionError):
        activation(lambda x: x * (1 / 0))(X)


def test_an_inner_definition_may_use_the_outer_ones_argument():
    np.testing.assert_array_equal(activation(lambda x, k: activation(lambda y: k * y)(x))(X, 2.0), 2 * X)


def test_the_size_limit():
    steps = []

    def chain(length):
        def formula(x):
            for k in range(length):
                steps.append(k)
                x = x + 1
            return x

        return activation(formula)._formula

    assert chain(MAX_OPERATIONS).variant(chain(0).usual_selectors()).op.used == {0}
    for length in (MAX_OPERATIONS + 1, 10**12):
        with pytest.raises(TypeError, match="at most 1,000 operations"):
            chain(length).variant(chain(0).usual_selectors())
    assert len(steps) < 50 * MAX_OPERATIONS
