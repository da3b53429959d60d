"""Checkpoints inside a compiled region and around it, and other hooks on saved tensors."""

from functools import partial

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from support.twins import WIDTH, Calling, Gated, compare, loss_of, outcome, rows, step
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import nonlin.torch
from nonlin.torch._compiling import backend
from nonlin.torch._compiling.planning import Left

pytestmark = pytest.mark.usefixtures("any_size")
both_kinds = pytest.mark.parametrize("reentrant", [False, True])


def checkpointed(block, **options):
    return Calling(lambda block, x: checkpoint(block, x, **options).tanh() * 2, block)


def around(reentrant):
    return lambda model, x: step(partial(checkpoint, model, use_reentrant=reentrant), x)


def normalized():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))


@both_kinds
def test_a_checkpoint_inside_is_compiled_and_replays_pytorchs_dropout(reentrant):
    _, kernels = compare(checkpointed(Gated(p=0.3), use_reentrant=reentrant), rows(), dropout=False)
    assert kernels.count("add+layer_norm") == 3  # for the result, for the checkpoint, and as a recipe


@pytest.mark.long
@both_kinds
def test_a_compiled_block_in_a_checkpoint(reentrant):
    _, kernels = compare(Gated(p=0.3), rows(), around(reentrant), dropout=False)
    assert kernels.count("add+layer_norm") == 3  # for the result, for the checkpoint, and as a recipe


@both_kinds
@pytest.mark.parametrize("is_inside", [False, True])
def test_own_dropout_is_replayed(reentrant, is_inside):
    def block(x):
        return F.dropout(x.exp(), 0.5)

    options, spy = {"use_reentrant": reentrant}, Spy()
    if is_inside:
        run = torch.compile(lambda x: checkpoint(block, x, **options), backend=spy, fullgraph=True)
    else:
        run = partial(checkpoint, torch.compile(block, backend=spy), **options)
    (y := run(x := rows())).sum().backward()
    assert ("exp+dropout" in spy.fused) is (is_inside or not reentrant)
    assert 0.3 < (y == 0).float().mean() < 0.7
    assert_close(x.grad, y)


@pytest.mark.long
def test_a_checkpoint_may_be_told_not_to_replay_random_numbers():
    compare(checkpointed(Gated(p=0.3), use_reentrant=False, preserve_rng_state=False), rows(), dropout=False)


@pytest.mark.parametrize("was_called", [False, True])
def test_both_runs_of_a_reentrant_checkpoint_draw_alike_though_their_plans_differ(was_called, monkeypatch):
    planned = backend.plan

    def only_with_gradients(schedule, members, *more):
        plan = planned(schedule, members, *more)
        return plan if torch.is_grad_enabled() else [Left(node) for node in schedule[-1].graph.nodes]

    monkeypatch.setattr(backend, "plan", only_with_gradients)
    compiled = torch.compile(lambda x: F.dropout((x * 0.5).exp() * 2, 0.5), backend=Spy())
    if was_called:
        assert kernels_run(compiled, rows())[1] == ["mul+exp+dropout"]
    (y := checkpoint(compiled, x := rows(), use_reentrant=True)).sum().backward()
    assert_close(2 * x.grad, y)


@pytest.mark.long
def test_a_checkpoint_inside_keeps_only_its_inputs():
    model, x = Calling(lambda block, x: checkpoint(block, x, use_reentrant=False), Gated()), rows()
    _, size = saved_bytes(torch.compile(model, backend=Spy()), x, weights=model.parameters())
    assert size <= x.nbytes


@pytest.mark.long
def test_nested_checkpoints_and_keywords():
    def inner(block, x, *, scale, shift):
        return F.gelu(checkpoint(block, x, use_reentrant=False) * scale + shift)

    def outer(block, x):
        return checkpoint(partial(inner, block), x, scale=0.5, shift=x.sin(), use_reentrant=False)

    spy, _ = compare(Calling(outer, Gated(p=0.2)), rows(), dropout=False)
    assert {"add+layer_norm", "mul+add+gelu"} <= {*spy.fused}


@pytest.mark.long
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_selective_checkpoint_keeps_the_products(is_inside):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"use_reentrant": False, "context_fn": contexts}
    if is_inside:
        compare(checkpointed(Gated(p=0.3), **options), rows(), dropout=False)
    else:
        run = lambda model, x: step(partial(checkpoint, model, **options), x)  # noqa: E731
        compare(Gated(p=0.3), rows(), run, fullgraph=False, runs_kernels=False)


@both_kinds
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("layers", [3, *(pytest.param(count, marks=pytest.mark.long) for count in (2, 4))])
def test_running_statistics_end_as_in_eager(reentrant, is_inside, layers):
    model = normalized()[:layers]
    if is_inside:
        _, kernels = compare(checkpointed(model, use_reentrant=reentrant), rows(), fullgraph=False)
    else:
        _, kernels = compare(model, rows(), around(reentrant))
    assert any("batch_norm" in name for name in kernels)


def test_a_mode_that_watches_only_the_backward_pass_of_a_checkpoint():
    def run(model, x):
        loss = loss_of(model(x))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    compare(checkpointed(Gated(), use_reentrant=False), rows(), run)


@pytest.mark.long
def test_a_selective_checkpoint_after_a_plain_call_of_the_same_block():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def run(model, x):
        return step(lambda x: checkpoint(model, model(x), use_reentrant=False, context_fn=contexts), x)

    compare(Gated(), rows(), run, fullgraph=False)


def transposed(x):
    return x.detach().mT.contiguous().mT if x.ndim > 1 else x.detach()


def halved():
    def pack(x):
        return x.dtype, x.detach().half() if x.is_floating_point() else x

    return saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("hooks", "tolerance"),
    [
        (save_on_cpu, 1e-4),
        (lambda: saved_tensors_hooks(transposed, lambda x: x), 1e-4),
        (halved, 1e-2),
        (nonlin.torch.recompute, 1e-4),
    ],
    ids=["offloaded", "transposed", "halved", "recompute"],
)
def test_hooks_further_out(hooks, tolerance):
    def run(model, x):
        with hooks():
            y = model(x)
        loss_of(y).backward()
        return y

    compare(nn.Sequential(Gated(), nn.ReLU(), normalized()), rows(), run, tolerance=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("place", ["nowhere", "inside", "around"])
def test_two_backward_passes_of_one_graph(place):
    def run(model, x):
        y = checkpoint(model, x, use_reentrant=False) if place == "around" else model(x)
        partly = torch.autograd.grad(y.sum(), [*model.parameters()][-2], retain_graph=True)
        loss_of(y).backward(retain_graph=True)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        return partly

    compare(checkpointed(Gated(), use_reentrant=False) if place == "inside" else Gated(), rows(), run)


@pytest.mark.long
def test_a_backward_pass_inside_a_compiled_step_compiles_nothing_of_nonlins():
    model, x, spy = nn.Sequential(Gated(), checkpointed(Gated(), use_reentrant=False)), rows(), Spy()
    expected, compiled = outcome(step, model, x), torch.compile(step, backend=spy)
    outcome(compiled, model, x)
    found, kernels = kernels_run(outcome, compiled, model, x)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert kernels.count("add+layer_norm") == 5
    assert spy.graphs == 1
