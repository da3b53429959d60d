"""Steps' functions that start and finish float64 accumulators."""

from nonlin._backends.cpu import moves
from nonlin._backends.cpu.runtime import ARITY
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import WORD, Module, Value, vector


def _fill(module: Module) -> None:
    """Its geometry is the word to fill them with."""
    f = module.function("fill", ARITY)
    slots, start, stop, geometry, *_ = f.args
    first, word, index = slots[0], Value("i64", str(geometry[0])), f.variable(start)
    for lanes in (4, 1):
        with f.steps(index, stop, lanes):
            f.store(f.splat(word, lanes), first + index * WORD)


def _fold_rows(module: Module, *, largest: bool) -> None:
    """Folds the later rows of a dense matrix into its first, in order. Its elements are the columns, and its geometry
    is the matrix's shape."""
    f = module.function("largest_of_rows" if largest else "add_rows", ARITY)
    slots, start, stop, shape, *_ = f.args
    first, rows, columns = slots[0], shape[0], shape[1]
    with f.steps(row := f.variable(1), rows):
        terms, column = first + row * columns * WORD, f.variable(start)
        for lanes in (8, 1):
            with f.steps(column, stop, lanes):
                moves.fold_into(
                    f, first + column * WORD, f.load(vector(lanes, "double"), terms + column * WORD), largest
                )


def accumulators_text(target: Target) -> str:
    module = Module(target)
    _fill(module)
    _fold_rows(module, largest=False)
    _fold_rows(module, largest=True)
    return module.text()
