"""What `patch` takes for an activation or a gated MLP, and what it must leave alone."""

import math
import random
import weakref

import numpy as np
import pytest
import torch
from support.modules import assert_same, kernels_in, patched_copy, saved_bytes
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2CLS, ACT2FN, XIELUActivation
from transformers.models.dac.modeling_dac import Snake1d

import nonlin.torch as nt

X = 4 * torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
NOT_ELEMENTWISE = {"MultiheadAttention", "Softmax", "Softmax2d", "Softmin", "LogSoftmax"}
NOT_IN_THE_CATALOG = {"gelu_10", "laplace", "linear", "sqrtsoftplus"}
SETTINGS, LOG, SCALE = {"clamp": False}, [], 1.0


def leaf(forward):
    module = type("Mystery", (nn.Module,), {"forward": forward})()
    module.alpha, module.beta = nn.Parameter(torch.linspace(0.5, 2, 8)), nn.Parameter(torch.tensor(0.7))
    return module


def mlp(forward, act=None):
    torch.manual_seed(0)
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.a, module.b, module.both, module.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(8, 8)
    module.act, module.limit = act or nn.SiLU(), None
    return module


def standard_modules():
    for name in sorted(set(nn.modules.activation.__all__) - NOT_ELEMENTWISE):
        cls, args = getattr(nn, name), (0.5, -1.0) if name == "Threshold" else ()
        yield pytest.param(cls(*args), id=name)
        if hasattr(cls(*args), "inplace"):
            yield pytest.param(cls(*args, inplace=True), id=f"{name}-inplace")
    for name in sorted(set(ACT2CLS) - NOT_IN_THE_CATALOG):
        yield pytest.param(ACT2FN[name].float(), id=name)
    yield pytest.param(Snake1d(8), id="Snake1d")


def assert_fused(module, kernel=None, x=X):
    twin, report = patched_copy(module)
    assert report.replaced[0].name == "", report
    assert kernel in (None, report.replaced[0].detail)
    assert kernels_in(twin(x.clone().requires_grad_() + 0)) == 1
    assert_same(module, twin, x, rtol=1e-5, atol=2e-5)
    return twin


@pytest.mark.parametrize("module", list(standard_modules()))
def test_a_standard_activation_is_replaced_and_keeps_no_more(module):
    twin, x = assert_fused(module), X.clone().requires_grad_()
    for follow in (torch.sin, torch.neg):  # a next layer that keeps its input, and one that does not
        before, after = (saved_bytes(each, lambda: follow(each(x + 0))) for each in (module, twin))  # noqa: B023
        assert after <= before


@pytest.mark.parametrize(
    ("kernel", "forward"),
    [
        ("silu", lambda self, x: x.sigmoid() * x),
        ("silu", lambda self, x: F.silu(x.float()).to(x.dtype)),
        ("swish", lambda self, x: torch.mul(x, torch.sigmoid(x * self.beta))),
        ("swish", lambda self, x: x * torch.sigmoid(1.7021 * x)),
        ("quick_gelu", lambda self, x: torch.sigmoid(x * 1.702) * x),
        ("gelu", lambda self, x: x / 2 + x / 2 * (x * math.sqrt(0.5)).erf()),
        ("gelu (tanh)", lambda self, x: x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))),
        ("gelu", lambda self, x: 0.5 * x * (1 + torch.erf(x / torch.sqrt(torch.tensor(2.0))))),
        ("gelu (tanh)", lambda self, x: 0.5 * x * (1 + torch.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("mish", lambda self, x: x * F.softplus(x).tanh()),
        ("hardswish", lambda self, x: x * F.relu6(x + 3) / 6),
        ("star_relu", lambda self, x: self.alpha * F.relu(x) ** 2 + self.beta),
        ("snake", lambda self, x: x + torch.sin(x * self.alpha.exp()) ** 2 / self.beta),
        ("leaky_relu", lambda self, x: F.leaky_relu(input=x, negative_slope=0.3)),
    ],
)
def test_any_spelling_is_recognized(kernel, forward):
    assert_fused(leaf(forward).double(), kernel, X.double())


def packed(self, x):
    up, gate = self.both(x).split(x.shape[-1], dim=-1)
    return self.out(F.dropout(up * self.act(gate), 0.5, self.training))


def interleaved(self, x):
    batch, length, _ = x.shape
    both = self.both(x).view(batch, length, -1, 2)
    return self.out(self.act(both[..., 0]) * both[..., 1])


def split(self, x):
    gate = self.act(self.a(x))
    if self.limit is not None:
        gate = gate.clamp(max=self.limit)
    return self.out(gate * self.b(x))


@pytest.mark.parametrize(
    ("kernel", "module"),
    [
        ("swiglu", mlp(packed)),
        ("swiglu", mlp(interleaved)),
        ("swiglu", mlp(lambda self, x: self.out(self.b(x) * F.silu(self.a(x))))),
        ("swiglu", mlp(lambda self, x: (gate := self.a(x)) * self.b(x) * gate.sigmoid())),
        ("geglu (tanh)", mlp(split, ACT2FN["gelu_new"])),
        ("reglu", mlp(split, nn.ReLU())),
        ("gated squared_relu", mlp(split, ACT2FN["relu2"])),
        ("gated leaky_relu", mlp(split, nn.LeakyReLU(0.3))),
        ("gated sigmoid", mlp(packed, nn.Sigmoid())),
    ],
)
def test_a_gated_mlp_is_fused(kernel, module):
    twin = assert_fused(module, kernel)
    assert_same(module.eval(), twin.eval(), X, rtol=1e-5, atol=2e-5)
    assert saved_bytes(twin, lambda: twin(X)) <= saved_bytes(module, lambda: module(X))


def counting(self, x):
    self.calls = 1
    return F.silu(x)


def swallowing(self, x):
    try:
        return F.silu(x.clamp(max=1e30))
    except BaseException:
        return F.silu(x)


def logging_quietly(self, x):
    try:
        print(end="")
    except BaseException:
        return F.silu(x)
    return 2 * x


def unused_write(self, x):
    y = F.silu(x)
    F.relu(x, inplace=True)
    return y


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.relu(x))
    backward = staticmethod(lambda ctx, g: g)


class ClampedSiLU(nn.SiLU):
    def forward(self, input):
        return super().forward(input).clamp(max=1e30)


@pytest.mark.parametrize(
    "module",
    [
        ClampedSiLU(),
        *(ACT2FN[name] for name in sorted(NOT_IN_THE_CATALOG)),
        *map(
            leaf,
            [
                lambda self, x: F.silu(x) * 1.00001,
                lambda self, x: F.silu(x) + 1e-20,
                lambda self, x: F.silu(F.hardtanh(x, -1e30, 1e30)),
                lambda self, x: F.silu(torch.min(x, 1e30 * self.beta)),
                lambda self, x: F.silu(x + 1e6 - 1e6),
                lambda self, x: x * 0.5 * (1 + torch.tanh(0.7978 * (x + 0.044715 * x**3))),
                lambda self, x: x * torch.sigmoid(x.detach()),
                lambda self, x: x * F.softplus(x, threshold=2).tanh(),
                lambda self, x: F.silu(x) if x.abs().max() < 1e30 else x,
                lambda self, x: F.silu(x) if x.shape[0] < 10**6 else x,
                lambda self, x: F.silu(x) if x.dtype is not torch.float16 else x,
                lambda self, x: F.silu(x) if not x.requires_grad else x,
                lambda self, x: F.silu(x) if not isinstance(x, nn.Parameter) else x,
                lambda self, x: F.silu(x) if torch.is_grad_enabled() else x,
                lambda self, x: F.silu(x) if random.random() > 1e-9 else x,
                lambda self, x: F.silu(x) if np.random.rand() > 1e-9 else x,
                lambda self, x: F.silu(x) if torch.rand(()) > 1e-9 else x,
                lambda self, x: F.silu(x) if not SETTINGS["clamp"] else x,
                lambda self, x: LOG.append(x) or F.silu(x),
                lambda self, x: F.relu(StraightThrough.apply(x)),
                counting,
                swallowing,
                logging_quietly,
                unused_write,
            ],
        ),
        mlp(lambda self, x: self.out(self.act(self.a(x).clamp(max=1e30)) * self.b(x))),
        mlp(lambda self, x: self.out(self.act(self.a(x)) * (self.b(x) + 1))),
        mlp(lambda self, x: self.out(self.act(self.a(x)) * self.b(x) * 0.5)),
        mlp(lambda self, x: self.out(self.act(self.a(x)) * self.b(x)) * 0.5),
        mlp(lambda self, x: ((gate := self.act(self.a(x))) * self.b(x), gate)),
        mlp(split, ClampedSiLU()),
    ],
)
def test_a_module_that_differs_is_left_alone_and_reported(module):
    cls, attributes, seed = type(module), set(vars(module)), torch.get_rng_state()
    report = nt.patch(module)
    assert type(module) is cls
    assert report.skipped[0].name == ""
    assert report.skipped[0].detail in str(report)
    assert (set(vars(module)), LOG) == (attributes, [])
    assert torch.equal(seed, torch.get_rng_state())


def test_a_subclass_that_changes_nothing_is_replaced():
    class Named(nn.SiLU):
        def forward(self, input):
            return super().forward(input)

    assert_fused(Named(), "silu")


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "limit", 0.5),
        lambda module: setattr(module.act, "negative_slope", 0.5),
        lambda module: setattr(module, "act", ClampedSiLU()),
        lambda module: setattr(module.act, "forward", torch.cos),
        lambda module: setattr(module, "a", nn.Sequential(module.a, nn.Tanh())),
        lambda module: module.act.register_forward_hook(lambda _, args, y: y + 1),
        lambda module: module.act.register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda module: module.act.register_full_backward_hook(lambda _, grads, g: (grads[0] * 2,)),
    ],
)
def test_a_change_after_patching_takes_effect(change):
    module = mlp(split, nn.LeakyReLU())
    twin = assert_fused(module)
    change(module)
    change(twin)
    assert_same(module, twin, X)


def test_a_changed_global_or_class_takes_effect(monkeypatch):
    module = leaf(lambda self, x: x * torch.sigmoid(SCALE * x))
    twin = assert_fused(module, "silu")
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(module, twin, X)
    type(module).forward = lambda self, x: x.cos()
    assert_same(module, twin, X)


def test_each_way_through_a_branch_is_followed():
    def forward(self, x):
        gate = self.a(x) if x.ndim == 3 else self.out(self.a(x))
        y = self.act(gate) * self.b(x)
        return self.out(y) if x.shape[0] > 1 else y

    module = mlp(forward)
    twin = assert_fused(module)
    for x in (X, X[0], X[:1], X[0, :1]):
        assert_same(module, twin, x)
        assert kernels_in(twin(x)) == 1


@pytest.mark.parametrize("frozen", ["a", "b"])
def test_a_half_frozen_mlp_keeps_no_more(frozen):
    module = mlp(split)
    getattr(module, frozen).requires_grad_(False)
    twin, _ = patched_copy(module)
    assert saved_bytes(twin, lambda: twin(X)) <= saved_bytes(module, lambda: module(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("module", [Snake1d(8), XIELUActivation(), XIELUActivation(dtype=torch.float32)])
def test_mixed_dtypes_promote_as_before(module, dtype):
    twin, _ = patched_copy(module)
    torch.testing.assert_close(twin(X.to(dtype)), module(X.to(dtype)), rtol=0.03, atol=0.03)


def test_parameters_keep_their_edge_cases():
    snake, xielu = Snake1d(8).double(), XIELUActivation(eps=-0.5, dtype=torch.float64)
    snake.alpha.data[0, :3, 0] = torch.tensor([0, 1e-9, -2])
    x = X.double().index_fill(-1, torch.tensor([0]), 0)
    for module in (snake, xielu):
        assert_same(module, patched_copy(module)[0], x)


@pytest.mark.parametrize("x", [torch.arange(-3, 3), torch.tensor([1 + 2j]), X.to_sparse(), X[:0], X[0, 0, 0]])
def test_inputs_without_a_kernel_work_as_before(x):
    torch.testing.assert_close(patched_copy(nn.Tanh())[0](x), torch.tanh(x))


def test_calls_that_only_one_side_accepts_go_pytorchs_way():
    module = nn.ELU(-1.0, inplace=True)
    torch.testing.assert_close(patched_copy(module)[0](X.clone()), module(X.clone()))
    twin, _ = patched_copy(nn.ReLU(inplace=True))
    assert torch.equal(twin(input=X.clone()), X.relu())
    with pytest.raises(RuntimeError, match="leaf Variable"):
        twin(X.clone().requires_grad_())


class Optional(nn.Module):
    def forward(self, x):
        return F.silu(x) if hasattr(self, "inplace") else F.gelu(x)


@pytest.mark.parametrize("error", [AttributeError, TypeError, KeyError])
@pytest.mark.parametrize(
    "place", ["purity._read", "tracing.Route.record", "tracing.follow", "guards.fingerprint", "algebra.call"]
)
def test_an_error_of_nonlins_own_is_raised_and_not_reported_as_a_skip(place, error, monkeypatch):
    def broken(*_):
        raise error("a fault in nonlin")

    monkeypatch.setattr(f"nonlin.torch._patching.{place}", broken)
    with pytest.raises(error, match="a fault in nonlin"):
        nt.patch(type("OptionalGELU", (Optional,), {})())


def test_an_error_of_the_modules_own_is_reported():
    class BrokenGELU(nn.Module):
        def forward(self, x):
            return F.gelu(x) * self.missing

    class OrphanedGELU(BrokenGELU):
        missing = weakref.proxy(nn.Identity())

    class SteppingGELU(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: F.gelu(x))

    class WrappedGELU(nn.Module):
        def forward(self, x):
            return SteppingGELU.apply(x)

    assert [entry.detail for entry in nt.patch(nn.Sequential(BrokenGELU(), OrphanedGELU(), WrappedGELU())).skipped] == [
        "it cannot be traced on one tensor (AttributeError)",
        "it cannot be traced on one tensor (ReferenceError)",
        "it has a backward pass of its own",
    ]
