"""Memory between two protected pages, so that any access outside an array ends the process."""

import ctypes
import mmap

import numpy as np

POISON = 0xFF  # a NaN in every floating-point type


class Fenced:
    def __init__(self, size):
        page = mmap.PAGESIZE
        size = -(-max(size, 1) // page) * page
        whole = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for fence in (0, page + size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
        self.bytes = whole[page:-page]

    def array(self, shape, dtype, strides=None, *, at_end, margin=0):
        """Poisons everything, then gives a view whose first or last byte is `margin` bytes from a fence."""
        dtype = np.dtype(dtype)
        strides = np.empty(shape, dtype).strides if strides is None else strides
        low, high = extent(shape, strides, dtype.itemsize)
        self.bytes[:] = POISON
        offset = len(self.bytes) - high - margin if at_end else margin - low
        return np.ndarray(shape, dtype, self.bytes, offset, strides)

    def holds_only(self, array):
        """Whether every byte outside `array` is still poison. This poisons the array too."""
        array.view(f"i{array.itemsize}")[...] = -1
        return bool(np.all(self.bytes == POISON))


def extent(shape, strides, itemsize):
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    if 0 in shape:
        return 0, 0
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize
