"""What a formula accepts around PyTorch's and NumPy's calls, and what it refuses."""

import math
import sys

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from support.internals import op_of
from support.processes import python
from support.ulp import same_bits
from torch import nn

import nonlin
from nonlin import activation
from nonlin._ir.expr import variable
from nonlin._operations.calls import torch_entry

X = np.linspace(-3, 3, 12, dtype=np.float32)
WEIGHT, BUFFER = nn.Parameter(torch.tensor(2.0)), torch.tensor(2.0)


def traced(f):
    return op_of(f if isinstance(f, nonlin.Activation) else activation(f)).outputs


@pytest.mark.parametrize(
    ("module", "f"),
    [(nn.GELU("tanh"), lambda x: nonlin.gelu(x, "tanh")), (nn.SiLU(), nonlin.silu), (nn.Mish(), nonlin.mish),
     (nn.Sigmoid(), nonlin.sigmoid), (nn.ELU(0.5), lambda x: nonlin.elu(x, 0.5)), (nn.GLU(), nonlin.glu),
     (nn.Softplus(), lambda x: nonlin.softplus(x, 1, 20)),
     (nn.Sequential(nn.ReLU(), nn.Identity(), nn.Tanh()), lambda x: nonlin.tanh(nonlin.relu(x)))],
)  # fmt: skip
def test_a_stateless_module_is_the_catalogs_function(module, f):
    (got,), (expected,) = traced(lambda x: module(x)), traced(lambda x: f(x))
    assert got is expected


def relu(x):
    """Somebody's own, which takes part in PyTorch's protocol."""
    return torch.overrides.handle_torch_function(relu, (x,), x)


def overwritten(x, write):
    made = torch.tensor(1.0)
    write(made.detach())
    return x * made


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: torch.cumsum(x, 0), "PyTorch's cumsum cannot"),
        (lambda x: torch.special.i0(x), "PyTorch's i0 cannot"),
        (lambda x: torch.stack([x, x]), "PyTorch's stack cannot"),
        (lambda x: relu(x), "relu cannot"),
        (lambda x: np.cumsum(x), "NumPy's cumsum cannot"),
        (lambda x: np.add.reduce(x), r"NumPy's add\.reduce cannot"),
        (lambda x: scipy.special.gamma(x), "SciPy's gamma cannot"),
        (lambda x: np.frompyfunc(math.exp, 1, 1)(x), "exp .* cannot"),
        (lambda x: x.ndim, r"no \.ndim"),
        (lambda x: x.eq(None), r"\.eq\(\): .* got NoneType"),
        (lambda x: x.long(), r"no \.long"),
        (lambda x: torch.exp(x, out=BUFFER), "PyTorch's exp: .* out="),
        (lambda x: torch.sigmoid(x, out=BUFFER), "PyTorch's sigmoid: .* out="),
        (lambda x: np.exp(x, X), "NumPy's exp: .* out="),
        (lambda x: np.clip(x, 0, 1, X), "NumPy's clip: .* these arguments"),
        (lambda x: np.exp(x, where=X > 0), "NumPy's exp: .* where="),
        (lambda x: torch.max(x, dim=0).values, "tie's gradient to one index"),
        (lambda x: x.max(0), "got Indices"),
        (lambda x: torch.argmin(x), "PyTorch's argmin cannot"),
        (lambda x: torch.where(x > 0), "PyTorch's where: .* these arguments"),
        (lambda x: x.chunk(3)[0], r"\.chunk\(\): .* in 2, got 3"),
        (lambda x: x.unbind(1)[0], r"\.unbind\(\): .* dim 0"),
        (lambda x, n=1: x.round(decimals=n), "decimals must be known"),
        (lambda x: x.div(2, rounding_mode="up"), "rounding_mode is"),
        (lambda x: x.to(torch.int32), r"\.to\(\): .* got int32"),
        (lambda x: x.astype(int), r"\.astype\(\): .* got int64"),
        (lambda x: x.to("cpu"), r"\.to\(\): .* x\.device"),
        (lambda x: x.new_zeros((2, 3)), r"no array of size \(2, 3\)"),
        (lambda x: x.add_(1), r"\.add_: .* drop the underscore"),
        (lambda x: torch.relu_(x), "PyTorch's relu_ .* drop the underscore"),
        (lambda x: F.silu(x, inplace=True), "PyTorch's silu: .* drop inplace=True"),
        (lambda x: nn.ReLU(True)(x), "PyTorch's relu: .* drop inplace=True"),
        (lambda x: np.nan_to_num(x, copy=False), "drop copy=False"),
        (lambda x: x if x.dtype == torch.float32 else -x, r"x\.dtype .* not compared"),
        (lambda x: x if x.dtype in (torch.float16, torch.bfloat16) else -x, "not compared"),
        (lambda x: x if np.dtype("float32") != x.dtype else -x, "not compared"),
        (lambda x: x if torch.device("cpu") == x.device else -x, r"x\.device .* not compared"),
        (lambda x: x if x.device.type == "cpu" else -x, "not compared"),
        (lambda x: torch.maximum(x, WEIGHT), "make it an argument"),
        (lambda x: x.clamp(max=BUFFER), "make it an argument"),
        (lambda x: x.to(BUFFER), "make it an argument"),
        (lambda x: np.maximum(x, X), "make it an argument"),
        (lambda x: nn.PReLU()(x), "make it an argument"),
        (lambda x: x * (BUFFER * torch.tensor(2.0)), "make it an argument"),
        (lambda x: x * torch.as_tensor(BUFFER), "make it an argument"),
        (lambda x: x * torch.tensor([1.0, 2.0]), "make it an argument"),
        (lambda x: x * torch.tensor(1.0, requires_grad=True), "make it an argument"),
        (lambda x: x * torch.rand(()), "make it an argument"),
        (lambda x: overwritten(x, lambda made: made.copy_(BUFFER)), "make it an argument"),
        (lambda x: overwritten(x, lambda made: torch.exp(BUFFER, out=made)), "make it an argument"),
        (lambda x: overwritten(x, lambda made: made.normal_()), "make it an argument"),
    ],
)
def test_a_refusal_names_the_call(formula, message):
    with pytest.raises(TypeError, match=f"^mine: .*{message}"):
        activation(name="mine")(formula)(X)


def test_lookup_is_by_identity():
    assert torch_entry(F.relu) and torch_entry(torch.Tensor.relu) and not torch_entry(relu)


def test_an_expression_does_not_pass_for_an_array():
    assert not any(hasattr(variable("x"), name) for name in ("shape", "ndim", "size", "numpy", "__array_interface__"))


def test_a_mask_may_be_an_argument():
    f = activation(lambda x, mask: torch.where(mask, x.masked_fill(~mask, 1), x.masked_fill(mask, 2) * 3))
    np.testing.assert_array_equal(f(X, X > 0), np.where(X > 0, X, 3 * X), strict=True)


def test_a_numpy_number_beside_an_operator_leaves_the_formula_as_it_was():
    assert activation(lambda x: np.float32(0) < x)(X).dtype == X.dtype


def with_constants(x):
    scale = torch.sqrt(torch.tensor(2.0) / 8)
    return scale * torch.maximum(x, torch.zeros(())) + x / torch.tensor([4]) + torch.lgamma(torch.ones(())).item()


def under(context):
    def run(f, x):
        with context():
            traced(f)
        return f(x)

    return run


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: f(x),
        lambda f, x: torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)(x),
        lambda f, x: torch.func.vmap(torch.func.grad_and_value(f))(x)[1],
        lambda f, x: torch.func.functionalize(f)(x),
        lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(lambda x: f(x), tracing_mode="fake")(x)(x),
        under(lambda: torch.autocast("cpu")),
        under(lambda: torch.device("meta")),
        under(torch.inference_mode),
    ],
    ids=["eager", "compile", "func", "functionalize", "fake", "autocast", "meta", "inference"],
)
def test_a_tensor_that_the_formula_makes_is_a_number_wherever_it_is_first_called(run):
    x = torch.from_numpy(X)
    assert same_bits(run(activation(with_constants), x), with_constants(x))


def test_methods_and_numpy_need_no_pytorch_and_nothing_is_loaded_before_them():
    python("""
        import sys, numpy as np, nonlin
        nonlin.silu(np.ones(3))
        assert "nonlin._operations" not in sys.modules
        assert nonlin.activation(lambda x: np.exp(x).clamp(max=2) * x.sigmoid())(np.zeros(3)).sum() == 1.5
        assert "torch" not in sys.modules
    """)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


def rounded_without_grad(x):
    with torch.no_grad():
        step = x.round() - x
    return x + step


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: 2 * Reversed.apply(x), "no_grad or a custom Function"),
        (rounded_without_grad, "no_grad"),
        (lambda x: x * torch.no_grad()(lambda y: y + 1)(x), "no_grad"),
        (lambda x: x * torch.inference_mode()(torch.clone)(x), "no_grad"),
    ],
)
def test_what_changes_a_gradient_unseen_is_refused(formula, message, mode):
    with mode(), pytest.raises(TypeError, match=f"cannot follow {message}"):
        nonlin.activation(formula)(torch.ones(2))
    with mode():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        assert nonlin.activation(lambda x: x.abs() + 1)(torch.ones(())) == 2
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), sys.getprofile()) == (*before, None)


@pytest.mark.parametrize("function", [torch.nn.GELU("tanh"), torch.nn.functional.softplus, torch.tanh, np.tanh])
def test_a_module_or_a_compiled_function_is_a_formula(function):
    x = torch.linspace(-3, 3, 7)
    true = (torch.tanh if function is np.tanh else function)(x)
    torch.testing.assert_close(nonlin.activation(function)(x), true)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, k: torch.where((x > 0) * (x < 2), x, -1.0),
        lambda x, k: x.masked_fill(~(k * (x > 0)) + (x > 2), 5.0),
        lambda x, k: torch.where(k.detach(), x, 0.0) + (x > 1).expand_as(x) * x,
        lambda x, k: x * 1e-30 * (1e20 * x) * (1e20 * torch.sigmoid(x)),
    ],
)
def test_products_and_sums_of_booleans_and_far_constants(formula):
    x = torch.linspace(-3, 3, 13)
    k = torch.arange(13) % 2 == 0
    torch.testing.assert_close(nonlin.activation(formula)(x, k), formula(x, k))
