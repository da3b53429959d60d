"""What `nonlin show` prints: an op's expression, and a reduction's stages for contiguous arguments that suit it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from nonlin._backends.cpu.ports import Port
from nonlin._backends.gpu.listing import machine_code
from nonlin._backends.gpu.plan import plan_for
from nonlin._checking.shapes import Shaped
from nonlin._ir.expr import Expr, node, variable
from nonlin._ir.reductions import loop_count, loop_random
from nonlin._ir.text import SHOWN_MARKS, inline, listing, loop_names
from nonlin._ir.walk import substitute, transform, values_only
from nonlin._kernels.dtypes import BOOL, BY_NAME, FLOAT64, DType, compute_type
from nonlin._kernels.frames import View, shape_in
from nonlin._kernels.framing import SEED
from nonlin._kernels.layout import NUMBER, Operand, dense
from nonlin._kernels.op import Op, parts, vjp
from nonlin._kernels.placement import Placement
from nonlin._kernels.program import program_for
from nonlin._kernels.stages import Array, Stage


def result_names(op: Op) -> list[str]:
    """One for each result, or for each half of a packed one. Gradients come alone, and running statistics after a y."""
    plain = op.like.count(None)
    return [
        (f"{'new ' if plain else 'd'}{op.names[like]}" if like is not None else f"y[{index}]" if plain > 1 else "y")
        + (f"[half {k + 1}]" if output.op == "join" else "")
        for index, (output, like) in enumerate(zip(op.outputs, op.like, strict=True))
        for k in range(len(parts(output)))
    ]


def expression(op: Op) -> str:
    """Of the marks, only those that change a shape are shown."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        return node(SHOWN_MARKS.get(expr.op, expr.op), tuple(args), expr.attr)

    values = values_only(transform([part for output in op.outputs for part in parts(output)], visit))
    return listing(dict(zip(result_names(op), values, strict=True)))


def _written(stage: Stage, array: Array, dtype: DType) -> Port:
    if array.fold is None:
        return Port(dtype)
    is_uniform = max(stage.span) not in array.span
    is_rough = array.rough and is_uniform and dtype is not FLOAT64
    return Port(dtype, is_uniform, fold="largest" if array.fold == "loop_max" else "rough" if is_rough else "sum")


def _axes(view: View) -> str:
    return ", ".join(loop_names(axis) or "1" for axis in view)


class Stages:
    def __init__(self, shaped: Shaped, dtype: DType, *, backward: bool) -> None:
        op, variant = shaped.framed(seeded=True), shaped.variant
        self.op, self._dtype = vjp(op, variant.data, variant.op.reals) if backward else op, dtype
        self.names, self._shaped = result_names(self.op), shaped
        self._compute = compute_type(dtype, op.precision)
        assert self.op.frame is not None
        self._frame = self.op.frame
        self._temporaries: dict[Array, str] = {}

    @property
    def legend(self) -> str:
        pairs = zip(self.op.names, self._frame.inputs, strict=True)
        return "# the loops of each axis: " + ", ".join(f"{name}[{_axes(view)}]" for name, view in pairs if view)

    def operands(self) -> list[Operand]:
        op, shaped, views = self.op, self._shaped, self._frame.inputs
        shapes = [*shaped.shapes.values()]
        sizes = self._frame.sizes([*shaped.halved(), *[()] * (len(views) - len(shapes))])
        shapes += [shape_in(view, sizes) for view in views[len(shapes) :]]
        operands = [
            dense(BOOL if k in op.booleans else self._dtype, shape, range(len(shape))) if shape else NUMBER
            for k, shape in enumerate(shapes)
        ]
        return [Operand(BY_NAME["int64"]) if leaf is SEED else operands[k] for k, leaf in enumerate(op.inputs)]

    def _stages(self) -> Sequence[Stage]:
        return Placement(self.op, self.operands(), (), 0).stages()

    def _name(self, array: Array) -> str:
        match array.role:
            case "count":
                return inline(loop_count(array.key))
            case "draw":
                return inline(loop_random(self.op.inputs[array.key[0]], *array.key[1:]))
            case "input":
                return inline(self.op.pieces(array.key[0])[array.key[1]])
            case "result":
                index, half = map(int, array.key)
                return self.names[sum(len(parts(each)) for each in self.op.outputs[:index]) + half]
        return self._temporaries.setdefault(array, f"s{len(self._temporaries)}")

    def _listing(self, stage: Stage, values: Sequence[Expr]) -> str:
        names = {leaf: variable(self._name(array)) for leaf, array in zip(stage.op.inputs, stage.reads, strict=True)}
        results = {}
        for array, value in zip(stage.writes, substitute(values, names), strict=True):
            loops = tuple(sorted(stage.span - array.span))
            results[self._name(array)] = node(array.fold, (value,), loops) if array.fold else value
        return listing(results)

    def _port(self, array: Array, stage: Stage) -> Port:
        """For a run along the stage's last loop."""
        own = self.operands()[array.key[0]].dtype if array.role == "input" else array.dtype or NUMBER.dtype
        return Port(own, uniform=max(stage.span, default=-1) not in array.span)

    def texts(self, form: str, kernel: Callable[[Any, Sequence[Port], Sequence[Port]], str]) -> Iterator[str]:
        """Each stage as "stages", "lowered" or what `kernel` makes of it."""
        for number, stage in enumerate(self._stages(), 1):
            compute = FLOAT64 if stage.is_small else self._compute
            extent = f"for each {loop_names(sorted(stage.span))}" if stage.span else "once"
            yield f"\n# stage {number}, in {compute.name}, {extent}"
            if form == "stages":
                yield self._listing(stage, stage.op.outputs)
                continue
            types = tuple(self._dtype if each.role == "result" else compute for each in stage.writes)
            program = program_for(stage.op, self._dtype, types)
            reads = [self._port(each, stage) for each in stage.reads]
            writes = [*map(partial(_written, stage), stage.writes, types)]
            yield self._listing(stage, program.general) if form == "lowered" else kernel(program, reads, writes)

    def launches(self, target: str | None) -> Iterator[str]:
        """Each kernel for a GPU: in Triton, or compiled for a `target`."""
        for number, launch in enumerate(plan_for(self.op, self.operands()).launches, 1):
            yield f"\n# launch {number}"
            yield launch.source.text if target is None else machine_code(launch, target)
