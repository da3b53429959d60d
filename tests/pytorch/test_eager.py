"""The contract on tensors: what autograd keeps, writing, and bad calls.

A repeated call takes a shorter way than the first, so each test runs twice.
"""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.processes import isolated
from support.torch_cases import inputs, saved_by, value_and_gradients
from torch.testing import assert_close

import nonlin
from nonlin import math as m

pytestmark = pytest.mark.usefixtures("turn")
IN_PLACE = [
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "selu",
    "celu",
    "silu",
    "mish",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
]


@pytest.fixture(params=["first", "again"])
def turn():
    pass


def kept(f, x, *args, **options):
    """The names of what autograd keeps of f(h), where h is an intermediate equal to x."""
    h = x.detach().requires_grad_().clone()
    y, saved = saved_by(lambda: f(h, *args, **options))

    def name(tensor):
        if tensor.dtype is torch.uint8:
            assert tensor.numel() == -(-x.numel() // 8)
            return "mask"
        places = {h.data_ptr(): "input", y.data_ptr(): "output"}
        return places.get(tensor.data_ptr(), "copy" if tensor.shape == x.shape else "parameter")

    return [*map(name, saved)]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("relu", {}, "output"),
        ("relu", {"save": "mask"}, "mask"),
        ("relu", {"inplace": True}, "output"),
        ("relu6", {}, "mask"),
        ("relu6", {"save": "input"}, "input"),
        ("leaky_relu", {"negative_slope": -0.5}, "mask"),
        ("leaky_relu", {"inplace": True}, "mask"),
        ("hardshrink", {}, "mask"),
        ("sigmoid", {}, "input"),
        ("sigmoid", {"save": "output"}, "output"),
        ("elu", {}, "input"),
        ("elu", {"inplace": True}, "output"),
        ("elu", {"inplace": True, "alpha": -1.0}, "copy"),
        ("silu", {"inplace": True}, "copy"),
        ("swiglu", {}, "input"),
    ],
)
def test_what_autograd_keeps(name, options, expected):
    assert kept(getattr(nonlin, name), inputs(5)[0], **options) == [expected]


def test_a_learned_slope_needs_the_input():
    x, p = inputs()
    assert kept(nonlin.prelu, x, p) == ["parameter", "mask"]
    assert kept(nonlin.prelu, x, p.requires_grad_()) == ["input", "parameter"]


@pytest.mark.parametrize("f", [nonlin.relu, nonlin.leaky_relu], ids=repr)
def test_an_input_that_is_not_kept_is_freed_and_so_is_the_output(f):
    h = inputs(requires_grad=True)[0] * 2
    y = f(h)
    dead_input, dead_output = weakref.ref(h), weakref.ref(y)
    del h
    assert dead_input() is None
    del y
    assert dead_output() is None


@pytest.mark.parametrize("save", ["input", "output", "mask"])
@pytest.mark.parametrize("layout", ["channels_last", "transposed", "sliced", "expanded"])
def test_every_scheme_in_every_layout(layout, save):
    x = {
        "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
        "transposed": lambda x: x.permute(3, 1, 0, 2),
        "sliced": lambda x: x[:, 1:, :, ::2],
        "expanded": lambda x: x[:, :1].expand(-1, 4, -1, -1),
    }[layout](torch.randn(2, 3, 5, 7))
    ours = value_and_gradients(lambda x: nonlin.leaky_relu(x, 0.2, save=save), x)
    assert_close(ours, value_and_gradients(lambda x: F.leaky_relu(x, 0.2), x), rtol=0, atol=0)
    assert ours[0].stride() == F.leaky_relu(x).stride()


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:, ::2]], ids=["whole", "view"])
def test_in_place_to_second_order(name, part):
    def derivatives(f):
        x, _ = inputs(requires_grad=True)
        h = x * 3
        target, version = part(h), h._version
        assert f(target) is target
        assert h._version > version
        (first,) = torch.autograd.grad((h**3).sum(), x, create_graph=True)
        return h, first, torch.autograd.grad(first.sum(), x)

    ours = derivatives(lambda h: getattr(nonlin, name)(h, inplace=True))
    reference = (lambda h: F.relu6(h + 3) / 6) if name == "hardsigmoid" else getattr(F, name)
    assert_close(ours, derivatives(lambda h: h.copy_(reference(h.clone()))))


def test_a_parameter_that_aliases_an_overwritten_input():
    def square_below_zero(x):
        h = x * 1
        return nonlin.leaky_relu(h, h.detach(), inplace=True)

    x, _ = inputs()
    assert_close(
        value_and_gradients(square_below_zero, x), value_and_gradients(lambda x: x.where(x > 0, x * x.detach()), x)
    )


@pytest.mark.parametrize("name", ["leaky_relu", "relu6", "elu", "softplus", "gelu"])
def test_an_output_may_be_changed_where_pytorch_allows_it(name):
    x, _ = inputs()
    ours = value_and_gradients(lambda x: getattr(nonlin, name)(x).mul_(2), x)
    assert_close(ours, value_and_gradients(lambda x: getattr(F, name)(x).mul_(2), x))


@pytest.mark.parametrize("write", [lambda h: nonlin.tanh(h, out=h), lambda h: nonlin.relu(h, inplace=True)])
def test_autograd_notices_a_write(write):
    h = inputs(requires_grad=True)[0] * 2
    y = h.sin()
    with torch.no_grad():
        write(h)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


@pytest.mark.parametrize(
    ("make", "call", "error", "message"),
    [
        (lambda x: x.requires_grad_(), lambda x: nonlin.relu(x, True), ValueError, "leaf"),
        (lambda x: x.requires_grad_()[:], lambda x: nonlin.silu(x, True), ValueError, "leaf"),
        (lambda x: x[:].requires_grad_(), lambda x: nonlin.relu(x, True), ValueError, "leaf"),
        (lambda x: (x.requires_grad_() * 1).chunk(2)[0], lambda x: nonlin.relu(x, True), ValueError, "chunk"),
        (lambda x: x[:1].expand(4, 6), lambda x: nonlin.relu(x, True), ValueError, "overlap"),
        (inference_tensor, lambda x: nonlin.relu(x, True), ValueError, "inference"),
        (lambda x: x.requires_grad_() * 1, lambda x: nonlin.relu(x, out=x), ValueError, "autograd records"),
        (lambda x: x, lambda x: nonlin.relu(x[1:], out=x[:-1]), ValueError, "disjoint"),
        (lambda x: x, lambda x: nonlin.relu(x.float(), out=x), ValueError, "dtype"),
        (lambda x: x, lambda x: nonlin.relu(x, out=x.numpy()), TypeError, "out must be a tensor"),
        (lambda x: x, lambda x: nonlin.celu(x, 0.0, True), ValueError, "alpha must not be 0"),
        (lambda x: x, lambda x: nonlin.celu(x, torch.zeros(6), True), ValueError, "alpha must not be 0"),
        (lambda x: x, lambda x: nonlin.elu(x, torch.ones(2, 1, 1), True), ValueError, "shape"),
        (lambda x: x, lambda x: nonlin.elu(x, torch.ones(6, device="meta"), True), ValueError, "device"),
        (lambda x: x, lambda x: nonlin.elu(x, np.ones(6), True), TypeError, "alpha must be a tensor"),
        (lambda x: x, lambda x: nonlin.silu(x, True, save="output"), ValueError, "does not determine"),
        (lambda x: x, lambda x: nonlin.relu(x, True, save=[]), ValueError, "save must be"),
        (lambda x: x.requires_grad_() * 1, lambda x: nonlin.elu(x, -1.0, True, save="output"), ValueError, "only when"),
        (lambda x: x.long(), lambda x: nonlin.silu(x, True), TypeError, "int64"),
        (lambda x: x > 0, lambda x: nonlin.relu(x, True), TypeError, "bool"),
        (lambda x: x.cfloat(), nonlin.tanh, TypeError, "complex64"),
        (lambda x: x, lambda x: nonlin.relu(x.to_sparse()), TypeError, "dense"),
    ],
)
def test_a_bad_call_writes_nothing(make, call, error, message):
    nonlin.relu(inputs()[0], True), nonlin.relu(inputs(requires_grad=True)[0] * 1, True)
    nonlin.celu(inputs()[0], 1.0, True), nonlin.elu(inputs(requires_grad=True)[0] * 1, 1.0, True, save="output")
    x = make(inputs()[0])
    before = x.detach().clone()
    with pytest.raises(error, match=message):
        call(x)
    assert torch.equal(x, before)


def test_a_repeated_call_checks_its_parameters_again():
    x, p = inputs()
    for alpha in (1.0, p, p.clone().requires_grad_()):
        nonlin.scaled_softplus(x, alpha), nonlin.scaled_softplus(x, alpha)
        with pytest.raises(ValueError, match="alpha must be positive"):
            nonlin.scaled_softplus(x, -alpha)


def test_a_repeated_call_follows_its_arguments():
    @nonlin.activation
    def affine(x, a=2.0, b=3.0, flip=False):
        return m.fma(-a if flip else a, x, b)

    x = torch.tensor([1.0])
    calls = [
        (lambda: affine(x), 5),
        (lambda: affine(x, 4.0), 7),
        (lambda: affine(x, 5.0), 8),
        (lambda: affine(x, b=4.0), 6),
        (lambda: affine(x, b=1.0, a=7.0), 8),
        (lambda: affine(b=1.0, x=x), 3),
        (lambda: affine(x, flip=True), 1),
        (lambda: affine(x, flip=False), 5),
        (lambda: affine(x, 1, 2, 1), 1),
        (lambda: affine(x, 1, 2, 0), 3),
        (lambda: affine(x, x, 4.0), 5),
        (lambda: affine(3.0, x), 6),
    ]
    assert [call().item() for call, _ in calls * 3] == [expected for _, expected in calls * 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype):
    x, p = inputs(64, torch.float32)
    y, dx, dp = value_and_gradients(nonlin.snake, x.to(dtype), p)
    assert (y.dtype, dx.dtype, dp.dtype) == (dtype, dtype, torch.float32)
    wide = value_and_gradients(lambda x, p: (x + (p * x).sin() ** 2 / p).to(dtype), x.to(dtype).double(), p.double())
    assert_close(y, wide[0])
    assert_close(dp, wide[2].float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("name", ["relu", "relu6"])
def test_integers_stay_integers(name, dtype):
    x = torch.arange(-9, 9).to(dtype)
    assert_close(getattr(nonlin, name)(x), getattr(F, name)(x), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_degenerate_shapes(shape):
    x, p = torch.full(shape, -0.5), torch.tensor(0.25)
    assert_close(value_and_gradients(nonlin.prelu, x, p), value_and_gradients(F.prelu, x, p))
    assert_close(value_and_gradients(nonlin.relu6, x), value_and_gradients(F.relu6, x))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rrelu_draws_as_pytorch_does(dtype, inplace):
    def seeded(f):
        torch.manual_seed(7)
        found = value_and_gradients(lambda x: f(x * 1, 0.1, 0.4, True, inplace), inputs(9, dtype)[0])
        return *found, torch.rand(3)

    assert_close(seeded(nonlin.rrelu), seeded(F.rrelu))


def test_lazy_tensors_are_not_read_as_memory():
    x = torch.randn(12)
    nonlin.elu(x), nonlin.elu(x)
    assert_close(nonlin.elu(torch._neg_view(x)), F.elu(-x))
    assert_close(nonlin.elu(torch._efficientzerotensor(24)[12:]), torch.zeros(12))
    assert_close(nonlin.elu(x, out=torch._neg_view(torch.empty(12))).resolve_neg(), F.elu(x))
    y = nonlin.elu(x.requires_grad_())
    assert_close(torch.autograd.grad(y, x, torch._neg_view(x.detach())), torch.autograd.grad(F.elu(x), x, -x))


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.randn(12)
    nonlin.elu(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        nonlin.elu(x)


@isolated
def test_so_is_a_view_that_starts_further_in():
    x, flat = torch.ones(5, 4), torch.ones(100_000, requires_grad=True)
    for weight in (flat[-4:], flat.detach()[-4:]):
        nonlin.prelu(x, weight)
    views, y = (flat[-4:], flat.detach()[-4:], flat.detach()[1:5]), nonlin.prelu(x.requires_grad_(), flat[-4:])
    nonlin.prelu(x, flat[-4:]).sum().backward()
    flat.untyped_storage().resize_(0)
    for weight in views:
        with pytest.raises(ValueError, match="storage"):
            nonlin.prelu(x.detach(), weight)
    with pytest.raises(ValueError, match="storage"):
        y.sum().backward()
    with pytest.raises(ValueError, match="storage"):
        nonlin.celu(x, views[1])  # whose alpha is read to be checked
