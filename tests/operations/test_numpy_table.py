"""Every entry for NumPy and SciPy against those libraries' values, and against differences of them for its slopes."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support.operations import BACKENDS, KERNELS_OWN_ZERO, arity, assert_same, formula, grid, plain_call, using

import nonlin
from nonlin._operations import numpy as table
from nonlin._operations.pytorch import by_name

FUNCTIONS = {
    **{name: getattr(np, name) for name in table.FUNCTIONS},
    **{f"special.{name}": getattr(scipy.special, name) for name in table.SPECIAL},
    **{f".{name}": lambda x, *args, name=name: getattr(x, name)(*args) for name in (*table.METHODS, "clip", "round")},
}
ENTRIES = table.FUNCTIONS | {f"special.{name}": entry for name, entry in table.SPECIAL.items()}
# The calls to make of an entry. Any other gets an array for each parameter that it requires.
CALLS = by_name({
    "power float_power": [lambda f, a, b: f(a, b), lambda f, a: f(a, 3), lambda f, a: f(a, -1.5), lambda f, a: f(2, a)],
    "exp": [lambda f, a: f(a), lambda f, a: f(a, dtype=a.dtype)],
    "logaddexp": [lambda f, a, b: f(a, b), lambda f, a: f(0, a)],
    "round around .round": [lambda f, a: f(a), lambda f, a: f(a, 1), lambda f, a: f(a + 5, -1)],
    "clip .clip": [lambda f, a, b, c: f(a, b, c), lambda f, a: f(a, None, 1), lambda f, a: f(a, np.float32(0), None)],
    "nan_to_num": [lambda f, a: f(a), lambda f, a: f(a, True, 1.0, posinf=2.0, neginf=-3.0)],
    "where": [lambda f, a, b, c: f(a > 0, b, c), lambda f, a: f(a > 0, 1.0, 2.0)],
    "select": [lambda f, a, b: f([a > 1, a > 0], [b, 2 * a], default=-1), lambda f, a: f([a > 1], [a])],
    "isclose": [lambda f, a, b: f(a, b), lambda f, a, b: f(a, b, 0.25, atol=0.5, equal_nan=True)],
    "bitwise_and bitwise_or bitwise_xor": [lambda f, a, b: f(a > 0, b > 0)],
    "invert": [lambda f, a: f(a > 0)],
    "zeros_like ones_like": [lambda f, a: a + f(a), lambda f, a: f(a, bool)],
    "full_like": [lambda f, a: a * f(a, 0.3), lambda f, a: a * f(a, 0.3, dtype=np.float32)],
    ".astype": [*(lambda f, a, to=to: f(a, to) for to in (np.float16, "float32", float, bool, ml_dtypes.bfloat16)),
                lambda f, a: f(a > 0, a.dtype)],
    ".copy": [lambda f, a: f(a)],
})  # fmt: skip
EITHER_ZERO = {"clip", ".clip", "fmax", "fmin", "maximum", "minimum", "special.erf", "special.erfinv",
               "special.log_expit"}  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "split"])
def test_values_and_slopes(name, backend):
    for call in CALLS[name] if name in CALLS else [plain_call(ENTRIES[name])]:

        def f(*args, call=call):
            return call(FUNCTIONS[name], *args)

        inputs = grid(arity(call) - 1)
        ours = formula(f, len(inputs))
        with using(backend), np.errstate(all="ignore"):
            got, expected = ours(*inputs), f(*inputs)
            assert (got.dtype == bool) == (expected.dtype == bool)
            got, expected = got.astype(float), expected.astype(float)
            assert_same(got, expected, inputs, "the value differs", atol=1e-15)
            if name not in EITHER_ZERO and not (backend == "kernels" and name.split(".")[-1] in KERNELS_OWN_ZERO):
                assert_same(np.signbit(got), np.signbit(expected), inputs, "the sign of 0 differs", where=expected == 0)
            if f(*inputs).dtype == np.float64:
                check_slopes(ours, f, len(inputs))


def check_slopes(ours, f, count):
    inputs = list(np.random.default_rng(1).uniform(-2, 2, (count, 64)))
    for k, name in enumerate("abc"[:count]):
        above, below = (f(*(each + step * (j == k) for j, each in enumerate(inputs))) for step in (1e-6, -1e-6))
        slope = (above - below) / 2e-6
        got = ours.derivative(*inputs, wrt=name)
        assert_same(got, slope, inputs, "the slope differs", where=np.isfinite(slope), rtol=1e-5, atol=1e-8)


def test_split():
    x = np.arange(24.0).reshape(4, 6) ** 2
    for f in (lambda x: np.subtract(*np.split(x, 2)), lambda x: np.subtract(*np.split(x, 2, axis=-1))):
        np.testing.assert_array_equal(nonlin.activation(f)(x), f(x), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_nan_to_num_has_the_range_of_the_result(dtype):
    largest = ml_dtypes.finfo(dtype).max
    got = nonlin.activation(lambda x: np.nan_to_num(x))(np.array([np.inf, -np.inf, np.nan, 2], dtype))
    np.testing.assert_array_equal(got, np.array([largest, -largest, 0, 2], dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("sinc", -1e4, 1e4), ("sinc", -2, 2), ("logit", 0, 1), ("logit", 0.499, 0.501), ("log_ndtr", -30, 12),
     ("log_ndtr", -1e6, -10), ("logaddexp2", -100, 100)],
)  # fmt: skip
def test_accuracy_in_float32(name, low, high):
    """Of the entries that are more than one function of nonlin.math."""
    function = getattr(np, name, None) or getattr(scipy.special, name)
    f = (lambda x: function(x, 0)) if name == "logaddexp2" else (lambda x: function(x))
    x = np.random.default_rng(0).uniform(low, high, 4096).astype(np.float32)
    np.testing.assert_allclose(nonlin.activation(f)(x), f(x.astype(float)), rtol=1e-6, atol=1e-14 * (name == "sinc"))
