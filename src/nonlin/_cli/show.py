"""Print an activation's expression, LLVM text or assembly."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

from nonlin._cli._naming import DTYPE_NAMES, NAME_HELP, add_settings, find
from nonlin._definition.formula import Formula
from nonlin._ir.text import listing
from nonlin._kernels.dtypes import BOOL, BY_NAME, NUMBER, DType
from nonlin._kernels.op import Op, parts, vjp

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_TRIPLES = {"avx2": _X86, "avx512": _X86, "neon": _ARM}
_GPUS = ("sm_80", "sm_90", "sm_100", "gfx942")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("--backward", action="store_true", help="the gradient of the data inputs")
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default="float32")
    parser.add_argument(
        "--format", choices=("expression", "stages", "lowered", "llvm", "triton", "assembly"),
        help="the stage to print (default: expression, or with --target assembly)",
    )  # fmt: skip
    parser.add_argument("--llvm", action="store_const", const="llvm", dest="format", help="--format llvm")
    parser.add_argument("--assembly", action="store_const", const="assembly", dest="format", help="--format assembly")
    parser.add_argument("--target", choices=(*_TRIPLES, *_GPUS), help="need not be present (default: this CPU)")
    add_settings(parser)


def _kernel(program: Any, reads: Sequence[Any], writes: Sequence[Any], stage: str, name: str | None) -> str:
    from nonlin._backends.cpu import jit
    from nonlin._backends.cpu.kernel import kernel_text
    from nonlin._backends.cpu.target import target_for

    try:
        target = jit.host() if name is None else target_for(name, _TRIPLES[name])
    except jit.UnsupportedHostError as error:
        raise ValueError(f"{error}; name another with --target") from error
    text = kernel_text(program, reads, writes, target)
    return text if stage == "llvm" else jit.assembly(text, target)


def _for_cpu(op: Op, dtype: DType, numbers: Sequence[int], stage: str, name: str | None) -> str:
    """The kernel for contiguous arrays, with Python numbers at the positions `numbers`."""
    from nonlin._backends.cpu.ports import Port
    from nonlin._cli._stages import result_names
    from nonlin._kernels.program import program_for

    types = tuple(op.own_type(index) or dtype for index in range(len(op.outputs)))
    program = program_for(op, dtype, types)
    if stage == "lowered":
        return listing(dict(zip(result_names(op), program.general, strict=True)))
    ports = {
        k: Port(NUMBER, uniform=True) if k in numbers else Port(BOOL if k in op.booleans else dtype) for k in op.used
    }
    reads = [ports[k] for k in sorted(ports) for _ in op.pieces(k)]
    writes = [Port(each) for each, y in zip(types, op.outputs, strict=True) for _ in parts(y)]
    return _kernel(program, reads, writes, stage, name)


def _for_gpu(op: Op, dtype: DType, numbers: Sequence[int], stage: str, target: str) -> str:
    from nonlin._backends.gpu.listing import assembly, typical_launch

    return typical_launch(op, dtype, numbers).source.text if stage == "triton" else assembly(op, dtype, target, numbers)


def _with_reductions(formula: Formula, args: argparse.Namespace, stage: str) -> str:
    from nonlin._checking.shapes import Shaped
    from nonlin._cli._stages import Stages, expression

    shaped = Shaped(formula, dict(args.settings))
    if stage == "expression" and not args.backward:
        return expression(shaped.op)
    staged = Stages(shaped, BY_NAME[args.dtype], backward=args.backward)
    if stage == "expression":
        return f"{staged.legend}\n{expression(staged.op)}"
    if stage == "triton" or (stage == "assembly" and args.target in _GPUS):
        return "\n".join([staged.legend, *staged.launches(None if stage == "triton" else args.target)])
    return "\n".join([staged.legend, *staged.texts(stage, partial(_kernel, stage=stage, name=args.target))])


def _element_wise(formula: Formula, args: argparse.Namespace, stage: str) -> str:
    from nonlin._checking.shapes import traced
    from nonlin._cli._stages import expression

    dtype, (variant, _) = BY_NAME[args.dtype], traced(formula, dict(args.settings))
    op = vjp(variant.op, variant.data, variant.op.reals) if args.backward else variant.op
    numbers = variant.op.parameters[: len(variant.op.parameters) - len(variant.draws)]
    if stage in ("expression", "stages"):
        return expression(op)
    if stage == "triton" or (stage == "assembly" and args.target in _GPUS):
        return _for_gpu(op, dtype, numbers, stage, args.target)
    return _for_cpu(op, dtype, numbers, stage, args.target)


def run(args: argparse.Namespace) -> None:
    from nonlin._checking.shapes import needs_shapes

    formula, stage = find(args.name)._formula, args.format or ("assembly" if args.target else "expression")
    if stage == "llvm" and args.target in _GPUS:
        raise ValueError(f"--format llvm is for CPUs; {args.target} has triton and assembly")
    shown = _with_reductions if needs_shapes(formula, dict(args.settings)) else _element_wise
    print(shown(formula, args, stage).rstrip())
