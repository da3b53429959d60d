import copy
import inspect

import pytest
import torch
from support.compiling import saved_bytes
from torch import nn
from torch.nn import functional as F

import nonlin.torch


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        self.register_buffer("steps", torch.zeros(()))
        self.breaks, self.calls = breaks, []

    def forward(self, x, scale=2.0):
        self.calls.append(scale)
        self.steps = self.steps + 1
        h = self.norm(self.first(x))
        h = F.dropout(F.silu(h), 0.1)
        h = self.last(h).relu()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.last(h).cumsum(1) * scale


def line_of(text):
    lines, first = inspect.getsourcelines(Net.forward)
    return first + next(k for k, line in enumerate(lines) if text in line)


@pytest.fixture
def x():
    return torch.randn(2, 3, 32, 32)


def test_it_names_each_stretch_and_each_call_that_was_left(x):
    text = str(nonlin.torch.explain(Net(), x))
    assert "1 kernel for 3 calls, in 1 graph" in text
    assert f"1 × batch_norm, silu, dropout  2×8×32×32  test_explain.py:{line_of('norm(')},{line_of('silu')}" in text
    (relu,) = [line for line in text.splitlines() if "× relu" in line]
    assert f"test_explain.py:{line_of('relu')}" in relu
    assert "alone" in relu
    assert "cumsum" in text


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("options", [None, {"recompute": False}])
def test_its_bytes_are_those_of_an_eager_and_of_a_compiled_call(x, breaks, options):
    model = Net(breaks)
    found = nonlin.torch.explain(model, x, options=options)
    compiled = torch.compile(model, backend="nonlin", options=options)
    assert found.graphs == 1 + breaks
    assert found.saved_before == saved_bytes(model, x, weights=model.parameters())[1]
    assert found.saved_after == saved_bytes(compiled, x, weights=model.parameters())[1] < found.saved_before


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: torch.compile(m, backend="eager")])
def test_it_makes_one_call_and_leaves_no_trace(x, wrap):
    model = Net()
    model(x).sum().backward()
    state, gradients = (
        copy.deepcopy(model.state_dict()),
        [(each.grad, each.grad.clone()) for each in model.parameters()],
    )
    generator = torch.get_rng_state()
    assert nonlin.torch.explain(wrap(model), x, scale=3.0).fused
    assert model.calls == [2.0, 3.0]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for each, (gradient, values) in zip(model.parameters(), gradients, strict=True):
        assert each.grad is gradient
        assert torch.equal(gradient, values)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_function_may_be_a_whole_step(x):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.SiLU())
    state = copy.deepcopy(model.state_dict())
    assert nonlin.torch.explain(lambda x: model(x.mul_(2)).sum().backward(), given := x.clone()).fused
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(given, x)
    assert all(each.grad is None for each in model.parameters())


def test_it_does_not_use_up_the_limit_on_recompiling():
    def function(x):
        return x.sin() * x

    found = [nonlin.torch.explain(function, torch.ones(8192 + k)) for k in range(10)]
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        pytest.skip("this PyTorch counts all compilations together")
    assert [len(each.fused) for each in found] == [1] * 10


def test_a_place_is_a_line_of_the_users_or_else_a_modules_name(x):
    def normalized(x):
        return F.silu(F.rms_norm(x, (32,)))

    (stretch,) = nonlin.torch.explain(normalized, big := x.repeat(8, 1, 1, 1)).fused
    assert set(stretch.places) == {f"{__file__}:{normalized.__code__.co_firstlineno + 1}"}
    text = str(nonlin.torch.explain(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.SiLU()), big))
    assert "module:1,2" in text
