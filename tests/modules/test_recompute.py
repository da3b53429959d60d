import contextlib
import gc
import weakref

import pytest
import torch
from support.modules import build, gradients, loss_of, patched_copy, saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
import nonlin.torch as nt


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
