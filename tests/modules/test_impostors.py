"""Random modules that only look like activations give the same results patched as unpatched."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
from support.modules import kernels_in
from torch import nn
from torch.nn import functional as F

import nonlin.torch as nt

VALUES = """
    F.silu({x}); F.gelu({x}, approximate="tanh"); {x}.tanh(); {x} * {x}.sigmoid(); F.relu({x}) ** 2; {x}.sin() * {y}
    F.leaky_relu({x}, self.slope); F.softplus({x}) - 1; {x} + {y}; {x} * {y}; {x} * self.weight; 1 - {x} / 3
    {x}.clamp(max=self.slope); torch.where({x} > {y}, {x}, 0.5 * {y}); {x} * torch.sigmoid({x}.detach())
    {x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1); {x} - {y}.amax(0, keepdim=True)
    {x}.softmax(-1); {x}.float().tanh().to({x}.dtype); {x}.to({x}.dtype); {x} if {x} is {y} else -{y}
    self.linear({x}); self.act({x}); self.act({x}) * self.linear({y}); self.norm({x}); self.batch({x}); self.same({x})
    self.act(self.batch({x})); self.batch({x}) * self.batch.running_mean; self.block({x}); self.batch({x}).tanh() + {y}
    self.writer({x}); self.act({x}) * self.writer({y}); helper({x}); helper({x}, {y}); self.method({x})
    {x} * self.counter
    {x}.t().t(); {x}.view(-1).view({x}.shape); torch.cat({x}.chunk(2, -1)[::-1], -1); {x}.contiguous()
    F.dropout({x}, 0.3, self.training); F.dropout({x}, 0.0); {x} + torch.rand_like({x}); Straight.apply({x})
    F.silu({x}) if {x}.sum() > 0.37 else {y}; {x}.tanh() if type(self.norm) is nn.LayerNorm else {y}
    {x} * SETTINGS["gain"]; {x}.cos() if isinstance({x}, torch.Tensor) and {y}.requires_grad else {y}
    F.relu({x}, inplace=True); F.hardtanh({x}, -1.0, 1.0, True); {x}.mul_(0.5); F.silu({x}, inplace=True); [{x}, {y}][1]
"""
STATEMENTS = """
    {x} += {y}; {x}.data.mul_(0.5) if not {x}.requires_grad else None; LOG.append({x}); SETTINGS.update(gain=2.0)
    {x}.requires_grad and {x}.register_hook(double); self.scale.mul_(1.5); self.batch({x}); {x}, {y} = {y}, {x}
"""
VALUES, STATEMENTS = (
    [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()] for text in (VALUES, STATEMENTS)
)
ACTIVATIONS = [
    nn.SiLU(),
    nn.ReLU(),
    nn.ReLU(inplace=True),
    nn.Tanh(),
    nn.PReLU(6),
    nn.LayerNorm(6),
    nn.ELU(inplace=True),
]
HOOKS = [None, None, lambda _, args, y: None, lambda _, args, y: y * 2]


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)


class Impostor(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.linear, self.norm, self.batch = act, nn.Linear(6, 6), nn.LayerNorm(6), nn.BatchNorm1d(6)
        self.same, self.writer = nn.Identity(), nn.Sequential(nn.Hardtanh(inplace=True), nn.Linear(6, 6))
        self.block = nn.Sequential(self.batch, act, self.linear)
        self.weight, self.slope, self.reads = nn.Parameter(torch.randn(6)), 0.25, 0
        self.register_buffer("scale", torch.ones(6))

    @property
    def counter(self):
        self.reads += 1
        return 1 + self.reads % 2

    def method(self, x):
        return (x + self.scale).tanh()


def helper(x, other=1.5):
    return F.elu(x) * other


def source_of(rng):
    names, lines = ["x"], []
    for k in range(rng.randint(2, 7)):
        x, y = rng.choice(names[-2:]), rng.choice(names)
        if rng.random() < 0.15:
            lines.append(rng.choice(STATEMENTS).format(x=x, y=y))
        else:
            names.append(rng.choice([f"v{k}", f"v{k}", x]))
            lines.append(f"{names[-1]} = {rng.choice(VALUES).format(x=x, y=y)}")
    return "\n    ".join(["def forward(self, x):", *lines, f"return {names[-1]}.sin() * 2, {rng.choice(names)}"])


def observed(seed, is_patched, way=None):
    rng, names = random.Random(seed), {**globals(), "LOG": [], "SETTINGS": {"gain": 0.5}, "double": lambda g: 2 * g}
    exec(source := source_of(rng), names)
    torch.manual_seed(seed)
    module = type("Case", (Impostor,), {"forward": names["forward"]})(copy.deepcopy(rng.choice(ACTIVATIONS)))
    model, recompute = nn.Sequential(nn.Linear(6, 6), nn.GELU(), module).double(), rng.random() < 0.5
    for child in (module.act, module.batch):
        if hook := rng.choice(HOOKS):
            child.register_forward_hook(hook)
    if is_patched:
        nt.patch(model, recompute=recompute)
    x = torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
    with (way or rng.choice([nullcontext, nullcontext, torch.autograd.graph.save_on_cpu, torch.no_grad]))():
        y, other = model(x)
    seen = [y, other, *names["LOG"]]
    found = [[each.detach().clone() for each in seen], [*model.buffers()], torch.rand(()), module.reads]
    found.append([[(a is b, a.requires_grad) for a in seen] for b in seen])
    if y.requires_grad:
        wrt = [x, *model.parameters(), *(each for each in seen[1:] if each.requires_grad)]
        first = torch.autograd.grad((y * other).sum(), wrt, create_graph=True, materialize_grads=True)
        found += [first, torch.autograd.grad(sum(each.square().sum() for each in first), x, materialize_grads=True)]
    return source, found, kernels_in(y)


@pytest.mark.parametrize(
    "seeds", [range(40), *(pytest.param(range(k, k + 500), marks=pytest.mark.long) for k in (40, 540))], ids=str
)
def test_patched_is_as_unpatched(seeds, any_size):
    fused = 0
    for seed in seeds:
        try:
            observed(seed, False, nullcontext)
            source, expected, _ = observed(seed, False)
        except RuntimeError:  # it writes to what autograd has saved
            continue
        try:
            _, found, kernels = observed(seed, True)
            tolerance = 1e-3 if ".float()" in source else 1e-7
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        except Exception as error:
            error.add_note(f"seed {seed}\n{source}")
            raise
        fused += kernels > 1
    assert fused >= len(seeds) / 3
