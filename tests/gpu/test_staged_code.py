"""The kernels of ops with reductions at real sizes: how many, how large, and their machine code. None is run."""

from importlib import import_module

import pytest
import torch
from support import optional

import nonlin
from nonlin._backends.gpu import listing, mirror
from nonlin._backends.gpu.staged import Staged
from nonlin._cli import main
from nonlin._frontends.torch import devices

optional.triton()
audit = import_module("nonlin._backends.gpu.audit")
compiler = import_module("nonlin._backends.gpu.compiler")
pytestmark = pytest.mark.usefixtures("triton_cache_apart")
long = pytest.mark.long


@nonlin.activation(static="width")
def block(x, w, b, width=0):
    return nonlin.layer_norm(x + nonlin.dropout(x, 0.1), (width,), w, b)


FUNCTIONS = {
    "block": lambda x, w, b: block(x, w, b, len(w)),
    "softmax": lambda x, w, b: nonlin.softmax(x),
    "group_norm": nonlin.activation(lambda x, w, b: nonlin.silu(nonlin.group_norm(x, 32, w, b))),
    "batch_norm": nonlin.activation(lambda x, w, b: nonlin.silu(nonlin.batch_norm(x, None, None, w, b, True))),
}


@pytest.fixture
def plans(monkeypatch):
    """Those of a forward and a backward pass, with float32 weights."""

    def of(name, shape, dtype=torch.bfloat16, layout=torch.contiguous_format):
        found = []
        monkeypatch.setattr(Staged, "run", lambda plan, *_: found.append(plan))
        x = torch.empty(shape, dtype=dtype, memory_format=layout, requires_grad=True)
        w, b = (torch.empty(shape[1], requires_grad=True) for _ in range(2))
        with devices.interpreting():
            y = FUNCTIONS[name](x, w, b)
            torch.autograd.grad(y, (x, w, b), y.detach(), allow_unused=True)
        return found

    return of


def over_the_data(launch):
    return any(not stage.is_small for stage, _ in launch.tiling.stages)


@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [
        ("block", (4096, 4096), [1, 2]),
        ("block", (2**17, 64), [1, 2]),
        ("softmax", (64, 16384), [1, 1]),
        ("softmax", (256, 50257), [1, 1]),
        ("group_norm", (8, 512, 16, 16), [1, 2]),
        ("batch_norm", (32, 256, 28, 28), [1, 1]),
    ],
)
def test_launches(plans, name, shape, counts):
    assert [len(plan.launches) for plan in plans(name, shape)] == counts


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("block", (4, 262_144), torch.contiguous_format),
        ("block", (2048, 32_768), torch.contiguous_format),
        ("softmax", (2, 262_144), torch.contiguous_format),
        ("group_norm", (1, 64, 256, 256), torch.contiguous_format),
        ("group_norm", (1, 320, 128, 128), torch.channels_last),
        ("batch_norm", (8, 3, 224, 224), torch.contiguous_format),
        ("batch_norm", (32, 256, 28, 28), torch.channels_last),
    ],
)
def test_few_long_rows_have_many_programs_and_little_scratch(plans, name, shape, layout):
    for plan in plans(name, shape, layout=layout):
        assert all(launch.programs >= 256 for launch in plan.launches if over_the_data(launch))
        assert plan.scratch_bytes <= 2 * torch.Size(shape).numel() / 4


@pytest.mark.parametrize(("name", "shape"), [("block", (768,)), ("softmax", (200,)), ("group_norm", (256, 8, 8))])
def test_a_new_batch_size_needs_no_new_kernel(plans, name, shape):
    first, *others = (
        [each.source for plan in plans(name, (n, *shape)) for each in plan.launches] for n in (2, 77, 999)
    )
    assert others == [first, first]


SAMPLES = {
    "short rows": ("softmax", (4096, 128), torch.bfloat16),
    "rows": ("block", (512, 4096), torch.bfloat16),
    "float64": ("softmax", (512, 4096), torch.float64),
    "long rows": ("softmax", (4, 262_144), torch.float16),
    "groups": ("group_norm", (8, 256, 32, 32), torch.bfloat16),
    "channels": ("batch_norm", (32, 256, 28, 28), torch.bfloat16),
    "channels_last": ("group_norm", (2, 320, 64, 64), torch.bfloat16, torch.channels_last),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[long] * ((name, target) != ("short rows", "sm_90")))
        for name in SAMPLES
        for target in listing.TARGETS
    ],
)
def test_wide_exact_and_without_spills(plans, name, target):
    for plan in plans(*SAMPLES[name]):
        for launch in plan.launches:
            writes = [each for stage, _ in launch.tiling.stages if not stage.is_small for each in stage.writes]
            wide = ["load"] * bool(writes) + ["store"] * any(each.role == "result" for each in writes)
            assert audit.faults(listing.compile_for(launch, target), wide) == []


def test_the_audit_finds_warps_that_run_across_rows(plans, monkeypatch):
    """With the order of axes that suits the other versions of Triton."""
    (launch,) = plans("softmax", (4096, 128))[1].launches
    other = (3, 7) if compiler.VERSION < (3, 7) else (3, 6)
    monkeypatch.setattr(compiler, "text_of", lambda source: mirror.for_version(source.text, source.rank, other))
    assert audit.faults(listing.compile_for(launch, "sm_90")) == ["scattered warps"]


def test_show_lists_each_kernel(capsys):
    main(["show", "dropout", "--format", "triton"])
    assert capsys.readouterr().out.count("def nonlin_stages(") == 1
    main(["show", "softmax", "--backward", "--target", "sm_90"])
    assert "shfl.sync" in capsys.readouterr().out
