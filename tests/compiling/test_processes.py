"""DDP and FSDP2, in two gloo processes on loopback. Run as a script, this file is one of them."""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.compiling import Spy, kernels_run
from support.processes import two_ranks
from support.twins import Calling, Gated, loss_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin.torch

WIDTH = 256


def forward(first, second, third, unused, x):
    h = third(second(first(x)).tanh() * 2)
    return checkpoint(first, h, use_reentrant=False) if x.shape[0] % 2 else h


def trained(wrap, counts):
    torch.manual_seed(0)
    normalized = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
    model = Calling(forward, Gated(WIDTH), normalized, Gated(WIDTH), nn.Linear(2, 2))
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    torch.manual_seed(1 + dist.get_rank())
    for count in counts:
        loss_of(wrapped(torch.randn(count, WIDTH))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.state_dict().values()]


def check(plain, compiled, counts=(80, 80, 90, 100)):
    """Returns the backend."""
    torch.compiler.reset()
    found, kernels = kernels_run(trained, partial(compiled, backend=(spy := Spy())), counts)
    assert_close(found, trained(plain, counts), rtol=1e-4, atol=1e-5)
    assert kernels.count("add+layer_norm") >= 2 * len(counts), kernels
    assert any("batch_norm" in name for name in kernels), kernels
    return spy


def ddp():
    def wrap(model):
        return DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True)

    def compiled(model, backend):
        return torch.compile(wrap(model), backend=backend)

    assert check(wrap, compiled, (80, 80)).graphs > 2  # Dynamo splits the graph where a bucket ends
    check(wrap, compiled)
    check(wrap, compiled, (81, 81))
    check(wrap, lambda model, backend: wrap(torch.compile(model, backend=backend)), (80, 80))


def fsdp2():
    mesh = init_device_mesh("cpu", (2,))

    def wrap(model):
        for part in (*model.parts[:3], model):
            fully_shard(part, mesh=mesh)
        return model

    def by_parts(model, backend):
        for part in model.parts:
            part.forward = torch.compile(part.forward, backend=backend)
        return wrap(model)

    check(wrap, by_parts, (80, 80, 90, 81))
    whole = partial(fully_shard, mesh=mesh)
    check(whole, lambda model, backend: torch.compile(whole(model), backend=backend), (80, 81))


def patched_fsdp2():
    """The norm's weights are freed before the next layer's backward pass wants its result again."""
    mesh, counts = init_device_mesh("cpu", (2,)), (200, 200, 201)

    def wrap(model):
        for part in (model.parts[1][1], model.parts[1][3], *model.parts[:3], model):
            fully_shard(part, mesh=mesh)
        return model

    def patched(model):
        nonlin.torch.patch(model, recompute=True)
        return wrap(model)

    found, kernels = kernels_run(trained, patched, counts)
    assert_close(found, trained(wrap, counts), rtol=1e-4, atol=1e-5)
    assert len(kernels) >= 2 * len(counts), kernels


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "patched_fsdp2"])
def test_two_processes_train_as_they_do_in_eager(kind, tmp_path):
    two_ranks(__file__, tmp_path, kind)


if __name__ == "__main__":
    store = dist.FileStore(str(Path(sys.argv[2], "store")), 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=timedelta(seconds=120))
    globals()[sys.argv[3]]()
    dist.destroy_process_group()
