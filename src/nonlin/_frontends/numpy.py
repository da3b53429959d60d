"""NumPy arrays."""

import ctypes
import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nonlin._backends import portable
from nonlin._backends.cpu.availability import can_compile
from nonlin._backends.cpu.native import launcher
from nonlin._backends.cpu.plan import Plan, Team
from nonlin._backends.cpu.threads import POOL
from nonlin._frontends import numpy_subclasses, requirements
from nonlin._frontends.base import Frontend, Function, Site, keeps_integers
from nonlin._frontends.numpy_library import NUMPY, element_type, numpy_dtype
from nonlin._frontends.plans import remember_in
from nonlin._frontends.shortcuts import Arrays, Lines, add_launch, add_results, answer, listed, subjects
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.integers import EXACT, needs_an_array
from nonlin._kernels.layout import NUMBER, Operand, axis_order, check_boolean, check_out, results_of
from nonlin._kernels.op import Op

# An array's data pointer follows the object header in NumPy's stable ABI. `array.ctypes.data` takes ten times as long.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def _addresses(values: Sequence[Any]) -> list[Any]:
    """Python numbers stand for themselves."""
    return [_word_at(id(each) + _DATA_OFFSET).value if type(each) is np.ndarray else each for each in values]


def _key(values: Sequence[Any]) -> tuple[Any, ...]:
    """No plan is ever stored for a subclass."""
    key: list[Any] = []
    for each in values:
        key += (each.dtype, each.shape, each.strides) if type(each) is np.ndarray else (type(each),)
    return tuple(key)


def _operand(value: Any, label: str) -> Operand:
    if not isinstance(value, np.ndarray):
        return NUMBER
    return Operand(element_type(value.dtype, label), value.shape, value.strides)


@lru_cache(maxsize=64)  # a plan and its shortcut share one
def _allocator(result: Operand) -> Callable[[], Any]:
    """NumPy itself asks for huge pages for large arrays."""
    dtype, order = numpy_dtype(result.dtype), axis_order(result.shape, result.strides)
    if order == sorted(order):
        return partial(np.empty, result.shape, dtype)
    if order == sorted(order, reverse=True):
        return partial(np.empty, result.shape, dtype, "F")
    shape, back = [result.shape[axis] for axis in order], np.argsort(order).tolist()
    return lambda: np.empty(shape, dtype).transpose(back)


def _check_writable(op: Op, out: Sequence[Any]) -> None:
    for array in out:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{op.name}: out must be a NumPy array, as the input is, got {type(array).__name__}")
        if not array.flags.writeable:
            raise ValueError(f"{op.name}: out must be writable, got a read-only array")


def _layouts(op: Op, args: Sequence[Any], out: Sequence[Any]) -> tuple[list[Operand], list[Operand]]:
    operands = [_operand(arg, f"{op.name}: {name}") for name, arg in zip(op.names, args, strict=True)]
    for position, operand in enumerate(operands):
        check_boolean(op, position, operand.dtype)
    return operands, [_operand(array, f"{op.name}: out") for array in out]


def _is_wide(x: Any) -> bool:
    """Whether it is computed with in float64."""
    return bool(x.itemsize == 8 or x.dtype.kind in "iub")


def _is_swapped(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.isnative


def _stranger_in(value: Any) -> type | None:
    """The type of something in a nested list that NumPy would convert at a loss, as of a gradient or a mask."""
    if not isinstance(value, list | tuple):
        plain = isinstance(value, numbers.Real | np.generic) or type(value) in (np.ndarray, np.memmap)
        return None if plain else type(value)
    if {float, int}.issuperset(map(type, value)):
        return None
    return next(filter(None, map(_stranger_in, value)), None)


def as_array(value: Any, label: str) -> Any:
    """A list or a Python number as a float64 array, and a NumPy scalar as an array of its own dtype."""
    if stranger := _stranger_in(value):
        raise TypeError(
            f"{label} must be an array or a list of real numbers, got a list that holds {stranger.__name__}"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{label} must be a list with a regular shape: {error}") from None
    if array.dtype.kind != "O":  # which holds integers beyond 64 bits, and fractions
        element_type(array.dtype, label)
    return array if isinstance(value, np.generic) else array.astype(np.float64, copy=False)


class NumPyFrontend(Frontend):
    name = "NumPy arrays"
    has_frames = True

    def __init__(self, team: Team) -> None:
        self._team = team

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        return as_array(value, label)

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        if op.integers and any(map(needs_an_array, args)) and keeps_integers(op, args[0]):
            args = [np.array(arg, "i8" if arg < 2**63 else "u8") if needs_an_array(arg) else arg for arg in args]
        given = args
        if out:
            _check_writable(op, out)
            given = (*args, *out)
        found: Any = op.plans.get(key := _key(given))
        if found is None:
            if any(map(numpy_subclasses.is_subclassed, given)):
                return numpy_subclasses.apply(self, op, args, out)
            operands, targets = _layouts(op, args, out)
            if any(map(_is_swapped, given)) or not can_compile():
                return self._apply_indirectly(op, args, out)
            plan = Plan(op, operands, targets)
            found = remember_in(op.plans, key, (plan, *map(_allocator, plan.results)))
        plan, *allocators = found
        if op.requirements:
            requirements.check(op, args, _is_wide(args[0]), NUMPY)
        results = out or [allocate() for allocate in allocators]
        values = _addresses((*args, *results))
        if out:
            plan.aliasing.check(values)
        plan.run(values, self._team)
        return results

    def prepare(self, site: Site) -> Function:
        """The key has the arrays' layouts, and the numbers on which the call's validity depends."""
        long_way, arrays, deciding = super().prepare(site), site.arrays, subjects(site)
        if any(site.kinds[position] is not np.ndarray or position in deciding for position in (*arrays, *site.out)):
            return long_way
        known: dict[Any, Function] = {}

        def learn(key: Any, *values: Any) -> Any:
            result = long_way(*values)
            found = site.op.plans.get(
                _key([*self.arguments(site, values), *(values[position] for position in site.out)])
            )
            if found is not None and not found[0].slabs and not any(map(needs_an_array, (*values, *site.constants))):
                remember_in(known, key, self._run(site, found[0], values))
            return result

        lines, given = Lines(site.names), listed(site.names)
        key = listed(f"v{k}.dtype, v{k}.shape, v{k}.strides" for k in arrays) + listed(f"v{k}" for k in deciding)
        writable = listed(f"v{k}.flags.writeable" for k in site.out)
        lines.add(f"run = {lines.name(known)}.get(key := ({key}{writable}))")
        return lines.returning(f"run({given}) if run else {lines.name(learn)}(key, {given})")

    def _run(self, site: Site, plan: Plan, values: Sequence[Any]) -> Function:
        lines = Lines(site.names)
        unseen = [position for position in site.ints if position not in subjects(site)]  # by the key
        if unseen and keeps_integers(site.op, self.arguments(site, values)[0]):
            small = " and ".join(f"-{EXACT} <= v{position} <= {EXACT}" for position in unseen)
            lines.add(f"if not ({small}): return {lines.name(super().prepare(site))}({listed(site.names)})")
        words, results = add_results(lines, Arrays(_allocator, "v{}", "r{}", _addresses), site, plan, values)
        add_launch(lines, launcher(_DATA_OFFSET), self._team, plan, words)
        return lines.returning(answer(site, results))

    def _apply_indirectly(self, op: Op, args: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        """For what kernels cannot read: the other byte order, or any array on a host that cannot run them."""
        operands, targets = _layouts(op, args, out)
        layouts = results_of(op, operands)
        check_out(op, targets, layouts)
        Aliasing(op, operands + targets).check(_addresses((*args, *out)))
        native = [arg.astype(arg.dtype.newbyteorder("=")) if _is_swapped(arg) else arg for arg in args]
        if can_compile():
            reusable = _is_swapped(args[0]) and layouts == [_operand(native[0], op.name)]
            results = self.apply(op, native, native[:1] if reusable else ())
        else:
            requirements.check(op, native, _is_wide(args[0]), NUMPY)
            with np.errstate(all="ignore"):
                values = portable.evaluate(op, native, NUMPY)
            results = [_allocator(layout)() for layout in layouts]
            for result, value in zip(results, values, strict=True):
                result[...] = value
        for array, result in zip(out, results, strict=False):
            array[...] = result
        return out or results

    def can_seed(self, op: Op, args: Sequence[Any]) -> bool:
        return not keeps_integers(op, args[0]) and not any(map(numpy_subclasses.is_subclassed, args))

    def seed(self, args: Sequence[Any]) -> Any:
        return np.random.randint(0, 2**63 - 1, (), np.int64)

    def axis_order(self, array: Any) -> Sequence[int]:
        return axis_order(array.shape, array.strides)

    def layout(self, array: Any) -> Any:
        return array.shape, array.strides

    def before_update(self, array: Any, label: str) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype.kind in "iub" or not array.flags.writeable:
            raise TypeError(f"{label} is updated in place, so it must be a writable array of floats")
        return array.copy()

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        return np.random.uniform(low, high, x.shape)


FRONTEND = NumPyFrontend(POOL)
