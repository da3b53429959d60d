import copy
import inspect
import pickle

import pytest
import torch
from support.modules import assert_same, kernels_in, saved_bytes
from torch import nn
from torch.nn import functional
from transformers.activations import XIELUActivation
from transformers.models.dac.modeling_dac import Snake1d

import nonlin
import nonlin.torch as nt
from nonlin import math as m

STANDARD = {
    "CELU": (0.7,),
    "ELU": (0.7,),
    "GELU": ("tanh",),
    "GLU": (1,),
    "Hardshrink": (0.7,),
    "Hardsigmoid": (),
    "Hardswish": (),
    "Hardtanh": (-0.5, 2.0),
    "LeakyReLU": (0.3,),
    "LogSigmoid": (),
    "Mish": (),
    "PReLU": (4, 0.1),
    "ReLU": (),
    "ReLU6": (),
    "RReLU": (0.1, 0.4),
    "SELU": (),
    "Sigmoid": (),
    "SiLU": (),
    "Softplus": (2.0, 3.0),
    "Softshrink": (0.7,),
    "Softsign": (),
    "Tanh": (),
    "Tanhshrink": (),
    "Threshold": (0.5, -2.0),
}


def halves(x, f):
    return f(x[..., :3]) * x[..., 3:]


ADDITIONAL = {
    "QuickGELU": ((), lambda x: x * torch.sigmoid(1.702 * x)),
    "SquaredReLU": ((), lambda x: x.relu() ** 2),
    "Swish": ((1.5,), lambda x: x * torch.sigmoid(1.5 * x)),
    "Squareplus": ((2.0,), lambda x: (x + (x * x + 2).sqrt()) / 2),
    "SoftReLU": ((2.0,), lambda x: functional.softplus(x.clamp(-2, 2))),
    "SwiGLU": ((), lambda x: halves(x, functional.silu)),
    "GeGLU": (("tanh",), lambda x: halves(x, lambda gate: functional.gelu(gate, approximate="tanh"))),
    "ReGLU": ((), lambda x: halves(x, torch.relu)),
    "ScaledSoftplus": ((0.5, 3.0), lambda x: (0.5 * functional.softplus(2 * x)).clamp(max=3)),
    "StarReLU": ((0.7, -0.2), lambda x: 0.7 * x.relu() ** 2 - 0.2),
    "Snake": ((4, 1.5, 2.0), lambda x: x + torch.sin(1.5 * x) ** 2 / 2),
    "XIELU": ((0.7, 0.9), lambda x: torch.where(x > 0, 0.7 * x * x, 0.9 * (x.expm1() - x)) + x / 2),
}
ARGUMENTS = STANDARD | {name: args for name, (args, _) in ADDITIONAL.items()}


@nonlin.activation
def serf(x, beta=1.0, shift=0.0):
    return x * m.erf(m.softplus(beta * x)) + shift


@pytest.fixture
def x():
    return 4 * torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))


def everything():
    modules = {name: getattr(nt, name)(*args) for name, args in ARGUMENTS.items()}
    return nn.ModuleDict(modules | {"serf": nt.ActivationModule(serf, beta=nt.Learnable(1.5, 4, positive=True))})


def test_every_function_has_a_module():
    assert {name.replace("_", "") for name in nonlin.catalog()} == {name.lower() for name in ARGUMENTS}


@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_module_stands_in_for_pytorchs(name, x):
    ours, theirs = getattr(nt, name)(*STANDARD[name]), getattr(nn, name)(*STANDARD[name])
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert kernels_in(ours(x.clone().requires_grad_())) == 1
    assert_same(theirs, ours, x)
    assert_same(theirs.eval(), ours.eval(), x)
    if "inplace" in inspect.signature(type(ours)).parameters:
        assert type(ours)(*STANDARD[name], inplace=True)(x) is x


@pytest.mark.parametrize("name", ADDITIONAL)
def test_an_additional_module_computes_its_formula(name, x):
    args, formula = ADDITIONAL[name]
    module = getattr(nt, name)(*args)
    y = module(x.requires_grad_())
    torch.testing.assert_close(y, formula(x.double()).float())
    assert all(each.abs().sum() > 0 for each in torch.autograd.grad(y.sum(), [x, *module.parameters()]))


def test_a_gated_module_takes_two_tensors(x):
    torch.testing.assert_close(nt.SwiGLU()(x, x + 1), functional.silu(x) * (x + 1))


@pytest.mark.parametrize(
    ("ours", "theirs"), [(nt.Snake(4), Snake1d(4)), (nt.XIELU(), XIELUActivation(dtype=torch.float32))]
)
def test_transformers_checkpoints_mean_the_same(ours, theirs, x):
    for each in theirs.parameters():
        each.data += torch.linspace(0.3, 0.9, each.numel()).view_as(each)
    ours.load_state_dict(theirs.state_dict())
    x[0, 0, 0] = 0  # where xIELU's cap shows in the slope
    assert_same(theirs, ours, x, rtol=1e-5, atol=1e-5)


def test_options_reach_the_function(x):
    assert torch.equal(nt.GELU(precision="high")(x), nonlin.gelu(x, precision="high"))
    masked = nt.ReLU(save="mask")
    assert saved_bytes(masked, lambda: masked(x.requires_grad_())) == x.numel() // 8
    assert repr(masked) == "ReLU(save='mask')"


@pytest.mark.parametrize("dim", [1, -1])
def test_per_channel_parameters_run_along_their_axis(dim, x):
    x, count = x.double(), x.shape[dim]
    values = torch.linspace(0.5, 2, count, dtype=torch.float64)
    module = nt.ActivationModule(serf, beta=nt.Learnable(values, dim=dim), shift=torch.tensor(0.25), dtype=x.dtype)
    beta = values.clone().requires_grad_()
    expected = x * torch.erf(functional.softplus(x * (beta[:, None] if dim == 1 else beta))) + 0.25
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(
        torch.autograd.grad(module(x).sum(), module.beta), torch.autograd.grad(expected.sum(), beta)
    )
    assert list(module.state_dict()) == ["beta", "shift"]


def test_a_formulas_training_flag_follows_the_mode(x):
    module = nt.ActivationModule(nonlin.rrelu)
    assert not torch.equal(module(x), module(x))
    torch.testing.assert_close(module.eval()(x), functional.rrelu(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_positive_parameter_survives_any_step(dtype, x):
    module = nt.ScaledSoftplus(0.5, dtype=dtype)
    optimizer = torch.optim.SGD(module.parameters(), lr=100)
    for _ in range(3):
        optimizer.zero_grad()
        y = module(x.to(dtype))
        y.sum().backward()
        optimizer.step()
        assert module.alpha > 0
        assert module.raw_alpha.grad.isfinite().all()
    torch.testing.assert_close(y, x.to(dtype).relu())


def test_a_module_for_a_local_formula_pickles(x):
    @nonlin.activation
    def bump(x, width):
        return m.exp(-x * x / width)

    module = nt.ActivationModule(bump, width=nt.Learnable(2.0, 4, positive=True))
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert_same(module, twin, x, rtol=0, atol=0)
    torch.testing.assert_close(module(x), torch.exp(-x * x / 2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nt.ActivationModule(torch.relu), TypeError, "@nonlin.activation"),
        (lambda: nt.ActivationModule(serf, gamma=1), TypeError, "got gamma="),
        (lambda: nt.ActivationModule(nonlin.snake), TypeError, "alpha has no default"),
        (lambda: nt.ActivationModule(serf, beta=nt.Learnable([1, 2], 3)), ValueError, "one for each channel"),
        (lambda: nt.Snake(0), ValueError, "channels"),
        (lambda: nt.Snake(4)(torch.ones(4)), ValueError, "along axis 1"),
        (lambda: nt.Snake(4)(torch.ones(2, 1, 3)), ValueError, "4 channels"),
        (lambda: nt.ScaledSoftplus(0.0), ValueError, "alpha must start positive"),
        (lambda: nt.XIELU(alpha_n_init=0.4), ValueError, "alpha_n_init"),
        (lambda: nt.SiLU(save="nothing"), ValueError, "save must be"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_modules_work_on_the_meta_device_and_then_off_it(x):
    with torch.device("meta"):
        modules = everything()
    for (name, module), real in zip(modules.items(), everything().values(), strict=True):
        assert module(x.to("meta")).shape == real(x).shape, name
        if list(module.parameters()):
            module.to_empty(device="cpu").reset_parameters()
            assert torch.equal(module(x), real(x))
    assert nn.utils.skip_init(nt.PReLU, 3).weight.shape == (3,)


class Each(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = everything()

    def forward(self, x):
        return torch.cat([module(x).flatten() for module in self.all.values()])


def test_modules_compile_to_one_graph(x):
    module = Each().eval()
    assert_same(module, torch.compile(module, fullgraph=True, backend="aot_eager"), x)


def test_modules_export(x):
    module = Each().eval()
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))
