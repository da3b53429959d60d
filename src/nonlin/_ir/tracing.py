"""What a formula declares on the side while it is being traced."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from nonlin._ir.derivative import differentiated_arguments
from nonlin._ir.expr import TRACE, Expr, FormulaError, entry
from nonlin._ir.foreign import operations
from nonlin._ir.reductions import SHAPE_AWARE, broadcast, knows_shapes
from nonlin._ir.walk import substitute, topological, variables

MAX_OPERATIONS = 1000
_MAX_STEPS = 50 * MAX_OPERATIONS  # constants, repeats and declared slopes take steps but are no operations


class Requirement(NamedTuple):
    """A condition on a call's parameters, and what to say when it fails."""

    condition: Expr
    message: str


def too_large() -> FormulaError:
    return FormulaError(
        f"a formula has at most {MAX_OPERATIONS:,} operations, those of the activations that it calls included: "
        "split it into several activations"
    )


class _Entries(Sequence[Expr]):
    """Not a tuple, whose + and * would not mean what an array's do."""

    def __init__(self, entries: Sequence[Expr]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Entries(self._entries[index])
        if not -len(self) <= index < len(self):
            raise MissingEntry(f"entry {index} is asked of a vector that has {len(self)} along its first axis")
        return self._entries[index]


class MissingEntry(IndexError, ValueError):
    """A coefficient vector is shorter than its formula needs."""


class Trace:
    """One run of a formula's function. `length` gives that of an argument's first axis, or None for a stranger.

    Where shapes matter, ones_like(x) is not just 1. But marks would stand in the way of an element-wise formula's
    simplifications, so only a second run `keeps_shapes`, after one that had reductions and `has_lost_shapes`.
    """

    def __init__(self, length: Callable[[Expr], int | None] = lambda _: None, *, keeps_shapes: bool = False) -> None:
        self._length, self._outer = length, TRACE.get()
        self._keeps_shapes, self.has_lost_shapes = keeps_shapes, False
        self.without_slope: dict[Expr, str] = {}  # values that must not be differentiated, with the reason
        self.vectors: dict[Expr, list[Expr]] = {}  # the arguments that were indexed, with their entries
        self.requirements: list[Requirement] = []
        self.updates: dict[Expr, Expr] = {}  # arguments, and what the call is to write into them
        self.translated: set[Expr] = set()  # what calls of PyTorch and NumPy have returned
        self.number: Callable[[Any], float | None] = lambda _: None
        self.check: Callable[[], None] = lambda: None  # raises where nothing may be computed
        self.first: Expr | None = None  # the first argument
        self._steps = 0

    def step(self) -> None:
        """Stop a formula that is far past the size limit without waiting for its end."""
        self.check()
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise too_large()

    def has_shape_of_first(self, value: Expr) -> bool:
        """Whether that is sure."""
        order = topological([value])
        return {e for e in order if e.op == "var"} == {self.first} and not any(e.op in SHAPE_AWARE for e in order)

    def covering(self, result: Expr, operands: Sequence[Any]) -> Expr:
        wanted = {each: None for each in operands if isinstance(each, Expr) and each.op not in ("const", "truth")}
        read = set(topological([result], lambda expr: () if expr in wanted else expr.args))
        lost = [each for each in wanted if each not in read]
        self.has_lost_shapes |= bool(lost)
        return broadcast(result, *lost) if lost and self._keeps_shapes else result

    def entries(self, vector: Expr) -> Sequence[Expr]:
        if knows_shapes([vector]):
            raise FormulaError("only an argument can be indexed, and not what a reduction or a new axis has made of it")
        leaves = variables([vector])
        if len(leaves) == 1 and leaves[0] not in self.vectors and (length := self._length(leaves[0])) is not None:
            self.vectors[leaves[0]] = [entry(leaves[0], index) for index in range(length)]
        if len(leaves) == 1 and leaves[0] in self.vectors:
            return _Entries([substitute([vector], {leaves[0]: each})[0] for each in self.vectors[leaves[0]]])
        if self._outer is None:
            raise FormulaError("only an argument can be indexed, and only once: write c[0] * x, not (c * x)[0]")
        return self._outer.entries(vector)

    def finish(self, roots: Sequence[Expr]) -> list[Expr]:
        """The formula's results, with what was written in PyTorch's or NumPy's calls in its stable form."""
        for expr in topological(roots, differentiated_arguments) if self.without_slope else ():
            if expr in self.without_slope:
                raise FormulaError(self.without_slope[expr])
        return list(operations("stable").stabilized(roots, self.translated) if self.translated else roots)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = TRACE.set(trace)
    try:
        has_torch = sys.modules.get("torch") and "torch.compiler" in sys.modules  # 2.1 or later, which has the hooks
        with operations("autograd").watching(trace) if has_torch else nullcontext():
            yield
    finally:
        TRACE.reset(token)


def current(what: str) -> Trace:
    """The innermost trace, which `what` needs."""
    if not isinstance(trace := TRACE.get(), Trace):
        raise FormulaError(f"{what} belongs inside a formula under @nonlin.activation")
    return trace


def update(target: Expr, value: Expr) -> None:
    """Have the call write `value` into an argument, as batch_norm does with its running statistics."""
    updates = current("an update of running statistics").updates
    if target.op != "var" or target in updates:
        raise FormulaError("a running statistic must be an argument of the formula, which one call alone updates")
    updates[target] = value


def require(condition: Expr, message: str) -> None:
    current("m.require").requirements.append(Requirement(condition, message))
