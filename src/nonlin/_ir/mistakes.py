"""What to tell someone who treats a symbolic value as an array or a number."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn


class FormulaError(TypeError):
    """A formula did something that cannot be traced."""


_IMPORT = "(from nonlin import math as m)"
IN_PLACE = "a formula cannot follow a write in place"

# The ufuncs that a NumPy value on the left of an operator calls.
_REFLECTED: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, x: x.__radd__(a), "subtract": lambda a, x: x.__rsub__(a), "multiply": lambda a, x: x.__rmul__(a),
    "divide": lambda a, x: x.__rtruediv__(a), "power": lambda a, x: x.__rpow__(a),
    "remainder": lambda a, x: x.__rmod__(a), "floor_divide": lambda a, x: x.__rfloordiv__(a),
    "bitwise_and": lambda a, x: x & a, "bitwise_or": lambda a, x: x | a,
    "less": lambda a, x: x > a, "less_equal": lambda a, x: x >= a,
    "greater": lambda a, x: x < a, "greater_equal": lambda a, x: x <= a,
    "equal": lambda a, x: x == a, "not_equal": lambda a, x: x != a,
}  # fmt: skip


def advice(name: str = "") -> str:
    """What to write in place of a function or a method that a formula does not know."""
    if name.endswith("_") and not name.endswith("__"):
        return f"{IN_PLACE}: drop the underscore, and use the result"
    return (
        "write it with operators, nonlin's functions, the element-wise functions and the reductions of PyTorch and "
        f"NumPy, and those of nonlin.math {_IMPORT}"
    )


class Symbolic:
    """A value that is known only later. Whatever cannot take it says what to write instead."""

    __slots__ = ()
    _noun = "a formula's argument"

    def __bool__(self) -> bool:
        raise FormulaError(
            f"{self._noun} stands for all elements at once, so Python cannot branch on it: write m.where(x > 0, a, b) "
            "for `if`; &, | and ~ for `and`, `or` and `not`; and m.maximum and m.minimum for max and min"
        )

    def __float__(self) -> NoReturn:
        raise FormulaError(
            f"{self._noun} is no Python number, so float() and Python's math module cannot take it: "
            f"write m.exp(x) for math.exp(x), and so on, with m for nonlin.math {_IMPORT}"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FormulaError(f"{self._noun} cannot be made an array: {advice()}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        left = inputs[0]
        if ufunc.__name__ in _REFLECTED and method == "__call__" and not kwargs and not isinstance(left, Symbolic):
            return _REFLECTED[ufunc.__name__](left[()] if getattr(left, "shape", None) == () else left, self)
        if method != "__call__":
            raise FormulaError(f"NumPy's {ufunc.__name__}.{method} cannot take {self._noun}: {advice()}")
        return self._foreign_call("NumPy", ufunc, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._foreign_call("NumPy", function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._foreign_call("PyTorch", function, args, kwargs or {})

    @classmethod
    def _foreign_call(cls, library: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise FormulaError(
            f"{library}'s {getattr(function, '__name__', 'function')} cannot take {cls._noun}: write m.exp(x) and the "
            f"like {_IMPORT}, or put the call in a formula under @nonlin.activation"
        )
