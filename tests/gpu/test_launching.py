"""Devices, streams and what happens without Triton."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import optional
from support.internals import op_of
from support.processes import python
from support.ulp import same_bits

import nonlin
from nonlin._backends.gpu.launch import Launch
from nonlin._backends.gpu.plan import Plan
from nonlin._frontends.base import Site
from nonlin._frontends.shortcuts import Lines
from nonlin._frontends.torch import devices, private
from nonlin._frontends.torch.launching import add_kernel
from nonlin._kernels.dtypes import FLOAT32
from nonlin._kernels.layout import NUMBER, dense

triton = optional.triton()

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class TwoGpus:
    """Stands in for PyTorch's current device and streams, and for the driver beneath Triton's own launch path."""

    def __init__(self):
        self.current, self.loads, self.launches = 0, [], []
        self.utils = SimpleNamespace(load_binary=self.load)

    def get_current_device(self):
        return self.current

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", (80, 90)[self.current], 32)

    def load(self, name, binary, shared, device):
        self.loads.append(device)
        return "module", f"function on {device}", 32, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, *rest):
            arguments = rest[-len(source.signature) :]
            promised = {k: value[0][1] for (k,), value in source.attrs.items()}
            self.launches.append((self.current, metadata.target.arch, function, stream, (x, y, z), arguments, promised))

        return launch

    @contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    gpus, loaded = TwoGpus(), {}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        triton.runtime.driver, "_active" if hasattr(triton.runtime.driver, "_active") else "active", gpus
    )
    monkeypatch.setattr("nonlin._backends.gpu.compiler._loaded", loaded)
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda device: 49152)
    monkeypatch.setattr(torch.cuda, "current_device", gpus.get_current_device)
    monkeypatch.setattr(torch.cuda, "device", gpus.device)
    monkeypatch.setattr(private, "current_stream", lambda _: lambda index: 700 + index)
    yield gpus
    for kernel in loaded.values():
        kernel.module = None  # or Triton would hand it to the real driver to unload


def test_a_launch_goes_to_the_tensors_device_and_its_current_stream(gpus):
    def call(index, length, *values):
        plan = Plan(op_of(nonlin.leaky_relu), [dense(FLOAT32, (length,), [0]), NUMBER])
        devices.Gpu(torch.device("cuda", index)).run(plan, values)
        assert gpus.current == 0
        return gpus.launches[-1]

    both = {0: 16, 2: 16}
    assert call(1, 3000, 64, 0.5, 128) == (1, 90, "function on 1", 701, (3, 1, 1), (64, 0.5, 128, 3000), both)
    assert call(1, 8, 64, 0.25, 2**40) == (1, 90, "function on 1", 701, (1, 1, 1), (64, 0.25, 2**40, 8), both)
    assert gpus.loads == [1]
    assert call(0, 8, 68, 0.5, 128) == (0, 80, "function on 0", 700, (1, 1, 1), (68, 0.5, 128, 8), {2: 16})


def test_triton_is_tried_on_each_gpu(gpus, monkeypatch):
    targets = [triton.backends.compiler.GPUTarget(*each) for each in (("unheard of", 1, 32), ("cuda", 90, 32))]
    monkeypatch.setattr(gpus, "get_current_target", lambda: targets[gpus.current])
    assert devices._gpu.__wrapped__(torch.device("cuda", 1)) is not None
    with pytest.warns(UserWarning, match="Triton cannot start.*cuda:0"):
        assert devices._gpu.__wrapped__(torch.device("cuda", 0)) is None


def test_an_empty_tensor_launches_nothing(gpu, monkeypatch):
    monkeypatch.setattr(Launch, "run", None)
    x, weight = gpu.put(np.empty((0, 3), np.float32)), gpu.put(np.ones(3, np.float32))
    assert nonlin.silu(x).shape == (0, 3)
    assert same_bits(gpu.get(nonlin.prelu.grad(x, x, weight, wrt="weight")), np.zeros(3, np.float32))


def test_tensors_on_two_devices_never_reach_a_kernel():
    site, args = Site.in_order(op_of(nonlin.leaky_relu), (torch.Tensor,) * 2), [torch.ones(3), torch.ones(3)]
    assert add_kernel(Lines([]), site, args, args) is not None
    args[1] = args[1].to("meta")
    assert add_kernel(Lines([]), site, args, args) is None


def test_an_out_that_overlaps_is_refused(gpu):
    x = gpu.put(np.arange(9, dtype=np.float32))
    with pytest.raises(ValueError, match="overlaps x"):
        nonlin.silu(x[1:], out=x[:-1])
    assert (gpu.get(x) == np.arange(9)).all()


def test_without_triton_there_is_one_warning_and_the_portable_backend(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(devices, "Gpu", None)
    devices._gpu.cache_clear()
    x = np.linspace(-4, 4, 9, dtype=np.float32)
    try:
        with pytest.warns(UserWarning, match=r"nonlin\[triton\]") as caught:
            results = [gpu.get(f(gpu.put(x))) for f in (nonlin.silu, nonlin.gelu)]
    finally:
        devices._gpu.cache_clear()
    assert len(caught) == 1
    np.testing.assert_allclose(results, [nonlin.silu(x), nonlin.gelu(x)], rtol=1e-5)


_UNDER_THE_VARIABLE = """
import torch, nonlin
from nonlin._backends.gpu import listing
from nonlin._frontends.torch import devices
from nonlin._kernels.dtypes import BFLOAT16

x, alpha = torch.linspace(-9, 9, 96).view(4, 24).bfloat16(), torch.linspace(0.5, 2, 24)
expected = nonlin.snake.grad(x, x, alpha, wrt=("x", "alpha"))
with devices.interpreting():
    assert all(map(torch.equal, nonlin.snake.grad(x, x, alpha, wrt=("x", "alpha")), expected))
op = nonlin.silu._formula.variant(nonlin.silu._formula.usual_selectors()).op
assert "div.rn.f32" in listing.assembly(op, BFLOAT16, "sm_90")
"""


def test_under_triton_interpret(tmp_path):
    """The variable changes what Triton's own functions are when it is imported, so it gets a process to itself."""
    python(_UNDER_THE_VARIABLE, env={"TRITON_INTERPRET": 1, "TRITON_CACHE_DIR": tmp_path}, timeout=300)


def training_step(x, alpha):
    y = nonlin.leaky_relu(nonlin.scaled_softplus(x, alpha) - 1, 0.2)
    return y, *torch.autograd.grad(y, (x, alpha), y)


def leaves():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(600, 256, generator=generator), torch.rand(256, generator=generator) + 0.5
    return [each.cuda().requires_grad_() for each in values]


@on_a_gpu
def test_no_call_waits_for_the_device():
    x, alpha = leaves()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = training_step(x, alpha), training_step(x, alpha)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@on_a_gpu
def test_a_cuda_graph_captures_a_training_step():
    """A capture fails if anything is launched on another stream than the current one."""
    training_step(*leaves())
    graph, (x, alpha) = torch.cuda.CUDAGraph(), leaves()
    with torch.cuda.graph(graph):
        captured = training_step(x, alpha)
    x.detach().mul_(-2)
    graph.replay()
    fresh = [each.detach().clone().requires_grad_() for each in (x, alpha)]
    assert all(map(torch.equal, captured, training_step(*fresh)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device_than_the_current_one():
    x = torch.linspace(-9, 9, 5000)
    y = nonlin.silu(x.to("cuda:1"))
    assert y.device.index == 1 and torch.cuda.current_device() == 0
    assert torch.equal(y.cpu(), nonlin.silu(x))
