"""The data that is timed."""

from typing import Any

import numpy as np

from nonlin._frontends.numpy_library import numpy_dtype
from nonlin._kernels.dtypes import BY_NAME


def drawn(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Any:
    """Repeats, which keeps a large draw quick. No value is on a kink, where libraries differ."""
    pool = (2 * rng.standard_normal(100_003, np.float32)).astype(numpy_dtype(BY_NAME[dtype]))
    return np.resize(pool[pool.astype(np.float32) % 0.5 != 0], shape)
