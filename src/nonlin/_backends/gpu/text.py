"""A kernel's text and parameters. It holds generated names only: nothing that a formula's author wrote reaches it."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin._backends.gpu.operations import Body, type_name
from nonlin._backends.gpu.tiling import THREADS, VECTOR, Port, Step
from nonlin._kernels.dtypes import NUMBER, DType
from nonlin._kernels.layout import Shape


class Parameter(NamedTuple):
    name: str
    type: str  # as in a Triton signature
    multiple_of: int = 1


class Source(NamedTuple):
    """The operands come first among the parameters.

    The text may call the functions of `exact`, and `add` and `larger` to combine a reduction.
    """

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    threads: int = THREADS
    rank: int = 0  # of its tiles


def _signature_type(dtype: DType) -> str:
    name = type_name(dtype).removeprefix("tl.")
    for long, short in (("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i")):
        name = name.replace(long, short)
    return name if dtype is NUMBER else f"*{name}"


class Text:
    """What all kernels share. Operand k is the parameter `p{k}`, a pointer or a Python number.

    If `grouped` names a loop, its coordinate counts groups of lanes, and the variable `lane` has the rest.
    """

    name: str

    def __init__(self, operands: Sequence[DType], shape: Shape, grouped: int | None, *, huge: bool) -> None:
        self.body, self.shape, self.lanes, self.grouped, self.huge = Body(), shape, shape[-1], grouped, huge
        self.let, self.index_type = self.body.let, "tl.int64" if huge else "tl.uint32"
        self.coordinates: dict[int, str] = {}
        self.parameters: dict[str, Parameter] = {}
        for k, dtype in enumerate(operands):
            self.parameter(f"p{k}", _signature_type(dtype))

    def source(self, threads: int = THREADS) -> Source:
        text = "\n".join([f"def {self.name}({', '.join(self.parameters)}):", *self.body.lines, ""])
        return Source(self.name, text, tuple(self.parameters.values()), threads, len(self.shape))

    def parameter(self, name: str, type_: str | None = None, multiple_of: int = 1) -> str:
        """By default it has the type of an index."""
        self.parameters[name] = Parameter(name, type_ or ("i64" if self.huge else "u32"), multiple_of)
        return name

    def arange(self, axis: int) -> str:
        spread = ", ".join(":" if each == axis else "None" for each in range(len(self.shape)))
        return f"tl.arange(0, {self.shape[axis]})[{spread}]"

    def divided(self, index: str, divisor: int | str) -> tuple[str, str]:
        """The quotient and the remainder, for the parameter `size{divisor}`."""
        size = self.parameter(f"size{divisor}")
        if self.huge:
            quotient = self.let(f"{index} // {size}")
        else:
            magic, shift = self.parameter(f"magic{divisor}"), self.parameter(f"shift{divisor}")
            quotient = self.let(f"(tl.umulhi({index}, {magic}) + {index}) >> {shift}")
        return quotient, f"({index} - {quotient} * {size})"

    def unravel(self, index: str, loops: Sequence[int]) -> None:
        """Split an index into its coordinates along these loops."""
        for loop in reversed(loops[1:]):
            index, remainder = self.divided(index, loop)
            self.coordinates[loop] = self.let(f"{remainder}.to(tl.int64)")
        if loops:
            self.coordinates[loops[0]] = self.let(f"{index}.to(tl.int64)")

    def aligned_stride(self, name: str, port: Port) -> str:
        return self.parameter(name, "i64", min(self.lanes, VECTOR // port.dtype.size))

    def offset(self, k: int, port: Port) -> str:
        """Of operand k, in elements. It has the tile's extent only along the axes in which the operand moves."""
        terms = []
        for loop, step in enumerate(port.steps):
            if step is Step.ZERO:
                continue
            at, name = self.coordinates[loop], f"stride{k}_{loop}"
            if loop == self.grouped:
                at = f"({at} * {self.lanes} + lane)"
            if step is not Step.ONE:
                at += f" * {self.aligned_stride(name, port) if step is Step.ALIGNED else self.parameter(name, 'i64')}"
            terms.append(at)
        return " + ".join(terms)
