"""Whole models: `patch` changes what they cost and nothing else."""

import copy
import inspect
import io

import pytest
import torch
from support.modules import MODELS, assert_same, build, gradients, kernels_in, loss_of, patched_copy, saved_bytes
from support.processes import python
from support.torch_cases import serf
from torch import nn
from torch.nn.utils import parametrize

import nonlin
import nonlin.torch as nt
from nonlin import math as m

pytestmark = pytest.mark.usefixtures("any_size")
TOKENS = torch.arange(3, 19).view(2, 8)


def attributes(model):
    return [sorted(vars(each)) for each in model.modules()]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_results_in_no_more_memory(name):
    model = build(name).to(torch.float64 if name == "mobilenet" else None)  # its 52 small batch norms magnify rounding
    twin, report = patched_copy(model)
    assert MODELS[name][1:] in [entry[1:] for entry in report.replaced]
    assert not report.skipped
    assert list(twin.state_dict()) == list(model.state_dict())
    assert repr(twin) == repr(model)
    assert all(type(new) is type(old) for new, old in zip(twin.modules(), model.modules(), strict=True))

    expected, loss = loss_of(model), loss_of(twin)
    assert kernels_in(loss) > 0
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(loss, twin), gradients(expected, model), rtol=1e-4, atol=1e-5)
    before, after = saved_bytes(model, lambda: loss_of(model)), saved_bytes(twin, lambda: loss_of(twin))
    assert after < 1.01 * before if name == "resnet" else after < before

    nt.unpatch(twin)
    assert attributes(twin) == attributes(model)
    assert torch.equal(loss_of(twin), expected)


@pytest.mark.parametrize(("name", "fewer"), [("gpt2", 3), ("llama", 1), ("phi3", 1), ("apertus", 3.25)])
def test_an_mlp_saves_whole_hidden_tensors_less(name, fewer):
    model, x = next(each for key, each in build(name).named_modules() if key.endswith("mlp")), torch.ones(32, 16)
    hidden = 32 * (64 if name == "gpt2" else 32) * 4  # tokens × width × bytes
    models = [model, patched_copy(model)[0], patched_copy(model, recompute=True)[0]]
    eager, fused, recomputed = (saved_bytes(each, lambda: each(x)) for each in models)  # noqa: B023
    assert (eager - fused) / hidden == pytest.approx(fewer, abs=0.01)
    assert fused - recomputed == hidden


@pytest.mark.parametrize("name", ["gpt2", "llama", "apertus"])
def test_training_converges_alike(name):
    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
        torch.manual_seed(3)
        for _ in range(40):
            tokens = (torch.randint(29, (4, 1)) + torch.arange(12)) % 29 + 3
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    model = build(name)
    patched, eager = train(patched_copy(model, recompute=True)[0]), train(model)
    assert eager[-1] < eager[0] / 3
    assert patched == pytest.approx(eager, rel=1e-4)


def test_second_derivatives_train_alike():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.rand(16, 1)

    def trained(each):
        (slope,) = torch.autograd.grad(each(x.requires_grad_()).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return gradients((curvature + 1).square().sum(), each)

    torch.testing.assert_close(trained(patched_copy(model, recompute=True)[0]), trained(model))


def test_autocast_keeps_its_dtypes():
    model = build("t5")
    twin, _ = patched_copy(model, recompute=True)
    with torch.autocast("cpu"):
        expected, loss = loss_of(model), loss_of(twin)
    assert kernels_in(loss) > 2
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0)
    torch.testing.assert_close(gradients(loss, twin), gradients(expected, model), rtol=0.05, atol=0.05)


def test_hooks_and_shared_instances_stay():
    shared, calls = nn.SiLU(inplace=True), []
    model = nn.Sequential(shared, nn.Linear(4, 4), shared)
    handle = shared.register_forward_hook(lambda module, args, y: calls.append(y is args[0]))
    assert len(nt.patch(model).replaced) == 1
    assert kernels_in(model.eval().train()(torch.ones(3, 4, requires_grad=True) + 0)) == 2
    handle.remove()
    model(torch.ones(4))
    assert model[0] is model[2] is shared
    assert calls == [True, True]


def test_patching_twice_is_patching_once():
    model = build("llama")
    original, first = attributes(model), nt.patch(model, recompute=True)
    once = attributes(model)
    assert nt.patch(model) == first
    assert attributes(model) == once
    nt.unpatch(model)
    assert attributes(model) == original


def test_the_report_groups_modules_and_gives_reasons():
    model = nn.Sequential(nn.GELU(), nn.Linear(2, 2), nn.GELU(), nt.SiLU(), nn.Softmax(1), nn.ReLU())
    model[5].forward = torch.cos
    assert str(nt.patch(model)).splitlines() == [
        "nonlin.torch.patch: replaced 3, skipped 1",
        "  replaced  2 × GELU     0, ...  gelu",
        "  replaced  1 × Softmax  4       softmax",
        "  skipped   1 × ReLU     5       its forward is set on the instance; patch the model before that is done",
    ]


@pytest.mark.parametrize("function", [nt.patch, nt.unpatch])
def test_only_a_module_can_be_patched(function):
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, got dict"):
        function({})


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_patched_and_independent(duplicate):
    model = build("llama")
    original = attributes(model)
    nt.patch(model, recompute=True)
    twin = duplicate(model)
    assert attributes(twin) == attributes(model)
    nt.unpatch(model)
    assert attributes(model) == original
    assert kernels_in(loss_of(twin)) == 7


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_draws_from_the_same_stream(duplicate):
    def dropped(module):
        torch.manual_seed(0)
        return module(torch.ones(256))

    expected = dropped(module := nn.Dropout())
    nt.patch(module, dropout=True)
    assert torch.equal(dropped(duplicate(module)), dropped(module))
    assert not torch.equal(dropped(module), expected)


def test_a_precision_lasts_until_another_is_given():
    def runs_at(module, precision):
        return torch.equal(module(x), nonlin.gelu(x, precision=precision))

    x, model = torch.linspace(-9, 9, 1000), nn.Sequential(nn.GELU(), nn.Identity())
    nt.patch(model, precision="fast")
    assert runs_at(model, "fast") and runs_at(reloaded(model), "fast") and not runs_at(model, "default")
    nt.patch(model, recompute=True)
    assert runs_at(model, "fast")
    for precision in ("high", "default"):
        nt.patch(model, precision=precision)
        assert runs_at(model, precision)
    with pytest.raises(ValueError, match="patch: precision must be 'fast', 'default' or 'high', got 'low'"):
        nt.patch(model, precision="low")


@pytest.mark.parametrize("duplicate", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_reads_its_own_attributes(duplicate):
    nt.patch(module := nn.LeakyReLU(0.5), recompute=True)
    (twin := duplicate(module)).negative_slope = 0.25
    y = twin(x := -torch.ones(16, requires_grad=True))
    assert (kernels_in(y), y[0].item(), module(x)[0].item()) == (1, -0.25, -0.5)


def test_transformers_sees_the_same_model(tmp_path):
    model = build("llama").eval()
    twin, _ = patched_copy(model, recompute=True)
    assert inspect.signature(twin.forward) == inspect.signature(model.forward)
    assert torch.equal(twin.generate(TOKENS, max_new_tokens=3), model.generate(TOKENS, max_new_tokens=3))
    assert len(twin(TOKENS, output_hidden_states=True).hidden_states) == 3
    for each, folder in ((model, "eager"), (twin, "patched")):
        each.save_pretrained(tmp_path / folder)
    eager, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("eager", "patched"))
    assert patched == eager


def test_a_state_dict_loads_without_nonlin(tmp_path):
    torch.save(patched_copy(build("apertus"), recompute=True)[0].state_dict(), tmp_path / "state.pt")
    script = "import sys; sys.modules['nonlin'] = None; import torch; assert torch.load('state.pt')"
    python(script, cwd=tmp_path)


def test_a_class_put_over_a_patched_one_is_unpatched_too():
    module, x = nn.PReLU(), torch.linspace(-1, 1, 16)
    nt.patch(module)
    parametrize.register_parametrization(module, "weight", nn.Softplus())
    y = module(x)
    assert kernels_in(y) == 1
    nt.unpatch(module)
    assert kernels_in(module(x)) == 0
    assert torch.equal(module(x), y)
    assert type(parametrize.remove_parametrizations(module, "weight")) is nn.PReLU


def test_a_patched_model_compiles_exports_and_runs_on_meta():
    model = build("llama").eval()
    model.config.use_cache = False
    twin, _ = patched_copy(model, recompute=True)
    expected = model(TOKENS).logits
    torch.testing.assert_close(torch.compile(twin, fullgraph=True, backend="eager")(TOKENS).logits, expected)
    torch.testing.assert_close(torch.export.export(twin, (TOKENS,)).module()(TOKENS).logits, expected)

    with torch.device("meta"):
        ghost = build("llama")
    assert nt.patch(ghost, recompute=True).replaced
    assert ghost.model.layers[0].mlp(torch.empty(2, 16, device="meta")).shape == (2, 16)
    ghost.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert kernels_in(ghost.model.layers[0].mlp(torch.ones(2, 16))) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
    ],
)
def test_patched_torch_nn_modules_go_through_pytorchs_tools(convert):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(3, 4)
    twin, _ = patched_copy(model, recompute=True)
    assert_same(model, convert(twin, x), x)
    assert kernels_in(twin(x)) >= 1


def test_torch_func_goes_through_a_patched_model():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 1)), torch.randn(3, 4)
    results = [torch.vmap(torch.func.hessian(each))(x) for each in (model, patched_copy(model, recompute=True)[0])]
    torch.testing.assert_close(*results)


@pytest.fixture
def serf_class():
    class Serf(nn.Module):
        def __init__(self, limit=None):
            super().__init__()
            self.beta, self.limit = nn.Parameter(torch.linspace(0.5, 2, 4)), limit

        def forward(self, x):
            y = x * torch.erf(nn.functional.softplus(self.beta * x))
            return y if self.limit is None else y.clamp(max=self.limit)

    return Serf


@pytest.mark.parametrize("replacement", [serf, lambda module, x: serf(x, module.beta)])
def test_a_registered_class_is_replaced(serf_class, replacement):
    class Doubled(serf_class):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(serf_class(), Doubled(), serf_class(limit=1000.0)), torch.randn(3, 4)
    assert nt.register(serf_class)(replacement) is replacement
    twin, report = patched_copy(model)
    assert [entry.name for entry in report.replaced if entry.detail == "as registered"] == ["0"]
    assert ("2", "Serf", "the registered replacement gives other values than its forward") in report.skipped
    assert kernels_in(twin[0](x)) == 1
    assert_same(model, twin, x)


def test_a_replacement_takes_keywords_by_their_names():
    class Gate(nn.Module):
        def forward(self, gate, up):
            return nn.functional.silu(gate) * up

    nt.register(Gate, nonlin.swiglu)
    twin, report = patched_copy(Gate())
    a, b = torch.randn(2, 5)
    assert report.replaced[0].detail == "as registered"
    torch.testing.assert_close(twin(up=b, gate=a), Gate()(a, b))


@pytest.mark.parametrize(
    ("forward", "replacement", "fault"),
    [
        (lambda self, x: x + (x.round() - x).detach(), lambda x: m.round(x), "gives other gradients"),
        (lambda self, x: (x > 0).float(), lambda x: m.where(x > 0, 1, 0), "gives another shape or dtype"),
        (lambda self, a, b: a.relu() * b, lambda a, b=1.0: a * nonlin.relu(b), "gives other values"),
        (lambda self, x: x.relu(), lambda x, missing: x * missing, "raises TypeError"),
    ],
)
def test_a_replacement_that_differs_is_not_used(forward, replacement, fault):
    nt.register(cls := type("Odd", (nn.Module,), {"forward": forward}), nonlin.activation(replacement))
    report = nt.patch(nn.Sequential(cls(), nn.GELU()))
    assert [entry.name for entry in report.replaced] == ["1"]
    assert report.skipped[0].detail.startswith(f"the registered replacement {fault}")


def test_register_names_a_bad_argument():
    with pytest.raises(TypeError, match=r"cls must be a subclass of nn.Module"):
        nt.register(nn.ReLU(), nonlin.relu)
    with pytest.raises(TypeError, match="replacement must be an activation or a function"):
        nt.register(nn.ReLU, "relu")
