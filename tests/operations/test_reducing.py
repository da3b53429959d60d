"""The entries that know of shapes against PyTorch and NumPy themselves, and the shapes that a trace must not lose."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.operations import BACKENDS, formula, using
from support.processes import python

import nonlin
from nonlin import math as m
from nonlin._operations import numpy as numpy_table
from nonlin._operations import pytorch as table

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(3, 4, 5)), RNG.normal(size=5)
# Ties for both extremes, zeros, a row of zeros and a constant row.
TIED = np.array([[2.0, 2.0, -2.0, -2.0, 0.0], [0.0] * 5, [3.0] * 5, [0.0, 1.0, -1.0, 0.5, 1.0]])


def outcome(f, arrays, order=1):
    leaves = [torch.as_tensor(each).detach().requires_grad_() for each in arrays]
    y = f(*leaves)
    found = [*y] if isinstance(y, tuple) else [y]
    last = found
    for _ in range(order):
        total = sum((each * (torch.arange(each.numel()) % 7 + 1).view(each.shape)).sum() for each in last)
        if total.requires_grad:
            last = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        else:
            last = [*map(torch.zeros_like, leaves)]
        found += last
    return [each.detach().double() for each in found]


def assert_as_pytorch(f, *arrays, order=1, backend="portable", tolerance=1e-9):
    with using(backend):
        got = outcome(formula(f, len(arrays)), arrays, order)
    torch.testing.assert_close(got, outcome(f, arrays, order), equal_nan=True, rtol=tolerance, atol=tolerance)


def llama_rms_norm(hidden_states, weight):
    input_dtype = hidden_states.dtype
    hidden_states = hidden_states.to(torch.float32)
    variance = hidden_states.pow(2).mean(-1, keepdim=True)
    hidden_states = hidden_states * torch.rsqrt(variance + 1e-6)
    return weight * hidden_states.to(input_dtype)


def channels_first(x, w):
    u = x.mean(1, keepdim=True)
    return w[:, None] * (x - u) / torch.sqrt((x - u).pow(2).mean(1, keepdim=True) + 1e-6) + w[None, ..., None]


def shifted(x, w):
    peak, _ = x.max(-1, keepdim=True)
    return (x - peak.detach()).exp() * w + x.detach().min(dim=0).values


WRITTEN = [
    lambda x, w: w * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    lambda x, w: (x - x.mean(-1).unsqueeze(-1)) * torch.rsqrt(x.var(-1, unbiased=False)[..., None] + 1e-5) * w,
    lambda x, w: F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * w,
    lambda x, w: x / (x.norm(dim=-1, keepdim=True) * x.size(-1) ** -0.5).clamp(min=1e-8) * w / x.numel(),
    lambda x, w: F.silu(F.layer_norm(x, x.shape[-1:], w, w)) + F.rms_norm(x, (x.size(-2), x.size()[-1])),
    lambda x, w: torch.nn.LayerNorm(5, elementwise_affine=False)(x) * torch.nn.Softmax(0)(w),
    lambda x, w: x.sum(axis=0, keepdims=True) * w.sum() + x.max() - torch.min(x),
    lambda x, w: torch.var_mean(x * w, (0, 2), correction=2),
    lambda x, w: (x * torch.sigmoid(x * w).mean(0)) + (w * torch.sigmoid(x)).sum(1, True) * x,
    lambda x, w: torch.where((x > 1).amax(-1, keepdim=True), x, w) + (x > 0).sum(0),
    shifted,
]
# In each, an operand that gives the result its shape is one that its value does not depend on.
SHAPELESS = [
    lambda x, w: torch.ones_like(x).sum(0),
    lambda x, w: (torch.ones_like(x) * w).sum(),
    lambda x, w: (torch.zeros_like(x) + w).sum(0) + torch.full_like(x, 2).sum(1, keepdim=True),
    lambda x, w: (x**0 * w).sum(0) + (x.pow(0) * w).sum(),
    lambda x, w: torch.where(x > 0, w, w).sum(0),
    lambda x, w: w.expand_as(x).sum(0),
    lambda x, w: torch.where(x > 0, w * w.sigmoid(), F.silu(w)).sum(0),
    lambda x, w: x.sum(-1, keepdim=True).expand_as(x),
    lambda x, w: torch.where((w > 0).expand_as(x), w, 1.0).sum(0),
    lambda x, w: torch.where(torch.ones_like(x, dtype=torch.bool), w, 1.0).sum(0),
    lambda x, w: (((x > 0) | True) * w).sum(0) + (torch.isreal(x) * w).sum(0),
    lambda x, w: torch.copysign(w, x.abs()).sum(0) + torch.copysign(w, abs(x)).sum(0),
    lambda x, w: (w.type_as(x) + w.to(x) + x.new_ones(())).sum(0) + (x**0).mean(),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("f", WRITTEN + SHAPELESS)
def test_existing_code_is_a_formula(f, backend):
    assert_as_pytorch(f, X, W, order=2 if backend == "kernels" else 1, backend=backend)


def test_norms_written_by_hand_are_compiled():
    assert_as_pytorch(llama_rms_norm, X.astype("f"), W.astype("f"), backend="kernels", tolerance=1e-5)
    assert_as_pytorch(channels_first, X, W[:4])


def test_nonlins_own_simplifications_keep_shapes():
    second = nonlin.activation(lambda a, b: 2 * b)
    for f in (lambda x, w: m.where(x > 0, w, w) * 2, lambda x, w: m.where(True, 2 * w, x), lambda x, w: second(x, w)):
        with using("portable"):
            got = formula(lambda x, w, f=f: m.sum(f(x, w), 0), 2)(X, W)
        np.testing.assert_allclose(got, np.broadcast_to(6 * W, (1, 4, 5)), strict=True)


def test_a_constant_argument_of_an_inner_formula_loses_no_shape():
    inner = nonlin.activation(lambda x, w, p: m.sum(m.where(p > 0, w, x), 0))
    with using("portable"):
        got = nonlin.activation(lambda x, w: inner(x, w, 1))(X, W)
    np.testing.assert_allclose(got, np.broadcast_to(3 * W, (1, 4, 5)), strict=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x.amax(-1), x.amin(-1), x.max(), x.min()),
        lambda x: (x.std(-1), x.var(-1), x.std(-1, correction=0)),
        lambda x: F.normalize(x),
        *(lambda x, p=p: x.norm(p, -1) for p in (0, 0.5, 1, 1.5, 2, 3, np.inf, -np.inf)),
    ],
)
def test_at_ties_and_zeros(f):
    assert_as_pytorch(f, TIED)


def test_a_cast_rounds_the_terms_of_a_sum():
    x = torch.full((64,), 1 + 2.0**-10)
    for f in (lambda x: x.bfloat16().float().sum(), lambda x: x.sum(dtype=torch.bfloat16)):
        assert nonlin.activation(f)(x) == f(x) == 64


def test_softmax_in_a_wider_type_has_the_inputs_dtype():
    x = torch.tensor(X).bfloat16()

    def f(x):
        return F.softmax(x, dim=-1, dtype=torch.float32).to(x.dtype)

    with using("portable"):
        torch.testing.assert_close(nonlin.activation(f)(x), f(x))


def test_dropout_multiplies():
    f = nonlin.activation(lambda x, p=0.25, training=True: F.dropout(x, p, training))
    x = torch.ones(4000, requires_grad=True)
    y = f(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and 850 < (y == 0).sum() < 1150
    assert y.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert f(x.detach() * torch.nan).isnan().all() and not f(x.detach(), 1.0).any()
    assert torch.equal(f(x, 0.25, False), x)


def test_batch_norm_updates_its_running_statistics():
    def f(x, mean, var):
        return F.relu(F.batch_norm(x, mean, var, training=True, momentum=0.3))

    ours, theirs = ([torch.tensor(X), torch.zeros(4).double(), torch.ones(4).double()] for _ in range(2))
    with using("portable"):
        torch.testing.assert_close([nonlin.activation(f)(*ours), *ours], [f(*theirs), *theirs])


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x - x.max(-1, keepdim=True)[0], "write amax or amin"),
        (lambda x: torch.min(x, dim=0).values, "write amax or amin"),
        (lambda x: x * x.max(0).indices, "got Indices"),
        (lambda x: x.sum(0)[0], "only an argument can be indexed"),
        (lambda x: x.max(axis=0)[0], "only an argument can be indexed"),
        (lambda x: x[None][0], "only an argument can be indexed"),
        (lambda x: x.var(axis=-1, keepdims=True), "give ddof= or correction="),
        (lambda x: x.sum(0, np.float32), "keepdim must be True or False"),
        (lambda x: F.layer_norm(x, x.shape[1:]), "not a whole shape"),
        (lambda x: F.layer_norm(x, x.shape), "not a whole shape"),
        (lambda x: x / len(x.shape), "not a whole shape"),
        (lambda x: F.softmax(x), "needs a dim"),
        (lambda x: x.norm("nuc"), "order of a norm"),
        (lambda x, p=2: x.norm(p), "order of a norm"),
        (lambda x: torch.linalg.norm(x, 1, (0, 1)), "no matrix norms"),
        (lambda x: np.sum(x, axis=()), "reduces nothing"),
        (lambda x: np.sum(x, where=True), "where="),
        (lambda x: F.dropout(x, inplace=True), "inplace=True"),
        (lambda x: x * F.dropout(torch.tensor(1.0)), "make it an argument"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(TypeError, match=f"^mine: .*{message}"):
        nonlin.activation(name="mine")(f)(X)


def test_without_pytorch_a_bare_variance_is_ambiguous():
    python("""
        import numpy as np, nonlin
        try:
            nonlin.activation(lambda x: x.var(-1))(np.ones(3))
        except TypeError as error:
            assert "ddof=" in str(error)
        else:
            raise AssertionError
    """)


@pytest.mark.parametrize("name", [name for name in numpy_table.SHAPED_FUNCTIONS if name != "expand_dims"])
def test_numpys_reductions(name):
    own = {"ddof": 2} if name in ("var", "std") else {}
    calls = [getattr(np, name), lambda x: getattr(np, name)(x, 1), lambda x: getattr(np, name)(x, (0, -1), **own)]
    if hasattr(X, name):
        calls.append(lambda x: getattr(x, name)(axis=-1, keepdims=True, **own))
    for f in calls:
        with using("portable"):
            np.testing.assert_allclose(formula(f, 1)(X), f(X), rtol=1e-12, strict=True)


def test_numpys_norm_and_new_axes():
    def f(x):
        return x / np.expand_dims(np.linalg.norm(x, 3, axis=1), 1) + np.linalg.norm(x)

    with using("portable"):
        np.testing.assert_allclose(formula(f, 1)(X), f(X), rtol=1e-12, strict=True)


# OpInfo

HOMES = {"": table.SHAPED_FUNCTIONS | {"max": None, "min": None}, "special": table.SHAPED_FUNCTIONS,
         "nn.functional": table.SHAPED_FUNCTIONS | table.FUNCTIONAL, "linalg": table.LINALG}  # fmt: skip
# Their streams differ, and numel has no OpInfo.
NAMES = sorted({name for names in HOMES.values() for name in names} - {"dropout", "numel"})
REFUSED = "no matrix norms|order of a norm"


def functions_and_samples(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db  # seconds to import

    for info in op_db:
        for each in (info, *info.aliases):
            home, _, own = each.name.rpartition(".")
            if own == name and own in HOMES.get(home, ()) and info.variant_test_name not in ("binary", "nuc"):
                for k, sample in enumerate(info.sample_inputs("cpu", dtype)):
                    is_method = k % 2 and not home and each.method_variant is not None
                    yield (lambda x, *a, **k: getattr(x, name)(*a, **k)) if is_method else each.op, sample


def check_sample(name, function, sample, tolerance):
    values = dict(enumerate((sample.input, *sample.args))) | sample.kwargs
    keys = [key for key, value in values.items() if isinstance(value, torch.Tensor)]
    statistics = {1, 2, "running_mean", "running_var"} if name in table.FUNCTIONAL else set()
    fixed, keys = [key for key in keys if key in statistics], [key for key in keys if key not in statistics]

    def f(a, b=None, c=None, d=None, e=None):
        given = values | dict(zip(keys + fixed, (a, b, c, d, e), strict=False))
        y = function(*[given.pop(k) for k in range(1 + len(sample.args))], **given)
        return y.values.detach() if hasattr(y, "indices") and isinstance(y, tuple) else y

    def run(f):
        buffers = [values[key].clone() for key in fixed]
        return *outcome(lambda *leaves: f(*leaves, *buffers), [values[key] for key in keys]), *buffers

    torch.testing.assert_close(run(nonlin.activation(f)), run(f), equal_nan=True, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("backend", "dtype", "stride"),
    [("portable", torch.float64, 7), pytest.param("portable", torch.float64, 1, marks=pytest.mark.long),
     pytest.param("kernels", torch.float32, 2, marks=pytest.mark.long)],
    ids=["some", "all", "kernels"],
)  # fmt: skip
@pytest.mark.parametrize("name", NAMES)
def test_opinfo_samples(name, backend, dtype, stride):
    checked = 0
    for function, sample in [*functions_and_samples(name, dtype)][::stride]:
        if name == "batch_norm" and sample.input.ndim < 2:
            continue  # PyTorch lets an empty tensor go without channels
        try:
            with using(backend):
                check_sample(name, function, sample, 1e-8 if dtype is torch.float64 else 2e-4)
            checked += 1
        except TypeError as error:
            assert re.search(REFUSED, str(error)), error
    assert checked
