"""A long run of operations as several functions, since LLVM's time grows with the square of a function's length.

Values pass from one part to a later one through slots on the kernel's stack.
"""

from collections.abc import Mapping, Sequence
from itertools import count

from nonlin._backends.cpu.vectors import Vectors
from nonlin._backends.cpu.writer import Value
from nonlin._ir.expr import Expr
from nonlin._ir.walk import INPUTS

PART = 1000  # operations


def in_parts(
    v: Vectors, order: Sequence[Expr], given: Mapping[Expr, Value], roots: Sequence[Expr]
) -> dict[Expr, Value]:
    """The values of `roots`, by the operations `order`. Every input and constant is among the `given`."""
    f, size = v.f, v.lanes * v.compute.size
    parts = [order[start : start + PART] for start in range(0, len(order), PART)]
    wanted = [expr for expr in dict.fromkeys(roots) if expr not in given]
    last_reader = {arg: k for k, part in enumerate(parts) for expr in part for arg in expr.args}
    last_reader |= dict.fromkeys(wanted, len(parts))
    numbers, free = count(), list[int]()
    inputs = {expr: value for expr, value in given.items() if expr in last_reader and not _is_constant(expr)}
    slots = {expr: (value.type, next(numbers) * size) for expr, value in inputs.items()}

    functions = []
    for k, part in enumerate(parts):
        functions.append(g := f.module.function(f"{f.label()}_part", 1))
        own, values = Vectors(g, v.lanes, v.compute, v.result), dict[Expr, Value]()
        for expr in part:
            for arg in expr.args:
                if arg in values:
                    continue
                if arg not in slots:
                    values[arg] = own.operation(arg, [])
                    continue
                type_, offset = slots[arg]
                values[arg] = g.load(type_, g.args[0] + offset)
                if last_reader[arg] == k:
                    free.append(offset)
            values[expr] = own.operation(expr, [values[arg] for arg in expr.args])
            if last_reader[expr] > k:
                slots[expr] = values[expr].type, free.pop() if free else next(numbers) * size
                g.store(values[expr], g.args[0] + slots[expr][1])

    frame = f.buffer(next(numbers) * size)
    for expr, value in inputs.items():
        f.store(value, frame + slots[expr][1])
    for function in functions:
        f.call(f.address_of(function), frame)
    return {expr: f.load(slots[expr][0], frame + slots[expr][1]) for expr in wanted}


def _is_constant(expr: Expr) -> bool:
    return not expr.args and expr.op not in INPUTS
