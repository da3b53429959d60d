"""Modes, devices and tensor subclasses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.torch_cases import PAIRS, inputs, value_and_gradients
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import nonlin
from nonlin._frontends.torch import devices, portable

each_pair = pytest.mark.parametrize("pair", PAIRS, ids=str)


def agree(f, pair):
    assert_close(value_and_gradients(f, *inputs()), value_and_gradients(pair.theirs, *inputs()))


def test_autocast_keeps_the_inputs_dtype_and_the_parameters_precision():
    x, p = inputs(dtype=torch.float32, requires_grad=True)
    weight = torch.eye(6)
    with torch.autocast("cpu"):
        y, wide = nonlin.snake(x @ weight, p), nonlin.gelu(x)
    assert (y.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    expected = nonlin.snake(x.bfloat16(), p)
    assert_close(*((each, *torch.autograd.grad(each.sum(), (x, p))) for each in (y, expected)), rtol=0, atol=0)


@each_pair
def test_inference_mode(pair):
    x, p = inputs(requires_grad=True)
    with torch.inference_mode():
        y = pair.ours(x, p)
    assert y.is_inference()
    assert_close(y, pair.theirs(x, p))


def layouts(tensors):
    return [(each.shape, each.dtype, each.stride()) for each in tensors]


@pytest.mark.parametrize("pair", [each for each in PAIRS if each.name != "inplace"], ids=str)
def test_meta_and_fake_tensors_get_a_kernels_layouts(pair):
    x, p = inputs()
    x = x.t().contiguous().t()
    expected = layouts(value_and_gradients(pair.ours, x, p))
    with torch.device("meta"):
        assert layouts(value_and_gradients(pair.ours, x.to("meta"), p.to("meta"))) == expected
    with FakeTensorMode() as mode:
        assert layouts(value_and_gradients(pair.ours, mode.from_tensor(x), mode.from_tensor(p))) == expected


def test_a_cpu_scalar_may_stand_beside_a_device_tensor():
    x, p = torch.empty(4, 6, device="meta"), torch.tensor(0.5)
    assert nonlin.scaled_softplus(x, p).is_meta
    with pytest.raises(ValueError, match="alpha must be on the device"):
        nonlin.scaled_softplus(x, p[None])


def test_shapes_are_checked_without_data():
    with pytest.raises(ValueError, match="even size"):
        nonlin.glu(torch.empty(4, 5, device="meta"))


@each_pair
@pytest.mark.parametrize("options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str)
def test_make_fx_records_a_differentiable_operator(pair, options):
    pair.ours(*inputs(seed=1))
    graph = make_fx(lambda x, p: pair.ours(x, p), **options)(*inputs(seed=1, requires_grad=True))
    assert "nonlin" in graph.code
    agree(graph, pair)


@each_pair
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, reentrant):
    x, p = inputs(requires_grad=True)
    checkpoint(pair.ours, x, p, use_reentrant=reentrant).sum().backward()
    assert_close((x.grad, p.grad), torch.autograd.grad(pair.theirs(x, p).sum(), (x, p)))


@each_pair
@pytest.mark.parametrize("choice", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(pair, choice):
    seen = set()

    def policy(context, op, *args, **kwargs):
        seen.add(op)
        return choice if op.namespace == "nonlin" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    agree(partial(checkpoint, pair.ours, use_reentrant=False, context_fn=contexts), pair)
    assert torch.ops.nonlin.run.default in seen


class Tagged(torch.Tensor):
    pass


@each_pair
def test_a_subclass_keeps_its_type(pair):
    x, p = inputs()
    assert type(pair.ours(x.as_subclass(Tagged), p)) is Tagged
    agree(lambda x, p: pair.ours(x.as_subclass(Tagged), p).as_subclass(torch.Tensor), pair)


@each_pair
def test_a_wrapper_subclass(pair):
    (x, p), (other, q) = inputs(), inputs(seed=1)
    found = value_and_gradients(pair.ours, TwoTensor(x, other), TwoTensor(p, q))
    assert_close([each.a for each in found], [*value_and_gradients(pair.theirs, x, p)])
    assert_close([each.b for each in found], [*value_and_gradients(pair.theirs, other, q)])


def test_a_kernels_mask_meets_a_gradient_of_a_subclass():
    x = inputs(5)[0].t().requires_grad_()
    g = TwoTensor(x.detach().cos(), x.detach().sin())
    ours, theirs = (torch.autograd.grad(f(x), x, g)[0] for f in (nonlin.leaky_relu, F.leaky_relu))
    assert_close((ours.a, ours.b), (theirs.a, theirs.b))


def test_a_host_that_cannot_compile(monkeypatch):
    calls, run = [], portable.run
    monkeypatch.setattr(portable, "run", lambda *args: calls.append(args[0].name) or run(*args))
    monkeypatch.setattr(devices, "can_compile", lambda: False)
    leaky_relu = nonlin.activation(nonlin.leaky_relu)  # a copy, which has no kernels yet
    x = torch.randn(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    for _ in range(2):
        ours = value_and_gradients(lambda x: leaky_relu(leaky_relu(x, 0.2), -3.0, True), x)
        assert_close(ours, value_and_gradients(lambda x: F.leaky_relu(F.leaky_relu(x, 0.2), -3.0), x))
        assert ours[0].stride() == x.stride()
    assert len(calls) == 8
    with pytest.raises(ValueError, match="disjoint"):
        leaky_relu(x[..., 1:], out=x[..., :-1])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("pair", [each for each in PAIRS if each.name in ("snake", "serf")], ids=str)
def test_nested_tensors(pair, layout):
    def through_nested(x, p):
        nested = torch.nested.as_nested_tensor([x[:1], x[1:]], layout=layout)
        y = nonlin.relu6(pair.ours(nested, p), inplace=True)
        assert y.layout is layout
        return torch.cat((y + nested).unbind())

    expected = value_and_gradients(lambda x, p: F.relu6(pair.theirs(x, p)) + x, *inputs())
    assert_close(value_and_gradients(through_nested, *inputs()), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_familiar_layout_does_not_hide_a_call_or_a_strange_tensor():
    x = torch.randn(4, 6)
    for _ in range(2):
        nonlin.silu(x)
    assert "nonlin" in make_fx(lambda x: nonlin.silu(x), pre_dispatch=True)(x).code
    assert_close(torch.jit.trace(lambda x: nonlin.silu(x), x)(2 * x), F.silu(2 * x))
    assert_close(torch.func.grad(lambda w: (w * nonlin.silu(x)).sum())(x), F.silu(x))
    assert_close(nonlin.silu(torch.nested.nested_tensor([*x])).unbind(), F.silu(x).unbind())
    assert_close(nonlin.silu(x.double()), F.silu(x.double()))
    for strange in (x.to_sparse_csr(), x.to_sparse()):
        with pytest.raises(TypeError, match="dense"):
            nonlin.silu(strange)


def test_hooks_may_hand_back_another_layout():
    x = torch.randn(4, 6)
    expected = value_and_gradients(F.silu, x)
    for unpack in (torch.clone, torch.clone, lambda t: t.t().contiguous().t(), lambda t: torch._neg_view(-t)):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
            assert_close(value_and_gradients(nonlin.silu, x), expected)


def test_symbolic_trace():
    pair = PAIRS[-1]
    agree(torch.fx.symbolic_trace(lambda x, p: pair.ours(x, beta=p)), pair)
