"""Run a kernel on the CPU in Triton's interpreter, the one that TRITON_INTERPRET=1 selects.

It gets the very integers that a GPU launch would, typed by the same signature.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from nonlin._backends.gpu import exact
from nonlin._backends.gpu.compiler import LOCK, Aligned, define, define_each, multiples, text_of
from nonlin._backends.gpu.text import Source

_SCALARS = {"fp64": np.float64, "i32": np.int32, "u32": np.uint32, "i64": np.int64}
_ELEMENTS = {name: name for name in ("fp16", "bf16", "fp32", "fp64")} | {
    f"{short}{bits}": f"{long}{bits}" for short, long in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
}


def _range(steps: Any) -> range:
    """The interpreter's scalars have shape (1,), and Triton 3.6 gives them to `int`, which recent NumPy refuses."""
    return range(steps.handle.data.item())


@cache
def _function(source: Source) -> Any:
    # The interpreter reduces with NumPy only when it is given Triton's own combiners.
    combiners = {"add": tl.standard._sum_combine, "larger": tl.standard._elementwise_max}
    names = combiners | define_each(exact.PLAIN) | {"range": _range}
    function = interpreter.InterpretedFunction(define(source.name, text_of(source), **names))
    function.rewrite()
    return function


def _argument(type_: str, value: float) -> Any:
    dtype = tl.pointer_type(tl.dtype(_ELEMENTS[type_[1:]])) if type_[0] == "*" else tl.dtype(_ELEMENTS[type_])
    return tl.tensor(interpreter.TensorHandle(np.array([value], _SCALARS.get(type_, np.uint64)), dtype), dtype)


def _cast(value: Any, target: Any) -> Any:
    """The interpreter truncates to bfloat16 and mishandles its subnormals. Hardware rounds to nearest even."""
    if value.dtype.scalar == tl.bfloat16:
        value = interpreter.TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
    if target.scalar == tl.bfloat16:
        return interpreter.TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return interpreter.InterpreterBuilder.cast_impl(interpreter.interpreter_builder, value, target)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """For older interpreters, which round the product."""
    name, real = ("fmaf", ctypes.c_float) if c.data.itemsize == 4 else ("fma", ctypes.c_double)
    fma = ctypes.CFUNCTYPE(real, real, real, real)((name, ctypes.CDLL("libm.so.6")))
    return interpreter.TensorHandle(np.frompyfunc(fma, 3, 1)(a.data, b.data, c.data).astype(c.data.dtype), c.dtype)


@contextmanager
def _as_hardware_computes() -> Iterator[None]:
    corrections: dict[str, Any] = {"cast_impl": _cast}
    if not hasattr(interpreter._interpreter, "fma_fp32"):
        corrections["create_fma"] = _fma
    vars(interpreter.interpreter_builder).update(corrections)
    extreme = interpreter.ReduceOps.min_max  # which passes over NaN, as `larger` does not
    interpreter.ReduceOps.min_max = lambda self, values, **_: extreme(self, values, np.max)
    try:
        yield
    finally:
        interpreter.ReduceOps.min_max = extreme
        for name in corrections:
            delattr(interpreter.interpreter_builder, name)


@contextmanager
def _language_restored() -> Iterator[None]:
    """An interpreter that leaves its patches in triton.language would break every later compilation."""
    patched = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    before = [] if hasattr(interpreter, "_LangPatchScope") else [(each, dict(vars(each))) for each in patched]
    try:
        yield
    finally:
        for owner, members in before:
            for name, value in list(vars(owner).items()):
                if name not in members:
                    delattr(owner, name)
                elif value is not members[name]:
                    setattr(owner, name, members[name])


def launcher(source: Source, aligned: Aligned, programs: int) -> Callable[..., None]:
    """As `compiler.launcher`, for addresses in the CPU's memory."""

    def launch(*values: Any, stream: int) -> None:
        # A broken promise would go unnoticed here, and fault on a GPU.
        if any(values[k] % multiple for k, multiple in multiples(source, aligned).items()):
            raise AssertionError(f"misaligned arguments {values} for {source.parameters}")
        arguments = [_argument(each.type, value) for each, value in zip(source.parameters, values, strict=True)]
        with LOCK, _language_restored(), _as_hardware_computes(), np.errstate(all="ignore"):
            _function(source)[(programs,)](*arguments)

    return launch
