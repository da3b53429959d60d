"""What autograd keeps of formulas with reductions, and what `recompute` makes of it."""

import pytest
import torch
import torch.nn.functional as F
from support.modules import saved_bytes
from support.torch_cases import saved_by
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin
import nonlin.torch
from nonlin import batch_norm, dropout, gelu, group_norm, layer_norm, relu, rms_norm, silu, softmax
from nonlin import math as m

long = pytest.mark.long
ROWS, ROW = 32, (64,)
TYPES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]

# Each with the bytes that it may keep for an element, in float32 and in 16 bits.
BLOCKS = {
    "norm": (lambda x, r, w, b: layer_norm(x, ROW, w, b), 4, 2),
    "post_norm": (lambda x, r, w, b: silu(layer_norm(r + dropout(x), ROW, w, b)), 8, 4),
    "cast_sum": (lambda x, r, w, b: gelu(rms_norm(m.stored(r + x), ROW, 1 + w) + b, "tanh"), 4, 2),
    "all_four": (lambda x, r, w, b: dropout(gelu(layer_norm(x, ROW, w, b) + r)), 8, 4),
    "kinks": (lambda x, r, w, b: dropout(nonlin.hardswish(layer_norm(r + x, ROW, w, b))), 8, 4),
    "residual_relu": (lambda x, r, w, b: relu(batch_norm(x, None, None, w, b, True) + r), 8, 4),
    "groups": (lambda x, r, w, b: dropout(silu(group_norm(x, 2, w, b))) + r, 4, 2),
    "attention": (lambda x, r, w, b: dropout(softmax(x * w + b)), 4, 2),
    "dropout": (lambda x, r, w, b: dropout(x + b) + r, 0, 0),
}
FORMULAS = {name: nonlin.activation(inputs=2, name=name)(f) for name, (f, *_) in BLOCKS.items()}


def arguments(dtype=torch.float32, weights=torch.float32, device="cpu"):
    torch.manual_seed(0)
    data = [torch.randn(ROWS, *ROW, dtype=dtype, device=device, requires_grad=True) for _ in range(2)]
    return data + [torch.nn.Parameter(torch.randn(ROW, dtype=weights, device=device)) for _ in range(2)]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_keeps_at_most_its_inputs_and_a_few_numbers_a_row(name):
    for dtype, weights in TYPES:
        args = arguments(dtype, weights, "meta")
        kept = [each for each in saved_by(FORMULAS[name], *args)[1] if not isinstance(each, torch.nn.Parameter)]
        assert (
            sum(each.nbytes for each in kept) <= BLOCKS[name][1 + (dtype.itemsize == 2)] * args[0].numel() + ROWS * 32
        )
        written = [each for each in kept if each.shape == args[0].shape and not any(each is arg for arg in args)]
        assert len(written) == (name == "cast_sum")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "post_norm" else long) for name in BLOCKS])
def test_second_derivatives_pass_through_what_is_kept(name):
    def two_orders(save):
        args = arguments(torch.float64, torch.float64)
        y = FORMULAS[name](*args, save=save)
        first = torch.autograd.grad(y.sin().sum(), args, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), args, materialize_grads=True)

    assert_close(two_orders(None), two_orders("input"))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=long)])
def test_backward_takes_the_branch_that_forward_took(dtype):
    """Every row is the same, and each bias cancels its column to within a rounding."""
    x = torch.randn(ROW, generator=torch.Generator().manual_seed(0)).to(dtype).repeat(ROWS, 1).requires_grad_()
    r, block = x.detach() / 3, nonlin.activation(lambda x, r, b: relu(layer_norm(x + r, ROW, 1.5, b)))
    b = torch.nn.Parameter(-1.5 * F.layer_norm(x[0].float() + r[0], ROW).detach())
    y = block(x, r, b)
    assert 0 < y.count_nonzero() < y.numel()
    assert torch.equal(torch.autograd.grad(y.sum(), b)[0], (y > 0).sum(0).float())


def through_a_layer(f, args, recomputing, wrap=lambda step: step):
    """The gradients, and the bytes that are kept."""
    layer, found = torch.nn.Linear(*ROW, 3, dtype=args[0].dtype), []

    def step(*args):
        with nonlin.torch.recompute() if recomputing else torch.enable_grad():
            return layer(f(*args))

    kept = saved_bytes(layer, lambda: found.append(wrap(step)(*args)))
    return torch.autograd.grad(found[0].sin().sum(), [*args, layer.weight], materialize_grads=True), kept


@pytest.mark.parametrize(
    ("name", "dtype", "has_recipe"),
    [
        ("post_norm", torch.float32, True),
        pytest.param("post_norm", torch.bfloat16, True, marks=long),
        *(
            pytest.param(name, dtype, name not in ("groups", "dropout"), marks=long)
            for name in sorted(BLOCKS.keys() - {"post_norm"})
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_recompute_drops_the_output_and_keeps_the_bits(name, dtype, has_recipe):
    (plain, before), (again, after) = (through_a_layer(FORMULAS[name], arguments(dtype), on) for on in (False, True))
    assert_close(again, plain, rtol=0, atol=0)
    assert before - after == has_recipe * plain[0].nbytes


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=long)])
def test_a_recipe_neither_updates_nor_draws(checkpointed):
    block = nonlin.activation(lambda x, u, v, w, b: dropout(silu(batch_norm(x, u, v, w, b, True))))

    def wrap(step):
        return (lambda *args: checkpoint(step, *args, use_reentrant=False)) if checkpointed else step

    def run(on):
        statistics = torch.ones(2, *ROW)
        found, kept = through_a_layer(lambda x, r, w, b: block(x, *statistics, w, b), arguments(), on, wrap)
        return (found, statistics, torch.get_rng_state()), kept

    (plain, before), (again, after) = run(False), run(True)
    assert_close(again, plain, rtol=0, atol=0)
    assert checkpointed or after < before


@long
def test_each_output_has_a_recipe_that_leaves_out_what_it_does_not_read():
    @nonlin.activation(inputs=2)
    def block(x, r, w, p):
        h = r + dropout(x, p)
        return h, rms_norm(h, ROW, w)

    def product(x, r, w, b):
        return torch.mul(*block(x, r, w, torch.tensor(0.25)))

    (plain, before), (again, after) = (through_a_layer(product, arguments(), on) for on in (False, True))
    assert_close(again, plain, rtol=0, atol=0)
    assert before - after == 2 * plain[0].nbytes


def test_the_output_is_kept_with_the_parameters_that_its_slopes_read():
    x, w, g = torch.randn(4, 8, requires_grad=True), torch.rand(8) + 0.5, torch.randn(4, 8)
    y = nonlin.activation(lambda x, w: nonlin.softmax(x * w))(x, w, save="output")
    torch.testing.assert_close(torch.autograd.grad(y, x, g), torch.autograd.grad((x * w).softmax(-1), x, g))
    y = nonlin.activation(lambda x: nonlin.relu(nonlin.dropout(x)))(x, save="output")
    assert torch.equal(torch.autograd.grad(y, x, g)[0], 2 * g * (y > 0))
