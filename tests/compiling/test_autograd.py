"""Higher derivatives, hooks, and the nodes that hold graphs of their own."""

import pytest
import torch
from support.compiling import Spy
from support.twins import WIDTH, Calling, Gated, compare, loss_of, rows
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin

pytestmark = pytest.mark.usefixtures("any_size")


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    (loss := (slope(model(x), x).norm(dim=1) - 1).square().mean()).backward()
    return loss


def residual(model, x):
    """Of Burgers' equation, so that the step takes third derivatives."""
    u_t, u_x = slope(u := model(x), x).unbind(1)
    (loss := (u_t + u[:, 0] * u_x - 0.1 * slope(u_x, x)[:, 1]).square().mean()).backward()
    return loss


def mlp(activation, inputs):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 1))


@pytest.mark.long
@pytest.mark.parametrize("activation", [nn.Tanh, nn.SiLU])
def test_a_physics_informed_network(activation):
    compare(mlp(activation, 2).double(), rows(width=2, dtype=torch.float64), residual, tolerance=1e-10)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_gradient_penalty_through_recipes(is_checkpointed):
    model = Calling(lambda block, x: checkpoint(block, x, use_reentrant=False), Gated()) if is_checkpointed else Gated()
    compare(model, rows(), penalty)


@pytest.mark.long
def test_a_force_field():
    def energy(network, positions):
        distances = ((positions[:, None] - positions).square().sum(-1, keepdim=True) + 0.1).sqrt()
        basis = torch.exp(-2 * (distances - torch.linspace(0, 3, 8)) ** 2)
        return (network(basis) * 0.5 * (torch.cos(distances) + 1)).sum((1, 2))

    compare(Calling(energy, mlp(nn.Softplus, 8)), rows(6, 3), penalty, tolerance=1e-3)


@pytest.mark.long
def test_a_derivative_taken_inside_the_compiled_function():
    model = Calling(lambda block, x: F.gelu(slope(block(x), x) * 2), Gated())
    compare(model, rows(), fullgraph=False)


@pytest.mark.long
def test_batched_gradients():
    def run(model, x):
        y = model(x)
        return torch.autograd.grad(y, x, torch.randn(3, *y.shape), is_grads_batched=True)

    compare(Gated(), rows(), run)


class Cube(torch.autograd.Function):
    """Its slope is not the true one, so it shows if its forward is differentiated instead."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


def branched(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() * 3, (x,))


def attended(x):
    from torch.nn.attention.flex_attention import flex_attention

    q = x[None, None]
    return flex_attention(q, q, q, lambda score, b, h, i, j: score + 0.1 * (i - j))[0, 0]


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.silu(forward_ad.make_dual(x, x.cos()) * 2) + 1).tangent


def region(x):
    return F.silu(x * 2) + 1


def unrecorded(x):
    with torch.no_grad():
        scale = F.silu(x * 2)
    return x * scale


INNER = {
    "function": Cube.apply,
    "grad": torch.func.grad(lambda x: (F.silu(x * 2) * x).sum()),
    "vmap": torch.func.vmap(lambda x: F.silu(x * 2).softmax(0)),
    "jvp": lambda x: torch.func.jvp(lambda x: (x * 2).tanh() * x, (x,), (x.cos(),))[1],
    "dual": dual,
    "no_grad": unrecorded,
    "cond": branched,
    "region": torch.compiler.nested_compile_region(region),
}


def between(inner):
    return Calling(lambda a, b, x: F.gelu(b(inner(F.silu(a(x) * 2))) * 2), *(nn.Linear(WIDTH, WIDTH) for _ in "ab"))


@pytest.mark.long
@pytest.mark.parametrize("name", INNER)
def test_a_node_with_a_graph_of_its_own(name):
    _, kernels = compare(between(INNER[name]), rows(), fullgraph=False)
    assert "mul+gelu" in kernels


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in INNER if name != "function"])
def test_second_derivatives_through_such_a_node(name):
    compare(between(INNER[name]), rows(), penalty, fullgraph=False)


def test_a_traced_function_refuses_second_derivatives_and_a_hidden_one_gives_them():
    compiled, x = torch.compile(model := between(Cube.apply), backend=Spy()), rows()
    assert_close(found := slope(compiled(x), x), slope(model(x), x))
    for wrt in (x, *(layer.weight for layer in model.parts)):
        with pytest.raises(RuntimeError, match="only once"):
            torch.autograd.grad(found.sum(), wrt, retain_graph=True)
    compare(between(torch.compiler.disable(lambda x: Cube.apply(x))), rows(), penalty, fullgraph=False)


def test_tangents_made_inside_reach_the_result_without_autograd():
    def function(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(nonlin.gelu(F.silu(forward_ad.make_dual(x, x.cos()) * 2))).tangent

    x = rows().detach()
    assert_close(torch.compile(function, backend=Spy(), fullgraph=True)(x), function(x))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    compare(between(attended), rows(), torch.no_grad()(lambda model, x: model(x)))


@pytest.mark.long
def test_tangents_from_outside():
    def run(model, x):
        y = model(x)
        with forward_ad.dual_level():
            return y, forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    compare(between(torch.sin), rows(), run, fullgraph=False)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["forward", "full_backward", "tensor", "retained"])
def test_hooks_see_what_they_saw(kind):
    seen = []

    def hook(module, given, y):
        if kind == "tensor":
            y.register_hook(lambda g: seen.append(g) or 2 * g)
        else:
            seen.append(y)

    def run(model, x):
        seen.clear()
        y = model(x)
        for each in seen if kind == "retained" else ():
            each.retain_grad()
        loss_of(y).backward()
        assert len(seen) == 1
        return seen[0].grad if kind == "retained" else seen[0]

    model = nn.Sequential(Gated(), nn.LayerNorm(WIDTH), nn.SiLU(), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    getattr(model[2], f"register_{kind if kind == 'full_backward' else 'forward'}_hook")(hook)
    compare(model, rows(), run, fullgraph=False)
