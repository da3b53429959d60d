"""What the portable backend needs of an array library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from nonlin._kernels.dtypes import FLOAT64, DType
from nonlin._kernels.layout import broadcast_shape
from nonlin._kernels.op import Op


def shape_of(arg: Any) -> tuple[Any, ...]:
    return tuple(getattr(arg, "shape", ()))


class Library(ABC):
    """Arithmetic, comparisons, &, | and ~ are the arrays' own operators. The defaults follow NumPy's names."""

    # Any of exp, expm1, log1p and tanh that is missing, inaccurate or slow. A polynomial then takes its place.
    # Also max, if `peak` may pass over a NaN.
    lacks: frozenset[str] = frozenset()

    def __init__(self, namespace: Any) -> None:
        self.xp = namespace

    @abstractmethod
    def dtype_of(self, array: Any) -> DType: ...

    @abstractmethod
    def cast(self, value: Any, dtype: DType) -> Any:
        """An array or a Python number as an array of `dtype`."""

    @abstractmethod
    def truncate(self, array: Any) -> Any:
        """`array` with the lower half of each significand cleared. Returning it whole costs accuracy in the tails."""

    def power_of_two(self, whole: Any) -> Any:
        """2ⁿ exactly, or 0 one step below the normal range. Only a library that lacks exp needs it."""
        raise NotImplementedError

    def function(self, name: str) -> Any:
        """One of abs, atan, cos, exp, expm1, floor, log, log1p, pow, remainder, round, sin, sqrt, tanh and where."""
        return getattr(self.xp, {"atan": "arctan", "pow": "power"}.get(name, name))

    def broadcast_shape(self, op: Op, args: Sequence[Any]) -> Any:
        """What `broadcast` takes. A library whose shapes may be unknown or symbolic overrides this and `sum_like`."""
        return broadcast_shape(op, [*map(shape_of, args)])

    def halves(self, array: Any, axis: int) -> Sequence[Any]:
        return list(self.xp.split(array, 2, axis))

    def join(self, pieces: Sequence[Any], axis: int) -> Any:
        return self.xp.concatenate(pieces, axis)

    def broadcast(self, array: Any, shape: tuple[Any, ...]) -> Any:
        return self.xp.broadcast_to(array, shape)

    def sum_like(self, array: Any, model: Any) -> Any:
        """`array` summed to the shape of the argument `model`."""
        full, shape = shape_of(array), shape_of(model)
        extra = len(full) - len(shape)
        axes = tuple(axis for axis, size in enumerate(full) if axis < extra or size != shape[axis - extra])
        return self.sum(array, axes, shape) if axes else array

    def sum(self, array: Any, axes: tuple[int, ...], shape: tuple[Any, ...]) -> Any:
        """The sum over `axes`, reshaped."""
        return self.xp.reshape(self.xp.sum(array, axes), shape)

    # For ops with a frame

    def loop_sizes(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return tuple(self.broadcast_shape(op, args))

    def sizes(self, array: Any) -> Sequence[Any]:
        """Its shape, in the form that `reshape` and `expand` take."""
        return shape_of(array)

    def piece_sizes(self, op: Op, args: Sequence[Any]) -> list[Sequence[Any]]:
        """Those of each argument, or of one of its halves."""
        pairs = zip(args, op.axes, strict=True)
        return [self.sizes(arg if axis is None else self.halves(arg, axis)[0]) for arg, axis in pairs]

    def size_as(self, size: Any, dtype: DType) -> Any:
        return self.cast(size, dtype)

    def reshape(self, array: Any, shape: Sequence[Any]) -> Any:
        return self.xp.reshape(array, tuple(shape))

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return self.xp.transpose(array, axes)

    def expand(self, array: Any, shape: Sequence[Any]) -> Any:
        return self.broadcast(array, tuple(shape))

    def total(self, array: Any, axes: tuple[int, ...]) -> Any:
        """The sum over axes that stay with size 1, in the array's dtype."""
        return self.xp.sum(array, axes, keepdims=True)

    def peak(self, array: Any, axes: tuple[int, ...]) -> Any:
        """The maximum likewise: −inf if there are no elements."""
        return self.xp.max(array, axes, keepdims=True, initial=-math.inf)

    def kept(self, statistic: Any) -> Any:
        """As the backward pass gets it: in float64, if there is such a type."""
        return self.cast(statistic, FLOAT64)

    def indices(self, count: int) -> Any:
        """0, 1, … as int64. Only a library whose front end gives seeds needs it."""
        return self.xp.arange(count, dtype="int64")


def upper_half_mask(size: int) -> int:
    """For `Library.truncate`: a signed mask that keeps 12 significant bits of a float32, or 26 of a float64."""
    return -(1 << (12 if size == 4 else 27))
