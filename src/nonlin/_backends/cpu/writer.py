"""A small writer of LLVM text, so that native loops read like the Python that generates them.

Addresses are plain i64 values. No access promises alignment or the absence of aliasing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeAlias

from nonlin._backends.cpu.target import Target

CACHE_LINE = 64  # bytes
WORD = 8  # bytes in an address, a count or a stride

Integer: TypeAlias = "Word | int"


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].partition(" ")[0])


def vector(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>"


def mangled(type_: str) -> str:
    """How a type is spelled in the name of an intrinsic."""
    lanes, _, element = type_.strip("<>").rpartition(" x ")
    return (f"v{lanes}" if lanes else "") + {"half": "f16", "float": "f32", "double": "f64"}.get(element, element)


class Word:
    """An i64 with Python's operators. Comparisons are signed and give an i1."""

    def __init__(self, function: Function, name: str) -> None:
        self.function, self._name = function, name

    def __str__(self) -> str:
        return self._name

    def _with(self, instruction: str, other: Integer) -> Word:
        return self.function.word(f"{instruction} i64 {self}, {other}")

    def _compare(self, predicate: str, other: Integer) -> Value:
        return self.function.emit("i1", f"icmp {predicate} i64 {self}, {other}")

    def __add__(self, other: Integer) -> Word:
        return self._with("add", other)

    def __sub__(self, other: Integer) -> Word:
        return self._with("sub", other)

    def __mul__(self, other: Integer) -> Word:
        return self._with("mul", other)

    def __floordiv__(self, other: Integer) -> Word:
        return self._with("udiv", other)

    def __mod__(self, other: Integer) -> Word:
        return self._with("urem", other)

    def __and__(self, other: Integer) -> Word:
        return self._with("and", other)

    def __lt__(self, other: Integer) -> Value:
        return self._compare("slt", other)

    def __le__(self, other: Integer) -> Value:
        return self._compare("sle", other)

    def __gt__(self, other: Integer) -> Value:
        return self._compare("sgt", other)

    def __ge__(self, other: Integer) -> Value:
        return self._compare("sge", other)

    def equals(self, other: Integer) -> Value:
        return self._compare("eq", other)

    def differs(self, other: Integer) -> Value:
        return self._compare("ne", other)

    def at_most(self, other: Integer) -> Word:
        return self.function.word(f"select {self < other}, i64 {self}, i64 {other}")

    def __getitem__(self, index: Integer) -> Word:
        """The word at this index of the array at this address."""
        return Word(self.function, self.function.load("i64", self + index * WORD).name)

    def __setitem__(self, index: Integer, value: Integer) -> None:
        self.function.store(Value("i64", str(value)), self + index * WORD)


class Cell:
    """A local variable of any type."""

    def __init__(self, function: Function, initial: Value) -> None:
        self.function, self._type = function, initial.type
        self._pointer = function.allocate(initial.type)
        self.put(initial)

    def get(self) -> Value:
        return self.function.emit(self._type, f"load {self._type}, {self._pointer}")

    def put(self, value: Value) -> None:
        self.function.do(f"store {value}, {self._pointer}")


class Variable(Word):
    """A local i64. Each use reads its value at that point."""

    def __init__(self, function: Function, initial: Integer) -> None:
        self.function, self._cell = function, Cell(function, Value("i64", str(initial)))

    def __str__(self) -> str:
        return self._cell.get().name

    def set(self, value: Integer) -> None:
        self._cell.put(Value("i64", str(value)))

    def add(self, step: Integer) -> None:
        self.set(self + step)


class Function:
    """A function that takes words, and returns one or nothing."""

    def __init__(self, module: Module, name: str, arity: int, returns: bool) -> None:
        self.module, self.name, self._returns = module, name, returns
        self.args = [Word(self, f"%arg{k}") for k in range(arity)]
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, type_: str, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return Value(type_, name)

    def word(self, instruction: str) -> Word:
        return Word(self, self.emit("i64", instruction).name)

    def constant(self, value: int) -> Word:
        return Word(self, str(value))

    def variable(self, initial: Integer) -> Variable:
        return Variable(self, initial)

    def allocate(self, type_: str) -> Value:
        name = f"%local{len(self._locals)}"
        self._locals.append(f"  {name} = alloca {type_}")
        return Value("ptr", name)

    def buffer(self, size: int) -> Word:
        """The address of `size` bytes of stack, on a cache line."""
        pointer = self.allocate(f"[{size} x i8], align 64")
        return self.word(f"ptrtoint {pointer} to i64")

    def words(self, count: Word) -> Word:
        """The address of a number of words on the stack that is known only at run time."""
        return self.word(f"ptrtoint {self.emit('ptr', f'alloca i64, i64 {count}')} to i64")

    def cast(self, instruction: str, value: Value, type_: str) -> Value:
        return value if value.type == type_ else self.emit(type_, f"{instruction} {value} to {type_}")

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"{instruction} {a}, {b.name}")

    def compare(self, instruction: str, a: Value, b: Value) -> Value:
        """Of two vectors."""
        return self.emit(vector(a.lanes, "i1"), f"{instruction} {a}, {b.name}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        type_ = vector(lanes, scalar.type)
        first = self.emit(type_, f"insertelement {type_} poison, {scalar}, i32 0")
        return self.emit(type_, f"shufflevector {first}, {type_} poison, {vector(lanes, 'i32')} zeroinitializer")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Lanes of `a` followed by `b`."""
        type_ = vector(len(picks), a.type.strip("<>").partition(" x ")[2])
        return self.emit(
            type_, f"shufflevector {a}, {b}, {vector(len(picks), 'i32')} <{', '.join(f'i32 {k}' for k in picks)}>"
        )

    def pointer(self, address: Word) -> Value:
        return self.emit("ptr", f"inttoptr i64 {address} to ptr")

    def load(self, type_: str, address: Word) -> Value:
        return self.emit(type_, f"load {type_}, {self.pointer(address)}, align 1")

    def store(self, value: Value, address: Word) -> None:
        self.do(f"store {value}, {self.pointer(address)}, align 1")

    def prefetch(self, address: Word) -> None:
        """Into the L2 cache. Any address will do."""
        self.intrinsic("void", "prefetch.p0", self.pointer(address), *(Value("i32", each) for each in "021"))

    def intrinsic(self, type_: str, name: str, *args: Value) -> Value:
        self.module.declarations[name] = f"declare {type_} @llvm.{name}({', '.join(arg.type for arg in args)})"
        call = f"call {type_} @llvm.{name}({', '.join(map(str, args))})"
        if type_ != "void":
            return self.emit(type_, call)
        self.do(call)
        return Value("void", "")

    def call(self, address: Word, *args: Integer) -> None:
        self.do(self._call("void", address, args))

    def result_of(self, address: Word, *args: Integer, type_: str = "i64") -> Word:
        """A call, and the bits of what it returns."""
        return Word(self, self.cast("bitcast", self.emit(type_, self._call(type_, address, args)), "i64").name)

    def _call(self, type_: str, address: Word, args: Sequence[Integer]) -> str:
        return f"call {type_} {self.pointer(address).name}({', '.join(f'i64 {arg}' for arg in args)})"

    def give(self, result: Integer) -> None:
        self._lines += [f"  ret i64 {result}", f"{self.label()}:"]

    def address_of(self, function: Function) -> Word:
        return self.word(f"ptrtoint ptr @{function.name} to i64")

    def label(self) -> str:
        return f"block{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """Fall through into a new block."""
        self._lines += [f"  br label %{label}", f"{label}:"]

    def leave_if(self, condition: Value, label: str) -> None:
        following = self.label()
        self._lines += [f"  br {condition}, label %{label}, label %{following}", f"{following}:"]

    def leave_unless(self, condition: Value, label: str) -> None:
        following = self.label()
        self._lines += [f"  br {condition}, label %{following}, label %{label}", f"{following}:"]

    def jump(self, label: str) -> None:
        self._lines += [f"  br label %{label}", f"{self.label()}:"]

    @contextmanager
    def block(self) -> Iterator[str]:
        """Yields the label of the block's end."""
        end = self.label()
        yield end
        self.begin(end)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.block() as end:
            self.leave_unless(condition, end)
            yield

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[str]:
        """A while loop, tested at the bottom. Yields the label that breaks out of it."""
        with self.block() as end:
            self.leave_unless(condition(), end)
            self.begin(top := self.label())
            yield end
            self.leave_if(condition(), top)

    @contextmanager
    def steps(self, index: Variable, stop: Word, step: int = 1) -> Iterator[str]:
        """Advance `index` for as long as a whole step fits before `stop`."""
        last = stop - step
        with self.loop(lambda: index <= last) as end:
            yield end
            index.add(step)

    def text(self) -> str:
        result, end = ("i64", "unreachable") if self._returns else ("void", "ret void")
        header = f"define {result} @{self.name}({', '.join(f'i64 {arg}' for arg in self.args)}) #0 {{"
        return "\n".join([header, *self._locals, *self._lines, f"  {end}", "}"])


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._functions: list[Function] = []

    def function(self, name: str, arity: int, *, returns: bool = False) -> Function:
        self._functions.append(Function(self, name, arity, returns))
        return self._functions[-1]

    def text(self) -> str:
        width = self.target.register_bits  # without these two, LLVM splits 512-bit vectors
        attributes = f'nounwind "tune-cpu"="{self.target.cpu}"'
        attributes += f' "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        pieces = [*(function.text() for function in self._functions), *self.declarations.values()]
        return "\n\n".join([*pieces, f"attributes #0 = {{ {attributes} }}\n"])
