"""NumPy's dtypes and operations, as the backends name them."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from nonlin._backends.portable.library import Library, upper_half_mask
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is dtypes.BFLOAT16:
        importlib.import_module("ml_dtypes")  # makes the name known
    return np.dtype(dtype.name)


def element_type(dtype: np.dtype[Any], label: str) -> DType:
    if dtype.name not in dtypes.BY_NAME:
        raise TypeError(f"{label} must have dtype {dtypes.ACCEPTED}, or an integer one, got {dtype}")
    return dtypes.BY_NAME[dtype.name]


class NumPyLibrary(Library):
    def dtype_of(self, array: Any) -> DType:
        return dtypes.BY_NAME[array.dtype.name]

    def cast(self, value: Any, dtype: DType) -> Any:
        return np.asarray(value).astype(numpy_dtype(dtype), copy=False)

    def truncate(self, array: Any) -> Any:
        array = np.asarray(array)
        return (array.view(f"i{array.itemsize}") & upper_half_mask(array.itemsize)).view(array.dtype)

    def sum(self, array: Any, axes: tuple[int, ...], shape: tuple[Any, ...]) -> Any:
        return np.sum(array, axes, dtype=np.float64).reshape(shape)

    def total(self, array: Any, axes: tuple[int, ...]) -> Any:
        """Along any axis but the fastest, NumPy adds one term after the other."""
        return np.sum(array, axes, dtype=np.float64, keepdims=True).astype(array.dtype)


NUMPY = NumPyLibrary(np)
