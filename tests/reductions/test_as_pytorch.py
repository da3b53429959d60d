"""PyTorch's own samples, signatures, special values and running statistics."""

import inspect
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.plain import FUNCTIONS, assert_near, noise
from torch.testing import assert_close

import nonlin

NAN, INF = float("nan"), float("inf")


def theirs(name):
    return getattr(F, name, None) or getattr(torch, name)


@cache
def op_infos(name):
    from torch.testing._internal.common_methods_invocations import op_db  # seconds to import

    return [
        op for op in op_db if op.name in (name, f"nn.functional.{name}") and op.supports_dtype(torch.float32, "cpu")
    ]


def outcome(f, sample, dtype):
    """The value, the gradients, and the arguments after the call."""

    def converted(each):
        return each.detach().to(dtype, copy=True).requires_grad_(each.requires_grad) if torch.is_tensor(each) else each

    args, kwargs = [*map(converted, (sample.input, *sample.args))], {k: converted(v) for k, v in sample.kwargs.items()}
    tensors = [*filter(torch.is_tensor, (*args, *kwargs.values()))]
    y = f(*args, **kwargs)
    leaves, g = [each for each in tensors if each.requires_grad], noise(y.shape, dtype=torch.bfloat16).to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, g), *tensors


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "dropout"])
def test_opinfo_samples(name, dtype):
    samples = [(info, each) for info in op_infos(name) for each in info.sample_inputs("cpu", dtype, requires_grad=True)]
    assert samples
    for info, sample in samples:
        if name == "rms_norm" and len(sample.args) < 3:
            sample.kwargs.setdefault("eps", torch.finfo(torch.promote_types(dtype, torch.float32)).eps)
        found, true = outcome(getattr(nonlin, name), sample, dtype), outcome(info.op, sample, torch.float64)
        assert found[0].dtype == (sample.kwargs.get("dtype") or dtype)
        assert_near(
            [each.detach() for each in found],
            [each.detach() for each in true],
            64 * torch.finfo(dtype).eps if dtype.itemsize > 2 else torch.finfo(dtype).eps,
            str(sample),
        )


@pytest.mark.long
def test_opinfo_samples_of_dropout():
    (info,) = op_infos("dropout")
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        options = inspect.signature(F.dropout).bind(sample.input, *sample.args, **sample.kwargs)
        options.apply_defaults()
        x, p, training, _ = options.args
        y = nonlin.dropout(*options.args)
        (slope,) = torch.autograd.grad(y.sum(), x)
        assert_close(y, x * slope)
        assert {*slope.flatten().tolist()} <= ({1} if not training else {0} if p == 1 else {0, 1 / (1 - p)})


@pytest.mark.long
def test_opinfo_errors():
    infos = [(name, info) for name in FUNCTIONS for info in op_infos(name) if info.error_inputs_func]
    errors = [(name, each.sample_input) for name, info in infos for each in info.error_inputs("cpu")]
    assert errors
    for name, sample in errors:
        with pytest.raises((TypeError, ValueError), match=name):
            getattr(nonlin, name)(sample.input, *sample.args, **sample.kwargs)


# Each call, on x of shape (batch, 4, 4) and two vectors of 4.
CALLS = {
    "softmax": lambda f, x, w, b: f(x, -1),
    "log_softmax": lambda f, x, w, b: f(x, 1),
    "logsumexp": lambda f, x, w, b: f(x, -1),
    "rms_norm": lambda f, x, w, b, eps=1e-5: f(x, (4,), w, eps),
    "layer_norm": lambda f, x, w, b, eps=1e-5: f(x, (4,), w, b, eps),
    "group_norm": lambda f, x, w, b, eps=1e-5: f(x, 2, w, b, eps),
    "batch_norm": lambda f, x, w, b, eps=1e-5: f(x, None, None, w, b, True, 0.1, eps),
}


def arguments(batch=2):
    return [noise(shape, k).requires_grad_() for k, shape in enumerate([(batch, 4, 4), 4, 4])]


@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck_and_gradgradcheck(name):
    def f(x, w, b):
        torch.manual_seed(0)
        return CALLS[name](getattr(nonlin, name), x, w, b) if name in CALLS else nonlin.dropout(x * w)

    batched = name in CALLS
    assert torch.autograd.gradcheck(f, arguments(), check_forward_ad=True, check_batched_grad=batched)
    assert torch.autograd.gradgradcheck(f, arguments(), check_fwd_over_rev=True, check_batched_grad=batched)


def with_gradients(name, f, args, **options):
    y = CALLS[name](f, *args, **options)
    g = noise(y.shape, 7, y.dtype)
    gradients = torch.autograd.grad(y, args, g, materialize_grads=True)
    assert torch.equal(g, noise(y.shape, 7, y.dtype)), "the incoming gradient was overwritten"
    return y.detach(), *gradients


@pytest.mark.parametrize("name", CALLS)
def test_special_rows_and_empty_batches(name):
    rows = [[-INF, 1, 2, -INF], [-INF] * 4, [INF, 1, 2, 3], [INF, -INF, 0, INF], [1, NAN, 2, 3], [0] * 4, [1e3 / 7] * 4]
    for row in rows:
        args = arguments()
        args[0].data[0, 0] = args[0].data[1, :, 1] = torch.tensor(row)
        found, true = (with_gradients(name, f, args) for f in (getattr(nonlin, name), theirs(name)))
        assert_near(found, true, note=str(row))
    found, true = (with_gradients(name, f, arguments(0)) for f in (getattr(nonlin, name), theirs(name)))
    assert_near(found, true)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in CALLS if name.endswith("norm")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_constant_rows(name, dtype):
    """Their variance is exactly 0, never below it, so without eps they give 0/0."""
    f, (_, w, b) = getattr(nonlin, name), (each.detach().to(dtype) for each in arguments())
    for value in 0.1, -1e3 / 7, 30_000.1:
        x = torch.full((3, 4, 4), value, dtype=dtype)
        if name == "rms_norm":
            assert_close(CALLS[name](f, x, w, b, eps=0), x.sign() * w)
        else:
            assert torch.equal(CALLS[name](f, x, w, b), (b if name == "layer_norm" else b[:, None]).expand_as(x))
            assert CALLS[name](f, x, w, b, eps=0).isnan().all()


def test_one_plus_a_weight_is_not_rounded_to_16_bits():
    x, w = noise((8, 64), dtype=torch.bfloat16), noise(64, 1, torch.bfloat16) / 512
    found = nonlin.activation(lambda x, w: nonlin.rms_norm(x, 64, 1 + w, 1e-6))(x, w)
    true = F.rms_norm(x.double(), (64,), 1 + w.double(), 1e-6)
    assert (found != true.bfloat16()).sum() < 3 < (F.rms_norm(x, (64,), 1 + w, 1e-6) != true.bfloat16()).sum()


@nonlin.activation
def fused_batch_norm(x, mean, var, w, b, training, momentum):
    return nonlin.batch_norm(x, mean, var, w, b, training, momentum)


@pytest.mark.parametrize(
    ("f", "shape", "dtype"),
    [
        (nonlin.batch_norm, (5, 4, 3), torch.float64),
        *(
            pytest.param(f, shape, dtype, marks=pytest.mark.long)
            for f in (nonlin.batch_norm, fused_batch_norm)
            for shape in [(2, 4), (1, 4, 2), (0, 4, 3), (3, 1, 5), (3, 4, 2, 3, 2), (9, 4, 70, 71)]
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_running_statistics(f, shape, dtype):
    """Over several steps, with and without autograd, in buffers that have gaps, and on NumPy arrays."""
    wide = torch.promote_types(dtype, torch.float32)
    ours, true, arrays = (torch.ones(shape[1], 2, dtype=wide).T for _ in range(3))
    true = true.contiguous()
    for step, (training, momentum) in enumerate([(True, 0.1), (True, 0.1), (False, 0.1), (True, 1.0), (True, 0.0)]):
        x = (noise(shape, step) * 3 + 5).to(dtype).requires_grad_(step == 1)
        y = f(x, *ours, None, None, training, momentum)
        assert_close(y, F.batch_norm(x.to(wide), *true, None, None, training, momentum).to(dtype))
        if y.requires_grad:
            y.sum().backward()
        f(x.detach().to(wide).numpy(), *arrays.numpy(), None, None, training, momentum)
        assert_close((ours, arrays), (true, true))


def test_a_gradient_leaves_the_running_statistics():
    x, mean = noise((5, 4)).numpy(), np.zeros(4)
    nonlin.batch_norm.grad(x, x, mean, np.ones(4), training=True)
    assert not mean.any()


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "logsumexp"])
def test_signatures(name):
    def listed(f):
        parameters = [*inspect.signature(f).parameters.values()][1:]
        return {
            each.name: each.default
            for each in parameters
            if each.kind is not each.KEYWORD_ONLY and each.name != "_stacklevel"
        }

    expected = listed(theirs(name)) | ({"dim": -1} if name.endswith("softmax") else {})
    assert [*listed(getattr(nonlin, name)).items()] == [*expected.items()]
