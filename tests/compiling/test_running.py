"""Compiled code over many calls: sizes and numbers that change, modes, casts, threads and memory."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from support.twins import WIDTH, Calling, Gated, compare, loss_of, outcome, rows, step
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin.torch
from nonlin._backends.cpu import jit
from nonlin.torch._compiling import planning, running

pytestmark = pytest.mark.usefixtures("any_size")


def assert_same_step(model, compiled, x):
    assert_close(outcome(step, model, x, compiled), outcome(step, model, x), rtol=1e-4, atol=1e-4)


@pytest.fixture
def compilations(monkeypatch):
    texts, code = [], jit.Code
    monkeypatch.setattr(jit, "Code", lambda text: texts.append(text) or code(text))
    return texts


@pytest.mark.long
@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_new_lengths_compile_nothing(dynamic, graphs, compilations):
    """Sums along much shorter or longer axes have a few kernels of their own."""

    def attend(block, x):
        return ((h := block(x)) @ h.mT * 0.25).softmax(-1) @ h

    model, spy = Calling(attend, Gated()), Spy()
    compiled = torch.compile(model, backend=spy, dynamic=dynamic)
    for length in (70, 71):
        step(compiled, torch.randn(3, length, WIDTH))
    compilations.clear()
    for length in (65, 72, 80, 96, 101, 127):
        assert_same_step(model, compiled, torch.randn(3, length, WIDTH))
    assert (spy.graphs, len(compilations)) == (graphs, 0)
    assert kernels_run(compiled, torch.randn(3, 9, WIDTH))[1] == ["add+layer_norm", "silu+mul", "mul+softmax"]


def test_equal_stretches_share_one_runner():
    spy, _ = compare(nn.Sequential(*(Gated() for _ in range(4))), rows())
    runners = [each.runner for each in spy.planned if isinstance(each, planning.Fused)]
    assert len(runners) == 8
    assert len({each.stretch for each in runners}) == 2
    assert len({*runners}) <= 3  # the first block's input is the caller's


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.LeakyReLU()
        self.temperature = 1.0

    def forward(self, x):
        return (self.act(self.norm(self.first(x))) / self.temperature).softmax(-1)


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_that_change_between_calls(dynamic):
    compiled = torch.compile(model := Tuned(), backend=Spy(), dynamic=dynamic)
    for eps, slope, temperature in [(1e-5, 0.1, 1.0), (0.5, 0.3, 0.7), (2.0, -1.0, 0.2), (2.0, 0.0, -3.0)]:
        model.norm.eps, model.act.negative_slope, model.temperature = eps, slope, temperature
        assert_same_step(model, compiled, rows())
        assert kernels_run(compiled, rows())[1]


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_rate_of_dropout_that_changes_between_calls(dynamic):
    model = Calling(lambda dropout, x: dropout(x.exp()) + 1, nn.Dropout())
    compiled, x = torch.compile(model, backend=Spy(), dynamic=dynamic), rows(500)
    for model.parts[0].p in (0.0, 0.2, 0.7, 1.0, 0.0):
        (g,) = torch.autograd.grad((y := compiled(x)).sum(), x)
        p, is_kept = model.parts[0].p, y != 1
        assert is_kept.float().mean() == pytest.approx(1 - p, abs=0.03)
        assert_close(g[is_kept] * (1 - p), x.exp()[is_kept].detach())
        assert not g[~is_kept].any()


@pytest.mark.long
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_training", [False, True])
def test_without_gradients(mode, is_training):
    model = nn.Sequential(Gated(), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)).train(is_training)

    def run(model, x):
        with mode():
            y = model(x)
        return y, y.requires_grad, y.is_inference()

    assert compare(model, rows(), run)[1] == ["add+layer_norm", "silu+mul", "batch_norm+relu"]


def test_a_call_too_small_for_a_kernel_is_no_event(monkeypatch):
    monkeypatch.setattr(running, "SMALLEST", 1000)
    compiled = torch.compile(lambda x: (x * 3).sin().exp(), backend=Spy(), dynamic=True)
    assert [kernels_run(compiled, torch.ones(size))[1] for size in (2000, 7, 7)] == [["mul+sin+exp"], [], []]


def autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


@pytest.mark.long
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(is_inside):
    """Kernels round less often than eager code does, so both are measured against float32."""
    block = nn.Sequential(Gated(), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.SiLU())
    model, x = Calling(autocast, block), rows(64)
    compiled = (
        torch.compile(model, backend=Spy()) if is_inside else Calling(autocast, torch.compile(block, backend=Spy()))
    )
    exact, eager = outcome(step, block, x), outcome(step, model, x)
    found, kernels = kernels_run(outcome, step, model, x, compiled)
    assert kernels
    for ours, theirs, true in zip(*([*each[:2], *each[2]] for each in (found, eager, exact)), strict=True):
        assert ours.dtype is theirs.dtype
        assert (ours - true).norm() <= 2 * (theirs - true).norm()


def test_a_product_keeps_a_recipe_through_autocasts_cast():
    model, x = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 4)), rows(64, 256)
    _, size = saved_bytes(autocast, torch.compile(model, backend=Spy()), x, weights=model.parameters())
    assert x.nbytes <= size < 1.1 * x.nbytes < 1.5 * x.nbytes <= saved_bytes(autocast, model, x)[1]


@pytest.mark.long
def test_no_heavy_operation_runs_twice():
    def counted(model, x):
        with torch.profiler.profile() as profile:
            step(model, x)
        heavy = {"aten::addmm", "aten::mm", "aten::bmm", "aten::convolution", "aten::convolution_backward"}
        return Counter(event.name for event in profile.events() if event.name in heavy)

    model = nn.Sequential(Gated(), nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), nn.SiLU(), Gated())
    compiled, x = torch.compile(model, backend=Spy()), torch.randn(2, 6, WIDTH)
    assert saved_bytes(compiled, x, weights=model.parameters())[1] < 0.7 * saved_bytes(model, x)[1]
    assert counted(compiled, x) == counted(model, x)


@pytest.mark.long
@pytest.mark.parametrize("way", ["patched", "modules", "functions"])
def test_nonlins_own_calls_join_stretches(way):
    norm, act = (
        (nonlin.torch.LayerNorm(WIDTH), nonlin.torch.GELU()) if way == "modules" else (nn.LayerNorm(WIDTH), nn.GELU())
    )
    if way == "functions":
        model = Calling(lambda first, x: nonlin.gelu(nonlin.softmax(first(x) * 2)) * 3, nn.Linear(WIDTH, WIDTH))
    else:
        model = Calling(lambda first, norm, act, x: act(norm(first(x) * 2)) * 3, nn.Linear(WIDTH, WIDTH), norm, act)
    if way == "patched":
        assert nonlin.torch.patch(model, recompute=True).replaced
    spy, _ = compare(model, rows())
    assert len(spy.fused) == 1
    assert spy.fused[0].count("+") == 2


@pytest.mark.long
def test_threads_share_compiled_code():
    model, inputs = nn.Sequential(Gated(), Gated()), [rows(count) for count in range(20, 60)]
    compiled = torch.compile(model, backend=Spy(), dynamic=True)

    def gradients(model, x):
        return torch.autograd.grad(loss_of(model(x)), [x, *model.parameters()])

    gradients(compiled, rows(19))
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(gradients, [compiled] * len(inputs), inputs)]
    assert_close(found, [gradients(model, x) for x in inputs], rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_the_gpu_backend(gpu):
    model = nn.Sequential(Gated(), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).to(gpu.device)
    assert {*compare(model, rows(device=gpu.device))[1]} == {"add+layer_norm", "silu+mul", "batch_norm+relu"}


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live_storages():
    return {StorageWeakRef(x.untyped_storage()) for x in gc.get_objects() if type(x) is torch.Tensor and 77 in x.shape}


@pytest.mark.long
@pytest.mark.parametrize("ending", ["backward", "dropped", "raised"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_activations_die_with_the_graph(ending, is_checkpointed, request):
    def block(first, table, second, x):
        h = first(x)
        return second(F.gelu(h * 2)) + table(h[:, 0].isnan().long())

    def forward(*args):
        return checkpoint(block, *args, use_reentrant=False) if is_checkpointed else block(*args)

    compiled = torch.compile(Calling(forward, Gated(), nn.Embedding(1, WIDTH), Gated()), backend=Spy(), fullgraph=True)
    step(compiled, rows(77))
    request.getfixturevalue("no_collections")
    before, x = live_storages(), rows(77)
    given = StorageWeakRef(x.untyped_storage())
    x.data[0] *= torch.nan if ending == "raised" else 1
    y = None
    with suppress(IndexError):
        y = compiled(x).sum()
    assert (y is None) is (ending == "raised")
    if ending == "backward":
        y.backward()
    del x, y
    assert given.expired()
    assert live_storages() <= before


def test_compiled_code_does_not_keep_the_model():
    model = nn.Sequential(Gated(), nn.BatchNorm1d(WIDTH), nn.SiLU())
    step(torch.compile(model, backend="nonlin"), x := rows())
    storages = [StorageWeakRef(each.untyped_storage()) for each in (x, *model.parameters(), *model.buffers())]
    alive = weakref.ref(model)
    del model, x
    gc.collect()
    assert alive() is None
    assert all(each.expired() for each in storages)
