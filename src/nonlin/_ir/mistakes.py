"""What to tell someone who treats a symbolic value as an array or a number."""

from collections.abc import Callable
from typing import Any, NoReturn


class FormulaError(TypeError):
    """A formula did something that cannot be traced."""


_IMPORT = "(from nonlin import math as m)"
_OWN_NAMES = """abs atan clip cos erf erfc exp expm1 floor log log1p maximum minimum round rsqrt sigmoid sign sin
    softplus sqrt tanh where"""
_ACTIVATIONS = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu
    relu6 rrelu selu silu softshrink softsign tanhshrink threshold"""
# By the names that NumPy, SciPy and PyTorch give their functions.
_SPELLINGS = {
    **{name: f"m.{name}(...)" for name in _OWN_NAMES.split()},
    **{name: f"nonlin.{name}(...)" for name in _ACTIVATIONS.split()},
    **dict.fromkeys(("absolute", "fabs"), "m.abs(x)"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "m.clip(x, low, high)"),
    **dict.fromkeys(("max", "fmax"), "m.maximum(a, b)"),
    **dict.fromkeys(("min", "fmin"), "m.minimum(a, b)"),
    **dict.fromkeys(("pow", "power", "float_power"), "x ** n"),
    **dict.fromkeys(("chunk", "split"), "m.halves(x, dim)"),
    **dict.fromkeys(("heaviside", "select", "piecewise"), "m.where(x > 0, a, b)"),
    "add": "a + b", "subtract": "a - b", "sub": "a - b", "multiply": "a * b", "mul": "a * b", "divide": "a / b",
    "div": "a / b", "negative": "-x", "square": "x * x", "reciprocal": "1 / x", "arctan": "m.atan(x)",
    "expit": "m.sigmoid(x)", "ndtr": "m.normal_cdf(x)", "rint": "m.round(x)", "ceil": "-m.floor(-x)",
    "tan": "m.sin(x) / m.cos(x)", "sinh": "(m.expm1(x) - m.expm1(-x)) / 2", "cosh": "(m.exp(x) + m.exp(-x)) / 2",
    "exp2": "2 ** x", "log2": "m.log(x) / m.log(2)", "log10": "m.log(x) / m.log(10)",
    "logaddexp": "a + m.softplus(b - a)", "log_sigmoid": "nonlin.logsigmoid(x)", "detach": "m.stop_gradient(x)",
    "zeros_like": "0", "ones_like": "1", "float": "x itself, since a condition counts as 1 or 0",
}  # fmt: skip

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
    """What to write in place of another library's function or method."""
    spelling = _SPELLINGS.get(name.strip("_"))
    if spelling is None:
        return f"write it element by element, with operators, activations and the functions of nonlin.math {_IMPORT}"
    return f"write {spelling} instead" + (f", with m for nonlin.math {_IMPORT}" if "m." in spelling else "")


class Symbolic:
    """A value that is known only later. Python's, NumPy's and PyTorch's functions refuse it, with advice."""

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
        raise self._refusal("NumPy", ufunc)

    def __array_function__(self, function: Any, *call: Any) -> NoReturn:
        raise self._refusal("NumPy", function)

    @classmethod
    def __torch_function__(cls, function: Any, *call: Any, **keywords: Any) -> NoReturn:
        raise cls._refusal("PyTorch", function)

    @classmethod
    def _refusal(cls, library: str, function: Any) -> FormulaError:
        name = getattr(function, "__name__", "function").removeprefix("special_")
        return FormulaError(f"{library}'s {name} cannot take {cls._noun}: {advice(name)}")
