"""PyTorch's own checks, from its installed package: OpInfo's samples, gradcheck and gradgradcheck."""

import inspect
from functools import cache

import pytest
import torch
from support.cases import CASES, GATED, Case
from torch.testing import assert_close

import nonlin

SHARED = [
    *("celu", "elu", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid"),
    *("mish", "prelu", "relu", "relu6", "rrelu", "selu", "sigmoid", "silu", "softplus", "softshrink", "softsign"),
    *("tanh", "tanhshrink", "threshold"),
]


@cache
def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db  # seconds to import

    (found,) = (op for op in op_db if op.name in (name, f"nn.functional.{name}") and not op.variant_test_name)
    return found


def outcome(f, sample, dtype):
    """The value and the gradients, computed on the sample's values in `dtype`."""
    sample = sample.transform(lambda t: t.detach().to(dtype).requires_grad_() if isinstance(t, torch.Tensor) else t)
    leaves = [each for each in (sample.input, *sample.args, *sample.kwargs.values()) if isinstance(each, torch.Tensor)]
    torch.manual_seed(42)
    y = f(sample.input * 1 if sample.kwargs.get("inplace") else sample.input, *sample.args, **sample.kwargs)
    return y, *torch.autograd.grad(y.sum(), leaves)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SHARED)
def test_opinfo_samples(name, dtype):
    info = op_info(name)
    samples = list(info.sample_inputs("cpu", dtype))
    assert samples
    for sample in samples:
        if name == "rrelu" and dtype.itemsize == 2 and sample.kwargs.get("training"):
            continue  # the slopes that a seed gives depend on the dtype
        # PyTorch rounds several times in 16 bits, so its float32 result is the reference there.
        expected = outcome(info.op, sample, torch.promote_types(dtype, torch.float32))
        assert_close(outcome(getattr(nonlin, name), sample, dtype), tuple(each.to(dtype) for each in expected))


def test_opinfo_errors():
    listed = [name for name in SHARED if op_info(name).error_inputs_func is not None]
    errors = [(name, each.sample_input) for name in listed for each in op_info(name).error_inputs("cpu")]
    assert errors
    for name, sample in errors:
        with pytest.raises((TypeError, ValueError), match=name):
            getattr(nonlin, name)(sample.input, *sample.args, **sample.kwargs)


MORE = [Case("snake", {"alpha": 1.3, "beta": 0.7}), Case("softplus", {"beta": 1.5, "threshold": 2.0})]


@pytest.mark.parametrize("case", [*CASES, *MORE], ids=str)
def test_gradcheck_and_gradgradcheck_with_every_parameter_learned(case):
    defaults = {name: each.default for name, each in inspect.signature(case.function).parameters.items()}
    options = defaults | case.parameters
    learned = [name for name, value in options.items() if isinstance(value, float)]
    spread = torch.tensor([1.0, 1.1], dtype=torch.float64)
    x = torch.tensor([[-3.7, -1.3], [-0.2, 0.3], [1.7, 6.8]], dtype=torch.float64)
    data = [x, x.flip(0) + 0.1] if case.name in GATED[1:] else [x]

    def f(*args):
        return case.function(*args[: len(data)], **case.parameters | dict(zip(learned, args[len(data) :], strict=True)))

    args = [each.clone().requires_grad_() for each in (*data, *(options[name] * spread for name in learned))]
    assert torch.autograd.gradcheck(f, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, args)
