"""The kernels' stream of draws, from a library's 64-bit integers. A product wraps around, and keeps all its bits."""

from typing import Any

from nonlin._backends.portable.library import Library
from nonlin._kernels.dtypes import FLOAT32
from nonlin._kernels.philox import BITS, KEY_STEPS, MULTIPLIERS, ROUNDS, STREAM

_WORD = 2**32 - 1


def _upper(pair: Any) -> Any:
    return (pair >> 32) & _WORD


def draws(seeds: Any, stream: int, count: int, library: Library) -> Any:
    """A row of the first `count` draws for each seed."""
    seeds, blocks = library.reshape(seeds, [-1, 1, 1]), (count + 3) // 4
    counters = library.reshape(library.indices(blocks), [1, blocks, 1]) + stream * STREAM // 4
    keys, words = [seeds & _WORD, _upper(seeds)], [counters & _WORD, _upper(counters), 0, 0]
    for _ in range(ROUNDS):
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [_upper(second) ^ words[1] ^ keys[0], second & _WORD, _upper(first) ^ words[3] ^ keys[1], first & _WORD]
        keys = [(key + step) & _WORD for key, step in zip(keys, KEY_STEPS, strict=True)]
    numbers = library.join([library.cast(word >> (32 - BITS), FLOAT32) for word in words], -1)
    return library.reshape(numbers, [seeds.shape[0], 4 * blocks])[:, :count] * 2.0**-BITS
