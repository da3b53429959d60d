"""A list beside tensors is copied into a new tensor, which autograd cannot follow."""

import pytest
import torch
from torch.autograd import forward_ad

import nonlin


@pytest.mark.parametrize("hold", [lambda a: [a, a], lambda a: (0.5, a), lambda a: [[0.5, 0.5], [0.5, a]]])
def test_a_list_does_not_lose_a_gradient(hold):
    x, slope = -torch.ones(2, 2), torch.tensor(0.5, requires_grad=True)
    assert nonlin.leaky_relu(x, hold(slope.detach())).equal(x / 2)
    with pytest.raises(TypeError, match=r"leaky_relu: negative_slope .* requires grad; use torch\.stack"):
        nonlin.leaky_relu(x, hold(slope))


def test_a_list_does_not_lose_a_tangent():
    x, slope = -torch.ones(2), torch.tensor(0.5)
    with pytest.raises(TypeError, match=r"use torch\.stack"):
        torch.func.jvp(lambda a: nonlin.leaky_relu(x, [a, a]), (slope,), (slope,))
    with forward_ad.dual_level():
        assert nonlin.leaky_relu(x, [slope, slope]).equal(x / 2)
        with pytest.raises(TypeError, match=r"use torch\.stack"):
            nonlin.leaky_relu(x, [slope, forward_ad.make_dual(slope, slope)])
