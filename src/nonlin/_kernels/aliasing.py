"""The rule for `out`: it is exactly an input, or shares no byte with any."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nonlin._kernels.frames import span_of
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

# Deciding overlap exactly is NP-hard. Past this many candidates two arrays count as overlapping.
_SEARCH_LIMIT = 100_000


def extent(operand: Operand) -> tuple[int, int]:
    """The lowest byte offset, and one past the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(operand.shape, operand.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + operand.dtype.size


def _phantom(operand: Operand, address: int) -> Any:
    """A NumPy view that is never read, so the memory may be a device's."""
    strides, shape = zip(*_steps(operand) or [(0, 1)], strict=True)  # a tensor may have more axes than NumPy allows
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{operand.dtype.size}"}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True), "version": 3}))


def _overlap(a: Operand, a_address: int, b: Operand, b_address: int) -> bool:
    try:
        return np.shares_memory(_phantom(a, a_address), _phantom(b, b_address), max_work=_SEARCH_LIMIT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _steps(operand: Operand) -> list[tuple[int, int]]:
    """(stride, size) of the axes that are stepped along."""
    return [(stride, size) for size, stride in zip(operand.shape, operand.strides, strict=True) if size > 1]


def _overlaps_itself(operand: Operand) -> bool:
    """Whether, along some axis, the first slice overlaps the later ones. Nested strides need no search."""
    steps = sorted((abs(stride), size) for stride, size in _steps(operand))
    inner = Operand(operand.dtype)
    for stride, size in steps:
        rest = Operand(operand.dtype, (size - 1, *inner.shape), (stride, *inner.strides))
        if stride < extent(inner)[1] and _overlap(inner, 4096, rest, 4096 + stride):
            return True
        inner = rest._replace(shape=(size, *inner.shape))
    return False


class Aliasing:
    """Checks the addresses of one call, for operands of known layouts. `operands` are the inputs, then the outs."""

    __slots__ = ("_op", "_operands", "_pairs")

    def __init__(self, op: Op, operands: Sequence[Operand]) -> None:
        self._op, self._operands = op, operands if len(operands) > len(op.inputs) else ()  # only outs need them
        arrays = [k for k, operand in enumerate(operands) if operand.size and operand.dtype.kind != "number"]
        outs = [k for k in arrays if k >= len(op.inputs)]
        for k in outs:
            if _overlaps_itself(operands[k]):
                raise ValueError(f"{op.name}: out must not overlap itself, got byte strides {operands[k].strides}")
        extents = {k: extent(operands[k]) for k in arrays if outs}
        self._pairs = [
            (k, other, extents[k][0] - extents[other][1], extents[k][1] - extents[other][0], self._match(k, other))
            for k in outs
            for other in arrays
            if other < k
        ]

    def _match(self, k: int, other: int) -> bool:
        """With a frame the two have to run along the same loops. Of several results, only the first waits for all
        readers, and only if it is large."""
        a, b, frame = self._operands[k], self._operands[other], self._op.frame
        if other >= len(self._op.inputs):
            return False
        if frame:
            view = frame.outputs[k - len(frame.inputs)]
            is_early = len(frame.outputs) > 1 and (k > len(frame.inputs) or frame.is_small(span_of(view)))
            if is_early or view != frame.inputs[other]:
                return False
        return a[:2] == b[:2] and _steps(a) == _steps(b)

    def may_be_first_out(self, position: int) -> bool:
        """Whether the input at this position may be given as the first out."""
        first = len(self._op.inputs)
        return any(same_layout for k, other, *_, same_layout in self._pairs if (k, other) == (first, position))

    def check(self, addresses: Sequence[Any]) -> None:
        """An input without data has address 0."""
        for k, other, low, high, same_layout in self._pairs:
            distance = addresses[other] - addresses[k]
            if not low < distance < high or (same_layout and not distance) or not addresses[other]:
                continue
            if _overlap(self._operands[k], addresses[k], self._operands[other], addresses[other]):
                name = self._op.names[other] if other < len(self._op.inputs) else "another out"
                raise ValueError(
                    f"{self._op.name}: out must be exactly an input or disjoint from all of them, "
                    f"got one that overlaps {name}"
                )
