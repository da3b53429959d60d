"""Graphs on PyTorch tensors, and the device and stream that they run on."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin.graph import _devices

x, w = graph.placeholder("x"), graph.placeholder("w")


def test_tensors_in_give_tensors_out():
    data, weight = torch.randn(2, 3, 4, requires_grad=True), torch.rand(3, requires_grad=True)
    mask = graph.constant(np.arange(4) > 0)
    y = m.where(mask, torch.tensor(2.0) * nonlin.prelu(x, w) * np.ones(4, np.float32), 0)
    got = graph.Executor([y, *graph.gradients(y, [x, w])]).run({x: data.detach(), w: weight.detach()})
    expected = 2 * torch.prelu(data, weight) * (torch.arange(4) > 0)
    torch.testing.assert_close(got, [expected, *torch.autograd.grad(expected.sum(), [data, weight])])


def test_a_node_runs_on_its_ctx_and_passes_it_on():
    before = x + 1
    moved = nonlin.relu(before)
    moved.ctx = "meta"
    after = moved * 2
    assert after.ctx == graph.gradients(after, [x])[0].inputs[-1].ctx == "meta"
    executor = graph.Executor([before, after])
    here, there = executor.run({x: np.zeros(3, np.float32)})
    assert isinstance(here, np.ndarray) and there.device.type == "meta" and len(executor.plan) == 2
    assert graph.Executor(before, ctx=torch.device("meta")).run({x: torch.zeros(3)}).device.type == "meta"
    with pytest.raises(ValueError, match="'cpu' or 'cuda:0', got 'gpu'"):
        graph.Executor(before, ctx="gpu")


@pytest.mark.parametrize(("handle", "stream"), [("a stream", "a stream"), (1234, (1234, "cuda:1")), (None, None)])
def test_a_gpu_pass_is_launched_inside_its_device_and_stream(monkeypatch, handle, stream):
    """With stand-ins for torch.cuda and for the copy to the GPU."""
    current, seen = [], []

    @contextmanager
    def entered(value):
        current.append(value)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *args: args)
    monkeypatch.setattr(_devices, "moved", lambda value, device: seen.append([*current, device]) or value)
    out = torch.empty(2)
    nonlin.relu(graph.placeholder("x", ctx="cuda:1")).compute([torch.tensor([-1.0, 2.0])], out, handle)
    assert seen == [[stream, "cuda:1", "cuda:1"]] and out.tolist() == [0, 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_stream():
    stream, data = torch.cuda.Stream(), np.linspace(-3, 3, 1000, dtype=np.float32)
    result = graph.Executor(nonlin.silu(x), ctx="cuda:0").run({x: data}, stream_handle=stream)
    stream.synchronize()
    np.testing.assert_array_equal(result.cpu().numpy(), nonlin.silu(data))
