"""A list beside tensors is copied into a new tensor, which autograd cannot follow."""

import pytest
import torch

import nonlin


@pytest.mark.parametrize("hold", [lambda a: [a, a], lambda a: (0.5, a), lambda a: [[0.5, 0.5], [0.5, a]]])
def test_a_list_does_not_lose_a_gradient(hold):
    x, slope = -torch.ones(2, 2), torch.tensor(0.5, requires_grad=True)
    assert nonlin.leaky_relu(x, hold(slope.detach())).equal(x / 2)
    with pytest.raises(TypeError, match=r"leaky_relu: negative_slope .* requires grad; use torch\.stack"):
        nonlin.leaky_relu(x, hold(slope))
