"""Print an activation's expression, LLVM text or assembly."""

import argparse
from collections.abc import Sequence

from nonlin._cli._naming import DTYPE_NAMES, NAME_HELP, add_settings, find
from nonlin._ir.expr import Expr
from nonlin._ir.text import listing
from nonlin._ir.walk import values_only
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
        "--format", choices=("expression", "lowered", "llvm", "triton", "assembly"),
        help="the stage to print (default: expression, or with --target assembly)",
    )  # fmt: skip
    parser.add_argument("--llvm", action="store_const", const="llvm", dest="format", help="--format llvm")
    parser.add_argument("--assembly", action="store_const", const="assembly", dest="format", help="--format assembly")
    parser.add_argument("--target", choices=(*_TRIPLES, *_GPUS), help="need not be present (default: this CPU)")
    add_settings(parser)


def _named(op: Op, values: Sequence[Expr]) -> dict[str, Expr]:
    names = [
        (f"d{op.names[like]}" if like is not None else f"y[{index}]" if len(op.outputs) > 1 else "y")
        + (f"[half {k + 1}]" if output.op == "join" else "")
        for index, (output, like) in enumerate(zip(op.outputs, op.like, strict=True))
        for k in range(len(parts(output)))
    ]
    return dict(zip(names, values, strict=True))


def _for_cpu(op: Op, dtype: DType, numbers: Sequence[int], stage: str, name: str | None) -> str:
    """The kernel for contiguous arrays, with Python numbers at the positions `numbers`."""
    from nonlin._backends.cpu import jit
    from nonlin._backends.cpu.kernel import Port, kernel_text
    from nonlin._backends.cpu.target import target_for
    from nonlin._kernels.program import program_for

    types = tuple(op.own_type(index) or dtype for index in range(len(op.outputs)))
    program = program_for(op, dtype, types)
    if stage == "lowered":
        return listing(_named(op, program.general))
    try:
        target = jit.host() if name is None else target_for(name, _TRIPLES[name])
    except jit.UnsupportedHostError as error:
        raise ValueError(f"{error}; name another with --target") from error
    ports = {
        k: Port(NUMBER, uniform=True) if k in numbers else Port(BOOL if k in op.booleans else dtype) for k in op.used
    }
    reads = [ports[k] for k in sorted(ports) for _ in op.pieces(k)]
    text = kernel_text(
        program, reads, [Port(each) for each, y in zip(types, op.outputs, strict=True) for _ in parts(y)], target
    )
    return text if stage == "llvm" else jit.assembly(text, target)


def _for_gpu(op: Op, dtype: DType, numbers: Sequence[int], stage: str, target: str) -> str:
    from nonlin._backends.gpu.listing import assembly, typical_launch

    return typical_launch(op, dtype, numbers).source.text if stage == "triton" else assembly(op, dtype, target, numbers)


def run(args: argparse.Namespace) -> None:
    formula, dtype = find(args.name)._formula, BY_NAME[args.dtype]
    values = formula.bind((), {**formula.examples, **dict(args.settings)})
    variant = formula.variant(formula.usual_selectors(dict(args.settings)), values=values)
    op = vjp(variant.op, variant.data, variant.op.reals) if args.backward else variant.op
    numbers = variant.op.parameters[: len(variant.op.parameters) - len(variant.draws)]
    stage = args.format or ("assembly" if args.target else "expression")
    if stage == "llvm" and args.target in _GPUS:
        raise ValueError(f"--format llvm is for CPUs; {args.target} has triton and assembly")
    if stage == "expression":
        text = listing(_named(op, values_only([part for output in op.outputs for part in parts(output)])))
    elif stage == "triton" or (stage == "assembly" and args.target in _GPUS):
        text = _for_gpu(op, dtype, numbers, stage, args.target)
    else:
        text = _for_cpu(op, dtype, numbers, stage, args.target)
    print(text.rstrip())
