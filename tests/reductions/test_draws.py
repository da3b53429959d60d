"""The generator, and dropout."""

import numpy as np
import pytest
import torch
from support.plain import assert_near, noise
from support.ulp import same_bits

import nonlin
from nonlin import math as m
from nonlin._kernels.philox import ROUNDS

# From tests/kat_vectors of Random123 (D. E. Shaw Research, BSD-3-Clause): rounds, counter, key, result.
ONES, PI = "ffffffff " * 6, "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 "
KNOWN_ANSWERS = [
    (7, "0 " * 6 + "5f6fb709 0d893f64 4f121f81 4f730a48"),
    (7, ONES + "5207ddc2 45165e59 4d8ee751 8c52f662"),
    (7, PI + "4dfccaba 190a87f0 c47362ba b6b5242a"),
    (10, "0 " * 6 + "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    (10, ONES + "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (10, PI + "d16cfe09 94fdcceb 5001e420 24126ea1"),
]
LOW = 2**32 - 1

draw = nonlin.activation(lambda x: m.uniform(0, 1))
two_draws = nonlin.activation(lambda x: (m.uniform(0, 1), m.uniform(0, 1)))


def philox(rounds, counter, key):
    """Philox4x32 as the paper gives it, on Python's integers or arrays of uint64."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(rounds):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ k0, q & LOW, (p >> 32) ^ d ^ k1, p & LOW
        k0, k1 = (k0 + 0x9E3779B9) & LOW, (k1 + 0xBB67AE85) & LOW
    return a, b, c, d


def stream(seed, count, first=0):
    places = np.arange(first, first + count, dtype=np.uint64)
    blocks = places >> 2
    words = philox(ROUNDS, (blocks & LOW, blocks >> 32, 0 * blocks, 0 * blocks), (seed & LOW, seed >> 32))
    return (np.choose((places & 3).astype(int), words) >> 8) * 2.0**-24


def next_seed(number):
    """Seed NumPy, and tell what the next call will take from it."""
    np.random.seed(number)
    seed = int(np.random.randint(0, 2**63 - 1, (), np.int64))
    np.random.seed(number)
    return seed


@pytest.mark.parametrize(("rounds", "line"), KNOWN_ANSWERS)
def test_the_reference_gives_the_known_answers(rounds, line):
    words = [int(word, 16) for word in line.split()]
    assert [*philox(rounds, words[:4], words[4:6])] == words[6:]


def test_the_kernel_gives_the_stream_for_any_length_and_thread_count(threads):
    for count in [*range(1, 70), 511, 513, 8193, 300_001]:
        threads(1 + count % 3)
        expected = stream(next_seed(count), count)
        assert np.array_equal(draw(np.empty(count, "f4")), expected), count


def test_each_draw_of_a_formula_has_a_stretch_of_its_own():
    seed = next_seed(1)
    assert np.array_equal(two_draws(np.empty(1001)), [stream(seed, 1001), stream(seed, 1001, 2**52)])


def test_a_tensor_takes_its_seed_from_pytorch():
    torch.manual_seed(3)
    seed = int(torch.randint(2**63 - 1, ()))
    torch.manual_seed(3)
    assert np.array_equal(draw(torch.empty(99)), stream(seed, 99))
    assert not np.array_equal(draw(torch.empty(99)), stream(seed, 99))


WALKS = {
    "alone": nonlin.activation(lambda x, y: m.uniform(0, 1) + 0 * y),
    "in blocks of rows": nonlin.activation(lambda x, y: m.uniform(0, 1) + 0 * m.sum(x * y, -1)),
    "in blocks of columns": nonlin.activation(lambda x, y: m.uniform(0, 1) + 0 * m.sum(x * y, -3)),
    "in two stages": nonlin.activation(lambda x, y: (u := m.uniform(0, 1)) + 0 * m.amax(u * y, -2)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", WALKS)
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 1), (37, 11, 131), (5, 3, 20_001), (1001, 35, 3)], ids=str)
def test_elements_are_numbered_in_memory_order_however_they_are_walked(name, shape):
    """A y that lies otherwise, or is larger, makes the walk start anywhere in the stream and step through it."""
    for order in (0, 1, 2), (0, 2, 1), (2, 1, 0):
        own, back = [shape[k] for k in order], np.argsort(order)
        for x in (
            np.ones(own, "f4").transpose(back),
            np.ones([*own[:2], 2 * own[2]], "f4")[::-1, :, ::2].transpose(back),
        ):
            for y in 1.0, np.ones(shape, "f4"), np.ones(shape[-1], "f4"):
                expected = stream(next_seed(5), x.size).reshape(own).transpose(back)
                assert np.array_equal(WALKS[name](x, y), expected), (order, x.strides, np.shape(y))
    x = np.ones((shape[0], 1, shape[2]), "f4")
    for y in np.ones(shape, "f4"), np.ones(shape, "f4", "F"):
        seed, found = next_seed(6), WALKS[name](x, y)
        assert np.array_equal(found, np.broadcast_to(found[:, :1], found.shape))
        assert np.array_equal(np.sort(found[:, 0], None), np.sort(stream(seed, x.size)))


def assert_independent(a, b):
    """Pearson's χ² on an 8 × 8 table has 63 degrees of freedom, and passes 130 about once in a million."""
    counts = np.bincount((8 * a).astype(int) * 8 + (8 * b).astype(int), minlength=64)
    assert ((counts - len(a) / 64) ** 2).sum() / (len(a) / 64) < 130


def test_independence(threads):
    threads(4)
    np.random.seed(0)
    x = np.empty(1 << 18)
    (u, other), again = two_draws(x), two_draws(x)[0]
    for lag in 1, 2, 3, 4, 16, 64, 512, 8192, 1 << 16:  # neighbours, counters, vectors, blocks and tasks
        pairs = u[: len(u) // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
        assert_independent(pairs[:, 0].ravel(), pairs[:, 1].ravel())
    assert_independent(u, other)
    assert_independent(u, again)
    assert_independent(u, u * 2**21 % 1)  # the first bits and the last


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(each, marks=pytest.mark.long) for each in (torch.float16, torch.bfloat16, torch.float64)),
    ],
    ids=str,
)
def test_the_keep_rate_and_the_scale(dtype):
    """16-bit draws or a 16-bit p would miss the rates at both ends."""
    torch.manual_seed(0)
    x = torch.ones(1 << 20, dtype=dtype)
    for p in 0, 1e-12, 1e-4, 0.1, 0.5, 0.9995, 1:
        y = nonlin.dropout(x, p)
        assert abs(int((y == 0).sum()) - p * len(x)) <= 5 * (len(x) * p * (1 - p)) ** 0.5, p
        assert p == 1 or y[y != 0].unique().tolist() == [torch.tensor(1 / (1 - p), dtype=dtype).item()], p
    assert same_bits(nonlin.dropout(x.float(), 0.5, False), x.float())


def test_a_rate_for_each_column():
    torch.manual_seed(0)
    p = torch.tensor([0, 0.25, 0.75, 1])
    y = nonlin.dropout(torch.ones(40_000, 4), p)
    assert torch.allclose((y == 0).float().mean(0), p, atol=0.01) and y.amax(0).tolist() == pytest.approx(
        [1, 4 / 3, 4, 0]
    )


def test_a_dropped_element_is_0_and_has_slope_0_whatever_it_holds():
    x = torch.tensor([np.inf, np.nan, 1], requires_grad=True)
    for p in 1.0, True:
        y = nonlin.dropout(x, p)
        assert not y.any() and not torch.autograd.grad(y, x, x.detach())[0].any()


@pytest.mark.parametrize("save", [None, *(pytest.param(each, marks=pytest.mark.long) for each in ("input", "mask"))])
def test_backward_has_the_mask_of_forward(save):
    """Whatever the layouts of the input and of the incoming gradient, and in place."""
    base = noise((7, 33, 130)) + 9
    for x in base, base.permute(2, 0, 1), base[:, ::2, 1:], base[:1].expand(4, -1, -1):
        for g in noise(x.shape, 1), noise(x.shape[::-1], 1).permute(2, 1, 0), noise(()).expand(x.shape):
            for inplace in (False, True):
                leaf = x.detach().requires_grad_()
                y = nonlin.dropout(leaf * 1 if inplace else leaf, 0.75, True, inplace, save=save)
                assert torch.equal(torch.autograd.grad(y, leaf, g)[0], 4 * g * (y != 0))


@pytest.mark.parametrize(
    "shape",
    [(5, 4, 6), *(pytest.param(each, marks=pytest.mark.long) for each in [(300, 4, 70), (1, 4, 70_001)])],
    ids=str,
)
def test_dropout_under_a_norm(shape):
    """Each pass, to the second order, draws what dropout alone would."""
    fused = nonlin.activation(lambda x, r: nonlin.group_norm(r + nonlin.dropout(x, 0.3), 2))
    for x in noise(shape), noise(shape).mT.contiguous().mT:
        x, r, g, found = x.requires_grad_(), noise(shape, 1).requires_grad_(), noise(shape, 2), []
        for f in fused, lambda x, r: torch.group_norm(r + x * nonlin.dropout(torch.ones_like(x), 0.3), 2):
            torch.manual_seed(0)
            dx, dr = torch.autograd.grad(y := f(x, r), (x, r), g, create_graph=True)
            found.append([each.detach() for each in (y, dx, dr, *torch.autograd.grad(dx, (x, r), g))])
        assert_near(*found)


def test_dropout_has_a_draw_for_each_element_of_its_own_argument():
    torch.manual_seed(0)
    f = nonlin.activation(lambda x, y: (nonlin.dropout(y), nonlin.dropout(x), nonlin.dropout(torch.ones_like(y))))
    whole, rows, ones = f(torch.ones(64), torch.ones(2, 64))
    assert not torch.equal(*whole) and torch.equal(*rows) and not torch.equal(*ones) and 0 < rows.sum() < 256


def test_uniform_keeps_its_bounds():
    f = nonlin.activation(lambda x, low, high: m.uniform(low, high))
    np.random.seed(0)
    for low, high in (2, 2), (-1, 3), (1, 1 + 2**-22), (-(2.0**127), 2.0**127), (np.arange(2.0), 5):
        y = f(np.ones((5000, 2), "f4"), low, high).astype("f8")
        assert np.all((low <= y) & (y <= high)) and np.all(abs(y.mean(0) - (low + high) / 2) <= (high - low) / 50)


def test_uniform_beside_weights_along_the_channels():
    x, w = -np.ones((1, 2, 3)), np.array([1.0, 2])
    own = nonlin.activation(channelwise="w")(lambda x, w: x * w * m.uniform(1, 1))
    called = nonlin.activation(lambda x, w: nonlin.prelu(x, w) * m.uniform(1, 1))
    assert own(x, w).tolist() == called(x, w).tolist() == [[[-1] * 3, [-2] * 3]]


def test_rrelu_in_a_formula_keeps_pytorchs_stream():
    x, found = noise(50), []
    for f in (
        nonlin.activation(lambda x: 2 * nonlin.rrelu(x, training=True)),
        lambda x: 2 * torch.rrelu(x, training=True),
    ):
        torch.manual_seed(0)
        found.append(f(x))
    assert torch.equal(*found)


def test_an_inlined_draw_has_the_shape_of_its_own_first_argument():
    noisy = nonlin.activation(lambda x: x + m.uniform(0, 1))
    w, x = torch.zeros(3), torch.zeros(4, 3)
    assert nonlin.activation(lambda w, x: noisy(w + x))(w, x).unique().numel() == 12
    assert nonlin.activation(lambda x, w: noisy(w) + x)(x, w).unique().numel() == 3
    assert nonlin.activation(lambda x: noisy(m.mean(x, -1)))(x).shape == (4, 1)
    slopes = nonlin.activation(lambda w, x: nonlin.rrelu(x + w - 1, training=True))(w, x)
    assert slopes.unique().numel() == 12
