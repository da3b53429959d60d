"""Element types, named as NumPy names them."""

from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str
    size: int  # bytes
    kind: Literal["float", "int", "uint", "number", "mask"]


FLOAT16 = DType("float16", 2, "float")
BFLOAT16 = DType("bfloat16", 2, "float")
FLOAT32 = DType("float32", 4, "float")
FLOAT64 = DType("float64", 8, "float")
NUMBER = DType("number", 8, "number")  # a Python number, passed by value as a float64
BOOL = DType("bool", 1, "uint")
MASK = DType("mask", 1, "mask")  # one bit for each element of the result, in its memory order, low bit first

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS = (
    *(DType(f"int{8 * size}", size, "int") for size in (1, 2, 4, 8)),
    *(DType(f"uint{8 * size}", size, "uint") for size in (1, 2, 4, 8)),
)
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, BOOL)}
ACCEPTED = "float16, bfloat16, float32 or float64"

PRECISIONS = "fast", "default", "high"


def precision_of(given: str | None, caller: str) -> str:
    if given is not None and given not in PRECISIONS:
        raise ValueError(f"{caller}: precision must be 'fast', 'default' or 'high', got {given!r}")
    return given or "default"


def rounding_type(name: str | None, result: DType, compute: DType) -> DType:
    """What a `stored` node with this attribute rounds to. A type that is wider than the compute type does nothing."""
    dtype = result if name is None else BY_NAME[name]
    return dtype if dtype.size <= compute.size else compute


def compute_type(dtype: DType, precision: str = "default") -> DType:
    """The type in which results of `dtype` are computed."""
    if dtype.kind in ("int", "uint"):
        return dtype
    return FLOAT64 if precision == "high" or dtype.size == 8 else FLOAT32
