"""What `patch` fuses, and what it says of the rest."""

import math

import numpy as np
import pytest
import torch
from support.modules import assert_same, kernels_in, leaf, mlp, patched_copy, saved_bytes, split
from torch import nn
from torch.nn import functional as F
from transformers import GptOssConfig
from transformers.activations import ACT2CLS, ACT2FN, XIELUActivation
from transformers.models.dac.modeling_dac import Snake1d
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import nonlin
import nonlin.torch as nt

pytestmark = pytest.mark.usefixtures("any_size")

X = 4 * torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
NO_KERNEL = {"MultiheadAttention", "linear"}
# Alone, PyTorch's call is about a copy and keeps no more than a kernel would. Random slopes stay PyTorch's.
AS_CHEAP = {"ReLU", "Sigmoid", "RReLU", "relu", "sigmoid"}


def standard_modules():
    for name in sorted(set(nn.modules.activation.__all__) - NO_KERNEL):
        cls, args = getattr(nn, name), {"Threshold": (0.5, -1.0)}.get(name, (-1,) * name.endswith(("max", "min")))
        yield pytest.param(cls(*args), name not in AS_CHEAP, id=name)
        if hasattr(cls(*args), "inplace"):
            yield pytest.param(cls(*args, inplace=True), None, id=f"{name}-inplace")
    for name in sorted(set(ACT2CLS) - NO_KERNEL):
        yield pytest.param(ACT2FN[name].float(), name not in AS_CHEAP, id=name)
    norms = nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None)
    for module in (Snake1d(8), LlamaRMSNorm(8), GemmaRMSNorm(8), T5LayerNorm(8), nn.BatchNorm1d(8).eval(), *norms):
        yield pytest.param(module, True, id=type(module).__name__)


def assert_fused(module, x=X, kernels=1):
    twin, report = patched_copy(module)
    assert report.replaced[0].name == "", report
    assert_same(module, twin, x, rtol=1e-5, atol=2e-5)
    torch.testing.assert_close([*twin.buffers()], [*module.buffers()])
    assert kernels in (None, kernels_in(twin(x.clone().requires_grad_() + 0)))
    return twin


@pytest.mark.parametrize(("module", "has_kernel"), list(standard_modules()))
def test_a_standard_module_is_replaced_and_keeps_no_more(module, has_kernel):
    twin, x = assert_fused(module, kernels=has_kernel), X.clone().requires_grad_()
    statistics = 2 * 8 * X[..., 0].numel() * ("Norm" in type(module).__name__)  # which a kernel keeps in float64
    for follow in (torch.sin, torch.neg):  # a next layer that keeps its input, and one that does not
        before, after = (saved_bytes(each, lambda: follow(each(x + 0))) for each in (module, twin))  # noqa: B023
        assert after <= before + statistics


def helper(x, scale=2.0, *, shift):
    return torch.cos(scale * x) + shift


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x.sigmoid() * x,
        lambda self, x: F.silu(x.double()).to(x.dtype),
        lambda self, x: torch.mul(x, torch.sigmoid(x * self.beta)),
        lambda self, x: x / 2 + x / 2 * (x * math.sqrt(0.5)).erf(),
        lambda self, x: 0.5 * x * (1 + torch.erf(x / torch.sqrt(torch.tensor(2.0)))),
        lambda self, x: 0.5 * x * (1 + torch.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        lambda self, x: x * F.relu6(x + 3) / 6,
        lambda self, x: self.alpha * F.relu(x) ** 2 + self.beta,
        lambda self, x: x + torch.sin(x * self.alpha.exp()) ** 2 / self.beta,
        lambda self, x: torch.sin(30 * x),
        lambda self, x: self.alpha * torch.tanh(self.beta * x) + self.alpha,
        lambda self, x: F.softplus(x) - math.log(2),
        lambda self, x: F.silu(x).clamp(max=3) if x.dim() == 3 and x.shape[-1] > 1 else x,
        lambda self, x: (y := x.tanh() * 2) * y.size(-1) + y.ndim,
        lambda self, x: helper(x, shift=self.beta) * x,
        lambda self, x, *args, **kwargs: helper(x, *args, **kwargs, shift=1) * x,
    ],
)
def test_any_formula_is_one_kernel(forward):
    assert_fused(leaf(forward).double(), X.double())


def packed(self, x):
    up, gate = self.both(x).split(x.shape[-1], dim=-1)
    return self.out(F.dropout(up * self.act(gate), 0.5, self.training))


def interleaved(self, x):
    batch, length, _ = x.shape
    both = self.both(x).view(batch, length, -1, 2)
    return self.out(self.act(both[..., 0]) * both[..., 1])


@pytest.mark.parametrize(
    "module",
    [
        mlp(packed),
        mlp(interleaved),
        mlp(lambda self, x: self.out(self.b(x) * F.silu(self.a(x)))),
        mlp(lambda self, x: (gate := self.a(x)) * self.b(x) * gate.sigmoid()),
        mlp(lambda self, x: self.out(self.act(self.a(x).clamp(max=3)) * (self.b(x) + 1))),
        mlp(lambda self, x: self.out(self.act(self.a(x)) * self.b(x)), nn.LayerNorm(8)),
        mlp(split, ACT2FN["gelu_new"]),
        mlp(split, nn.ReLU()),
        mlp(split, ACT2FN["relu2"]),
        mlp(split, nn.LeakyReLU(0.3)),
        mlp(packed, nn.Sigmoid()),
    ],
)
def test_a_gated_mlp_is_fused(module):
    twin = assert_fused(module)
    assert_same(module.eval(), twin.eval(), X, rtol=1e-5, atol=2e-5)
    assert saved_bytes(twin, lambda: twin(X)) <= saved_bytes(module, lambda: module(X))


def residuals(self, x):
    for layer in (self.a, self.b):
        x = layer(F.leaky_relu(x + 1, 0.1))
    return x


def test_a_loop():
    assert_fused(mlp(residuals), kernels=2)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_norm_and_its_activation_are_one_kernel(inplace, is_training):
    layers = [each for _ in range(2) for each in (nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(inplace))]
    assert_fused(nn.Sequential(*layers).train(is_training), kernels=2)


def test_a_gate_waits_for_any_module():
    module = mlp(split)
    module.b = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))
    assert_fused(module)


def test_the_gates_of_diffusers_and_gpt_oss():
    assert_fused(pytest.importorskip("diffusers.models.activations").GEGLU(8, 8))
    config = GptOssConfig(hidden_size=8, intermediate_size=4, num_local_experts=2, num_hidden_layers=1)
    twin, report = patched_copy(experts := GptOssExperts(config))
    assert [entry.name for entry in report.replaced] == [""]
    torch.testing.assert_close(y := twin._apply_gate(x := 3 * X.clone().requires_grad_()), experts._apply_gate(x))
    assert kernels_in(y) == 1


def test_pytorchs_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    assert_fused(layer, kernels=3)


def test_dropout_is_pytorchs_unless_asked_for():
    model, x = nn.Sequential(nn.Dropout(0.25), leaf(lambda self, x: F.dropout(x, 0.5, self.training))), X + 20
    twin, report = patched_copy(model)
    assert (report.replaced, report.skipped) == ((), ())
    twin, report = patched_copy(model, dropout=True)
    assert [entry.detail for entry in report.replaced] == ["dropout", "dropout"]
    y = twin(x := x.repeat(50, 1, 1).requires_grad_())
    assert kernels_in(y) == 2
    assert (y != 0).float().mean().item() == pytest.approx(0.375, abs=0.03)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) / 0.375)
    assert twin.eval()(x) is x


def test_a_subclass_that_changes_nothing_is_replaced():
    class Named(nn.SiLU):
        def forward(self, input):
            return super().forward(input)

    assert_fused(Named())


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "limit", 0.5),
        lambda module: setattr(module.act, "negative_slope", 0.5),
        lambda module: setattr(module, "act", nn.Tanhshrink()),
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


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.relu(x))
    backward = staticmethod(lambda ctx, g: g)


def looping(self, x):
    return sum(F.leaky_relu(x * k) for k in (1, 2))


def counting(self, x):
    self.calls = 1
    return x.relu()


def swallowing(self, x):
    try:
        return self.function(x)
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (looping, "leaky_relu is in looping, which has a comprehension"),
        (lambda self, x: looping(self, x) + 1, "leaky_relu is in looping, which has a comprehension"),
        (counting, "relu is in counting, which has an assignment to an attribute"),
        (swallowing, "gelu is in swallowing, which has a with, a try"),
        (lambda self, x: StraightThrough.apply(x), "it has a backward pass of its own, in StraightThrough"),
        (lambda self, x: torch.lgamma(x), "nonlin has no kernel for lgamma"),
    ],
)
def test_what_is_not_reached_is_reported(forward, reason):
    module, seed = leaf(forward, "OddActivation"), torch.get_rng_state()
    module.function = F.gelu
    attributes, report = set(vars(module)), nt.patch(module)
    assert (report.replaced, set(vars(module))) == ((), attributes)
    assert report.skipped[0].detail.startswith(reason)
    assert ('backend="nonlin"' in report.skipped[0].detail) is (" is in " in reason)
    assert torch.equal(seed, torch.get_rng_state())


def test_an_error_names_the_modules_line():
    twin, _ = patched_copy(leaf(lambda self, x: F.gelu(x) * self.missing))
    with pytest.raises(AttributeError, match="missing") as caught:
        twin(X)
    assert __file__ in caught.value.__notes__[0]


def test_dropout_is_nonlins_within_a_module_that_is_fused_too():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.SiLU(), nn.Dropout(0.25)), X.repeat(50, 1, 1)
    twin, _ = patched_copy(model, dropout=True)
    torch.manual_seed(0)
    y = twin(x)
    torch.manual_seed(0)
    assert torch.equal(y != 0, nonlin.dropout(model[:2](x), 0.25) != 0)
