import contextlib
import gc
import weakref

import pytest
import torch
from support.modules import assert_same, build, gradients, loss_of, patched_copy, saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
import nonlin.torch as nt
from nonlin.torch._recompute import SEES_MODES_AND_HOOKS

needs_chains = pytest.mark.skipif(not SEES_MODES_AND_HOOKS, reason="the fallback has its hooks on throughout")
pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nt.GELU(), nn.Linear(32, 32), nt.Snake(32, dim=-1), nn.Linear(32, 8))


@pytest.fixture
def x():
    return torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()


def recomputing(function):
    def run(*args):
        with nt.recompute():
            return function(*args)

    return run


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_output_is_freed(enabled, x):
    with nt.recompute() if enabled else contextlib.nullcontext():
        y = nonlin.silu(x)
        storage, loss = weakref.ref(y.untyped_storage()), y.sin().sum()
        del y
        assert (storage() is None) == enabled
    assert_identical(torch.autograd.grad(loss, x), torch.autograd.grad(nonlin.silu(x).sin().sum(), x))


def test_an_abandoned_graph_is_freed_without_the_collector(x):
    gc.disable()
    try:
        with nt.recompute():
            h = x * 2
            storage = weakref.ref(h.untyped_storage())
            nonlin.silu(h).exp()
            del h
            assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.transpose(0, 2)[1:, ::2].sin(),
        lambda y: y.flatten()[3:] ** 2,
        lambda y: y * y,
        lambda y: y.mul_(2).sin(),
        lambda y: (y[0].zero_(), y[1].sin())[1],
        lambda y: torch.view_as_complex(y.unflatten(-1, (4, 2))).conj().sin().abs(),
        lambda y: nonlin.mish(y).sin(),
        lambda y: nonlin.mish(torch.unsafe_chunk(y + 0, 2, -1)[1], inplace=True).sin(),
        lambda y: nonlin.swiglu(y).sin(),
        lambda y: nonlin.relu(y).sin() + nonlin.relu6(y).sin() + nonlin.silu(y + 0, inplace=True).sin(),
    ],
)
@pytest.mark.parametrize("outer", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_any_use_of_the_output_gets_the_same_gradients(use, outer, x):
    def twice(forward):
        with outer():
            loss = forward(x).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum() + loss, x)

    def forward(x):
        return use(nonlin.gelu(x.transpose(0, 1) * 2))

    assert_identical(twice(recomputing(forward)), twice(forward))


def test_hooks_that_change_the_layout_do_not_change_the_result(x):
    def forward(x):
        return nonlin.silu(x.transpose(0, 2))[1:].sin().sum()

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        loss = recomputing(forward)(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(forward(x), x))


@pytest.mark.parametrize("function", [nonlin.silu, torch.sin])
def test_changing_a_saved_tensor_is_still_an_error(function, x):
    with nt.recompute():
        h = x + 0
        loss = function(h).sin().sum()
    h.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outer_hooks_see_what_is_kept(net, x):
    assert (
        saved_bytes(net, lambda: net(x)) - saved_bytes(net, lambda: recomputing(recomputing(net))(x)) == 2 * 10 * 32 * 4
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", ["outside", "inside", "both", "between"])
def test_checkpoints_nest_either_way(order, reentrant, net, x):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    def results(forward):
        net.zero_grad()
        leaf = x.detach().requires_grad_()
        forward(leaf).square().sum().backward()
        return [leaf.grad, *(each.grad for each in net.parameters())]

    forward = {
        "outside": recomputing(checkpointed(net)),
        "inside": checkpointed(recomputing(net)),
        "both": recomputing(checkpointed(recomputing(net))),
        "between": recomputing(lambda x: net[4](checkpointed(net[2:4])(net[:2](x)))),
    }[order]
    assert_identical(results(forward), results(net))


def test_a_checkpoint_still_frees_the_activations_input(x):
    storages = []

    def block(x):
        h = x * 2
        storages.append(weakref.ref(h.untyped_storage()))
        return nonlin.silu(h)

    with nt.recompute():
        loss = checkpoint(block, x, use_reentrant=False).sin().sum()
        assert storages[0]() is None
    assert loss.requires_grad


@pytest.mark.parametrize(("name", "checkpointing"), [("gpt2", False), ("llama", True), ("phi3", False), ("dac", False)])
def test_a_model_keeps_its_bits(name, checkpointing):
    model = build(name)
    if checkpointing:
        model.gradient_checkpointing_enable()
    plain, lean = patched_copy(model)[0], patched_copy(model, recompute=True)[0]
    assert_identical(gradients(loss_of(lean), lean), gradients(loss_of(plain), plain))


def test_an_exception_leaves_no_hooks_behind(x):
    model = nn.Sequential(nn.SiLU(), nn.Linear(3, 3))
    nt.patch(model, recompute=True)
    with pytest.raises(RuntimeError, match="shapes"):
        model(x)
    with torch.autograd.graph.disable_saved_tensors_hooks("this raises if any are active"):
        assert x.sin().grad_fn._saved_self is x


def test_the_block_compiles_to_one_graph(net, x):
    torch.testing.assert_close(torch.compile(recomputing(net), fullgraph=True, backend="eager")(x), net(x))


def test_a_change_between_two_backward_passes_is_an_error(x):
    alpha = torch.ones(8)
    with nt.recompute():
        loss = nonlin.snake(x, alpha).sin().sum()
    loss.backward(retain_graph=True)
    alpha.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_jagged_output_is_kept_as_it_is(x):
    def forward(x):
        return nonlin.silu(torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged)).sin().values().sum()

    assert_identical(torch.autograd.grad(recomputing(forward)(x), x), torch.autograd.grad(forward(x), x))


def pictures(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 8, 1), *middle, nn.Conv2d(8, 8, 1)), torch.randn(4, 8, 16, 16)


class Cast(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x.bfloat16(), (1, -1)).float()


@needs_chains
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(2, 8)], ids=["batch", "group"])
def test_a_chain_keeps_only_the_first_convolutions_output(norm, activation, inplace):
    model, x = pictures(norm(), activation(inplace=inplace))
    twin, _ = patched_copy(model, recompute=True)
    assert_same(model, twin, x, rtol=1e-4, atol=1e-3)
    assert saved_bytes(twin, lambda: twin(x)) == pytest.approx(2 * x.nbytes, rel=0.02)  # with the model's input


@needs_chains
@pytest.mark.parametrize(
    ("middle", "dropout", "more"), [(Cast(), False, 0), (nn.Dropout(), True, 0), (nn.Dropout(), False, 1)]
)
def test_a_chain_passes_through_casts_and_dropout(middle, dropout, more):
    model, x = pictures(nn.GELU(), middle)
    plain, lean = (patched_copy(model, recompute=each, dropout=dropout)[0] for each in (False, True))
    assert_same(plain, lean, x, rtol=0, atol=0)
    assert saved_bytes(lean, lambda: lean(x)) == pytest.approx((2 + more) * x.nbytes, rel=0.03)


@needs_chains
def test_a_chain_passes_through_autocast():
    model, x = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 2)), torch.randn(64, 256, requires_grad=True)
    plain, lean = (torch.autocast("cpu")(patched_copy(model, recompute=each)[0]) for each in (False, True))
    assert_identical(*(torch.autograd.grad(each(x).square().sum(), x) for each in (plain, lean)))
    assert saved_bytes(model, lambda: lean(x)) < 1.1 * x.nbytes < 1.5 * x.nbytes <= saved_bytes(model, lambda: plain(x))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        weight.main_grad = weight.main_grad + x.T @ g
        return g @ weight.T, None


@needs_chains
def test_another_functions_saved_tensors_stay_the_objects_they_were():
    weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(16, 8, requires_grad=True)
    weight.main_grad = 0
    with nt.recompute():
        y = Product.apply(h := nonlin.silu(x), weight)
    y.sum().backward()
    torch.testing.assert_close(weight.main_grad, h.T @ torch.ones_like(y))


@pytest.mark.parametrize("first", [nn.PReLU(8), nn.LayerNorm(8)])
def test_a_recipe_reads_no_weight(first):
    """FSDP and ZeRO-3 free or swap a unit's weights, and bring them back only for that unit's own backward pass."""
    model, x = nn.Sequential(first, nn.Linear(8, 2)), torch.randn(64, 8)
    twin, _ = patched_copy(model, recompute=True)
    y, old = twin(x), weakref.ref(twin[0].weight.untyped_storage())
    twin[0].weight.data = torch.empty(0)
    assert old() is None
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), m[1].weight) for z, m in ((y, twin), (model(x), model))))
