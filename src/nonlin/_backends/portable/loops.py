"""The loops of a frame as the axes of arrays. A value has an axis for each loop, of size 1 where it is constant."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any, NamedTuple

from nonlin._backends.portable import philox
from nonlin._backends.portable.library import Library
from nonlin._kernels.frames import Frame, Span, View, span_of


def _flat(view: View) -> list[int]:
    return [loop for axis in view for loop in axis]


def _product(sizes: Sequence[Any]) -> Any:
    """Without the factor 1, which a tracer would record."""
    return prod(sizes[1:], start=sizes[0]) if sizes else 1


class Loops(NamedTuple):
    """Those of one call. A size may be a symbol, or a tensor of a graph."""

    frame: Frame
    sizes: Sequence[Any]
    library: Library

    def shape(self, span: Collection[int]) -> list[Any]:
        return [size if loop in span else 1 for loop, size in enumerate(self.sizes)]

    def count(self, loops: Collection[int]) -> Any:
        return _product([self.sizes[loop] for loop in loops])

    def viewed(self, array: Any, view: View) -> Any:
        """An argument as a value. It is reshaped by its own sizes, so one that does not fit is never made to."""
        if not view or view == tuple((loop,) for loop in range(len(self.sizes))):
            return array
        groups, own = dict(self.frame.groups), dict[int, Any]()
        for axis, size in zip(view, self.library.sizes(array), strict=True):
            own.update(zip(axis, (groups[axis[0]], size // groups[axis[0]]) if axis[1:] else (size,), strict=False))
        return self._arranged(array, own)

    def _arranged(self, array: Any, own: dict[int, Any]) -> Any:
        """`own` has the size of each loop along which the elements come, from the slowest to the fastest."""
        library, loops = self.library, [*own]
        if loops != sorted(loops):
            array = library.permute(library.reshape(array, [*own.values()]), [*map(loops.index, sorted(loops))])
        return library.reshape(array, [own.get(loop, 1) for loop in range(len(self.sizes))])

    def placed(self, value: Any, view: View) -> Any:
        """A value as a result."""
        library, loops = self.library, _flat(view)
        value = library.expand(value, self.shape(loops))
        if view == tuple((loop,) for loop in range(len(self.sizes))):
            return value
        if loops != sorted(loops):
            value = library.permute(value, [*loops, *sorted(set(range(len(self.sizes))) - span_of(view))])
        return library.reshape(value, [*map(self.count, view)])

    def sum(self, term: Any, span: Span, loops: Span) -> Any:
        """`span` is that of the term."""
        return self.library.total(self.library.expand(term, self.shape(span | loops)), tuple(sorted(loops)))

    def max(self, term: Any, span: Span, loops: Span) -> Any:
        return self.library.peak(self.library.expand(term, self.shape(span | loops)), tuple(sorted(loops)))

    def draws(self, seed: Any, span: Span, stream: int, loops: Sequence[int]) -> Any:
        """`span` is that of the seed."""
        draws = philox.draws(seed, stream, self.count(loops), self.library)
        return self._arranged(draws, {loop: self.sizes[loop] for loop in (*sorted(span), *loops)})
