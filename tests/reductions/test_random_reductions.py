"""Seeded random formulas with reductions, against plain PyTorch in float64."""

import random

import pytest
import torch
from support.plain import PLAIN, assert_near, assert_same_derivatives, both, noise, results, tangents

UNARY = [
    *(f"n.{name}({{a}})" for name in ("tanh", "sin", "silu", "gelu", "sigmoid", "softplus")),
    *("n.relu({a} - 0.1)", "n.sqrt(1 + {a} * {a})", "-{a}", "0.3 * {a}", "{a} + 0.7", "n.exp(-{a} * {a})"),
    *("n.stop_gradient({a}) * {a}", "n.surrogate(n.tanh({a}), n.sin({a}))"),
]
BINARY = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}", "{a} / (2 + {b} * {b})", "n.where({a} > 0.13, {a}, {b})"),
    *("n.where({b} > 0.13, {a}, 0.0)", "n.silu({a}) * {b}", "n.where({a} < -0.17, 0.5 * {b}, n.sin({a}))"),
]
SMALL, LARGE = [1, 2, 3, 4, 6], [1, 2, 4, 6, 34, 70, 258, 1030, 9000, 40_002]


def _shape(rng, sizes, most):
    while True:
        shape = [rng.choice(sizes) for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))]
        if most // 30 < torch.Size(shape).numel() <= most or 0 in shape:
            return shape


def _reduction(rng, name, value, grouped):
    """`grouped` counts from the end. It is the one axis that is ever cut in two."""
    rank, kind = value.ndim, rng.choice(["sum", "mean", "mean", "amax"])
    dims = [k - rank * rng.randrange(2) for k in rng.sample(range(rank), rng.randint(1, rank))]
    if rng.random() < 0.25 and rank >= -grouped and value.shape[grouped] % 2 == 0:
        dims = [grouped, *(k for k in dims if k % rank != grouped % rank)]
        call = f"n.{kind}({name}, {tuple(dims)}, groups=2)"
    else:
        call = f"n.{kind}({name}, {(dims[0], ...) if rng.random() < 0.15 else tuple(dims)})".replace("Ellipsis", "...")
    count = max(torch.Size(value.shape[k] for k in dims).numel(), 1)
    return f"{call} * {1 / count:.3g}" if kind == "sum" else call


def _function(rng, name, value, grouped):
    shape, dim = tuple(value.shape), rng.randrange(-value.ndim, value.ndim)
    calls = [f"n.softmax({name}, {dim})", f"n.log_softmax({name}, {dim})", f"n.logsumexp({name}, {dim}, True)"]
    calls += [f"n.layer_norm({name}, {shape[dim:]}, None, None, 0.1)", f"n.rms_norm({name}, {shape[dim:]}, None, 0.1)"]
    if len(shape) > 1 and value.numel() > shape[1]:
        calls += [f"n.batch_norm({name}, None, None, None, None, True, 0.1, 0.1)"]
    if len(shape) > 1 and grouped == 1 - len(shape) and shape[1] % 2 == 0:
        calls += [f"n.group_norm({name}, 2, None, None, 0.1)"] * 3
    return rng.choice(calls)


def program(seed, sizes, most, steps):
    """(the text of a formula, its arguments). Each step mostly builds on the last few."""
    rng = random.Random(seed)
    shape = _shape(rng, sizes, most)
    shapes = [[size if rng.random() < 0.6 else 1 for size in shape[rng.randint(0, len(shape)) :]] for _ in range(2)]
    shapes.insert(rng.choice([0, 0, 0, 1]), shape)
    args = []
    for k, each in enumerate(shapes):
        order = rng.sample(range(len(each)), len(each)) if rng.random() < 0.4 else [*range(len(each))]
        args.append(noise([each[j] for j in order], seed + k).permute([*map(order.index, range(len(each)))]))
    values, lines, grouped = dict(zip("xyz", args, strict=True)), [], -rng.randint(1, len(shape))
    for k in range(steps):
        names = [*values]
        a, b, kind = rng.choice(names[-2:] if k else names), rng.choice(names), rng.random()
        if values[a].ndim and (kind < 0.3 or k == steps // 3):
            text = _reduction(rng, a, values[a], grouped)
        elif values[a].ndim and kind < 0.42:
            text = _function(rng, a, values[a], grouped)
        else:
            text = rng.choice(UNARY if kind < 0.6 else BINARY).format(a=a, b=b)
        values[f"v{k}"] = eval(text, {"n": PLAIN}, values)
        lines.append(f"v{k} = {text}")
    last = f"v{steps - 1} * {rng.choice('xyz')} + v{steps - 2} + n.mean(x, 0) * {rng.choice([*values])}"
    returned = rng.choice([last, last, f"v{steps - 1}, {last}", f"{last}, {rng.choice([*values])}"])
    return "def formula(n, x, y, z):\n    " + "\n    ".join([*lines, f"return {returned}"]), args


def check(seed, sizes, most, steps, order):
    text, args = program(seed, sizes, most, steps)
    exec(text, found := {})
    note = f"{text}\n{[(tuple(each.shape), each.stride()) for each in args]}\n"
    print(note)
    f, plain = both(found["formula"])
    assert_near(results(f(*(each.numpy() for each in args))), results(plain(*args)), 1e-9, f"{note} NumPy")
    assert_same_derivatives((f, plain), args, order, 1e-9, note)
    if order:
        assert_near(tangents(f, args), tangents(plain, args), 1e-9, f"{note} forward mode")


def seeds(quick, count):
    return pytest.mark.parametrize(
        "seed", [pytest.param(k, marks=[pytest.mark.long] * (k >= quick)) for k in range(count)]
    )


@seeds(1, 100)
def test_first_derivatives(seed):
    check(seed, SMALL, 100, 8, 1)


@seeds(0, 30)
def test_third_derivatives(seed):
    check(1000 + seed, SMALL, 100, 4, 3)


@seeds(1, 100)
def test_large_arrays(seed):
    check(2000 + seed, LARGE, 400_000, 6, 1)


@seeds(1, 40)
def test_values_with_empty_axes(seed):
    check(3000 + seed, [0, 0, 1, 2, 4], 29, 5, 0)
