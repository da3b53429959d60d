"""Norms and dropout under the compiler, hooks, checkpoints and the rest of PyTorch's modes."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.framed_cases import FRAMED, group_silu, post_norm
from support.optional import needs_inductor
from support.torch_cases import inputs, value_and_gradients
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import nonlin
import nonlin.torch as nt

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
long = pytest.mark.long
EACH = [pytest.param(pair, marks=() if pair.name == "group_silu" else long, id=pair.name) for pair in FRAMED]
BACKENDS = ["aot_eager", pytest.param("eager", marks=long), pytest.param("inductor", marks=[long, needs_inductor])]


def block_inputs():
    return torch.randn(16, 64), torch.randn(16, 64), torch.randn(64), torch.randn(64)


def seeded(f, *args):
    torch.manual_seed(1)
    return value_and_gradients(f, *args)


@long
@pytest.mark.parametrize("pair", FRAMED, ids=str)
def test_one_graph_serves_every_size(pair):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, p: pair.ours(x, p), backend=counter, dynamic=True, fullgraph=True)
    for rows in (4, 7, 33):
        assert_close(value_and_gradients(compiled, *inputs(rows)), value_and_gradients(pair.theirs, *inputs(rows)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_model_updates_its_statistics_and_draws_anew(backend):
    ours = nn.Sequential(nt.BatchNorm1d(6, momentum=None), nt.Dropout()).double()
    theirs = nn.BatchNorm1d(6, momentum=None).double()
    compiled, masks = torch.compile(ours, backend=backend, dynamic=True, fullgraph=True), []
    for step, rows in enumerate((9, 9, 20)):
        x, _ = inputs(rows, seed=step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = value_and_gradients(compiled, x)
        masks.append(found[0] != 0)
        assert_close(found, value_and_gradients(lambda x: 2 * masks[-1] * theirs(x), x))
    assert_close(ours[0].state_dict(), theirs.state_dict())
    assert not torch.equal(*masks[:2]) and 0.3 < masks[2].double().mean() < 0.7


@long
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_inductor)])
def test_equal_calls_in_one_graph_draw_apart_and_a_checkpoint_does_not(backend):
    def f(x):
        return nonlin.dropout(x), checkpoint(lambda x: nonlin.dropout(x).square(), x, use_reentrant=False)

    x = torch.ones(200, requires_grad=True)
    a, b = torch.compile(f, backend=backend, fullgraph=True)(x)
    assert not torch.equal(a != 0, b != 0)
    assert_close(torch.autograd.grad((a + b).sum(), x)[0], a + 2 * b)


@long
@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_images_of_any_size_and_layout(backend):
    modules = [(each.GroupNorm(2, 4), each.BatchNorm2d(4), each.Softmax(1), each.LogSoftmax(-1)) for each in (nt, nn)]
    ours, theirs = (nn.Sequential(*each).double() for each in modules)
    compiled = torch.compile(ours, backend=backend, dynamic=True, fullgraph=True)
    for shape in ((3, 4, 5, 6), (2, 4, 7, 3), (1, 4, 7, 1)):
        x = torch.randn(shape, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
        assert_close(value_and_gradients(compiled, x), value_and_gradients(theirs, x))


@long
def test_a_batch_whose_size_depends_on_data():
    def f(x, p):
        return nonlin.softmax(nonlin.layer_norm(x[x[:, 0] > 0], (6,), p)).square().sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
        assert_close(value_and_gradients(compiled, *inputs(9)), value_and_gradients(f, *inputs(9)))


@pytest.mark.parametrize("pair", EACH)
def test_fake_and_meta_tensors_get_a_kernels_layouts(pair):
    def layouts(x, p):
        return [(each.shape, each.stride(), each.dtype) for each in value_and_gradients(pair.ours, x, p)]

    x, p = inputs()
    x = x.t().contiguous().t()
    with FakeTensorMode() as mode:
        fake = layouts(mode.from_tensor(x), mode.from_tensor(p))
    assert fake == layouts(x.to("meta"), p.to("meta")) == layouts(x, p)


@pytest.mark.parametrize("mode", [pytest.param("real", marks=long), "symbolic"])
def test_a_traced_step_draws_from_the_generator(mode):
    def step(*args):
        return value_and_gradients(post_norm, *args)

    graph = make_fx(step, tracing_mode=mode)(*(args := block_inputs()))
    torch.manual_seed(1)
    first, second = graph(*args), graph(*args)
    assert_close(first, seeded(post_norm, *args))
    assert not torch.equal(first[0], second[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(reentrant):
    expected = seeded(lambda *args: post_norm(*args).square(), *(args := block_inputs()))
    torch.manual_seed(1)
    y = checkpoint(lambda *a: post_norm(*a).square(), *[a.requires_grad_() for a in args], use_reentrant=reentrant)
    y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape))
    assert_close((y, *(arg.grad for arg in args)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("restores", [True, False])
def test_a_hook_that_casts_all_it_is_given_leaves_the_draws(restores):
    x = torch.ones(500, requires_grad=True)
    with saved_tensors_hooks(lambda t: (t.bfloat16(), t.dtype), lambda p: p[0].to(p[1] if restores else torch.float32)):
        y = nonlin.dropout(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("inner", [lambda x: x, nonlin.dropout])
def test_a_mask_that_comes_back_as_floats_is_refused(inner):
    block, (x, r, *_) = nonlin.activation(lambda x, r: nonlin.relu(inner(x) + r)), block_inputs()
    with saved_tensors_hooks(torch.Tensor.float, torch.Tensor.float):
        y = block(x.requires_grad_(), r)
    with pytest.raises(TypeError, match="mask"):
        y.sum().backward()


@long
def test_a_hook_may_change_the_layout():
    args = [arg.t().contiguous().t() for arg in block_inputs()]
    with saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        found = seeded(post_norm, *args)
    assert_close(found, seeded(post_norm, *args))


@long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_autocast_gives_pytorchs_dtypes(dtype):
    x, w = torch.randn(4, 6, dtype=dtype), torch.ones(6)
    calls = {"softmax": (-1,), "log_softmax": (-1,), "layer_norm": ((6,), w), "group_norm": (2, w), "dropout": ()}
    with torch.autocast("cpu"):
        for name, args in (calls | {"batch_norm": (w.clone(), w.clone(), w, w, True)}).items():
            assert getattr(nonlin, name)(x, *args).dtype == getattr(F, name)(x, *args).dtype, name


def test_statistics_that_cannot_be_written_leave_the_others_alone():
    x, mean = inputs()[0], torch.zeros(6, dtype=torch.float64)
    with torch.inference_mode():
        frozen = torch.ones_like(mean)
    for variance in (frozen, torch.ones(1).expand(6), torch.ones(6, requires_grad=True)):
        with pytest.raises((ValueError, TypeError), match="running_var is updated in place"):
            nonlin.batch_norm(x, mean, variance, training=True)
    assert not mean.any() and (frozen == 1).all()
    with torch.inference_mode():
        nonlin.batch_norm(x, mean, frozen, training=True)
    assert_close((mean, frozen), (x.mean(0) / 10, 0.9 + x.var(0) / 10))


def test_out_takes_the_result_and_the_statistics_move():
    x, statistics = inputs()[0], torch.ones(2, 2, 6, dtype=torch.float64)
    for _ in range(2):
        expected = F.batch_norm(x, *statistics[1], training=True)
        assert nonlin.batch_norm(x, *statistics[0], training=True, out=x) is x
        assert_close((x, statistics[0]), (expected, statistics[1]))


@pytest.mark.parametrize("part", [slice(None), slice(1, 3)])
def test_dropout_in_place(part):
    x = torch.ones(4, 50, requires_grad=True)
    h = x.clone()
    view = h if part.start is None else h[part]
    assert nonlin.dropout(view, inplace=True) is view
    assert torch.equal(torch.autograd.grad(h.sum(), x)[0], h) and set(view.unique().tolist()) == {0, 2}


def test_a_formula_that_updates_statistics_overwrites_a_view():
    block = nonlin.activation(lambda x, u, v, inplace=False: nonlin.batch_norm(x, u, v, training=True))
    x, ours, theirs = inputs()[0], *torch.ones(2, 2, 6, dtype=torch.float64)
    found = value_and_gradients(lambda x: block(x.clone()[1:], *ours, inplace=True), x)
    assert_close((found, ours), (value_and_gradients(lambda x: F.batch_norm(x[1:], *theirs, training=True), x), theirs))


def test_a_jagged_tensor_is_reduced_along_its_regular_axes():
    def through(f):
        def run(x, p):
            y = f(torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 7])), p)
            assert y.is_nested
            return y.values()

        return run

    for f in (lambda x, p: nonlin.layer_norm(x, (6,), p, p), lambda x, p: nonlin.softmax(x * p)):
        assert_close(value_and_gradients(through(f), *inputs(7)), value_and_gradients(f, *inputs(7)))
    y, slope, _ = value_and_gradients(through(lambda x, p: nonlin.dropout(x * p)), *inputs(7))
    assert torch.equal(y == 0, slope == 0) and 0 < (y == 0).sum() < y.numel()
    for f, option in ((nonlin.softmax, 0), (nonlin.softmax, 1), (nonlin.group_norm, 2)):
        with pytest.raises(ValueError, match="ragged axis"):
            through(f)(inputs(7)[0], option)
    with pytest.raises(TypeError, match="jagged"):
        nonlin.softmax(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)]))


@pytest.mark.parametrize("pair", EACH)
def test_a_subclass_sees_pytorchs_own_operations(pair):
    x, p = inputs()
    found = value_and_gradients(pair.ours, TwoTensor(x, 2 * x), TwoTensor(p, p.clone()))
    assert_close([each.b for each in found], [*value_and_gradients(pair.theirs, 2 * x, p)])


def test_a_route_keeps_no_tensor_alive():
    module, x = nn.Sequential(nt.BatchNorm1d(6), nt.Dropout()).double(), inputs(requires_grad=True)[0]
    group_silu(copy.deepcopy(module)(x), module[0].weight).sum().backward()
    module(x)
    held = [weakref.ref(each) for each in (x, *module.parameters(), *module.buffers())]
    del module, x
    gc.collect()
    assert not any(each() is not None for each in held)


def test_a_hook_that_packs_into_float16_does_not_overflow_a_sum():
    x = (30 * torch.randn(4, 4096, generator=torch.Generator().manual_seed(0))).requires_grad_()
    g = x.detach().roll(1)
    with saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        y = nonlin.layer_norm(x, (4096,))
    (expected,) = torch.autograd.grad(torch.nn.functional.layer_norm(x, (4096,)), x, g)
    torch.testing.assert_close(torch.autograd.grad(y, x, g)[0], expected, rtol=2e-3, atol=2e-3)


def test_evaluation_keeps_x_itself():
    x, weight, kept = torch.randn(4, 3, 5, requires_grad=True), torch.ones(3, requires_grad=True), []
    with saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        nonlin.batch_norm(x, torch.zeros(3), torch.ones(3), weight)
    assert [each is x for each in kept if each.numel() > 3] == [True]
