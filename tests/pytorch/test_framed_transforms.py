"""torch.func and forward mode on formulas with reductions and draws."""

import pytest
import torch
import torch.nn.functional as F
from support.framed_cases import FRAMED
from support.torch_cases import inputs
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import nonlin
from nonlin import math as m


def loss(f):
    return lambda x, p: f(x, p).sin().sum()


def stacked(tensor, dim=0, count=3):
    return torch.stack([tensor * (1 + k) + k / 4 for k in range(count)], dim)


def dual(f, x, p):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(p, p.cos()))))


def grads_batched(f, x, p):
    y = f(*(args := (x.requires_grad_(), p.requires_grad_())))
    return torch.autograd.grad(y, args, stacked(y.detach()), is_grads_batched=True)


def backward_through_vmap(f, x, p):
    args = stacked(x, 1).requires_grad_(), p.requires_grad_()
    return torch.autograd.grad(func.vmap(f, (1, None))(*args).sin().sum(), args)


TRANSFORMS = {
    "per_sample": lambda f, x, p: func.vmap(func.grad(loss(f), (0, 1)), (0, None))(stacked(x), p),
    "ensemble": lambda f, x, p: func.vmap(func.grad(loss(f), (0, 1)), (None, 0))(x, stacked(p)),
    "nested": lambda f, x, p: func.vmap(func.vmap(f, (2, None)), (None, 1))(stacked(x, 2), stacked(p, 1, 1)),
    "backward": backward_through_vmap,
    "jacrev": lambda f, x, p: func.jacrev(f, (0, 1))(x, p),
    "jacfwd": lambda f, x, p: func.jacfwd(f, (0, 1))(x, p),
    "hessian": lambda f, x, p: func.hessian(loss(f), (0, 1))(x, p),
    "jacfwd_twice": lambda f, x, p: func.jacfwd(func.jacfwd(loss(f)))(x, p),
    "dual": dual,
    "grads_batched": grads_batched,
}
QUICK = {"layer_norm": {"per_sample", "ensemble", "grads_batched"}, "softmax": {"hessian", "nested"}}


@pytest.mark.parametrize(
    ("pair", "name"),
    [
        pytest.param(pair, name, marks=() if name in QUICK.get(pair.name, ()) else pytest.mark.long)
        for pair in FRAMED
        for name in TRANSFORMS
    ],
    ids=str,
)
def test_a_transform_gives_what_it_does_for_pytorchs_ops(pair, name):
    assert_close(TRANSFORMS[name](pair.ours, *inputs()), TRANSFORMS[name](pair.theirs, *inputs()))


def test_an_empty_batch():
    assert func.vmap(nonlin.softmax)(torch.ones(0, 3, 4)).shape == (0, 3, 4)
    assert func.vmap(nonlin.dropout, randomness="different")(torch.ones(0, 3, 4)).shape == (0, 3, 4)


def mask_and_slope(x):
    y, pull = func.vjp(nonlin.dropout, x)
    return y, *pull(torch.ones_like(y))


def test_a_draw_under_vmap_needs_a_choice():
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(nonlin.dropout)(torch.ones(3, 64))


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_samples_draw_as_asked_and_backward_draws_the_same(outer, inner):
    y, slope = func.vmap(func.vmap(mask_and_slope, randomness=inner), randomness=outer)(torch.ones(3, 2, 101))
    assert torch.equal(y, slope) and set(y.unique().tolist()) == {0, 2}
    assert len(y.flatten(0, 1).unique(dim=0)) == (3 if outer == "different" else 1) * (2 if inner == "different" else 1)


def test_one_input_gets_a_draw_for_each_sample():
    noisy, x = nonlin.activation(lambda x: x * m.uniform(1, 2)), torch.ones(50, requires_grad=True)
    y = func.vmap(lambda _: noisy(x), randomness="different")(torch.empty(4))
    assert len(y.unique()) > 190
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.sum(0))


def test_a_jacobian_has_the_mask_of_its_value():
    def twice(x):
        return (y := nonlin.dropout(x)), y

    for jacobian in (func.jacrev(twice, has_aux=True), func.jacfwd(twice, has_aux=True, randomness="same")):
        slopes, y = jacobian(torch.ones(40))
        assert torch.equal(slopes, y.diag())


def test_running_statistics_are_updated_for_each_sample_or_refused():
    x, ours, theirs = stacked(inputs()[0]), *(torch.ones(2, 3, 6, dtype=torch.float64) for _ in range(2))
    for f, (mean, variance) in ((nonlin.batch_norm, ours), (F.batch_norm, theirs)):
        func.vmap(f)(x, mean, variance, training=True)
    assert_close(ours, theirs)
    own, shared = torch.ones(3, 6, dtype=torch.float64), torch.ones(6, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="vmap"):
        func.vmap(lambda x, mean: nonlin.batch_norm(x, mean, shared, training=True))(x, own)
    assert (own == 1).all() and (shared == 1).all()
