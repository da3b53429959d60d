"""What the backend fuses, and its options."""

import copy

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from torch import nn
from torch.nn import functional as F

import nonlin.torch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(128, 128), nn.LayerNorm(128)
        self.gate, self.up, self.down = nn.Linear(128, 256), nn.Linear(128, 256), nn.Linear(256, 128)

    def forward(self, x):
        h = self.norm(x + self.first(x))
        return self.down(F.silu(self.gate(h)) * self.up(h))


@pytest.mark.parametrize("backend", ["nonlin", nonlin.torch.backend])
def test_a_block_runs_one_kernel_between_two_products(backend):
    model, x = Block(), torch.randn(64, 128)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend=backend, fullgraph=True)
    compiled(x)
    y, kernels = kernels_run(compiled, x)
    assert kernels == ["add+layer_norm", "silu+mul"]
    torch.testing.assert_close(y, expected := model(x))
    y.square().sum().backward()
    expected.square().sum().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("recompute", "rows"), [(True, 2 * 128 + 2 * 256), (False, 3 * 128 + 3 * 256)])
def test_a_product_keeps_a_recipe_unless_told_not_to(recompute, rows):
    model, x = Block(), torch.randn(256, 128)
    _, size = saved_bytes(torch.compile(model, backend=Spy(recompute=recompute)), x, weights=model.parameters())
    assert size == pytest.approx(256 * 4 * rows, rel=0.02)


@pytest.mark.parametrize(
    ("rows", "fused", "recipes"), [(63, [], 0), (64, ["add+silu"], 0), (256, ["add+silu", "gelu"], 2)]
)
def test_a_small_tensor_gets_only_what_pays(rows, fused, recipes):
    def function(x, w):
        return F.gelu(F.silu(x @ w + x) @ w) @ w

    x, w, spy = torch.randn(rows, 128), torch.randn(128, 128, requires_grad=True), Spy()
    _, size = saved_bytes(torch.compile(function, backend=spy), x, w, weights=[w])
    assert (spy.fused, size) == (fused, (5 - recipes) * x.nbytes)


@pytest.mark.parametrize("precision", ["fast", "default", "high"])
def test_a_precision_is_that_of_a_call(precision):
    x = torch.linspace(-9, 9, 1 << 15)
    y = torch.compile(lambda x: F.gelu(x), backend="nonlin", options={"precision": precision})(x)
    assert [each for each in ("fast", "default", "high") if torch.equal(y, nonlin.gelu(x, precision=each))] == [
        precision
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompte": True}, "recompute, dropout, precision"),
        ({"dropout": 0.1}, "True or False"),
        ({"precision": "low"}, "'high'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="nonlin", options=options)(torch.ones(3))
