"""DDP, FSDP2 and DTensor, in two gloo processes on loopback. Run as a script, this file is one of them."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.framed_cases import FRAMED
from support.processes import two_ranks
from support.torch_cases import PAIRS, inputs, serf, value_and_gradients
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import nonlin


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(6, 10), torch.nn.Linear(5, 6)
        self.alpha = torch.nn.Parameter(torch.rand(5) + 0.5)

    def forward(self, x, fused=True):
        h = self.first(x)
        if fused:
            return nonlin.leaky_relu(self.second(nonlin.snake(nonlin.swiglu(h), self.alpha)), 0.2, inplace=True)
        h = F.silu(h[:, :5]) * h[:, 5:]
        return F.leaky_relu(self.second(h + (self.alpha * h).sin() ** 2 / self.alpha), 0.2)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(wrap, reference_too=False):
    """Each rank takes half of every batch, and ends with the weights of PyTorch's own ops on the whole of it."""
    model, reference = wrap(Network()), wrap(Network()) if reference_too else Network()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    for step in range(3):
        x, _ = inputs(8, torch.float32, seed=step)
        half = x.chunk(2)[dist.get_rank()]
        model(half).square().mean().backward()
        reference(half if reference_too else x, fused=False).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close([*map(whole, model.parameters())], [*map(whole, reference.parameters())])


def ddp(mesh):
    train(torch.nn.parallel.DistributedDataParallel)


def fsdp2(mesh):
    from torch.distributed.fsdp import fully_shard

    # Over gloo, 2.8 does not arrive at the whole batch's weights with PyTorch's own ops either.
    train(lambda model: fully_shard(model, mesh=mesh), reference_too=torch.__version__ < "2.9")


def placed(tensor, mesh, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor * (1.5, -0.5)[dist.get_rank()], mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement])


FUNCTIONS = [
    *((each.ours, each.theirs) for each in PAIRS if each.name in ("snake", "serf")),
    (nonlin.prelu, F.prelu),
    (lambda x, p: nonlin.swiglu(x), lambda x, p: F.silu(x[:, :3]) * x[:, 3:]),
    (lambda x, p: nonlin.relu(x), lambda x, p: F.relu(x)),
    (lambda x, p: nonlin.relu6(x), lambda x, p: F.relu6(x)),
]


def two_orders(f, x, p):
    args = [x.requires_grad_(), p.requires_grad_()]
    y = f(*args)
    first = [
        each
        for each in torch.autograd.grad((y * y).sum(), args, create_graph=True, allow_unused=True)
        if each is not None
    ]
    return y, *first, *torch.autograd.grad((first[0] * first[0]).sum(), args[: len(first)])


def dtensor(mesh):
    for ours, theirs in FUNCTIONS:
        for rows, placement, of_p in [
            (5, Shard(0), Replicate()),
            (1, Shard(0), Shard(0)),
            (5, Shard(1), Shard(0)),
            (5, Shard(1), Replicate()),
            (5, Replicate(), Shard(0)),
            (5, Partial(), Replicate()),
        ]:
            x, p = inputs(rows)
            found = two_orders(ours, placed(x, mesh, placement), placed(p, mesh, of_p))
            assert found[0].placements == (Replicate() if placement.is_partial() else placement,)
            assert_close([*map(whole, found)], [*two_orders(theirs, x, p)])


def dtensor_without_communication(mesh):
    from torch.distributed.tensor.debug import CommDebugMode

    x, p = inputs()
    x, p = placed(x, mesh, Shard(0)).requires_grad_(), placed(p, mesh, Replicate()).requires_grad_()
    with CommDebugMode() as communication:
        y = nonlin.relu(nonlin.snake(x, p))
        dx, dp = torch.autograd.grad(y, (x, p), y)
    assert communication.get_total_counts() == 0
    assert (dx.placements, dp.placements) == ((Shard(0),), (Partial(),))


def dtensor_in_place(mesh):
    x, _ = inputs()
    for placement in (Shard(1), Partial()):
        for name in ("relu", "silu"):
            leaf = placed(x, mesh, placement).requires_grad_()
            h = leaf.clone()
            assert getattr(nonlin, name)(h, inplace=True) is h
            found = whole(h), whole(torch.autograd.grad(whole(h).sum(), leaf)[0])
            expected = getattr(F, name)(plain := x.clone().requires_grad_())
            assert_close(found, (expected, *torch.autograd.grad(expected.sum(), plain)))


def dtensor_beside_plain_tensors(mesh):
    x, p = inputs()
    sharded = placed(x, mesh, Shard(0))
    with pytest.raises(TypeError, match="beta must be a DTensor"):
        serf(sharded, p)
    found = value_and_gradients(lambda scalar: whole(serf(sharded, scalar)), p[0])
    assert_close(found, value_and_gradients(lambda scalar: serf(x, scalar), p[0]))


def dtensor_compiled(mesh):
    x, p = inputs()
    compiled = torch.compile(lambda x, p: nonlin.relu(serf(x, p)), backend="aot_eager", fullgraph=True)
    found = value_and_gradients(
        lambda x, p: whole(compiled(x, p)), placed(x, mesh, Shard(1)), placed(p, mesh, Replicate())
    )
    assert_close([*map(whole, found)], [*value_and_gradients(lambda x, p: F.relu(PAIRS[-1].theirs(x, p)), x, p)])


def reduced(mesh, names=("softmax",)):
    """Rows, groups and channels that are sharded are gathered, and the shards may be uneven or empty."""
    for pair in (each for each in FRAMED if each.name in names):
        for rows, placement, of_p in [(5, Shard(0), Replicate()), (5, Shard(1), Shard(0)), (5, Partial(), Replicate())]:
            x, p = inputs(rows)
            found = two_orders(pair.ours, placed(x, mesh, placement), placed(p, mesh, of_p))
            assert_close([*map(whole, found)], [*two_orders(pair.theirs, x, p)], msg=f"{pair} {placement}: {{}}".format)


def all_reduced(mesh):
    reduced(mesh, [each.name for each in FRAMED])
    norms_without_communication(mesh, ("rms_norm", "group_silu"))
    x = torch.randn(3, 4, 1, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for rows in (3, 1):
        for axis in range(4):
            found = nonlin.softmax(nonlin.group_norm(placed(x[:rows], mesh, Shard(axis)), 2), (0, 3))
            expected = F.group_norm(x[:rows], 2).exp()
            assert found.placements == (Shard(axis),)
            assert_close(whole(found), expected / expected.sum((0, 3), keepdim=True))


def reduced_compiled(mesh):
    pair, (x, p) = next(each for each in FRAMED if each.name == "layer_norm"), inputs()
    for placement in (Shard(0), Shard(1)):
        compiled = torch.compile(pair.ours, backend="aot_eager", fullgraph=True)
        sharded = placed(x, mesh, placement), placed(p, mesh, Replicate())
        found = value_and_gradients(lambda x, p, f=compiled: whole(f(x, p)), *sharded)
        assert_close([*map(whole, found)], [*value_and_gradients(pair.theirs, x, p)])
    y = whole(
        torch.compile(lambda x: nonlin.dropout(x), backend="aot_eager")(placed(torch.ones(2, 99), mesh, Shard(0)))
    )
    assert not torch.equal(*y)


def norms_without_communication(mesh, names=("layer_norm",)):
    from torch.distributed.tensor.debug import CommDebugMode

    for pair in (each for each in FRAMED if each.name in names):
        x, p = inputs()
        x, p = placed(x, mesh, Shard(0)).requires_grad_(), placed(p, mesh, Replicate()).requires_grad_()
        with CommDebugMode() as communication:
            y = nonlin.softmax(pair.ours(x, p))
            dx, dp = torch.autograd.grad(y, (x, p), y)
        assert communication.get_total_counts() == 0, pair
        assert (dx.placements, dp.placements) == ((Shard(0),), (Partial(),))


def running_statistics(mesh):
    for placement in (Shard(0), Shard(1)):
        x, expected = inputs(5)[0], torch.ones(2, 6, dtype=torch.float64)
        statistics = [placed(each.clone(), mesh, Replicate()) for each in expected]
        y = nonlin.batch_norm(placed(x, mesh, placement), *statistics, training=True)
        assert y.placements == (placement,)
        assert_close(whole(y), F.batch_norm(x, *expected, training=True))
        assert_close([each.to_local() for each in statistics], [*expected])


def dropout(mesh):
    for placement in (Shard(0), Replicate()):
        torch.manual_seed(0)
        x = placed(torch.ones(2, 100), mesh, placement).requires_grad_()
        y = nonlin.dropout(x)
        assert y.placements == (placement,) and not torch.equal(*whole(y))
        assert torch.equal(whole(torch.autograd.grad(whole(y).sum(), x)[0]), whole(y))


CHECKS = [
    ddp,
    fsdp2,
    dtensor,
    dtensor_without_communication,
    dtensor_in_place,
    dtensor_beside_plain_tensors,
    dtensor_compiled,
    reduced,
    norms_without_communication,
    running_statistics,
    dropout,
]
LONG_CHECKS = [all_reduced, reduced_compiled]


def main(rank, folder, checks):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    mesh, faults = init_device_mesh("cpu", (2,)), {}
    for check in checks:
        try:
            check(mesh)
        except Exception:
            faults[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


@pytest.mark.parametrize("checks", ["CHECKS", pytest.param("LONG_CHECKS", marks=pytest.mark.long)])
def test_two_processes(checks, tmp_path):
    """One test for all the checks, since starting the processes is most of the time."""
    two_ranks(__file__, tmp_path, checks)
    faults = [fault for rank in (0, 1) for fault in json.loads((tmp_path / f"{rank}.json").read_text()).values()]
    assert not faults, "\n".join(faults)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), globals()[sys.argv[3]])
