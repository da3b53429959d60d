"""Results and sums do not depend on the number of threads."""

import numpy as np
import pytest
from support.ulp import same_bits

import nonlin


@pytest.mark.parametrize("parameter", [(), (37, 1), (4099,), (3, 37, 1)], ids=str)
def test_any_thread_count_gives_the_same_bits(parameter, threads):
    rng = np.random.default_rng(0)
    x, g = rng.normal(0, 3, (2, 3, 37, 4099))
    alpha = rng.uniform(0.5, 2, parameter)
    runs = []
    for count in (1, 2, 5, 2):
        threads(count)
        runs.append([nonlin.snake(x, alpha), *nonlin.snake.grad(g, x, alpha, wrt=("x", "alpha"))])
    assert all(same_bits(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))
    terms = g * (x * np.sin(2 * alpha * x) / alpha - (np.sin(alpha * x) / alpha) ** 2)
    padded = (1,) * (3 - len(parameter)) + parameter
    expected = terms.sum(tuple(k for k, size in enumerate(padded) if size == 1)).reshape(parameter)
    np.testing.assert_allclose(runs[0][2], expected, rtol=1e-9, atol=1e-10)


def test_a_sum_is_taken_in_float64():
    """In float32, 1 is lost beside 2^24."""
    x, g = np.full(100_001, -1, np.float32), np.ones(100_001, np.float32)
    g[0], g[-1] = 2.0**30, -(2.0**30)
    assert nonlin.leaky_relu.grad(g, x, np.float32(0.1), wrt="negative_slope") == -99_999
