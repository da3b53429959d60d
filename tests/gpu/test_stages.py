"""Ops with reductions and draws, in each way that their stages can share kernels."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nonlin
from nonlin import math as m
from nonlin._backends.gpu import blocks, schedule, tiling
from nonlin._backends.gpu.launch import Launch

long = pytest.mark.long
WAYS = ("held", "stepped", "split")


def cut(monkeypatch, way):
    """Limits so low that small tensors go the way of large ones."""
    if way == "held":
        return
    monkeypatch.setattr(blocks, "MOST_THREADS", 0)
    for module in (blocks, schedule):
        monkeypatch.setattr(module, "THREADS", 16)
    limits = {"MOST_THREADS": 16, "_RESIDENT": 16, "ENOUGH_PROGRAMS": 0}
    if way == "split":
        limits |= {"_SHORT": 0, "_SHORT_STATISTICS": 1024, "ENOUGH_PROGRAMS": 2**40}
    for name, value in limits.items():
        monkeypatch.setattr(schedule, name, value)


@pytest.fixture
def launches(monkeypatch):
    launched, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, *rest: launched.append(self) or run(self, *rest))
    return launched


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + len(shape)), dtype=torch.float64)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def step(f, args):
    """The result, then the gradients."""
    leaves = [each.detach().requires_grad_() for each in args]
    y = f(*leaves)
    g = normal(*y.shape, seed=9).bfloat16().to(y)
    return [each.detach().cpu() for each in (y, *torch.autograd.grad(y, leaves, g))]


def assert_within_the_contract(gpu, written, args):
    """At most twice as far from float64 as eager PyTorch, or within 4 ULP of the largest result."""
    got = step(nonlin.activation(written(nonlin)), [each.to(gpu.device) for each in args])
    exact = step(written(F), [each.double() for each in args])
    is_mixed = len({each.dtype for each in args}) > 1
    eager = step(written(F), [each.float() if is_mixed else each for each in args])
    for k, (ours, theirs, true) in enumerate(zip(got, eager, exact, strict=True)):
        assert ours.dtype == args[max(k - 1, 0)].dtype and ours.shape == true.shape
        ulps = 4 if ours.dtype != torch.float64 else 64  # the reference is no better
        allowed = max(2 * (theirs - true).abs().max(), ulps * torch.finfo(ours.dtype).eps * true.abs().max())
        assert (ours - true).abs().max() <= allowed, k


def layer_norm(f):
    return lambda x, w, b: f.layer_norm(x, (40,), w, b)


def group_norm(f):
    return lambda x, w, b: f.silu(f.group_norm(x, 3, w, b))


def batch_norm(f):
    return lambda x, w, b: f.relu(f.batch_norm(x, None, None, w, b, True))


IMAGES = normal(2, 12, 5, 8)
CASES = {
    "layer_norm": (layer_norm, normal(3, 5, 40), 40),
    "layer_norm, strided": (layer_norm, normal(40, 14).t()[::2], 40),
    "rms_norm, odd": (lambda f: lambda x, w, b: f.rms_norm(x + b, (301,), w, 1e-6), normal(3, 301), 301),
    "softmax": (lambda f: lambda x: f.softmax(x, -1), normal(3, 520), None),
    "log_softmax, channels": (lambda f: lambda x: f.log_softmax(x, 1), IMAGES, None),
    "group_norm": (group_norm, IMAGES, 12),
    "group_norm, channels_last": (group_norm, last(IMAGES), 12),
    "batch_norm": (batch_norm, IMAGES, 12),
    "batch_norm, channels_last": (batch_norm, last(IMAGES), 12),
}
TYPES = {
    "float32": (torch.float32,) * 2,
    "mixed": (torch.bfloat16, torch.float32),
    "float16": (torch.float16,) * 2,
    "float64": (torch.float64,) * 2,
}
QUICK = {
    ("layer_norm", "mixed", "held"),
    ("softmax", "float16", "stepped"),
    ("group_norm, channels_last", "float32", "split"),
    ("batch_norm", "float64", "held"),
}


def arguments(name, types):
    (_, x, width), (data, weights) = CASES[name], TYPES[types]
    x = torch.empty_strided(x.shape, x.stride(), dtype=data).copy_(x)
    return [x, *(normal(width, seed=k).to(weights) for k in (1, 2) if width)]


@pytest.mark.parametrize(
    ("name", "types", "way"),
    [pytest.param(n, t, w, marks=[long] * ((n, t, w) not in QUICK)) for n in CASES for t in TYPES for w in WAYS],
)
def test_values_and_gradients(gpu, monkeypatch, launches, name, types, way):
    cut(monkeypatch, way)
    assert_within_the_contract(gpu, CASES[name][0], arguments(name, types))
    assert len(launches) > 3 if way == "split" else launches


@pytest.mark.parametrize("way", ["held", pytest.param("stepped", marks=long), pytest.param("split", marks=long)])
def test_a_variance_survives_a_large_mean(gpu, monkeypatch, way):
    cut(monkeypatch, way)
    x = (normal(2, 520) + 1e4).float()
    y = nonlin.layer_norm(x.to(gpu.device), (520,)).cpu()
    assert (y - F.layer_norm(x.double(), (520,))).abs().max() < 1e-6


@pytest.mark.parametrize("way", WAYS)
def test_a_maximum_keeps_nan_and_ignores_the_overhang(gpu, monkeypatch, way):
    cut(monkeypatch, way)
    x = -1 - normal(4, 150).abs().float()
    x[1, 149], x[2] = torch.nan, -torch.inf
    got = nonlin.activation(lambda x: m.amax(x, -1))(x.to(gpu.device)).cpu()
    torch.testing.assert_close(got, x.amax(-1, keepdim=True), rtol=0, atol=0, equal_nan=True)


def dropped(x, r):
    return nonlin.dropout(x, 0.25) + nonlin.dropout(r, 0.5)


@pytest.mark.parametrize(
    ("dtype", "x", "r"),
    [
        (torch.bfloat16, normal(5, 520), normal(5, 520)),  # two blocks for a thread's lanes
        (torch.float32, normal(7, 12), normal(12)),
        pytest.param(torch.float64, normal(7, 9), normal(9, 7).t(), marks=long),  # a block for each draw
        pytest.param(torch.float16, last(IMAGES), IMAGES, marks=long),
    ],
    ids=["8 lanes", "broadcast", "odd", "channels_last"],
)
def test_draws_are_the_cpus(gpu, monkeypatch, dtype, x, r):
    from nonlin._frontends.torch import devices

    args, f = [x.to(dtype), r.to(dtype)], nonlin.activation(dropped)
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor(0x7123456789ABCDEF, device=device))
    got = step(f, [each.to(gpu.device) for each in args])
    monkeypatch.setattr(devices, "_interpreting", False)
    devices.guards.forget()
    assert all(map(torch.equal, got, step(f, args)))
    assert 0.1 < (got[1] == 0).float().mean() < 0.4


def test_a_row_is_one_launch_and_its_weights_gradients_one_more(gpu, launches):
    f = nonlin.activation(lambda x, r, w, b: nonlin.gelu(nonlin.layer_norm(r + nonlin.dropout(x, 0.1), (8,), w, b)))
    args = [normal(*shape).float().to(gpu.device).requires_grad_() for shape in [(3, 8), (3, 8), (8,), (8,)]]
    y = f(*args)
    assert len(launches) == 1
    y.backward(y)
    assert len(launches) == 3
    nonlin.dropout(args[0], 0.1)
    assert len(launches) == 4


def test_empty_batches_and_rows(gpu):
    x, weight = torch.empty(0, 40, device=gpu.device), torch.ones(40, device=gpu.device)
    y, dx, *sums = step(nonlin.activation(layer_norm(nonlin)), [x, weight, weight])
    assert y.shape == dx.shape == (0, 40) and all(torch.equal(each, torch.zeros(40)) for each in sums)
    assert torch.equal(nonlin.logsumexp(x, 0).cpu(), torch.full((40,), -torch.inf))


@pytest.mark.parametrize("way", [pytest.param("held", marks=long), "stepped", pytest.param("split", marks=long)])
def test_in_place_on_a_misaligned_tensor(gpu, monkeypatch, way):
    cut(monkeypatch, way)
    x = normal(1 + 2 * 264).float().to(gpu.device)[1:].view(2, 264)
    expected = nonlin.log_softmax(x.clone())
    assert torch.equal(nonlin.log_softmax(x, out=x), expected)


@pytest.mark.parametrize("way", [pytest.param(each, marks=long) for each in WAYS])
def test_64_bit_indices(gpu, monkeypatch, way):
    cut(monkeypatch, way)
    monkeypatch.setattr(tiling, "NARROW", 0)
    assert_within_the_contract(gpu, batch_norm, arguments("batch_norm", "float32"))


@long
def test_running_statistics(gpu):
    def moved(f, device):
        buffers = torch.zeros(12, device=device), torch.ones(12, device=device)
        f.batch_norm(IMAGES.float().to(device), *buffers, training=True)
        return [each.cpu() for each in (*buffers, f.batch_norm(IMAGES.float().to(device), *buffers))]

    torch.testing.assert_close(moved(nonlin, gpu.device), moved(F, "cpu"), rtol=1e-6, atol=1e-6)


@long
@pytest.mark.parametrize("seed", range(45))
def test_random_formulas(gpu, monkeypatch, seed):
    """The generator of tests/reductions. A quarter of them are differentiated twice, and some have empty axes."""
    from support.plain import assert_near, both, results

    program = runpy.run_path(Path(__file__).parents[1] / "reductions/test_random_reductions.py")["program"]
    order = 0 if seed % 7 == 6 else 2 if seed % 4 == 0 else 1
    text, args = program(seed, [1, 2, 3, 4, 6, 34, 70] if order else [0, 1, 2, 4], 900 if order else 29, 6 - order)
    exec(text, found := {})
    cut(monkeypatch, WAYS[seed % 3])

    def derivatives(f, device):
        leaves = [each.detach().to(device).requires_grad_() for each in args]
        values = [*results(f(*leaves))]
        for _ in range(order):
            total = sum((each * normal(*each.shape).to(device)).sum() for each in values if each.requires_grad)
            values += torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        return [each.detach().cpu() for each in values]

    f, plain = both(found["formula"])
    assert_near(derivatives(f, gpu.device), derivatives(plain, "cpu"), 1e-9, text)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_draws_anew():
    x, graph = torch.ones(4, 65536, device="cuda"), torch.cuda.CUDAGraph()
    f = nonlin.activation(lambda x: nonlin.dropout(nonlin.softmax(x), 0.5))
    f(x)
    with torch.cuda.graph(graph):
        y = f(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert set(y.unique().tolist()) == {0, 2 / 65536} and 0.49 < (y == first).float().mean() < 0.51
