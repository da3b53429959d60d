"""Nodes, their gradients, and how an executor plans them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support.cases import CASES

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin._backends.cpu import jit
from nonlin._kernels import fusion
from nonlin.graph import _rules

RNG = np.random.default_rng(0)
X, ROW = RNG.normal(size=(4, 3)), RNG.uniform(0.5, 2, 3)
x, w = graph.placeholder("x"), graph.placeholder("w")


def run(nodes, **feed):
    return graph.Executor(nodes).run(feed_dict=feed)


def close(actual, desired):
    assert actual.shape == np.shape(desired)
    np.testing.assert_allclose(actual, desired, rtol=1e-12, atol=1e-14)


@pytest.fixture
def rules():
    saved = dict(_rules.RULES)
    yield
    _rules.RULES.clear()
    _rules.RULES.update(saved)


def test_arithmetic_is_numpys():
    formulas = [
        lambda x, w: (x + w) * (2 - x) / w - 1 / w,
        lambda x, w: -(abs(x) ** w) + 2**x + x**3,
        lambda x, w: x % w + x // w + 5 % w,
        lambda x, w: ROW * x + np.float32(2) * x - [1, 2, 3],
        lambda x, w: ((x > 0) & (w <= 1.5) | ~(x >= -1) | (ROW.copy() < x)) * w,
        lambda x, w: (x == X[0, 0]) * 1.0 + (x != w),
    ]
    for got, formula in zip(run([each(x, w) for each in formulas], x=X, w=ROW), formulas, strict=True):
        close(got, formula(X, ROW))


def test_math_takes_nodes_in_any_position():
    y = m.where(x > 0, m.exp(-x, times=w), m.clip(x, low=-0.5)) + m.maximum(1, w)
    close(run(y, x=X, w=ROW), np.where(X > 0, np.exp(-X) * ROW, np.maximum(X, -0.5)) + np.maximum(1, ROW))


def test_conditions_go_in_and_come_out_as_booleans():
    positive, picked = run([x > 0, m.where(w, x, 0)], x=X.astype(np.float32), w=X > 1)
    np.testing.assert_array_equal(positive, X > 0, strict=True)
    np.testing.assert_array_equal(picked, np.where(X > 1, X, 0).astype(np.float32), strict=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_activation_and_its_gradient(case):
    data = np.linspace(-7, 7, 24, dtype=np.float32).reshape(2, 3, 4)
    y = case.function(x, **case.parameters)
    value, dx = run([y, *graph.gradients(y, [x])], x=data)
    np.testing.assert_array_equal(value, case.function(data, **case.parameters), strict=True)
    np.testing.assert_array_equal(dx, case.function.grad(np.ones_like(value), data, **case.parameters), strict=True)


def test_a_node_computes_infers_and_differentiates_by_itself():
    y = nonlin.leaky_relu(x, 0.25)
    assert y.inputs == [x] and y.ctx is None and y.op_name == "leaky_relu"
    assert y.infer_shape([(4, 3)]) == (4, 3) and (x * w).infer_shape([(4, 1), (3,)]) == (4, 3)
    out = np.empty_like(X)
    y.compute([X], out)
    close(out, np.where(X > 0, X, X / 4))
    (dx,) = y.gradient(w)
    dx.compute([X, 2 * X], out, None)
    close(out, np.where(X > 0, 2 * X, X / 2))
    (x * x).compute([X, ROW], out)
    close(out, X * ROW)


def test_gradients_are_summed_back_and_can_be_taken_again():
    y = m.sin(w * x) * x
    dx, dw = graph.gradients(y, [x, w])
    dwx, dww = graph.gradients(dw, [x, w])
    (dwww,) = graph.gradients(dww, [w])
    s, c = np.sin(ROW * X), np.cos(ROW * X)
    expected = s + ROW * X * c, (X**2 * c).sum(0), 2 * X * c - ROW * X**2 * s, -(X**3 * s).sum(0), -(X**4 * c).sum(0)
    for got, true in zip(run([dx, dw, dwx, dww, dwww], x=X, w=ROW), expected, strict=True):
        close(got, true)


def test_gradients_of_inner_unrelated_and_merely_broadcast_nodes():
    inner, other = 2 * x, graph.variable("other", np.ones(5))
    got = run(graph.gradients(inner * inner + w, [inner, other, w]), x=X, w=ROW)
    for each, true in zip(got, (4 * X, np.zeros(5), np.full(3, 4.0)), strict=True):
        close(each, true)


def test_a_branch_that_is_not_taken_leaks_no_nan_at_any_order():
    y = m.where(x > 0, m.sqrt(x) * m.log(x), x**3)
    (first,) = graph.gradients(y, [x])
    (second,) = graph.gradients(first, [x])
    got = run([first, second], x=np.array([-2.0, 0, 1]))
    close(got[0], [12, 0, 1])
    close(got[1], [-12, 0, 0])


def test_a_zero_gradient_still_has_a_derivative():
    (dx,) = graph.gradients(m.exp(x), [x], output_grad=w)
    close(run(graph.gradients(dx, [w]), x=X, w=np.zeros_like(X))[0], np.exp(X))


def test_a_leaky_relu_written_out_is_one_pass_with_its_gradient():
    y = m.maximum(x, 0.2 * x)
    (dx,) = graph.gradients(y, [x])
    for nodes in ([y], [dx], [y, dx]):
        executor = graph.Executor(nodes)
        results = executor.run(feed_dict={x: X})
        assert executor.plan == (tuple(nodes),)
    close(results[0], np.maximum(X, 0.2 * X))
    close(results[1], np.where(X > 0, 1, 0.2))


def test_a_broadcast_parameter_is_computed_once_and_its_gradient_in_the_same_pass():
    scale = m.exp(w)
    executor = graph.Executor(graph.gradients(nonlin.silu(scale * x) + 1, [x, scale]))
    executor.run({x: X, w: ROW})
    assert [len(stored) for stored in executor.plan] == [1, 2]


def test_the_plan_lasts_until_a_shape_changes_and_kernels_outlast_it(monkeypatch):
    executor = graph.Executor([nonlin.swish(x, 1.5) * 3])
    (first,) = executor.run({x: X})
    plan = executor.plan
    monkeypatch.setattr(jit, "Code", None)
    (second,) = executor.run({x: -X})
    assert executor.plan is plan and not np.shares_memory(first, second)
    assert executor.run({x: ROW})[0].shape == (3,) and executor.plan is not plan
    close(run(nonlin.swish(w, 2.5) * 3, w=X), 3 * X / (1 + np.exp(-2.5 * X)))


def test_a_graph_may_be_deeper_and_wider_than_a_kernel(monkeypatch):
    monkeypatch.setattr(fusion, "MAX_OPERATIONS", 50)
    monkeypatch.setattr(fusion, "_MAX_OPERANDS", 9)
    y, terms = x, [graph.constant(np.full(3, float(k))) for k in range(30)]
    for _ in range(1200):
        y = y + w
    executor = graph.Executor([y, sum(terms)])
    deep, wide = executor.run({x: ROW, w: np.ones(3)})
    close(deep, ROW + 1200)
    close(wide, np.full(3, 29 * 15.0))
    assert 24 <= len(executor.plan) <= 30


def test_a_graph_that_has_run_can_be_copied_and_joined_to_its_original():
    weight = graph.variable("weight", ROW)
    executor = graph.Executor(nonlin.softplus(weight) * m.sqrt(4))
    expected = executor.run()
    twin, other = pickle.loads(pickle.dumps((executor, weight)))
    close(twin.run(), expected)
    other.value = -ROW
    close(run(executor.nodes[0] - twin.nodes[0]), 2 * ROW)


def test_an_executor_that_release_0_1_0_pickled_still_runs():
    """It has y = scaled_softplus(prelu(x, w), 2)·where(x > 0, 1, 3) + rrelu(|x|), and the gradients of x and w."""
    executor = pickle.loads((Path(__file__).parent / "stored" / "0.1.0.pickle").read_bytes())
    data, weight = np.linspace(-2, 2, 12).reshape(2, 3, 2), np.array([[0.1], [0.2], [0.3]])
    slope, gain = np.where(data > 0, 1, weight), np.where(data > 0, 1, 3)
    inner = nonlin.scaled_softplus.grad(gain * 1.0, slope * data, 2.0)
    y, dx, dw = executor.run({"x": data})
    close(y, nonlin.scaled_softplus(slope * data, 2.0) * gain + abs(data))
    close(dx, inner * slope + np.sign(data))
    close(dw, (inner * np.minimum(data, 0)).sum((0, 2)))
    close(run(graph.gradients(2 * executor.nodes[0], executor._sources[:1]), x=data)[0], 2 * dx)


def test_a_pickled_node_keeps_its_precision():
    data, node = np.linspace(-9, 9, 99, dtype=np.float32), nonlin.gelu(x, precision="fast")
    np.testing.assert_array_equal(run(pickle.loads(pickle.dumps(node)), x=data), nonlin.gelu(data, precision="fast"))
    op = node._op
    old = type(op).__new__(type(op))
    old.__setstate__({name: each for name, each in vars(op).items() if name != "precision"} | {"high": True})
    assert old.precision == "high"  # from the flag that release 0.1.0 wrote


def test_dtypes():
    half, single = X.astype(np.float16), X.astype(np.float32)
    assert run(x * w, x=half, w=single).dtype == np.float32
    assert run(graph.constant(2.0) * x, x=single).dtype == np.float32
    assert run(nonlin.swish(x, w), x=half, w=single).dtype == np.float16
    assert [each.dtype for each in run(graph.gradients(x * w, [x, w]), x=half, w=ROW)] == [np.float16, np.float64]
    np.testing.assert_array_equal(run(nonlin.relu(x), x=np.array([-1, 2])), np.array([0, 2]), strict=True)
    np.testing.assert_array_equal(run(nonlin.relu(x) / 4, x=np.array([-1, 2])), np.array([0, 0.5]), strict=True)
    assert run(x + 1, x=np.empty((0, 3))).shape == (0, 3) and run(x + 1, x=2) == 3


def test_variables_keep_their_value_until_it_is_assigned_or_fed():
    weight = graph.variable("weight", ROW)
    executor = graph.Executor(weight * x)
    close(executor.run({x: X}), ROW * X)
    weight.value = 2.0
    close(executor.run({x: X}), 2 * X)
    close(executor.run({x: X, weight: X}), X * X)


def test_a_per_channel_parameter_runs_along_axis_1():
    data = RNG.normal(size=(2, 3, 3))
    y = nonlin.prelu(x, w)
    direct = [nonlin.prelu.grad(graph.ones_like(y), x, weight, wrt="weight") for weight in (w, ROW)]
    value, constant, *slopes = run([y, nonlin.prelu(x, ROW), *graph.gradients(y, [w]), *direct], x=data, w=ROW)
    close(value, np.where(data > 0, data, ROW[:, None] * data))
    close(constant, value)
    for slope in slopes:
        close(slope, np.minimum(data, 0).sum((0, 2)))


def test_a_weight_that_would_run_along_two_axes_is_refused_when_the_graph_is_planned():
    f, data = nonlin.activation(lambda x, w: nonlin.prelu(x, w) + w), np.linspace(-2, 2, 18).reshape(2, 3, 3)
    y = f(x, w)
    for node in (y, *graph.gradients(y, [w]), f.grad(x, x, w, wrt="w")):
        with pytest.raises(ValueError, match="w is 1-D, and would run along axis 1"):
            run(node, x=data, w=ROW)
    for values, weight in ((data[0], ROW), (data, ROW[:, None]), (data, ROW[:1])):
        close(run(y, x=values, w=weight), np.where(values > 0, values, weight * values) + weight)


def test_axis_1_is_that_of_the_call_inside_a_formula():
    f, data = nonlin.activation(lambda row, x, w: nonlin.prelu(row + x, w)), np.linspace(-4, 2, 18).reshape(2, 3, 3)
    y, inner = f(graph.constant(ROW), x, w), ROW + data
    value, dw = run([y, *graph.gradients(y, [w])], x=data, w=ROW)
    close(value, np.where(inner > 0, inner, ROW[:, None] * inner))
    close(dw, np.minimum(inner, 0).sum((0, 2)))


def test_random_slopes_are_drawn_in_each_run_and_shared_with_the_gradient():
    y = nonlin.rrelu(x, 0.1, 0.3, training=True)
    executor = graph.Executor([y, *graph.gradients(y, [x])])
    (value, slope), (again, _) = (executor.run({x: -np.ones(50)}) for _ in range(2))
    close(slope, -value)
    assert 0.1 <= slope.min() < slope.max() <= 0.3 and not np.array_equal(value, again)


def test_errors_name_the_node():
    y = x + w
    with pytest.raises(ValueError, match="w: feed_dict has no value"):
        run(y, x=X)
    with pytest.raises(ValueError, match=rf"{y.name} cannot take x of shape \(4, 3\) and w of shape \(4,\)"):
        run(nonlin.relu(y), x=X, w=np.ones(4))
    with pytest.raises(ValueError, match=r"relu_grad_\d+ cannot take .* output's shape"):
        run(nonlin.relu.grad(w, x), x=X, w=ROW)
    with pytest.raises(ValueError, match=y.name):
        graph.Executor(y).run({y: X})
    with pytest.raises(ValueError, match=f"{y.name}: out must have shape"):
        y.compute([X, X], np.empty(3))
    with pytest.raises(TypeError, match="x: the value must have dtype"):
        run(x + 1, x=X.astype(complex))


def test_parameters_are_checked_inside_a_fused_pass():
    with pytest.raises(ValueError, match="alpha must be positive"):
        nonlin.scaled_softplus(x, -1.0)
    with pytest.raises(ValueError, match="in scaled_softplus, alpha must be positive, got alpha="):
        run(2 * nonlin.scaled_softplus(x, -w), x=X, w=ROW)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [(np.exp, r"write m\.exp"), (lambda node: 1 if node > 0 else 0, "m.where"), (lambda node: node + "1", "got str")],
)
def test_mistakes_get_advice(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake(x)


def test_rules_are_looked_up_and_registered_by_name(rules):
    y = nonlin.relu(x)
    close(run(graph.lookup_gradient("relu")(y, w), x=X, w=X)[0], np.maximum(X, 0))
    with pytest.raises(KeyError, match="nothing"):
        graph.lookup_gradient("nothing")
    with pytest.raises(ValueError, match="already has a rule"):
        graph.register_gradient("relu", lambda node, g: [g])

    @graph.register_gradient("mul", replace=True)
    def first_only(node, g):
        return [3 * g, None]

    assert graph.lookup_gradient("mul") is first_only
    dw, dx = run(graph.gradients(w * x, [w, x]), x=X, w=ROW)
    close(dw, np.full(3, 12.0))
    close(dx, np.zeros_like(X))


def test_a_node_of_the_users_own_runs_between_fused_passes():
    class Flip(graph.Node):
        def compute(self, input_vals, output_val, stream_handle=None):
            output_val[...] = input_vals[0][::-1]

        def gradient(self, output_grad):
            return [Flip([output_grad])]

        def infer_shape(self, input_shapes):
            return input_shapes[0]

    y = Flip([x * x]) * x
    value, dx = run([y, *graph.gradients(y, [x])], x=X)
    close(value, X[::-1] ** 2 * X)
    close(dx, X[::-1] ** 2 + 2 * X * X[::-1])


def test_every_result_is_a_new_array():
    x, v = graph.placeholder("x"), graph.variable("v", ROW)
    y = x * v
    arrays = [X, ROW, *graph.Executor([x, v, y, y]).run({x: X})]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])
    np.testing.assert_array_equal(arrays[2], X)
    np.testing.assert_array_equal(arrays[4], arrays[5])
