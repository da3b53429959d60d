"""Lowered operations and dtype conversions as LLVM vector instructions.

Nothing here may become a call: the JIT has no libm and no compiler runtime, and an unresolved symbol ends the process.
"""

import math
import struct
from collections.abc import Sequence
from functools import partial, reduce

from nonlin._backends.cpu.writer import Function, Value, mangled, vector
from nonlin._ir.expr import Expr
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.integers import limits

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "and": "and", "or": "or"}
_INTRINSICS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "round": "roundeven"}
_BITWISE = {"bit_and": "and", "bit_xor": "xor", "bit_add": "add", "shift_left": "shl", "shift_right": "lshr"}
_PREDICATES = {
    "float": {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
    "int": {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"},
    "uint": {"lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq", "ne": "icmp ne"},
}


def element_type(dtype: DType) -> str:
    """How an element is held in memory. Both 16-bit floats are moved as integers."""
    return {"float32": "float", "float64": "double", "number": "double"}.get(dtype.name, f"i{8 * dtype.size}")


class Vectors:
    """Emits operations on vectors of `lanes` elements of the compute type."""

    def __init__(self, function: Function, lanes: int, compute: DType, result: DType) -> None:
        self.f, self.lanes, self.compute, self.result = function, lanes, compute, result
        self.real, self.bits = self.of(element_type(compute)), f"i{8 * compute.size}"

    def of(self, element: str) -> str:
        return vector(self.lanes, element)

    def splat(self, element: str, literal: object) -> Value:
        return Value(self.of(element), f"splat ({element} {literal})")

    def constant(self, value: float) -> Value:
        literal = f"0x{struct.pack('>d', value).hex()}" if self.compute.kind == "float" else int(value)
        return self.splat(element_type(self.compute), literal)

    def operation(self, expr: Expr, args: list[Value]) -> Value:
        f, op = self.f, expr.op
        if op in _ARITHMETIC:
            return f.binary(_ARITHMETIC[op], *args)
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], *args)
        if op in _PREDICATES["float"]:
            return self.f.compare(_PREDICATES[self.compute.kind][op], *args)
        if op in _BITWISE:
            words = [self._as(self.bits, arg) for arg in args]
            other = words[1] if expr.attr is None else self.splat(self.bits, expr.attr)
            return f.cast("bitcast", f.binary(_BITWISE[op], words[0], other), self.real)
        match op:
            case "const":
                return self.constant(expr.attr)
            case "bits":
                return f.cast("bitcast", self.splat(self.bits, expr.attr), self.real)
            case "truth":
                return self.splat("i1", int(expr.attr))
            case "neg":
                return f.emit(self.real, f"fneg {args[0]}")
            case "not":
                return f.binary("xor", args[0], self.splat("i1", 1))
            case "signbit":
                return self.f.compare("icmp slt", self._as(self.bits, args[0]), self.splat(self.bits, 0))
            case "select":
                return f.select(*args)
            case "stored":
                dtype = dtypes.rounding_type(expr.attr, self.result, self.compute)
                return self.widen(self.narrow(args[0], dtype), dtype)
        raise NotImplementedError(f"no CPU instruction for {op}")

    def in_step(self, values: Sequence[Value]) -> list[Value]:
        """The same values, through an empty x86 instruction that needs them all. With few registers LLVM otherwise runs
        one vector's polynomial after another's, and each waits out the latency of every fma."""
        count = len(values)
        type_, ties = f"{{{', '.join([self.real] * count)}}}", ",".join(["=x"] * count + [*map(str, range(count))])
        tied = self.f.emit(type_, f'call {type_} asm "", "{ties}"({", ".join(map(str, values))})')
        return [self.f.emit(self.real, f"extractvalue {tied}, {k}") for k in range(count)]

    def _intrinsic(self, name: str, *args: Value) -> Value:
        return self.f.intrinsic(args[0].type, f"{name}.{mangled(args[0].type)}", *args)

    def _as(self, element: str, value: Value) -> Value:
        return self.f.cast("bitcast", value, self.of(element))

    def _to(self, instruction: str, element: str, value: Value) -> Value:
        return self.f.cast(instruction, value, self.of(element))

    def _with(self, instruction: str, value: Value, literal: int) -> Value:
        return self.f.binary(instruction, value, self.splat("i32", literal))

    def widen(self, value: Value, dtype: DType) -> Value:
        """From an element of `dtype` to the compute type."""
        if dtype == self.compute:
            return value
        if dtype is dtypes.BFLOAT16:
            value = self._as("float", self._with("shl", self._to("zext", "i32", value), 16))
        elif dtype is dtypes.FLOAT16:
            value = self._to("fpext", "float", self._as("half", value))
        if self.compute.kind != "float":
            return self._saturate(value, dtype)
        if dtype.kind in ("int", "uint"):
            return self.f.cast("sitofp" if dtype.kind == "int" else "uitofp", value, self.real)
        return self.f.cast("fpext" if self.compute.size == 8 else "fptrunc", value, self.real)

    def _saturate(self, value: Value, dtype: DType) -> Value:
        """A bound for integer data: truncated toward zero, and limited to the data's range."""
        if dtype.kind in ("int", "uint"):
            (least, most), (own_least, own_most) = limits(self.compute), limits(dtype)
            if own_least < least:
                value = self._intrinsic("smax", value, self.splat(element_type(dtype), least))
            if own_most > most:
                smaller = "smin" if dtype.kind == "int" else "umin"
                value = self._intrinsic(smaller, value, self.splat(element_type(dtype), most))
            extension = "sext" if dtype.kind == "int" else "zext"
            return self.f.cast("trunc" if dtype.size > self.compute.size else extension, value, self.real)
        name = "fptosi" if self.compute.kind == "int" else "fptoui"
        return self.f.intrinsic(self.real, f"{name}.sat.{mangled(self.real)}.{mangled(value.type)}", value)

    def narrow(self, value: Value, dtype: DType) -> Value:
        """From the compute type to an element of `dtype`, rounded once, to nearest even."""
        if dtype == self.compute:
            return value
        if dtype is dtypes.BOOL:
            return self._to("zext", "i8", self.f.compare(_PREDICATES[self.compute.kind]["ne"], value, self.constant(0)))
        if dtype.size >= 4:
            return self._to("fpext" if dtype.size == 8 else "fptrunc", element_type(dtype), value)
        if self.compute.size == 8:
            value = self._round_to_odd(value)
        if dtype is dtypes.FLOAT16:
            return self._as("i16", self._to("fptrunc", "half", value))
        return self._to("trunc", "i16", self._with("lshr", self._round_upper_half(value), 16))

    def joined(self, values: Sequence[Value]) -> Value:
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [self.f.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return values[0]

    def narrow_together(self, values: Sequence[Value], dtype: DType) -> Value:
        """`narrow` for neighbouring vectors, as one. Two are packed by the instruction that one would take."""
        whole = self.joined(values)
        return Vectors(self.f, whole.lanes, self.compute, self.result).narrow(whole, dtype)

    def _round_upper_half(self, value: Value) -> Value:
        """Words whose upper halves are the nearest bfloat16s. A NaN must have no payload in its lower half, or the
        carry could make a number of it. One that arithmetic makes has none, and see `without_payload`."""
        word = self._as("i32", value)
        tie_breaker = self._with("and", self._with("lshr", word, 16), 1)
        return self.f.binary("add", self._with("add", word, 0x7FFF), tie_breaker)

    def without_payload(self, value: Value) -> Value:
        return self.f.select(self.f.compare("fcmp uno", value, value), self.constant(math.nan), value)

    def unzip(self, words: Value) -> tuple[Value, Value]:
        """The even and the odd bfloat16s of a vector of pairs, as float32. No lane has to move."""
        return self._as("float", self._with("shl", words, 16)), self._as("float", self._with("and", words, -0x10000))

    def zip(self, even: Value, odd: Value) -> Value:
        """The reverse of `unzip`, with rounding."""
        count = 2 * self.lanes
        a, b = (self.f.cast("bitcast", self._round_upper_half(each), vector(count, "i16")) for each in (even, odd))
        return self.f.shuffle(a, b, [k + 1 if k % 2 == 0 else count + k for k in range(count)])

    def unpack_bits(self, packed: Value) -> Value:
        """A condition from one bit a lane. A plain bitcast is unpacked bit by bit on AVX2 once it meets an `and`."""
        word = self.f.cast("zext", self.f.cast("bitcast", packed, f"i{self.lanes}"), self.bits)
        each = Value(self.of(self.bits), f"<{', '.join(f'{self.bits} {1 << lane}' for lane in range(self.lanes))}>")
        return self.f.compare("icmp eq", self.f.binary("and", self.f.splat(word, self.lanes), each), each)

    def exceeds(self, magnitudes: Sequence[Value], limit: Value) -> Value:
        """Lanes in which any of the non-negative `magnitudes` is above `limit`, or is NaN. As integers these order
        the same way, and integer instructions leave the fma units free."""
        largest = reduce(partial(self._intrinsic, "smax"), [self._as(self.bits, each) for each in magnitudes])
        return self.f.compare("icmp sgt", largest, self._as(self.bits, limit))

    def _round_to_odd(self, value: Value) -> Value:
        """float64 to float32, truncated with a sticky last bit, so that rounding again equals rounding once."""
        nearest = self._to("fptrunc", "float", value)
        back = self._to("fpext", "double", nearest)
        overshot = self.f.compare("fcmp ogt", self._intrinsic("fabs", back), self._intrinsic("fabs", value))
        truncated = self.f.binary("add", self._as("i32", nearest), self._to("sext", "i32", overshot))
        inexact = self._to("zext", "i32", self.f.compare("fcmp one", back, value))
        return self._as("float", self.f.binary("or", truncated, inexact))
