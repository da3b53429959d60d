"""Dtypes and devices. A formula is traced once for all of them, so a cast can round a value and do nothing more."""

from typing import Any, NoReturn

import numpy as np

from nonlin._ir import primitives
from nonlin._ir.expr import Expr, FormulaError, real
from nonlin._kernels.dtypes import FLOATS
from nonlin._operations.kinks import truth


class StandIn:
    """What x.dtype or x.device gives. It can be passed on, but not looked at."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"x.{self._name}"

    def _refuse(self, *_: object) -> NoReturn:
        raise FormulaError(
            f"one trace serves every {self._name}, so {self!r} can be passed on, as in .to({self!r}), but not "
            "compared or examined: do that outside the formula, and pass the outcome as an argument"
        )

    __eq__ = __ne__ = __hash__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        """Having it is what gets a stand-in past PyTorch's check of a call's types."""
        return Expr.__torch_function__(*call, **keywords)


DTYPE, DEVICE = StandIn("dtype"), StandIn("device")


def dtype_of(x: Expr) -> Any:
    return bool if x.is_condition else DTYPE


def _name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return str(dtype)


def cast(x: Expr, dtype: Any = None, device: Any = None) -> Expr:
    if device is not None and device is not DEVICE:
        raise FormulaError(f"a formula runs where its arguments are, so the only device is x.device, got {device}")
    if dtype is None or dtype is DTYPE:
        return x if dtype is None else real(x)
    if (name := _name(dtype)) == "bool":
        return truth(x)
    if name not in [each.name for each in FLOATS]:
        raise FormulaError(
            f"a formula can cast to a float type or to bool, got {name}; for whole numbers write x.trunc()"
        )
    is_exact = x.is_condition or name == "float64" or (x.op == "const" and x.attr in (0, 1))
    return real(x) if is_exact else primitives.rounded(x, name)


def to(x: Expr, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: Any = 0, copy: Any = 0) -> Expr:
    """Each target is a dtype, a device, or a tensor that has them."""
    for target in targets:
        if target is DEVICE or isinstance(target, str | int) or type(target).__name__ == "device":
            device = target
        else:
            dtype = like(target) if isinstance(target, Expr) or hasattr(type(target), "backward") else target
    return cast(x, dtype, device)


def like(model: Any) -> Any:
    """The dtype of an expression. A captured tensor is refused, as everywhere."""
    return dtype_of(model if isinstance(model, Expr) else real(model))


def filled(model: Expr | None, value: Expr | float, dtype: Any = None, device: Any = None, size: Any = ()) -> Expr:
    """A new array with one value in it."""
    if not isinstance(size, int | tuple | list) or np.ravel(size).tolist() not in ([], [1]):
        raise FormulaError(f"a formula can make a single number, but no array of size {size}: write the number")
    value = cast(value if isinstance(value, Expr) else real(value), dtype, device)
    return value if dtype is not None or model is None else cast(value, dtype_of(model))
