"""One kernel with its sizes and strides. Only the alignment of its pointers is left to the call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from nonlin._backends.gpu.text import Source
from nonlin._backends.gpu.tiling import VECTOR


class Device(Protocol):
    def launcher(self, source: Source, aligned: tuple[bool, ...], programs: int) -> Callable[..., None]: ...

    def scratch(self, size: int) -> Any:
        """An object with a `data_ptr()` to `size` float64s, which stay valid for work queued while it lives."""


class Tiled(Protocol):
    @property
    def wide(self) -> list[int]:
        """The operands whose accesses depend on the alignment of their addresses."""


class Launch:
    """`slots` has for each operand its position among a call's values, and an offset in bytes from that."""

    def __init__(
        self,
        source: Source,
        tiling: Tiled,
        programs: int,
        arguments: Mapping[str, int],
        slots: Sequence[tuple[int, int]],
    ) -> None:
        self.source, self.tiling, self.programs = source, tiling, programs
        self._slots, self._wide = slots, tiling.wide
        self._constants = [arguments[each.name] for each in source.parameters[len(slots) :]]
        self._launchers: dict[tuple[int, ...], Callable[..., None]] = {}

    def aligned(self, misaligned: Sequence[int] = ()) -> tuple[bool, ...]:
        return tuple(k in self._wide and k not in misaligned for k in range(len(self._slots)))

    def run(self, values: Sequence[Any], device: Device, stream: int) -> None:
        operands = [values[source] + offset if offset else values[source] for source, offset in self._slots]
        misaligned = tuple([k for k in self._wide if operands[k] % VECTOR])
        launch = self._launchers.get(misaligned)
        if launch is None:
            launch = device.launcher(self.source, self.aligned(misaligned), self.programs)
            self._launchers[misaligned] = launch
        launch(*operands, *self._constants, stream=stream)
