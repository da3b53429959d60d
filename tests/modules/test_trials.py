"""A child's code is begun within its parent's call, and given up if it does more than compute. That leaves no trace."""

from contextlib import nullcontext

import pytest
import torch
from support.modules import assert_same, leaf, patched_copy
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

pytestmark = pytest.mark.usefixtures("any_size")
X = 2 * torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Logging(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def given_up(h):
    return h.clone().index_fill_(-1, torch.tensor([0]), 1.0)


def after_a_norm(child, norm=nn.LayerNorm):
    return nn.Sequential(norm(8), nn.Tanh(), child, nn.SiLU())


@pytest.mark.parametrize(
    "draw",
    [lambda x: F.dropout(x, 0.5), lambda x: F.alpha_dropout(x, 0.5, True), torch.rand_like, lambda x: torch.rand(1)],
)
def test_it_draws_once(draw):
    model = after_a_norm(leaf(lambda self, x: given_up(F.silu(x * draw(x)))))
    before = torch.get_rng_state()
    twin, _ = patched_copy(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(model, twin, X, **CLOSE)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_batch_norm_before_it_runs_once(is_hooked):
    twin, _ = patched_copy(model := after_a_norm(leaf(lambda self, x: given_up(F.silu(x).flip(0))), nn.BatchNorm1d))
    with (
        torch.autograd.graph.save_on_cpu(),
        twin[2].register_forward_hook(lambda *_: None) if is_hooked else nullcontext(),
    ):
        assert_same(model, twin, X, **CLOSE)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), **CLOSE)


@pytest.mark.parametrize("ending", [given_up, torch.sin])
def test_a_mode_sees_each_call_once(ending):
    def forward(self, x):
        return ending(F.leaky_relu(x * 1, 0.5, inplace=True) * self.beta.exp())

    twin, _ = patched_copy(model := after_a_norm(leaf(forward)))
    logs = []
    for each in (model, twin):
        with torch.autograd.graph.save_on_cpu(), Logging() as mode:
            each(X)
        logs.append([name for name in mode.names if name in ("layer_norm", "tanh", "leaky_relu", "exp", "sin", "silu")])
    assert logs[0] == logs[1] != []


def test_an_iterator_moves_once():
    twin, _ = patched_copy(after_a_norm(leaf(lambda self, x: given_up(F.silu(x) * next(self.scales)))))
    twin[2].scales = iter([1.0, 2.0, 3.0])
    twin(X)
    assert [*twin[2].scales] == [2.0, 3.0]


def test_a_backward_pass_within_it_runs_once():
    def forward(self, x):
        (2 * self.beta).backward()
        return given_up(F.silu(x))

    twin, _ = patched_copy(after_a_norm(leaf(forward)))
    twin(X)
    assert twin[2].beta.grad == 2


class Counting(nn.Module):
    reads = 0

    @property
    def scale(self):
        self.reads += 1
        return 2.0


class Scaled(Counting):
    def forward(self, x):
        return given_up(F.silu(x) * super().scale)


def test_a_property_of_its_base_class_is_read_once():
    twin, _ = patched_copy(after_a_norm(Scaled()))
    twin[2].reads = 0
    twin(X)
    assert twin[2].reads == 1
