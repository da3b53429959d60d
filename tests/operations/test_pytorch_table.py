"""Every entry for PyTorch against PyTorch itself: on OpInfo's samples, and at kinks, ties, zeros, ±inf and NaN."""

import itertools
import operator
import re
from collections import defaultdict
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.operations import BACKENDS, KERNELS_OWN_ZERO, arity, assert_same, formula, grid, plain_call, using

import nonlin
from nonlin._operations import pytorch as table
from nonlin._operations.calls import torch_entry, translate

HOMES = {"torch": torch, "special": torch.special, "F": F}


def method(name):
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def spellings(name):
    """Each function and method of this name that the table claims."""
    functions = table.FUNCTIONS | table.FACTORIES
    found = {label: getattr(home, name) for label, home in HOMES.items() if name in functions and hasattr(home, name)}
    return found | ({"method": method(name)} if name in table.METHODS else {})


def where(f, a, b, c):
    return f(a > 0, b, c) if f is torch.where else f(b, a > 0, c)


CONDITIONS = [lambda f, a, b: f(a > 0, b > 0)]
# The calls to make of an entry. Any other gets a tensor for each parameter that it requires.
CALLS = table.by_name({
    "add": [lambda f, a, b: f(a, b), lambda f, a, b: f(a, other=b, alpha=-2), *CONDITIONS],
    "sub subtract rsub": [lambda f, a, b: f(a, b), lambda f, a, b: f(a, b, alpha=2), lambda f, a: f(a, 0.5)],
    "mul multiply maximum minimum max min": [lambda f, a, b: f(a, b), lambda f, a: f(a, a), *CONDITIONS],
    "div divide": [lambda f, a, b: f(a, b), *(lambda f, a, b, mode=mode: f(a, b, rounding_mode=mode)
                                              for mode in ("trunc", "floor"))],
    "pow float_power": [lambda f, a, b: f(a, exponent=b), *(lambda f, a, n=n: f(a, n)
                                                            for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 11))],
    "addcmul addcdiv": [lambda f, a, b, c: f(a, b, c), lambda f, a, b, c: f(a, tensor1=b, tensor2=c, value=-2)],
    "lerp": [lambda f, a, b, c: f(a, b, c), lambda f, a, b: f(a, end=b, weight=0.25)],
    "clamp clip": [lambda f, a, b, c: f(a, b, c), lambda f, a, b: f(a, min=b), lambda f, a, b: f(a, max=b),
                   lambda f, a: f(a, -1, 2.0), lambda f, a: f(a, 1, 1), lambda f, a: f(a, 2, 1), lambda f, a: f(a, 0),
                   lambda f, a: f(a, None, 6), lambda f, a: f(a, torch.tensor(0.0))],
    "clamp_min clamp_max": [lambda f, a, b: f(a, b), lambda f, a: f(a, 1.0)],
    "masked_fill": [lambda f, a, b: f(a, b > 0, -torch.inf), lambda f, a, b: f(a, mask=b > 0, value=2)],
    "where": [where],
    "nan_to_num": [lambda f, a: f(a), lambda f, a: f(a, 1.0, neginf=-2.0), lambda f, a: f(a, posinf=3.0)],
    "round": [lambda f, a: f(a), lambda f, a: f(a, decimals=1), lambda f, a: f(a + 5, decimals=-1)],
    "logit": [lambda f, a: f(a), lambda f, a: f(a, eps=0.25), lambda f, a: f(a, 0.0)],
    "logaddexp": [lambda f, a, b: f(a, b), lambda f, a: f(a, torch.zeros_like(a))],
    "isclose": [lambda f, a, b: f(a, b), lambda f, a, b: f(a, b, rtol=0.25, atol=0.5, equal_nan=True)],
    "bitwise_and bitwise_or bitwise_xor": CONDITIONS,
    "bitwise_not": [lambda f, a: f(a > 0)],
    "prelu": [lambda f, a: f(a, a.new_full((1,), 0.25))],
    "elu celu": [lambda f, a: f(a), lambda f, a: f(a, alpha=0.5)],
    "gelu": [lambda f, a: f(a), lambda f, a: f(a, approximate="tanh")],
    "hardtanh": [lambda f, a: f(a), lambda f, a: f(a, min_val=-2, max_val=0.5)],
    "hardshrink softshrink": [lambda f, a: f(a), lambda f, a: f(a, lambd=2.0)],
    "leaky_relu": [lambda f, a: f(a), lambda f, a: f(a, negative_slope=-2, inplace=False)],
    "rrelu": [lambda f, a: f(a), lambda f, a: f(a, 0.1, 0.3)],
    "softplus": [lambda f, a: f(a), lambda f, a: f(input=a, beta=2, threshold=3)],
    "threshold": [lambda f, a: f(a, 1.0, -2.0)],
    "zeros_like ones_like": [lambda f, a: a + f(a), lambda f, a: f(a > 0), lambda f, a: f(a, dtype=torch.bool)],
    "full_like": [lambda f, a: a * f(a, 0.3), lambda f, a: a * f(a, fill_value=0.3, dtype=torch.float16)],
    "fill": [lambda f, a: f(a, 0.3)],
    "tensor as_tensor scalar_tensor": [lambda f, a: a * f(0.3), lambda f, a: a * f(0.3, dtype=torch.float64)],
    "zeros ones": [lambda f, a: a + f(()), lambda f, a: a + f(1)],
    "full": [lambda f, a: a * f((), 0.3)],
    "new_zeros new_ones": [lambda f, a: a + f(a, ()), lambda f, a: a + f(a, 1, dtype=a.dtype, device=a.device)],
    "new_full": [lambda f, a: a * f(a, (), 0.3)],
    "new_tensor": [lambda f, a: a * f(a, 0.3)],
    "to": [lambda f, a: f(a, torch.float16), lambda f, a: f(a, a.device, dtype=torch.bfloat16, non_blocking=True),
           lambda f, a: f(a > 0, a.dtype), lambda f, a: f(a > 0, a), lambda f, a: f(a, torch.bool)],
    "type": [lambda f, a: f(a, torch.float32), lambda f, a: f(a, (a > 0).dtype)],
    "type_as": [lambda f, a: f(a > 0, a), lambda f, a: f(a, a > 0), lambda f, a: f(a, a)],
    "float": [lambda f, a: f(a), lambda f, a: f(a > 0)],
    "clone contiguous": [lambda f, a: f(a, memory_format=torch.contiguous_format)],
    "detach": [lambda f, a: a * f(a), lambda f, a: a * a.data],
})  # fmt: skip
NAMES = sorted({*table.FUNCTIONS, *table.FACTORIES, *table.METHODS})
SPLITTING = {"chunk", "glu", "unbind"}

# Where an entry differs from PyTorch on purpose.
# The catalog's have their limits at ±inf for PyTorch's NaN, their own slope at NaN, and one side's curvature at a kink.
CATALOG = {name for name in NAMES if hasattr(nonlin, name)} | {"expit"}
# PyTorch's own choice between 0 and −0 depends on the instruction set.
EITHER_ZERO = CATALOG | {"clamp", "clip", "clamp_min", "clamp_max", "erf", "fmax", "fmin", "max", "maximum", "min",
                         "minimum"}  # fmt: skip
# Where PyTorch's derivatives of some order are not the true ones: (order, the inputs).
UNTRUE = table.by_name({
    "sinc": (1, lambda x: (abs(x) < 1e-3) & (x != 0)),  # they cancel
    "fmod": (1, lambda a, b: abs(b) == 1e-9),  # its a/b rounds up to a whole number
    "atan2 arctan2": (1, lambda y, x: (abs(y) < 1e-3) & (abs(x) < 1e-3)),  # PyTorch 2.8 has NaN at the origin
    "pow float_power": (2, lambda x, n=1: (x == 0) | (n == 0)),  # it differentiates its mask for 0⁰
    "elu celu selu": (2, lambda x: x == 0),
    "softplus": (2, lambda x: (x == 20) | (x == 1.5)),  # the thresholds
})  # fmt: skip


def derivatives(f, inputs, orders):
    """The value, then a list of all derivatives of each order. One that PyTorch does not define is left out."""
    leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    found = [[f(*leaves)]]
    for _ in range(orders):
        try:
            found.append([each for y in found[-1] for each in gradients(y, leaves)])
        except RuntimeError as error:
            assert "not implemented" in str(error)
            break
    return found


def gradients(y, leaves):
    if not y.requires_grad:
        return [torch.zeros_like(each) for each in leaves]
    return torch.autograd.grad(y.sum(), leaves, create_graph=True, materialize_grads=True)


def numbers(tensor):
    return torch.empty(tensor.shape, dtype=torch.float64).copy_(tensor.detach()).numpy()  # some zeros have no memory


def check_on_the_grid(name, f, count, orders, backend):
    inputs = grid(count)
    expected = derivatives(f, inputs, orders)
    with using(backend):
        got = derivatives(formula(f, count), inputs, len(expected) - 1)
    assert (got[0][0].dtype is torch.bool) == (expected[0][0].dtype is torch.bool)
    got, expected = ([[*map(numbers, order)] for order in each] for each in (got, expected))

    has_inf, has_nan, value = np.isinf(inputs).any(axis=0), np.isnan(inputs).any(axis=0), expected[0][0]
    is_limit = has_inf & np.isnan(value) & (name in CATALOG)
    assert_same(got[0][0], value, inputs, "the value differs", where=~is_limit, atol=1e-15)
    if name not in EITHER_ZERO and not (backend == "kernels" and name in KERNELS_OWN_ZERO):
        assert_same(np.signbit(got[0][0]), np.signbit(value), inputs, "the sign of 0 differs", where=value == 0)

    least, untrue = UNTRUE.get(name, (3, None))
    for order in range(1, len(expected)):
        compared = has_nan & (name not in CATALOG) if order == 1 else False
        compared |= ~np.isnan(value) & ~has_nan & ~(untrue(*inputs) if order >= least else np.False_)
        for ours, theirs in zip(got[order], expected[order], strict=True):
            # PyTorch's NaN at ±inf is mostly inf/inf or 0·inf, where there is a limit.
            known = ~(has_inf & np.isnan(theirs)) if order == 1 else ~has_inf & np.isfinite(theirs)
            if name in ("pow", "float_power"):  # where the value is −inf, at −0, an infinite slope may have either sign
                ours, theirs = (np.where(np.isinf(each) & (value == -np.inf), np.inf, each) for each in (ours, theirs))
            rtol = 1e-7 if name == "hardsigmoid" else 1e-12 if order == 1 else 1e-9  # its 1/6 is a float32
            assert_same(ours, theirs, inputs, f"derivative {order} differs", where=compared & known, rtol=rtol,
                        atol=1e-14 if order == 1 else 1e-12)  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in SPLITTING])
def test_at_kinks(name, backend):
    entry = (table.METHODS | table.FUNCTIONS | table.FACTORIES)[name]
    calls = CALLS[name] if name in CALLS else [plain_call(entry)]
    assert calls and spellings(name)
    for call, (k, function) in itertools.product(calls, enumerate(spellings(name).values())):
        check_on_the_grid(name, partial(call, function), arity(call) - 1, 1 if k else 2, backend)


@pytest.mark.parametrize("name", table.OPERATORS)
def test_operators(name):
    """Python's, as a captured program has them, and a tensor's on either side of an expression."""
    python = getattr(operator, f"__{name}__")
    count, on = arity(python), (lambda a: a > 0) if name in ("and", "or", "xor", "invert") else (lambda a: a)
    functions = [python, *(getattr(torch.Tensor, each, None) for each in (f"__{name}__", f"__r{name}__"))]
    for function in filter(None, functions):

        def f(*args, function=function):
            args = [*map(on, args)]
            is_traced = not isinstance(args[0], torch.Tensor)
            return translate(name, torch_entry(function), *args) if is_traced else function(*args)

        check_on_the_grid(table.OPERATORS[name], f, count, 1, "portable")


def test_splitting():
    generator = torch.Generator().manual_seed(0)
    x, c = (torch.randn(shape, dtype=torch.float64, generator=generator).numpy() for shape in ((4, 6), (2, 6)))
    for f, inputs in [
        (lambda x: F.glu(x), [x]),
        (lambda x: F.glu(x, dim=0), [x]),
        (lambda x: torch.sub(*x.chunk(2)), [x]),
        (lambda x: torch.div(*torch.chunk(x, chunks=2, dim=-1)), [x]),
        (lambda x, c: torch.addcmul(c.unbind()[0], x, torch.unbind(c, 0)[1]), [x, c]),
    ]:
        with using("portable"):
            torch.testing.assert_close(derivatives(nonlin.activation(f), inputs, 1), derivatives(f, inputs, 1))


# OpInfo

# Those that make or split an array, whose samples vary its shape. `test_at_kinks` and `test_splitting` have them.
SHAPING = {"zeros", "ones", "full", "scalar_tensor", "new_zeros", "new_ones", "new_full", "unbind", "chunk"}
# What a formula refuses among the samples.
REFUSED = "inplace=True|the only device is|got torch.int32"
# The samples of `to` all name a device.
WITHOUT_OPINFO = {"to", "as_tensor", "tensor", "new_tensor", "detach", "type", "type_as"}


@cache
def op_infos():
    """By the table's names: each OpInfo, with the function that has that name."""
    from torch.testing._internal.common_methods_invocations import op_db  # seconds to import

    found = defaultdict(list)
    for info in op_db:
        if not re.search("reduction|complex", info.variant_test_name):
            for each in (info, *info.aliases):
                home, _, name = each.name.rpartition(".")
                if home in ("", "special", "nn.functional"):
                    found[name].append((info, each.op))
    return found


def outcome(f, tensors, differentiable):
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    torch.manual_seed(42)  # the seed that OpInfo gives rrelu
    y = f(*leaves)
    if not (differentiable and y.requires_grad):
        return y.double(), [torch.zeros_like(each) for each in leaves if differentiable and each.requires_grad]
    weights = (torch.arange(y.numel()) % 7 + 1).view(y.shape)  # a cast in PyTorch rounds the gradient too
    wanted = [each for each in leaves if each.requires_grad]
    return y.double(), list(torch.autograd.grad((y * weights).sum(), wanted, materialize_grads=True))


def check_sample(function, sample, differentiable):
    values = dict(enumerate((sample.input, *sample.args))) | sample.kwargs
    keys = [key for key, value in values.items() if isinstance(value, torch.Tensor)]

    def f(*tensors):
        given = values | dict(zip(keys, tensors, strict=True))
        args = [given.pop(k) for k in range(1 + len(sample.args))]
        return function(*args, **given)

    tensors = [values[key] for key in keys]
    differentiable &= not any((each.double().abs() > 1e38).any() for each in tensors)  # PyTorch's slopes overflow
    got = outcome(formula(f, len(keys)), tensors, differentiable)
    loose = {"rtol": 2e-5, "atol": 2e-5} if sample.input.dtype is torch.float32 else {"rtol": 1e-7, "atol": 1e-12}
    torch.testing.assert_close(got, outcome(f, tensors, differentiable), equal_nan=True, **loose)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("portable", torch.float64), pytest.param("kernels", torch.float32, marks=pytest.mark.long)],
    ids=["portable", "kernels"],
)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in SHAPING | WITHOUT_OPINFO])
def test_opinfo_samples(name, backend, dtype):
    checked = 0
    for info, op in op_infos()[name]:
        is_own = name == info.name.rpartition(".")[2]  # an alias needs no more than a few samples
        functions = [op, *[method(name)] * (name in table.METHODS and info.method_variant is not None)]
        if name.startswith("bitwise"):
            functions = [lambda *args, f=f: f(*(each > 0 for each in args)) for f in functions]
        samples = [*info.sample_inputs("cpu", torch.bool if name.startswith("bitwise") else dtype)]
        pair = itertools.product if backend == "kernels" else lambda *lists: zip(lists[0], itertools.cycle(lists[1]))
        for sample, function in pair(samples if is_own else samples[:3], functions):
            if name == "prelu" and not sample.input.ndim:
                continue  # a formula's arguments broadcast, so a weight of shape (1,) would give its result that shape
            if name.startswith("bitwise"):
                sample = sample.transform(lambda each: each.to(dtype) if isinstance(each, torch.Tensor) else each)
            try:
                with using(backend):
                    check_sample(function, sample, info.supports_autograd)
                checked += 1
            except TypeError as error:
                assert re.search(REFUSED, str(error)), error
    assert checked
