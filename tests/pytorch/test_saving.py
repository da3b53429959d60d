"""What autograd keeps of a formula, beside what it keeps of the same Python function run eagerly."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.torch_cases import saved_by
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin import math as m
from nonlin._kernels import prices, saving
from nonlin._kernels.dtypes import BFLOAT16

SHAPE = (6, 40)
N = 240


def draw(shape=SHAPE, dtype=torch.float64, seed=0, grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(dtype).requires_grad_(grad)


def arguments(kinds, dtype=torch.float64):
    """x needs a gradient and c does not; b is a bias, p one that is a Parameter, and k a boolean tensor."""
    makers = {
        "x": lambda seed: draw(SHAPE, dtype, seed),
        "c": lambda seed: draw(SHAPE, dtype, seed, grad=False),
        "b": lambda seed: draw(SHAPE[1:], dtype, seed),
        "p": lambda seed: torch.nn.Parameter(draw(SHAPE[1:], dtype, seed)),
        "k": lambda seed: draw(seed=seed) > 0,
    }
    return [makers[kind](seed) for seed, kind in enumerate(kinds)]


def saved_bytes(f, *args):
    return sum({each.data_ptr(): each.nbytes for each in saved_by(f, *args)[1]}.values())


def derivatives(f, args, orders=3):
    """The results, then each order's gradients of a weighted sum of the last."""
    moving, last = [arg for arg in args if arg.requires_grad], f(*args)
    found = [last := last if isinstance(last, tuple) else (last,)]
    for order in range(orders):
        terms = [(y * draw(y.shape, y.dtype, 9 + k + order, False).to(y.device)).sum() for k, y in enumerate(last)]
        loss = sum(terms) + sum((0 * arg).sum() for arg in moving)
        found.append(last := torch.autograd.grad(loss, moving, create_graph=order + 1 < orders))
    return found


def lstm(i, f, g, o, c):
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def neuron(v, i):
    u = 0.5 * v + i
    soft = torch.sigmoid(4 * (u - 1))
    spike = (u > 1).to(u.dtype) + (soft - soft.detach())
    return spike, u * (1 - spike)


# The formula, its arguments, and what it keeps: (tensors of the result's size, masks, biases).
CUTS = {
    "unread input": (lambda x, r: F.gelu(x) + r, "xx", (1, 0, 0)),
    "unread first input": (lambda r, x: r + F.gelu(x), "xx", (1, 0, 0)),
    "linear": (lambda x, r: 2 * x - r, "xx", (0, 0, 0)),
    "sum": (lambda a, b, c: F.silu(a + b - c), "xxx", (1, 0, 0)),
    "mask of a sum": (lambda x, r: F.relu(x + r), "xx", (0, 1, 0)),
    "mask beside a bias": (lambda x, b: F.relu6(x + b), "xb", (0, 1, 0)),
    "two masks": (lambda x, r: F.leaky_relu(x, 0.25) + r.clamp(-1, 1), "xx", (0, 2, 0)),
    "three tests": (lambda x, r: x + torch.where(r > 1, 0.5 * r, torch.where(r < -1, 0.5 * r, r)), "xx", (0, 1, 0)),
    "mask and factor": (lambda gate, up: F.relu(gate) * up, "xc", (1, 1, 0)),
    "frozen factor": (lambda gate, up: F.silu(gate) * up, "cx", (1, 0, 0)),
    "frozen product": (lambda x, a, b, c: x * torch.tanh(a * b + c), "xccc", (1, 0, 0)),
    "bias": (lambda x, b: F.gelu(x + b), "xb", (1, 0, 0)),
    "held bias": (lambda x, b: F.gelu(x + b), "xp", (1, 0, 1)),
    "scale and bias": (lambda x, a, w, b: w * torch.tanh(a * x) + b, "xbbb", (1, 0, 2)),
    "broadcast first input": (lambda b, x: torch.sin(b) + x, "bx", (0, 0, 1)),
    "boolean": (lambda x, k: x.masked_fill(k, 0.0), "xk", (0, 1, 0)),
    "lstm": (lstm, "xxxxx", (5, 0, 0)),
    "neuron": (neuron, "xx", (1, 0, 0)),
    "slope of a slope": (lambda x, a, b: torch.sin(x * a + b), "xcx", (2, 0, 0)),
}


@pytest.mark.parametrize("name", CUTS)
def test_the_fewest_bytes_give_derivatives_of_every_order(name):
    formula, kinds, (tensors, masks, biases) = CUTS[name]
    f, args = nonlin.activation(formula), arguments(kinds)
    assert saved_bytes(f, *args) == 8 * (tensors * N + biases * SHAPE[1]) + masks * N // 8
    assert_close(derivatives(f, args), derivatives(formula, args))


Subclass = type("Subclass", (torch.Tensor,), {})
WAYS = {
    "compiled": lambda f: torch.compile(lambda *args: f(*args), fullgraph=True, dynamic=True, backend="aot_eager"),
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "subclass": lambda f: lambda x, *others: f(x.as_subclass(Subclass), *others),
}
SOME = pytest.mark.parametrize("name", ["sum", "mask beside a bias", "two masks", "neuron"])


@SOME
@pytest.mark.parametrize("way", WAYS)
def test_a_cut_on_other_paths(name, way):
    formula, kinds, _ = CUTS[name]
    torch.compiler.reset()
    run, args = WAYS[way](nonlin.activation(formula)), arguments(kinds)
    assert_close(derivatives(run, args, 1), derivatives(formula, args, 1))


@SOME
def test_a_cut_under_batched_gradients(name):
    formula, kinds, _ = CUTS[name]
    jacobian = partial(torch.autograd.functional.jacobian, inputs=tuple(arguments(kinds)), vectorize=True)
    assert_close(jacobian(nonlin.activation(formula)), jacobian(formula))


@SOME
def test_a_cut_on_the_gpu(name, gpu):
    formula, kinds, _ = CUTS[name]
    f, args = nonlin.activation(formula), arguments(kinds)
    found = derivatives(lambda *args: f(*(each.to(gpu.device) for each in args)), args, 2)
    assert_close(found, derivatives(formula, args, 2), check_device=False)


@pytest.mark.parametrize(
    ("formula", "types", "size"),
    [
        (lambda a, b, c: F.silu(a + b + c), "bfloat16 bfloat16 bfloat16", 2),
        (lambda a, b, c: F.silu(a + b + c), "bfloat16 float32 bfloat16", 4),
        (lambda a, b, c: F.silu(a.float() + b + c), "float16 float16 float16", 4),
    ],
)
def test_a_value_is_kept_in_the_type_that_eager_code_has_for_it(formula, types, size):
    args = [draw(dtype=getattr(torch, name), seed=seed) for seed, name in enumerate(types.split())]
    f = nonlin.activation(formula)
    assert saved_bytes(f, *args) == saved_bytes(formula, *args) == size * N
    true = torch.autograd.grad(formula(*(exact := [each.double() for each in args])).sum(), exact)[1]
    assert (torch.autograd.grad(f(*args).sum(), args)[1] - true).abs().max() < {2: 2**-7, 4: 2**-11}[size]


@pytest.mark.parametrize(
    ("formula", "values", "dtype"),
    [
        (lambda a, b: torch.log(1 - (a + b)), (1, -0.001), torch.bfloat16),
        (lambda a, b: torch.sin(a + b), (0.9, 300), torch.bfloat16),
        (lambda a, b: 1024 * torch.log(a + b), (4e4, 4e4), torch.float16),
        (lambda a, b: torch.where(a + b > 1, (a + b) ** 2, -5 * (a + b)), (1, 0.002), torch.bfloat16),
        (lambda a, b: F.hardswish(a + b), (3, -0.002), torch.bfloat16),
    ],
)
def test_rounding_a_kept_value_reaches_no_pole_period_or_other_branch(formula, values, dtype):
    args = [torch.full((9,), each, dtype=dtype, requires_grad=True) for each in values]
    true = torch.autograd.grad(formula(*(exact := [each.double() for each in args])).sum(), exact)
    found = torch.autograd.grad(nonlin.activation(formula)(*args).sum(), args)
    assert_close(found, true, rtol=2**-7, atol=0, check_dtype=False)


@pytest.mark.parametrize("packed", [False, True])
def test_a_hook_may_change_the_layout_of_an_input_that_is_kept_beside_a_mask(packed):
    def formula(x, r):
        return (F.glu(x, 0) if packed else x.sin()) + r.relu()

    args = [draw((40, 12 if packed else 6)).detach().T.requires_grad_(), draw(seed=1)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        found = derivatives(nonlin.activation(formula), args)
    assert_close(found, derivatives(formula, args))


def test_presets_and_high_precision_keep_no_rounded_value():
    f, args = nonlin.activation(lambda a, b, r: F.silu(a + b) + r), arguments("xxx", torch.float32)
    for options in ({"save": "input"}, {"precision": "high"}):
        kept = saved_by(lambda *args, options=options: f(*args, **options), *args)[1]
        assert [each.data_ptr() for each in kept] == [each.data_ptr() for each in args[:2]]
    with pytest.raises(ValueError, match=r"the mask does not determine the gradient of a; .* save='input'$"):
        f(*args, save="mask")
    shifted = nonlin.activation(lambda x, b: F.relu(x + b))
    assert saved_bytes(lambda x, b: shifted(x, b, save="mask"), *arguments("xb")) == N // 8


def test_the_result_and_what_is_not_kept_may_be_overwritten():
    f, (a, b) = nonlin.activation(lambda a, b: torch.exp(a + b)), arguments("xx")
    y = f(first := a.clone(), b)
    y *= 2
    first.zero_()
    assert_close(torch.autograd.grad(y.sum(), a)[0], 2 * torch.exp(a + b))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]], ids=["whole", "view"])
@pytest.mark.parametrize("inner", [F.silu, F.relu])
def test_in_place(view, inner):
    f, args = nonlin.activation(lambda x, r, inplace=False: inner(x + r)), arguments("xx")
    ours = derivatives(lambda x, r: f(view(x.clone()), view(r), inplace=True) ** 2, args, 2)
    assert_close(ours, derivatives(lambda x, r: inner(view(x + r)) ** 2, args, 2))


def test_in_place_with_x_beside_a_mask():
    f, args = nonlin.activation(lambda x, r, inplace=False: x.sin() + r.relu()), arguments("xx")
    ours = derivatives(lambda x, r: f(x.clone(), r, inplace=True), args)
    assert_close(ours, derivatives(lambda x, r: x.sin() + r.relu(), args))


def test_a_packed_input():
    f = nonlin.activation(lambda x, b: m.tanh((halves := m.halves(x))[0] + b) + m.maximum(halves[1], 0))
    args = draw(), draw((20,))
    assert saved_bytes(f, *args) == N // 2 * 8 + N // 16
    assert_close(derivatives(f, args), derivatives(lambda x, b: (x[:, :20] + b).tanh() + x[:, 20:].relu(), args))


def test_a_gradient_can_be_differentiated_along_what_was_not_kept():
    for formula in (lambda x, r: F.gelu(x) + r, lambda x, r: F.relu(x + r), lambda x, r: x + r):
        x, r = arguments("xb")
        (dx,) = torch.autograd.grad(nonlin.activation(formula)(x, r).sum(), x, create_graph=True)
        assert_close(torch.autograd.grad(dx.sum(), r)[0], torch.zeros_like(r))


def test_a_branch_that_is_not_taken_leaks_nothing_through_a_kept_value():
    f = nonlin.activation(lambda a, b, c: m.where(c != 0, m.sin(a + b / c), 0))
    a, b, c = arguments("xxc")
    c[0] = 0
    assert saved_bytes(f, a, b, c) == 2 * 8 * N
    safe = torch.where(c != 0, c, 1)
    assert_close(derivatives(f, [a, b, c]), derivatives(lambda a, b: (a + b / safe).sin() * (c != 0), [a, b]))


@pytest.mark.parametrize("name", sorted(nonlin.catalog().keys() - {"rrelu"}))
def test_the_catalog_keeps_no_rounded_value(name):
    """Its bounds hold for the exact inputs, whichever of them need gradients. rrelu may keep its mean slope."""
    formula = nonlin.catalog()[name]._formula
    op = formula.variant(formula.usual_selectors({each: 1.0 for each in ("beta", "clip") if each in formula.names})).op
    weights = tuple(prices.Weight(BFLOAT16, 2 * len(op.pieces(k))) for k in range(len(op.inputs)))
    for choice in range(1, 2 ** len(op.inputs)):
        wrt = tuple(k for k in range(len(op.inputs)) if choice >> k & 1)
        scheme = (op.save and saving.preset(op, wrt, op.save)) or saving.smallest(op, wrt, weights, BFLOAT16)
        assert scheme.forward.reals == (0,), wrt


UNARY = [
    torch.tanh, torch.sigmoid, torch.sin, F.gelu, F.silu, F.relu, F.softplus, F.hardtanh, F.leaky_relu, F.elu,
    torch.abs, torch.neg, lambda x: x.detach(), lambda x: x * x, lambda x: x.clamp(max=0.5), lambda x: 0.5 * x + 1,
    lambda x: torch.exp(-x * x), lambda x: (x > 0.1).to(x.dtype) + x.tanh() - x.tanh().detach(),
]  # fmt: skip
BINARY = [
    torch.add, torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, lambda a, b: a / (2 + b * b),
    lambda a, b: torch.where(a > 0.2, b, a), lambda a, b: torch.where(b < 0.1, a, 0.0), lambda a, b: a * b.sigmoid(),
]  # fmt: skip


def program(seed):
    """A function of four tensors with one or two results, each of which reads one that needs a gradient."""
    rng = random.Random(seed)
    steps = []
    for count in range(4, rng.randint(6, 11)):
        arity = rng.choice([1, 2, 2])
        steps.append(
            (rng.choice([UNARY, BINARY][arity - 1]), [count - 1, rng.randrange(count)][:arity][:: rng.choice([1, -1])])
        )
    results = rng.choice([1, 1, 2])

    def formula(a, b, c, d):
        values = [a, b, c, d]
        for function, operands in steps:
            values.append(function(*(values[k] for k in operands)))
        return tuple(each + a for each in values[-results:])

    return formula, "x" + "".join(rng.choices("xxc", k=3))


def check_program(seed):
    formula, kinds = program(seed)
    f, args = nonlin.activation(formula), arguments(kinds)
    assert saved_bytes(f, *args) <= saved_bytes(formula, *args)
    assert_close(derivatives(f, args, 2), derivatives(formula, args, 2))
    args[1:3] = arguments("xbb")[1:]
    assert_close(
        derivatives(f, args, 1)[1], derivatives(lambda *args: formula(*torch.broadcast_tensors(*args)), args, 1)[1]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_keep_no_more_than_eager(seed):
    check_program(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12, 300))
def test_many_random_programs(seed):
    check_program(seed)
