"""Higher orders, forward mode and torch.func, each against PyTorch's own ops."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_cases import PAIRS, inputs, serf
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import nonlin

BOTH = (0, 1)


def total(f):
    return lambda x, p: f(x, p).sum()


def third_order(f, x, p):
    args = x.requires_grad_(), p.requires_grad_()
    y = f(*args).sum()
    for _ in range(3):
        gradients = torch.autograd.grad(y, args, create_graph=True)
        y = sum((each**2).sum() for each in gradients)
    return gradients


def dual(f, x, p):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(p, p + 1))))


def backward_of_dual(f, x, p):
    p.requires_grad_()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), p)).tangent
    return torch.autograd.grad(tangent.sum(), p)


def batched_gradients(f, x, p):
    y = f(x.requires_grad_(), p.requires_grad_())
    return torch.autograd.grad(y, (x, p), torch.stack([y, y.cos(), -y]).detach(), is_grads_batched=True)


def backward_of_vectorized_jacobian(f, x, p):
    args = x.requires_grad_(), p.requires_grad_()
    jacobians = functional.jacobian(f, args, create_graph=True, vectorize=True)
    return torch.autograd.grad(sum((each**2).sum() for each in jacobians), args)


def vmap_of_eager_backward(f, x, p):
    y = f(x.requires_grad_(), p.requires_grad_())
    return func.vmap(lambda g: torch.autograd.grad(y, (x, p), g, retain_graph=True))(torch.stack([y, y.cos()]).detach())


def backward_of_vmap(f, x, p):
    y = func.vmap(f, (0, None))(torch.stack([x.requires_grad_(), -x]), p.requires_grad_())
    return torch.autograd.grad((y**2).sum(), (x, p))


def vjp_after_exit(f, x, p):
    y, pull = func.vjp(f, x, p)
    return pull(y.cos())


def linearized(f, x, p):
    return func.linearize(f, x, p)[1](x.cos(), p + 1)


TRANSFORMS = {
    "grad": lambda f, x, p: func.grad(total(f), BOTH)(x, p),
    "grad_of_grad": lambda f, x, p: func.grad(lambda p: func.grad(total(f))(x, p).square().sum())(p),
    "jvp": lambda f, x, p: func.jvp(f, (x, p), (x.cos(), p + 1)),
    "jvp_of_parameter": lambda f, x, p: func.jvp(lambda p: f(x, p), (p,), (p + 1,)),
    "vmap_of_x": lambda f, x, p: func.vmap(f, (1, None))(torch.stack([x, -x, 2 * x], 1), p),
    "vmap_of_parameter": lambda f, x, p: func.vmap(f, (None, 1), 2)(x, torch.stack([p, 2 * p], 1)),
    "nested_vmap": lambda f, x, p: func.vmap(func.vmap(f, (0, None)), (None, 0))(
        torch.stack([x, -x]), torch.stack([p, 2 * p, 3 * p])
    ),
    "per_sample_gradients": lambda f, x, p: func.vmap(func.grad(total(f), BOTH), (0, None))(x[:, None], p),
    "jacrev": lambda f, x, p: func.jacrev(f, BOTH)(x, p),
    "hessian": lambda f, x, p: func.hessian(total(f), BOTH)(x, p),
    "jacfwd_of_jacfwd": lambda f, x, p: func.jacfwd(func.jacfwd(total(f), BOTH), BOTH)(x, p),
    "jacrev_of_jacfwd": lambda f, x, p: func.jacrev(func.jacfwd(total(f), BOTH), BOTH)(x, p),
    "three_jacfwds": lambda f, x, p: func.jacfwd(func.jacfwd(func.jacfwd(lambda p: f(x, p).sum())))(p),
    "functionalize": lambda f, x, p: func.functionalize(f)(x, p),
    "vectorized_hessian": lambda f, x, p: functional.hessian(total(f), (x, p), vectorize=True),
    "forward_over_reverse": lambda f, x, p: functional.hessian(
        total(f), (x, p), vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
} | {
    each.__name__: each
    for each in (
        third_order,
        dual,
        backward_of_dual,
        batched_gradients,
        backward_of_vectorized_jacobian,
        vmap_of_eager_backward,
        backward_of_vmap,
        vjp_after_exit,
    )
}


@pytest.fixture(autouse=True)
def silu_with_all_derivatives(monkeypatch):
    """The backward of PyTorch's own has no forward-mode rule."""
    monkeypatch.setattr(F, "silu", lambda x: x * x.sigmoid())


# Under three jacfwds PyTorch refuses any write, sigmoid_ too.
COMBINATIONS = [
    (name, pair) for name in TRANSFORMS for pair in PAIRS if (name, pair.name) != ("three_jacfwds", "inplace")
]


@pytest.mark.parametrize(("name", "pair"), COMBINATIONS, ids=str)
def test_agrees_with_pytorch(name, pair):
    assert_close(TRANSFORMS[name](pair.ours, *inputs(2)), TRANSFORMS[name](pair.theirs, *inputs(2)))


def test_linearize():
    assert_close(linearized(PAIRS[0].ours, *inputs()), linearized(PAIRS[0].theirs, *inputs()))


def test_each_sample_has_its_own_gradient_of_a_number():
    x, _ = inputs()
    found = func.vmap(lambda row: serf.grad(row.cos(), row, 1.5, wrt="beta"))(x)
    assert_close(found, torch.stack([serf.grad(row.cos(), row, 1.5, wrt="beta") for row in x]))


@pytest.mark.parametrize("f", [nonlin.leaky_relu, nonlin.relu6, nonlin.relu], ids=repr)
def test_a_piecewise_linear_gradient_can_be_differentiated_along_x(f):
    x, _ = inputs(requires_grad=True)
    (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope.sum(), x)[0], torch.zeros_like(x))


def test_a_mask_follows_a_transposed_input_into_batched_gradients():
    x = inputs(5)[0].t().requires_grad_()
    g = torch.randn(3, 6, 5, dtype=x.dtype)
    ours, theirs = (torch.autograd.grad(f(x), x, g, is_grads_batched=True) for f in (nonlin.leaky_relu, F.leaky_relu))
    assert_close(ours, theirs)


def test_a_tangent_is_written_with_out():
    x, _ = inputs()
    with forward_ad.dual_level():
        out = nonlin.tanh(forward_ad.make_dual(x, x.cos()), out=torch.empty_like(x))
        assert_close(forward_ad.unpack_dual(out).tangent, x.cos() / x.cosh() ** 2)


def test_a_parameter_is_checked_beneath_a_transform():
    x, p = inputs()
    with pytest.raises(ValueError, match="alpha must be positive"):
        func.vmap(nonlin.scaled_softplus, (None, 0))(x, torch.stack([p, -p]))


def test_rrelu_follows_the_randomness_of_vmap():
    x = -torch.ones(2, 64)
    same, different = (
        func.vmap(lambda row: nonlin.rrelu(row, training=True), randomness=each)(x) for each in ("same", "different")
    )
    assert torch.equal(same[0], same[1])
    assert not torch.equal(different[0], different[1])
