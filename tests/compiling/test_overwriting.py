"""A stretch's result takes over the memory of a product that nothing else reads, and of nothing else."""

import pytest
import torch
from support.compiling import Spy, kernels_run
from support.peaks import peak
from support.twins import WIDTH, Calling, compare, loss_of, rows
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("any_size")


def infer(model, x):
    with torch.no_grad():
        return model(x), x


def train(model, x):
    (slope,) = torch.autograd.grad(loss_of(y := model(x)), x, create_graph=True)
    (loss_of(y) + slope.square().sum()).backward()
    return y, x


@pytest.mark.parametrize("after", [nn.SiLU(), nn.LayerNorm(256), nn.Sequential(nn.BatchNorm1d(256), nn.ReLU())])
def test_inference_needs_no_second_tensor(after):
    model, x = nn.Sequential(nn.Linear(4, 256, bias=False), after).eval(), torch.randn(1024, 4)
    compiled = torch.compile(model, backend=Spy())
    torch.testing.assert_close(infer(compiled, x), (y := infer(model, x)))
    assert peak(infer, compiled, x) < 1.1 * y[0].nbytes < 1.9 * y[0].nbytes < peak(infer, model, x)


def test_the_result_is_no_view():
    compiled = torch.compile(lambda x, w: F.silu((x @ w).view(6, -1)), backend=Spy())
    compiled(x := torch.randn(12, 4), w := torch.randn(4, 8))
    y, kernels = kernels_run(compiled, x, w)
    assert (kernels, y._base, y._version) == (["silu"], None, 0)


def spent(first, x):
    return F.layer_norm(first(x) + x, [WIDTH]).tanh()


def kept_by_the_stretch(first, x):
    return F.gelu(first(x) * 2)


def read_later(first, x):
    return F.gelu((h := first(x)) + x) @ h.T


def read_later_through_a_view(first, x):
    turned = (h := first(x)).T
    return F.gelu(h + x) @ turned


def read_later_through_an_idle_dropout(first, x):
    same = F.dropout(h := first(x), 0.5, training=False)
    return F.gelu(h + x) @ same.T


def read_twice(first, x):
    h = first(x).repeat(4, 1)[:WIDTH] @ first.weight
    return F.gelu(h + h.T)


def written_in_place(first, x):
    h = first(x)
    h += x
    return F.gelu(h.relu_() * 2) @ h.T


def an_input_that_may_not_be_copied(first, x):
    return F.gelu(x.T.contiguous().T.reshape(-1, WIDTH).contiguous() + first.bias)


def two_results(first, x):
    h = first(x) + x
    return F.layer_norm(h, [WIDTH]) @ h.T


def a_statistic_first(first, x):
    mean = (h := first(x) + x).mean(-1, keepdim=True)
    return mean.T @ (h * 2).exp()


@pytest.mark.parametrize("run", [infer, pytest.param(train, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "function",
    [
        spent, kept_by_the_stretch, read_later, read_later_through_a_view, read_later_through_an_idle_dropout,
        read_twice, written_in_place, an_input_that_may_not_be_copied, two_results, a_statistic_first,
    ],
)  # fmt: skip
def test_no_value_is_lost(function, run):
    compare(Calling(function, nn.Linear(WIDTH, WIDTH)), rows(), run, tolerance=1e-3)


def test_a_hook_keeps_what_it_saw():
    model, seen, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()), [], rows()
    model[0].register_forward_hook(lambda _, __, y: seen.append(y))
    infer(model, x)
    infer(torch.compile(model, backend=Spy()), x)
    assert seen[0].equal(seen[1])
