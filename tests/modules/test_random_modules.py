"""Random parents and children, patched, against their originals: plain, and under a checkpoint watched in one run."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import nonlin.torch
from nonlin._frontends.torch import private
from nonlin.torch._compiling import running
from nonlin.torch._patching import fusing

CALLS = {
    4: ["F.silu(A)", "A.tanh()", "F.relu(A)", "A.sigmoid()", "F.leaky_relu(A, 0.5)", "A + B", "A * B"],
    3: ["F.relu(A, inplace=True)", "F.leaky_relu(A, 0.5, inplace=True)", "F.silu(A, inplace=True)"],
    2: ["A * self.w", "A + self.w", "A * 2.0", "A * self.w.sigmoid()", "A @ B / 8"],
    1: ["A.float()", "A.to(B.dtype)", "F.dropout(A, 0.0)", "A.contiguous()", "A.view(8, 8)", "A.t()",
        "F.dropout(A, 0.3)", "A.double().float()", "A.clone()", "F.pad(A, (1, -1))", "A.double().view(8, 8).float()"],
}  # fmt: skip
CHILDREN = [
    *["nn.Linear(8, 8)", "nn.BatchNorm1d(8)"] * 3, "nn.LayerNorm(8)", "nn.GroupNorm(2, 8)", "nn.SiLU()", "nn.Tanh()",
    "nn.ReLU(True)", "nn.SiLU(True)", "nn.Dropout(0.0)", "nn.Dropout(0.3)", "nn.Identity()",
    "nn.Sequential(nn.ReLU(True), nn.Linear(8, 8))",
]  # fmt: skip
# What random programs seldom hit: the children, and the parent's lines.
KNOWN = {
    "overtaken": ([], ["t = F.relu(x)", "u = x @ x", "return t @ u"]),
    "unused": ([], ["t = x.tanh()", "return x @ x"]),
    "overwritten": (["nn.SiLU()", CHILDREN[-1]], ["v = x @ x", "a = self.c0(v * 2.0)", "return a * self.c1(v)"]),
    "read twice": (["nn.Linear(8, 8)"], ["v = x @ x", "return F.silu(v) * self.c0(x) * v"]),
    "deep": ([], ["v = x @ x", *["v = F.silu(v, inplace=True).view(8, 8)"] * 7, "return v @ x"]),
    "cast": ([], ["v = F.silu(x @ x).view(8, 8).bfloat16()", "return (v @ v).float()"]),
    "other branch": ([], ["t = F.silu(x)", "return x @ x if (x * x).sum() < 0 else t"]),
    "norm": (["nn.BatchNorm1d(8)"], ["a = self.c0(x)", "b = x @ x", "return F.silu(a) + b"]),
}


@pytest.fixture(autouse=True)
def small_weights(monkeypatch):
    """As in a real model, the data is large enough to be fused, and a weight is not."""
    monkeypatch.setattr(running, "SMALLEST", 16)
    monkeypatch.setattr("nonlin.torch._patching.binding.AMPLE", 2)
    fusing.fused.cache_clear()
    yield
    fusing.fused.cache_clear()


def module_of(lines, children=()):
    scope = {"F": F, "nn": nn, "module_of": module_of}
    exec("\n    ".join(["def forward(self, x):", *lines]), scope)
    module = type("Random", (nn.Module,), {"forward": scope["forward"]})()
    module.w = nn.Parameter(torch.rand(8) + 0.5)
    for k, child in enumerate(children):
        module.add_module(f"c{k}", eval(child, scope))
    return module


def program(seed):
    rng = random.Random(seed)

    def body(count, children):
        lines, names = ["v = x @ x / 4"] * bool(children), ["v" if children else "x"]
        for k in range(count):
            text = rng.choice(*rng.choices([*CALLS.values()], [*CALLS]))
            text = f"self.c{rng.randrange(children)}(A)" if children and rng.random() < 0.5 else text
            first = names[-1] if rng.random() < 0.65 else rng.choice(names)
            lines.append(f"v{k} = " + text.replace("A", first).replace("B", rng.choice(names)))
            names.append(f"v{k}")
        return [*lines, f"return {rng.choice([names[-1]] * 3 + names)}" + f" * {rng.choice(names)}" * bool(children)]

    def child():
        return rng.choice(CHILDREN) if rng.random() < 0.6 else f"module_of({body(rng.randint(1, 3), 0)})"

    children = [child() for _ in range(rng.randint(1, 3))]
    return children, body(rng.randint(3, 6), len(children))


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def watching(model, watcher):
    if watcher in ("functions", "flops"):
        return Passing() if watcher == "functions" else FlopCounterMode(display=False)
    return getattr(model, watcher).register_forward_hook(lambda *_: None) if watcher else nullcontext()


def outcome(children, lines, options, is_checkpointed, watcher=None, when=0):
    torch.manual_seed(0)
    model, x, g = module_of(lines, children), torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    if options is not None:
        nonlin.torch.patch(model, **options)
    runs = itertools.count()

    def run(x):
        with watching(model, watcher if next(runs) == when else None):
            return model(x)

    with set_checkpoint_early_stop(False):  # or the buffers would depend on where the second run stops
        y = checkpoint(run, x, use_reentrant=False) if is_checkpointed else run(x)
    y.backward(g)
    return y, x.grad, [each.grad for each in model.parameters()], [*model.buffers()], torch.get_rng_state()


def holds(children, lines):
    """False if PyTorch itself refuses the program."""
    try:
        expected = [outcome(children, lines, None, each) for each in (False, True)]
    except RuntimeError:
        return False
    watchers = [*["functions", "flops"] * (private.modes is not None), *(f"c{k}" for k in range(len(children)))]
    cases = [(False,), (True,), *itertools.product([True], watchers, (0, 1))]
    for recompute, case in itertools.product((False, True), cases):
        label = f"{children}\n{lines}\n{recompute=}, {case}"
        try:
            found = outcome(children, lines, {"recompute": recompute}, *case)
            torch.testing.assert_close(found, expected[case[0]], rtol=2e-3, atol=2e-3)
        except (AssertionError, RuntimeError) as error:
            is_watched = case[1:] and "modified by an inplace operation" in str(error)
            if not is_watched:  # which docs/models.md gives as a limit
                raise AssertionError(label) from error
    return True


@pytest.mark.parametrize("name", KNOWN)
def test_known_programs(name):
    assert holds(*KNOWN[name])


@pytest.mark.parametrize("first", [0, *(pytest.param(k, marks=pytest.mark.long) for k in range(20, 400, 20))])
def test_random_programs(first):
    assert sum(holds(*program(seed)) for seed in range(first, first + 20)) >= 10


def test_inference_tensors_wait_for_a_module_that_may_write():
    model, x = module_of(KNOWN["overwritten"][1], KNOWN["overwritten"][0]), torch.randn(8, 8)
    with torch.inference_mode():
        expected = model(x)
        nonlin.torch.patch(model)
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x.data])
def test_a_hook_writes_to_what_an_activation_is_waiting_with(through):
    results = []
    for is_patched in (False, True):
        torch.manual_seed(0)
        model = module_of(["v = x @ x", "return F.silu(v + 1) * self.c0(v)"], ["nn.Linear(8, 8)"])
        model.c0.register_forward_pre_hook(lambda _, args: [through(args[0]).mul_(2)].clear())
        if is_patched:
            nonlin.torch.patch(model)
        with torch.autograd.graph.save_on_cpu():
            y = model(x := torch.randn(8, 8, requires_grad=True))
        results.append((y, torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
