"""A patched module does what the original does, whatever changes around it and whoever is watching."""

import copy
import dataclasses
import functools
import types
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from support.modules import assert_same, gradients, kernels_in, leaf, mlp, patched_copy, split
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nonlin.torch as nt
from nonlin._backends.cpu import jit
from nonlin._frontends.torch import private
from nonlin.torch._patching.deferring import Run
from nonlin.torch._recompute import SEES_MODES_AND_HOOKS

pytestmark = pytest.mark.usefixtures("any_size")
X = 2 * torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-5, "atol": 2e-5}


def helper(x):
    return F.relu(x)


class Settings:
    slope = 0.1


class Base(nn.Module):
    gain, settings = 1.0, Settings

    def forward(self, x):
        return F.leaky_relu(helper(x) - 1, self.settings.slope) * self.__class__.gain


class Derived(Base):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "helper", F.gelu),
        lambda patch: patch.setattr(helper, "__code__", (lambda x: F.elu(x)).__code__),
        lambda patch: patch.setattr(Settings, "slope", 0.5),
        lambda patch: patch.setattr(Base, "gain", 3.0),
        lambda patch: patch.setattr(Base, "forward", lambda self, x: x.cos()),
        lambda patch: patch.setattr(Derived, "forward", lambda self, x: x.cos()),
        lambda patch: patch.setattr(torch.Tensor, "__sub__", lambda a, b: a + b),
        lambda patch: patch.setattr(torch.Tensor, "tanh", torch.Tensor.sin, raising=False),
    ],
)
def test_a_change_to_anything_that_is_read_takes_effect(change, monkeypatch):
    twin, _ = patched_copy(module := Derived())
    before = twin(X.clone().requires_grad_())
    assert kernels_in(before) == 1
    change(monkeypatch)
    assert not torch.allclose(module(X), before)
    for each in (twin, patched_copy(module)[0]):
        assert_same(module, each, X, **CLOSE)


@pytest.mark.parametrize("name", ["linear", "silu"])
def test_a_wrapped_function_is_called(name, monkeypatch):
    twin, calls, original = patched_copy(mlp(split))[0], [], getattr(F, name)
    expected = twin(X)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        calls.append(y := original(*args, **kwargs))
        return y

    monkeypatch.setattr(F, name, wrapper)
    torch.testing.assert_close(twin(X), expected)
    assert [type(y) for y in calls] == [torch.Tensor] * (3 if name == "linear" else 1)


class Swapping(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].cos() if function is F.silu else function(*args, **kwargs or {})


@pytest.mark.parametrize("outer", [nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_mode_can_override_a_function(outer, recompute):
    twin, _ = patched_copy(module := mlp(split), recompute=recompute)
    twin(X)
    with outer(), Swapping():
        assert_same(module, twin, X, **CLOSE)


def test_a_default_device_is_no_obstacle():
    twin, _ = patched_copy(module := mlp(split), recompute=True)
    with torch.device("cpu"):
        assert_same(module, twin, X, **CLOSE)
        assert kernels_in(twin(X)) == (private.modes is not None)


def by_type(self, x):
    if type(self.act) == nn.LayerNorm and type(self.act) is nn.LayerNorm:  # noqa: E721
        x = self.act(x)
    return F.gelu(x)


def overwriting():
    module = mlp(lambda self, x: torch.sigmoid(self.a(x)) * self.b(x))
    module.a, module.b = nn.Identity(), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))
    return module


def adding_in_place(self, x):
    h = x * 2
    h += self.act(h)
    return h


def late_write(self, x):
    y = (x + 1).tanh()
    x.mul_(3)
    return y * x.sin()


@pytest.mark.parametrize(
    "module",
    [
        mlp(by_type, nn.LayerNorm(8)),
        overwriting(),
        mlp(adding_in_place, leaf(lambda _, x: F.relu(x) ** 2)),
        leaf(late_write),
    ],
)
def test_a_module_that_only_looks_like_an_activation(module):
    for recompute in (False, True):
        assert_same(module, patched_copy(module, recompute=recompute)[0], X, **CLOSE)


def test_a_value_from_the_middle_gets_its_whole_gradient():
    module = mlp(lambda self, x: ((gate := self.act(self.a(x))) * self.b(x), gate))
    results = [each(X) for each in (module, patched_copy(module)[0])]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), gate) for y, gate in results))


@contextmanager
def hooked(module):
    seen = []
    with module.act.register_forward_hook(lambda _, args, y: seen.append(y)):
        yield
    assert all(type(y) is torch.Tensor for y in seen)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


WATCHERS = {
    "hook": hooked,
    "flops": lambda _: FlopCounterMode(display=False),
    "functions": lambda _: Passing(),
}


def around(self, x):
    return self.out(F.silu(self.act(F.silu(self.a(x)))) * x)


def normed(act):
    module = mlp(lambda self, x: self.out(self.act(self.norm(self.a(x)))), act)
    module.norm = nn.BatchNorm1d(8, momentum=0.0)
    return module


MODULES = {
    "silu": lambda: mlp(split),
    "relu": lambda: mlp(split, nn.ReLU()),
    "in place": lambda: mlp(split, nn.SiLU(inplace=True)),
    "formula": lambda: mlp(lambda self, x: self.out(self.act(self.a(x) + 1) * self.b(x)), leaf(learned_swish)),
    "norm first": lambda: normed(nn.ReLU(inplace=True)),
    "batch norm": lambda: mlp(lambda self, x: self.out(F.gelu(self.act(self.a(x)))), nn.BatchNorm1d(8)),
    "idle child": lambda: mlp(around, leaf(lambda self, x: F.silu(x) if x.shape[0] < 2 else x)),
    "idle calls": lambda: mlp(around, leaf(lambda self, x: F.dropout(x.tanh().float(), 0.0).sin())),
    "idle call": lambda: mlp(lambda self, x: self.out(self.act(F.silu(self.a(x)).to(x.dtype)) * x)),
    "given up": lambda: mlp(around, leaf(lambda self, x: F.elu(x, inplace=True).flip(0))),
    "overwritten": lambda: mlp(around, leaf(lambda self, x: F.leaky_relu(x, 0.5, inplace=True).sin())),
}


def learned_swish(self, x):
    return x * (self.alpha.exp() * x).sigmoid()


def watching(watcher, module):
    if watcher != "hook" and private.modes is None:
        pytest.skip("the fallback cannot run a kernel unseen")
    return WATCHERS[watcher](module)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("name", MODULES)
def test_what_is_saved_does_not_depend_on_who_is_watching(name, watcher, recompute):
    def saved(context):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: found.append(x.detach().clone()), id), context:
            copy.deepcopy(twin)(X) if watcher != "hook" else twin(X)
        return found

    twin, _ = patched_copy(MODULES[name](), recompute=recompute)
    twin.act.momentum = 0.0
    torch.testing.assert_close(saved(watching(watcher, twin)), saved(nullcontext()), **CLOSE)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("name", MODULES)
def test_a_checkpoint_is_watched_in_one_run_only(name, watcher, when, recompute):
    twin, _ = patched_copy(module := MODULES[name](), recompute=recompute)
    x = X.clone().requires_grad_() + 0
    with watching(watcher, twin) if when == "forward" else nullcontext():
        loss = checkpoint(twin, x, use_reentrant=False).square().sum()
    with watching(watcher, twin) if when == "backward" else nullcontext():
        loss.backward()
    expected = gradients(module(X).square().sum(), module)
    found = [torch.zeros_like(each) if each.grad is None else each.grad for each in twin.parameters()]
    torch.testing.assert_close(found, [*expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("outer", [nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize(
    "hook", [lambda _, args, y: y + 1, lambda _, args, y: y.mul_(2), lambda _, args, y: y.detach()]
)
def test_a_hook_can_change_an_inlined_childs_result(hook, outer):
    twin, _ = patched_copy(module := mlp(split), recompute=True)
    for each in (module, twin):
        each.act.register_forward_hook(hook)
    with outer():
        assert_same(module, twin, X, **CLOSE)


@pytest.mark.skipif(not SEES_MODES_AND_HOOKS, reason="the fallback refuses them")
def test_hooks_that_round_what_is_saved():
    twin, _ = patched_copy(module := nn.ReLU6())
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        assert_same(module, twin, X.round() * 2 + 0.5)


def test_a_small_divisor_in_float16():
    module = leaf(lambda self, x: x + torch.sin(self.beta * x) ** 2 / self.beta).half()
    module.beta.data.fill_(1e-3)
    x = X.half()
    twin, _ = patched_copy(module)
    (found,) = torch.autograd.grad(twin(x).float().sum(), twin.beta)
    assert found.item() == pytest.approx(x.double().square().sum().item(), rel=0.01)


def test_a_tool_that_goes_by_type():
    """As Captum's DeepLift does, it rescales the gradient of each ReLU by the change from a baseline."""

    def rescale(module, args, y):
        return y.detach() + (args[0] - args[0].detach()) * (y[0] - y[1]).detach() / (args[0][0] - args[0][1]).detach()

    twin, _ = patched_copy(model := nn.Sequential(nn.Linear(8, 8), nn.ReLU()), recompute=True)
    for module in (*model, *twin):
        if type(module) in {nn.ReLU: rescale}:
            module.register_forward_hook(rescale)
    assert twin[1]._forward_hooks
    assert_same(model, twin, X, **CLOSE)


def test_each_class_can_be_compiled():
    torch.compiler.reset()
    for k in range(10):
        twin, _ = patched_copy(leaf(eval(f"lambda self, x: (x + {k}).tanh()")), recompute=True)
        torch.testing.assert_close(torch.compile(twin, backend="eager", fullgraph=True)(X), (X + k).tanh())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, _: functools.wraps(f)(lambda x: f(x)),
        lambda f, m: types.MethodType(functools.wraps(f.__func__)(lambda _, x: f(x)), m),
    ],
)
def test_a_forward_that_another_library_has_wrapped_is_unpatched(wrap):
    twin, x = patched_copy(nn.GELU())[0], X.clone().requires_grad_()
    twin.forward = wrapper = wrap(twin.forward, twin)
    assert kernels_in(twin(x)) == 1
    nt.unpatch(twin)
    assert (twin.forward, kernels_in(twin(x))) == (wrapper, 0)


def test_a_slope_on_a_schedule_compiles_no_more(monkeypatch):
    twin, _ = patched_copy(leaf(lambda self, x: F.leaky_relu(x, self.negative_slope)))
    x, texts, code = X.clone().requires_grad_(), [], jit.Code
    monkeypatch.setattr(jit, "Code", lambda text: texts.append(text) or code(text))
    for step in range(1, 1100):
        twin.negative_slope = step / 2000
        texts.clear() if step == 10 else None
        (slopes,) = torch.autograd.grad((y := twin(x)).sum(), x)
        assert slopes.min().item() == pytest.approx(step / 2000)
    assert (kernels_in(y), texts) == (1, [])


def test_small_tensors_are_left_to_pytorch(monkeypatch):
    monkeypatch.undo()
    twin, _ = patched_copy(mlp(split), recompute=True)
    assert [kernels_in(twin(torch.ones(rows, 8))) for rows in (1023, 1024)] == [0, 1]


def test_a_module_that_fuses_nothing_in_inference_is_interpreted_once_and_still_fused_in_training():
    twin, _ = patched_copy(module := mlp(lambda self, x: F.leaky_relu(self.a(F.leaky_relu(x)))))
    counts, x = [], X.clone().requires_grad_()
    with torch.no_grad(), mock.patch.object(Run, "result", autospec=True, side_effect=Run.result) as result:
        for _ in range(2):
            assert torch.equal(twin(x), module(x))
            counts.append(result.call_count)
    assert counts == [1, 1]
    assert kernels_in(twin(x))


def test_another_call_between_a_checkpoints_runs():
    twin, _ = patched_copy(module := leaf(lambda self, x, g=None: x if g is None else x.tanh() * g))
    x, g = X.clone().requires_grad_(), X.T.clone().requires_grad_()
    y = checkpoint(twin, x, g, use_reentrant=False)
    twin(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(module(x, g).sum(), x))


def freeze(module, _):
    module.eval()


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(8), nn.LazyBatchNorm1d], ids=["frozen", "lazy"])
def test_a_hook_that_changes_a_child_under_a_checkpoint(norm):
    def found(is_patched):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 8), norm(), nn.SiLU(), nn.Linear(8, 8)), X.clone().requires_grad_()
        model[1].register_forward_pre_hook(freeze)
        if is_patched:
            nt.patch(model)
        return gradients(checkpoint(model, x, use_reentrant=False).square().sum(), model, x)

    torch.testing.assert_close(found(True), found(False), rtol=1e-4, atol=1e-4)


def with_gradients_again(self, x):
    gate, up = F.silu(x), self.act(x)
    torch.set_grad_enabled(True)
    return gate * up


def test_a_child_that_turns_gradients_off():
    module = mlp(with_gradients_again, leaf(lambda _, x: (torch.set_grad_enabled(False), x + 1)[1]))
    assert_same(module, patched_copy(module)[0], X, **CLOSE)


def test_a_batch_norm_has_run_if_what_follows_raises():
    twin, _ = patched_copy(module := mlp(lambda self, x: self.act(x).tanh() * self.missing, nn.BatchNorm1d(8)))
    for each in (module, twin):
        with pytest.raises(AttributeError):
            each(X)
    torch.testing.assert_close([*twin.buffers()], [*module.buffers()])


def pooled_gate(self, x):
    h = self.act(x)
    return h * h.tanh().mean(1)


def test_a_batch_norm_runs_once_if_what_follows_takes_two_kernels():
    twin, _ = patched_copy(module := mlp(pooled_gate, nn.BatchNorm1d(8)))
    assert_same(module, twin, X, **CLOSE)
    torch.testing.assert_close([*twin.buffers()], [*module.buffers()])


def frozen_encoder(self, x):
    h = self.act(self.a(x))[None]
    with torch.no_grad():
        return self.encoder(h, src_key_padding_mask=torch.arange(8)[None] > 4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_keeps_its_fast_path():
    module = mlp(frozen_encoder)
    module.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    torch.testing.assert_close(patched_copy(module, recompute=True)[0](X), expected := module(X), **CLOSE)
    assert not expected[0, 5:].any()


@dataclasses.dataclass(frozen=True)
class Unhashable:
    gains: list

    def __call__(self, x):
        return x * self.gains[0]


@pytest.mark.parametrize(
    "forward",
    [
        staticmethod(lambda x, beta=1.0: F.silu(beta * x)),
        torch.tanh,
        eval("lambda self, x: x.tanh() * x", {}),
        lambda self, x, scale=Unhashable([2.0]): x.tanh() * scale(x),
    ],
)
def test_unusual_callables(forward):
    assert_same(module := leaf(forward), patched_copy(module, recompute=True)[0], X, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_tensor():
    x = torch.quantize_per_tensor(X, 0.1, 64, torch.quint8)
    assert patched_copy(nn.Hardtanh())[0](x).equal(F.hardtanh(x))
