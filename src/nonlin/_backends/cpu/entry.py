"""The way from Python into the runtime: a built-in function, which costs a tenth of a call through ctypes.

`enter(plan, threads, team, *values)` takes each input's address or value, then each result's address.
A plan is words: how many values, bytes of accumulators, bytes for each thread, whether to release the GIL, the first
step, and then for each value 1 if it is a number. The runtime gets three more values: the accumulators, 0,
and the threads' memory.

The function's `self` is an offset. Unless that is 0, an array stands for the address that it holds at that offset.
Only functions of CPython's stable interface are called, by address, and no reference is kept.
"""

from collections.abc import Callable

from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import CACHE_LINE, WORD, Function, Module, Word

VALUES, ACCUMULATORS, PRIVATE, LENGTHY, FIRST_STEP, NUMBERS = range(6)  # the words of a plan
ACCUMULATORS_AFTER, ZERO_AFTER, PRIVATE_AFTER = range(3)  # the values after the caller's
_LEADING = 3  # arguments before the values


def entry_text(launch: int, python: Callable[[str], int], target: Target) -> str:
    """`launch` is the runtime's function. `python` gives the address of one of the interpreter's."""
    f = Module(target).function("enter", 3, returns=True)
    self, args, count = f.args

    def call(name: str, *arguments: Word | int, type_: str = "i64") -> Word:
        return f.result_of(f.constant(python(name)), *arguments, type_=type_)

    offset, plan, threads, team = (call("PyLong_AsVoidPtr", each) for each in (self, args[0], args[1], args[2]))
    with f.when(count.differs(plan[VALUES] + _LEADING)):
        call("PyErr_BadArgument")
        f.give(0)
    values = f.words(plan[VALUES] + PRIVATE_AFTER + 1)
    with f.steps(k := f.variable(0), plan[VALUES]):
        values[k] = _converted(f, call, args[k + _LEADING], plan[k + NUMBERS], offset)
    with f.when(call("PyErr_Occurred").differs(0)):
        f.give(0)

    memory, state, size = f.variable(0), f.variable(0), plan[ACCUMULATORS] + plan[PRIVATE] * threads
    with f.when(size.differs(0)):
        memory.set(call("PyMem_Malloc", size + CACHE_LINE))
        with f.when(memory.equals(0)):
            f.give(call("PyErr_NoMemory"))
    added, accumulators = values + plan[VALUES] * WORD, (memory + CACHE_LINE - 1) & -CACHE_LINE
    added[ACCUMULATORS_AFTER], added[ZERO_AFTER], added[PRIVATE_AFTER] = (
        accumulators,
        0,
        accumulators + plan[ACCUMULATORS],
    )
    with f.when(plan[LENGTHY].differs(0)):
        state.set(call("PyEval_SaveThread"))
    f.call(f.constant(launch), plan[FIRST_STEP], threads, team, values)
    with f.when(state.differs(0)):
        call("PyEval_RestoreThread", state)
    with f.when(memory.differs(0)):
        call("PyMem_Free", memory)
    call("Py_IncRef", id(None))
    f.give(id(None))
    return f.module.text()


def _converted(f: Function, call: Callable[..., Word], value: Word, is_number: Word, offset: Word) -> Word:
    word = f.variable(0)
    with f.block() as done:
        with f.when(is_number.differs(0)):
            word.set(call("PyFloat_AsDouble", value, type_="double"))
            f.jump(done)
        with f.when(offset.differs(0)):
            word.set((value + offset)[0])
            f.jump(done)
        word.set(call("PyLong_AsVoidPtr", value))
    return word
