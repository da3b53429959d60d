"""A kernel's machine code, compiled ahead of time for a GPU that need not be present."""

import importlib
import re
from collections.abc import Sequence
from math import prod
from typing import Any

from nonlin._backends.gpu.launch import Launch
from nonlin._backends.gpu.plan import Plan
from nonlin._extras import optional
from nonlin._kernels.dtypes import BOOL, MASK, DType
from nonlin._kernels.layout import NUMBER, Operand, dense
from nonlin._kernels.op import Op

TARGETS = {f"sm_{each}": ("cuda", each, 32) for each in (80, 90, 100)} | {"gfx942": ("hip", "gfx942", 64)}

_SIDE = 4096
# Debug sections, line marks and their labels. They refer to generated source, and are most of the text.
_DEBUG = re.compile(
    r"^\s*\.section\s+\.debug_.*\n(?:(?!\s*\.(?:section|text|amdgpu_metadata)\b).*\n)*"
    r"|^[ \t]*(?:\.loc\s|\.file\s|\.cfi_|\$L__tmp|\.Ltmp|// (?:begin|end) inline asm).*\n",
    re.MULTILINE,
)


def compile_for(launch: Launch, target: str, misaligned: Sequence[int] = ()) -> Any:
    """Triton's compiled kernel. `misaligned` has the positions of the operands that are not on 16 bytes."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    optional("triton", "triton", "a GPU listing")
    gpu = importlib.import_module("triton.backends.compiler").GPUTarget(*TARGETS[target])
    compiler = importlib.import_module("nonlin._backends.gpu.compiler")
    return compiler.build(launch.source, launch.aligned(misaligned), gpu)


def typical_launch(op: Op, dtype: DType, numbers: Sequence[int] | None = None) -> Launch:
    """The launch for large contiguous matrices. The inputs `numbers`, by default the parameters, are Python numbers."""
    numbers = op.parameters if numbers is None else numbers
    rank = max([2, *(axis + 1 if axis >= 0 else -axis for axis in op.axes if axis is not None)])
    whole = (*[2] * (rank - 2), _SIDE, _SIDE)

    def operand(position: int, axis: int | None) -> Operand:
        if position in numbers:
            return NUMBER
        if op.inputs[position].is_condition:
            return Operand(MASK, (prod(whole) // 8,), (1,))
        shape = tuple(2 * size if axis is not None and k == axis % rank else size for k, size in enumerate(whole))
        return dense(BOOL if position in op.booleans else dtype, shape, range(rank))

    return Plan(op, [operand(*each) for each in enumerate(op.axes)]).launches[-1]


def assembly(op: Op, dtype: DType, target: str, numbers: Sequence[int] | None = None) -> str:
    """The PTX or AMDGCN of `typical_launch`. A gradient op has no parameters, so pass its activation's as `numbers`."""
    return machine_code(typical_launch(op, dtype, numbers), target)


def machine_code(launch: Launch, target: str) -> str:
    code = compile_for(launch, target).asm
    return _DEBUG.sub("", code["ptx" if "ptx" in code else "amdgcn"])
