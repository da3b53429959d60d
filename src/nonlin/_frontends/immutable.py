"""What the front ends have in common whose arrays cannot be written to."""

import numbers
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nonlin._frontends import requirements
from nonlin._frontends.base import Frontend
from nonlin._frontends.numpy import as_array
from nonlin._frontends.numpy_library import NUMPY
from nonlin._frontends.numpy_subclasses import is_masked
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import check_boolean, result_type
from nonlin._kernels.op import Op


class ImmutableFrontend(Frontend):
    @abstractmethod
    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """The op's results, as new arrays."""

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        if out:
            raise TypeError(
                f"{op.name}: out= and inplace=True need arrays that can be written to, got {self.name}; "
                "use the result instead"
            )
        return self.compute(op, args)


def as_numpy(value: Any, label: str, beside: Frontend, *, keep_mask: bool = False) -> Any:
    """A NumPy array, a list or a number as a NumPy array. Another library's array would lose its gradient or device."""
    if isinstance(value, np.ndarray) and (keep_mask or not is_masked(value)):
        return value
    if isinstance(value, list | tuple | numbers.Real | np.generic):
        return as_array(value, label)
    raise TypeError(
        f"{label} must be one of the call's {beside.name}, a plain NumPy array, a list or a number, "
        f"got {type(value).__name__} from {type(value).__module__.partition('.')[0]}"
    )


def as_tensor_data(value: Any, label: str, beside: Frontend, *, wide: bool) -> Any:
    """`as_numpy` in native byte order. A list or a number is rounded to the compute type, float64 if `wide`."""
    array = as_numpy(value, label, beside)
    if isinstance(value, np.ndarray | np.generic):
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    return array if wide else array.astype(np.float32)


def tensor_type(op: Op, names: Sequence[str | None]) -> DType:
    """The result's dtype, given the name of each array's. A tensor of integers is never promoted to floats."""
    for position, given in enumerate(names):
        dtype = dtypes.BY_NAME.get(given) if given else dtypes.NUMBER
        is_logic = dtype is dtypes.BOOL and not op.reals and position in op.booleans
        if dtype is None or (position == 0 and result_type(op, dtype) is not dtype and not is_logic):
            accepted = f"{dtypes.ACCEPTED}, or an integer one" if op.integers or position else dtypes.ACCEPTED
            raise TypeError(f"{op.name}: {op.names[position]} must have dtype {accepted}, got {given}")
        check_boolean(op, position, dtype)
    return result_type(op, dtypes.BY_NAME[str(names[0])])


def check_parameters(op: Op, args: Sequence[Any], result: DType, read: Callable[[Any], Any]) -> None:
    """Check the op's requirements as far as is free. `read` gives an array as NumPy's, or None if it is not at hand."""
    if op.requirements:
        known = list(args)
        for position in requirements.subjects(op):
            if not isinstance(args[position], int | float):
                known[position] = read(args[position])
        requirements.check(op, known, result is dtypes.FLOAT64, None if any(each is None for each in known) else NUMPY)
