"""How a kernel sees its operands, and how it loads and stores their vectors."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

from nonlin._backends.cpu.vectors import Vectors, element_type
from nonlin._backends.cpu.writer import Value, Word, mangled, vector
from nonlin._kernels.dtypes import MASK, DType

BYPASS_ALIGNMENT = 16  # all that NumPy gives


class Port(NamedTuple):
    dtype: DType
    uniform: bool = False  # one value for the whole run
    bypass: bool = False  # written past the cache, if its address allows
    fold: Literal["sum", "rough", "largest"] | None = None  # see `folds`
    is_own: bool = False  # a NaN in it has no payload
    ahead: bool = False  # it is only fetched into the cache, and not even that if it is uniform


class Stream(NamedTuple):
    """Elements that follow each other in memory. With a `count`, only that many of a vector's are touched."""

    v: Vectors
    dtype: DType
    base: Word

    @property
    def type(self) -> str:
        return vector(self.v.lanes // 8 if self.dtype is MASK else self.v.lanes, element_type(self.dtype))

    def address(self, index: Word) -> Word:
        return self.base + (index // 8 if self.dtype is MASK else index * self.dtype.size)

    def load(self, index: Word, count: Word | None = None) -> Value:
        f, type_ = self.v.f, self.type
        if count is None:
            return f.load(type_, self.address(index))
        zeros = Value(type_, "zeroinitializer")
        return f.intrinsic(type_, f"masked.load.{mangled(type_)}.p0", *self._masked(index, count), zeros)

    def store(self, value: Value, index: Word, count: Word | None = None) -> None:
        if count is None:
            self.v.f.store(value, self.address(index))
        else:
            self.v.f.intrinsic("void", f"masked.store.{mangled(value.type)}.p0", value, *self._masked(index, count))

    def store_all(self, stores: Sequence[tuple[Value, Word]], bypass: Value | None) -> None:
        """Each is (a vector, its index). They go past the cache if `bypass` holds."""
        f, placed = self.v.f, [(value, self.address(index)) for value, index in stores]
        with f.block() as done:
            if bypass is not None:
                with f.when(bypass):
                    for value, address in placed:
                        f.do(f"store {value}, {f.pointer(address)}, align {BYPASS_ALIGNMENT}, !nontemporal !{{i32 1}}")
                    f.jump(done)
            for value, address in placed:
                f.store(value, address)

    def narrowed(self, value: Value) -> Value:
        return self.v.f.cast("bitcast", value, self.type) if self.dtype is MASK else self.v.narrow(value, self.dtype)

    def _masked(self, index: Word, count: Word) -> tuple[Value, ...]:
        chosen = first_lanes(self.v, count, 8 if self.dtype is MASK else 1)
        return self.v.f.pointer(self.address(index)), Value("i32", "1"), chosen


def first_lanes(v: Vectors, count: Word, together: int = 1) -> Value:
    """Which parts of a vector, each of `together` elements, hold any of its first `count`."""
    firsts = range(0, v.lanes, together)
    limit = v.f.splat(v.f.emit("i32", f"trunc i64 {count} to i32"), len(firsts))
    return v.f.emit(vector(len(firsts), "i1"), f"icmp sgt {limit}, <{', '.join(f'i32 {k}' for k in firsts)}>")


def whole_mask(v: Vectors, conditions: Sequence[Value]) -> Value:
    """A tile's bits as one word. Each vector's are extracted on their own, which takes no shuffle."""
    f, word = v.f, f"i{len(conditions) * v.lanes}"
    parts = [f.cast("zext", f.cast("bitcast", each, f"i{v.lanes}"), word) for each in conditions]
    shifted = [f.binary("shl", part, Value(word, str(k * v.lanes))) for k, part in enumerate(parts)]
    return reduce(partial(f.binary, "or"), shifted)
