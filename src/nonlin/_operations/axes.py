"""Sizes and new axes. A formula is traced once for all shapes, so a size is a run-time value and a rank is unknown."""

from typing import Any, NoReturn

from nonlin._ir.expr import Expr, FormulaError
from nonlin._ir.reductions import reduced, unsqueezed


class Sizes:
    """What x.shape gives."""

    def __init__(self, x: Expr) -> None:
        self._x = x

    def __repr__(self) -> str:
        return "x.shape"

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return reduced("count", self._x, index)
        start, stop = index.start or 0, index.stop
        if start < 0 and (stop is None or stop < 0) and index.step is None:
            return tuple(self[axis] for axis in range(start, stop or 0))
        return self.refuse()

    def refuse(self, *_: object) -> NoReturn:
        raise FormulaError(
            "one trace serves any number of axes, so a formula knows sizes such as x.shape[0] or x.shape[-2:], but not "
            "a whole shape: write the axes out, or pass them in an argument that static= names"
        )

    __len__ = __iter__ = __eq__ = __ne__ = __hash__ = __bool__ = refuse

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        """Having it is what gets a shape past PyTorch's check of a call's types."""
        return Expr.__torch_function__(*call, **keywords)


def size(x: Expr, dim: Any = None) -> Any:
    return Sizes(x) if dim is None else Sizes(x)[dim]


def unsqueeze(x: Expr, dim: Any) -> Expr:
    if x.is_condition:
        return unsqueezed(x, dim) != 0
    return unsqueezed(x, dim)


def indexed(x: Expr, index: tuple[Any, ...]) -> Expr:
    """For an index of None, : and one ... at most."""
    cut = next((k for k, each in enumerate(index) if each is ...), len(index))
    for axis, each in (*enumerate(index[:cut]), *((-1 - k, each) for k, each in enumerate(index[:cut:-1]))):
        x = unsqueeze(x, axis) if each is None else x
    return x
