"""A call is checked once, and what that leaves serves every call like it, under the function's own name."""

import gc
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support.internals import op_of
from support.torch_cases import inputs, value_and_gradients
from torch.testing import assert_close

import nonlin
import nonlin.torch
from nonlin._frontends import plans
from nonlin._frontends.torch import checks, devices, private


@pytest.fixture
def checked(monkeypatch):
    """The names of the ops that have been checked in full."""
    names, check = [], checks.tensors
    monkeypatch.setattr(checks, "tensors", lambda op, *others: names.append(op.name) or check(op, *others))
    return names


def twice(f, x, p):
    (slope,) = torch.autograd.grad(f(x, p).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


def recomputed(x, p):
    with nonlin.torch.recompute():
        return nonlin.prelu(x, p).sin()


STEPS = {
    "saved input": lambda x, p: nonlin.snake(x, p).sum().backward(),
    "mask": lambda x, p: nonlin.leaky_relu(x, 0.2).sum().backward(),
    "in place": lambda x, p: nonlin.relu(x * p, inplace=True).sum().backward(),
    "in place with a copy": lambda x, p: nonlin.silu(x * p, inplace=True).sum().backward(),
    "in place in a view": lambda x, p: nonlin.relu6((x * p)[1:], inplace=True).sum().backward(),
    "an array to check": lambda x, p: nonlin.scaled_softplus(x, p).sum().backward(),
    "second order": lambda x, p: twice(nonlin.snake, x, p),
    "second order of a mask": lambda x, p: twice(lambda x, p: nonlin.relu6(x), x, p),
    "a recorded gradient": lambda x, p: nonlin.silu.grad(x, x).sum().backward(),
    "recomputed": lambda x, p: recomputed(x, p).sum().backward(),
    "no elements": lambda x, p: nonlin.snake(x[:0], p).sum().backward(),
}


@pytest.mark.parametrize("place", ["torch", "interpreter", "cuda"], indirect=True)
@pytest.mark.parametrize("name", STEPS)
def test_the_second_step_checks_nothing(name, place, checked):
    x, p = (each.to(place.device).requires_grad_() for each in inputs(7))
    STEPS[name](x, p)
    first, gradient = len(checked), x.grad
    x.grad = None
    STEPS[name](x, p)
    assert len(checked) == first
    assert_close(x.grad, gradient, rtol=0, atol=0)


def test_thousands_of_lengths_stay_prepared(checked):
    f, x = nonlin.activation(nonlin.leaky_relu), torch.randn(3001)
    for expected in (2 * 3000, 0):
        checked.clear()
        for length in range(1, 3001):
            part = x[:length].requires_grad_()
            torch.autograd.grad(f(part), part, part)
        assert len(checked) == expected


def test_a_full_memory_loses_only_some_of_a_cycle(checked, monkeypatch):
    monkeypatch.setattr(plans, "_MOST", 100)
    f, x = nonlin.activation(nonlin.relu), torch.randn(200)
    for _ in range(5):
        checked.clear()
        for length in range(1, 111):
            assert torch.equal(f(x[:length]), F.relu(x[:length]))
    assert 10 <= len(checked) < 40


def test_a_number_on_a_schedule_is_checked_and_not_planned_again(checked):
    f, (x, _) = nonlin.activation(nonlin.celu), inputs()
    for alpha in torch.linspace(0.1, 2, 300).tolist():
        assert_close(f(x, alpha), F.celu(x, alpha))
    assert len(checked) == 1
    with pytest.raises(ValueError, match="alpha must not be 0"):
        f(x, 0.0)


def test_what_is_kept_follows_the_numbers_and_the_view():
    x, _ = inputs()

    def through(f, alpha, is_view):
        return value_and_gradients(lambda x: f((x * 1)[:] if is_view else x * 1, alpha), x)

    for alpha, is_view in [(1.0, False), (-1.0, False), (1.0, True), (-1.0, True)] * 2:
        for ours, theirs in ((nonlin.elu, F.elu), (nonlin.leaky_relu, F.leaky_relu)):
            found = through(lambda h, alpha, f=ours: f(h, alpha, inplace=True), alpha, is_view)
            assert_close(found, through(theirs, alpha, is_view))


def test_a_parameter_that_has_come_to_be_the_overwritten_input():
    x, _ = inputs()
    for aliases in (False, False, True, True):

        def ours(x, aliases=aliases):
            h = x * 1
            return nonlin.leaky_relu(negative_slope=(h if aliases else x).detach(), x=h, inplace=True)

        assert_close(value_and_gradients(ours, x), value_and_gradients(lambda x: x.where(x > 0, x * x.detach()), x))


def test_a_tensor_as_a_default():
    x, p = inputs(requires_grad=True)
    f = nonlin.activation(lambda x, gain=p: gain * x)
    for _ in range(4):
        assert_close(torch.autograd.grad(f(x).sum(), p), torch.autograd.grad((p * x).sum(), p))


def test_a_prepared_call_holds_no_tensor_and_goes_with_its_formula():
    f, (x, p) = nonlin.activation(lambda x, p: nonlin.relu(x * p)), inputs(requires_grad=True)
    for _ in range(2):
        twice(lambda x, p: f(x, p) ** 2, x, p)  # noqa: F821
    tensor, op = weakref.ref(x), weakref.ref(op_of(f))
    del x
    assert tensor() is None
    del f
    gc.collect()
    assert op() is None


@pytest.mark.parametrize("name", ["silu", "relu", "relu6"])
def test_the_profiler_and_grad_fn_name_the_function(name):
    f, (x, _) = nonlin.activation(getattr(nonlin, name)), inputs(requires_grad=True)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            f(x).sum().backward()
            f(x.detach())
    counts = Counter(each.name for each in profile.events())
    forward = 3 if "is_profiling" in private.FALLBACKS else 6
    assert (counts[f"nonlin::{name}"], counts[f"nonlin::{name}Backward"]) == (forward, 3)
    assert f(x).grad_fn.name() == f"nonlin::{name}Backward"


def test_any_name_can_be_shown():
    f = nonlin.activation(name="a\0b \udc80é")(lambda x: x * x)
    assert f(inputs(requires_grad=True)[0]).grad_fn.name() == "nonlin::a?b ?éBackward"


def test_a_frozen_channelwise_weight_leaves_a_second_derivative_of_zero():
    x, w = torch.randn(2, 3, 4, requires_grad=True), torch.full((3,), 0.25)
    for _ in range(2):
        assert_close(twice(nonlin.prelu, x, w), twice(F.prelu, x, w))


def test_forward_mode_plans_once(monkeypatch):
    x, _ = inputs()
    expected = torch.func.jvp(nonlin.silu, (x,), (x,))
    monkeypatch.setattr(devices.Cpu, "plan", None)
    assert_close(torch.func.jvp(nonlin.silu, (x,), (x,)), expected)


def test_an_inference_tensor_is_not_taken_for_a_tensor_in_inference_mode():
    normal = torch.ones(5)
    with torch.inference_mode():
        nonlin.relu(normal, inplace=True), nonlin.relu(normal, out=normal)
        x = -torch.ones(5)
    for options in ({"inplace": True}, {"out": x}):
        with pytest.raises(ValueError, match="inference"):
            nonlin.relu(x, **options)
