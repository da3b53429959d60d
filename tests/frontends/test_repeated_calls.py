"""A repeated call takes a shortcut. It gives what a first call gives, and notices whatever has changed since."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from support.cases import CASES

import nonlin
from nonlin._definition.formula import RUNTIME
from nonlin._frontends.numpy import NumPyFrontend
from nonlin._frontends.torch import checks

CONVERSIONS = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def draws(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def same(a, b):
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, torch.Tensor):
        return a.stride() == b.stride() and same(a.detach().numpy(), b.detach().numpy())
    return (a.dtype, a.shape, a.strides, a.tobytes()) == (b.dtype, b.shape, b.strides, b.tobytes())


def through_a_shortcut(call, monkeypatch):
    """The second call, made without the checks that every other way starts with."""
    call()
    with monkeypatch.context() as patch:
        patch.setattr(checks, "tensors", None)
        patch.setattr(NumPyFrontend, "apply", None)
        return call()


CALLS = {
    "defaults": lambda x, g, w, out: nonlin.hardtanh(x, max_val=0.5),
    "option": lambda x, g, w, out: nonlin.gelu(x, "tanh", precision="high"),
    "two inputs": lambda x, g, w, out: nonlin.swiglu(up=g, gate=x),
    "one array twice": lambda x, g, w, out: nonlin.swiglu(x, x),
    "packed": lambda x, g, w, out: nonlin.glu(x, 0),
    "channelwise": lambda x, g, w, out: nonlin.prelu(x, w),
    "strided weight": lambda x, g, w, out: nonlin.prelu(x, g[0, :, 0]),
    "out": lambda x, g, w, out: nonlin.leaky_relu(x, 2, out=out) + 0,
    "grad": lambda x, g, w, out: nonlin.elu.grad(g, x, alpha=0.5),
    "grad into out": lambda x, g, w, out: nonlin.silu.grad(g, x, out=out) + 0,
    "one gradient as a tuple": lambda x, g, w, out: nonlin.silu.grad(g, x, wrt=("x",)),
    "sums": lambda x, g, w, out: nonlin.prelu.grad(g, x, w, wrt=("weight", "x")),
    "gradient of a number": lambda x, g, w, out: nonlin.swish.grad(g, x, wrt="beta"),
    "from the output": lambda x, g, w, out: nonlin.leaky_relu.grad_from_output(g, x, 0.25),
    "derivative": lambda x, g, w, out: nonlin.mish.derivative(x, order=2),
}


@CONVERSIONS
@pytest.mark.parametrize("length", [5, 20_000])
@pytest.mark.parametrize("name", CALLS)
def test_a_shortcut_gives_what_the_long_way_does(name, length, convert, monkeypatch):
    shape = (2, 3, length)
    args = [*map(convert, draws(shape, shape, 3, shape, seed=1))]
    expected = CALLS[name](*args)
    assert same(through_a_shortcut(lambda: CALLS[name](*args), monkeypatch), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_autograd_takes_shortcuts_both_ways(case, monkeypatch):
    x, g = map(torch.from_numpy, draws((4, 6), (4, 6)))
    x.requires_grad_()

    def step():
        y = case.function(x, **case.parameters)
        return y, *torch.autograd.grad(y, x, g[:, : y.shape[1]])

    expected = step()
    assert same(through_a_shortcut(step, monkeypatch), expected)


@pytest.mark.parametrize("learned", [(True, True), (True, False), (False, True)])
def test_a_channelwise_weight_to_second_order(learned):
    x, w = (torch.from_numpy(each).double() for each in draws((2, 3, 4), 3))
    args = x.requires_grad_(learned[0]), w.requires_grad_(learned[1])
    assert torch.autograd.gradcheck(nonlin.prelu, args)
    assert torch.autograd.gradgradcheck(nonlin.prelu, args)


@CONVERSIONS
def test_an_out_that_has_come_to_overlap(convert):
    (memory,) = map(convert, draws(64))
    for _ in range(3):
        nonlin.silu(memory[:16], out=memory[32:48]), nonlin.silu(memory[:16], out=memory[:16])
    before = memory + 0
    with pytest.raises(ValueError, match="overlaps x"):
        nonlin.silu(memory[:16], out=memory[1:17])
    assert same(memory, before)


@CONVERSIONS
def test_a_number_that_has_become_invalid(convert):
    x, g = map(convert, draws(8, 8))
    for _ in range(3):
        nonlin.leaky_relu.grad_from_output(g, x, 0.5), nonlin.softshrink(x, 1, out=g), nonlin.elu(x, 1)
    with pytest.raises(ValueError, match="only when"):
        nonlin.leaky_relu.grad_from_output(g, x, -0.5)
    with pytest.raises(ValueError, match="lambd"):
        nonlin.softshrink(x, -1, out=g)
    with pytest.raises(OverflowError):
        nonlin.elu(x, 10**400)


def test_an_array_that_has_become_read_only():
    x, out = draws(8, 8)
    calls = [lambda: nonlin.silu(x, out=out), lambda: nonlin.silu(out, inplace=True)]
    for call in calls * 3:
        call()
    out.flags.writeable = False
    for call in calls:
        with pytest.raises(ValueError, match="read-only"):
            call()


def test_every_write_bumps_the_version_and_none_is_made_while_autograd_records():
    x, out = torch.ones(8, requires_grad=True), torch.zeros(8)
    with torch.no_grad():
        for _ in range(4):
            nonlin.silu(x, out=out), nonlin.silu.grad(x, x, out=out), nonlin.silu(out, inplace=True)
    assert out._version == 12
    with pytest.raises(ValueError, match="while autograd records"):
        nonlin.silu(x, out=out)


def test_a_gradient_is_recorded_once_grad_mode_is_on():
    x, g = torch.ones(8, requires_grad=True), torch.ones(8)
    for enabled in [False, False, False, True, True, True, False]:
        with torch.set_grad_enabled(enabled):
            assert nonlin.silu.grad(g, x).requires_grad is nonlin.silu(x).requires_grad is enabled


def test_tensors_without_strides_never_reach_the_check():
    """It would end the process."""
    x = torch.ones(2, 2)
    for _ in range(3):
        nonlin.swiglu(x, x)
    with warnings.catch_warnings(action="ignore"):
        nested, others = torch.nested.nested_tensor([x[0], x[1]]), [x.to_sparse(), x.to_sparse_csr()]
        if torch.backends.mkldnn.is_available():
            others.append(x.to_mkldnn())
        assert nonlin.swiglu(nested, nested).is_nested
    for other in others:
        with pytest.raises(TypeError, match="dense"):
            nonlin.swiglu(x, other)


def test_a_shortcut_keeps_its_plan_alive():
    f = nonlin.activation(lambda x: x + 1)
    (x,) = draws(8)
    for _ in range(3):
        f(x)
    plans = f._formula.variant((RUNTIME,)).op.plans
    (plan,) = (weakref.ref(each[0].memory[0]) for each in plans.values())
    plans.clear()
    gc.collect()
    assert plan() is not None
    assert same(f(x), x + 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tracer_sees_no_difference():
    """It compares the graphs of two calls, down to the names of their values."""
    f, x = nonlin.activation(lambda x: x * x), torch.ones(3)
    assert same(torch.jit.trace(lambda x: f(x + 1), x)(x), 4 * x)


@CONVERSIONS
def test_a_number_is_no_out(convert):
    with pytest.raises(TypeError, match="out must be a"):
        nonlin.silu(convert(np.ones(3)), out=3.0)
