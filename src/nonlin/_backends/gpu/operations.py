"""Lowered operations and dtype conversions as lines of Triton.

Every value has the whole tile's shape, so nothing depends on Triton's rules for promoting Python numbers. The compiler
still computes a uniform value once a thread.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from nonlin._ir.expr import Expr
from nonlin._kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, MASK, NUMBER, DType, rounding_type
from nonlin._kernels.integers import limits
from nonlin._kernels.layout import Shape

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {"fma": "tl.fma", "abs": "tl.abs", "floor": "tl.floor", "sqrt": "tl.sqrt", "select": "tl.where"}
_IN_FLOAT32 = {"mul": "multiply", "div": "divide", "sqrt": "sqrt", "floor": "floor"}  # functions of `exact`
_BITWISE = {"bit_and": "&", "bit_xor": "^", "bit_add": "+", "shift_left": "<<", "shift_right": ">>"}


def type_name(dtype: DType) -> str:
    return "tl." + {NUMBER: "float64", MASK: "uint8", BOOL: "uint8"}.get(dtype, dtype.name)


class Body:
    """The statements of a kernel."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth, self._numbers = 1, count()

    def do(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, value: str, name: str | None = None) -> str:
        name = name or self.name()
        self.do(f"{name} = {value}")
        return name

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1


class Operations:
    """Emits operations on tiles of the compute type. Values are the names of variables."""

    def __init__(self, body: Body, shape: Shape, compute: DType, result: DType) -> None:
        self.body, self.let, self.shape, self.compute, self.result = body, body.let, shape, compute, result
        self.real, self.word = type_name(compute), f"tl.uint{8 * compute.size}"

    def full(self, value: object, type_: str, shape: Shape | None = None) -> str:
        return f"tl.full({shape or self.shape}, {value}, {type_})"

    def constant(self, value: float, shape: Shape | None = None) -> str:
        if self.compute.kind != "float":
            return self.full(int(value), self.real, shape)
        if float(value).hex() == "0x0.0p+0" or 2.0**-126 <= abs(value) < math.inf:
            return self.full(float(value), self.real, shape)
        # NaN and ±inf have no literal, Triton may read −0.0 as 0, and a subnormal could be flushed on its way.
        return self._pattern(int.from_bytes(struct.pack(">f" if self.compute.size == 4 else ">d", value)), shape)

    def _pattern(self, bits: int, shape: Shape | None = None) -> str:
        return f"{self.full(hex(bits % 2 ** (8 * self.compute.size)), self.word, shape)}.to({self.real}, bitcast=True)"

    def _bits(self, value: str) -> str:
        return f"{value}.to({self.word}, bitcast=True)"

    def operation(self, expr: Expr, args: list[str]) -> str:
        if expr.op == "stored":
            dtype = rounding_type(expr.attr, self.result, self.compute)
            return self.widen(self.narrow(args[0], self.compute, dtype), dtype)
        return self.let(self._formula(expr, args))

    def _formula(self, expr: Expr, args: list[str]) -> str:
        op = expr.op
        if op == "fma" and expr.args[2].op == "const" and float(expr.args[2].attr).hex() == "-0x0.0p+0":
            op, args = "mul", args[:2]  # LLVM would make this product itself, and not in the form of `exact`
        if op in _IN_FLOAT32 and self.compute is FLOAT32:
            return f"{_IN_FLOAT32[op]}({', '.join(args)})"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op in _CALLS:
            return f"{_CALLS[op]}({', '.join(args)})"
        if op in _BITWISE:
            other = self._bits(args[1]) if expr.attr is None else self.full(expr.attr, self.word)
            return f"({self._bits(args[0])} {_BITWISE[op]} {other}).to({self.real}, bitcast=True)"
        match op:
            case "const":
                return self.constant(expr.attr)
            case "bits":
                return self._pattern(expr.attr)
            case "truth":
                return self.full(int(expr.attr), "tl.int1")
            case "neg":  # some versions of Triton read −x as 0 − x, which loses the sign of a zero
                return f"{args[0]} * {self.constant(-1)}"
            case "not":
                return f"~{args[0]}"
            case "signbit":
                return f"{args[0]}.to(tl.int{8 * self.compute.size}, bitcast=True) < 0"
            case "div":
                return f"{args[0]} / {args[1]}"
            case "round":
                return self._round(args[0])
        raise NotImplementedError(f"no GPU instruction for {op}")

    def _round(self, x: str) -> str:
        """To the nearest whole number, ties to even. From `whole` up every float is one."""
        whole = self.let(self.constant(2.0**23 if self.compute is FLOAT32 else 2.0**52))
        magnitude = self.let(f"tl.abs({x})")
        rounded = self.let(f"tl.where({magnitude} < {whole}, ({magnitude} + {whole}) - {whole}, {magnitude})")
        sign = f"{self._bits(x)} ^ {self._bits(magnitude)}"
        return f"({self._bits(rounded)} | ({sign})).to({self.real}, bitcast=True)"

    def widen(self, value: str, dtype: DType) -> str:
        """From an element of `dtype` to the compute type."""
        if type_name(dtype) == self.real:
            return value
        if dtype in (FLOAT16, BFLOAT16) and self.compute is not FLOAT32:
            value = f"{value}.to(tl.float32)"
        if self.compute.kind == "float":
            return self.let(f"{value}.to({self.real})")
        if dtype.kind in ("int", "uint"):
            return self._saturate_integer(value, dtype)
        return self._saturate(self.let(f"{value}.to(tl.float64)"))

    def _saturate_integer(self, bound: str, dtype: DType) -> str:
        """Limited to the data's range while it has its own type, since a float64 would round it."""
        (least, most), (own_least, own_most) = limits(self.compute), limits(dtype)
        if own_least < least:
            bound = self.let(f"tl.maximum({bound}, {self.full(least, type_name(dtype))})")
        if own_most > most:
            bound = self.let(f"tl.minimum({bound}, {self.full(most, type_name(dtype))})")
        return self.let(f"{bound}.to({self.real})")

    def _saturate(self, bound: str) -> str:
        """A bound for integer data: truncated toward zero, and limited to the data's range. NaN becomes 0."""
        low, high = limits(self.compute)
        above = self.let(f"{bound} >= {self.full(float(high + 1), 'tl.float64')}")
        below = self.let(f"{bound} <= {self.full(float(low), 'tl.float64')}")
        inside = self.let(f"tl.where({bound} == {bound}, {bound}.to({self.real}), {self.constant(0)})")
        limited = self.let(f"tl.where({below}, {self.constant(low)}, {inside})")
        return self.let(f"tl.where({above}, {self.constant(high)}, {limited})")

    def narrow(self, value: str, source: DType, dtype: DType) -> str:
        """From `source` to an element of `dtype`, rounded once, to nearest even. The value may have any shape."""
        if dtype == source:
            return value
        if dtype is BOOL:
            value = f"({value} != 0)"
        if source is FLOAT64 and dtype.size == 2:
            value = self._round_to_odd(value)
        return self.let(f"{value}.to({type_name(dtype)})")

    def _round_to_odd(self, value: str) -> str:
        """float64 to float32, truncated with a sticky last bit, so that rounding again equals rounding once."""
        nearest = self.let(f"{value}.to(tl.float32)")
        back, exact = self.let(f"tl.abs({nearest}.to(tl.float64))"), self.let(f"tl.abs({value})")
        truncated = self.let(f"{nearest}.to(tl.uint32, bitcast=True) - ({back} > {exact}).to(tl.uint32)")
        return self.let(f"({truncated} | ({back} != {exact}).to(tl.uint32)).to(tl.float32, bitcast=True)")
