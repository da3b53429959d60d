"""Native Philox. `draw(seed, buffer, first, step, count)` writes the draws first, first + step, … as float32.

`seed` is an address. The buffer needs `SLACK` bytes on either side. Each 32-bit word has a 64-bit lane, whose upper
half is ignored, so that one instruction gives both halves of a product.
"""

from collections.abc import Sequence

from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import Function, Module, Value, Word, vector
from nonlin._kernels.philox import BITS, KEY_STEPS, MULTIPLIERS, ROUNDS

_COUNTERS = 16  # at a time, which covers the latency of a round
SLACK = 16 * _COUNTERS
_LANES = vector(_COUNTERS, "i64")


def _constant(value: int) -> Value:
    return Value(_LANES, f"splat (i64 {value})")


class _Generator:
    def __init__(self, f: Function, seed: Word) -> None:
        self.f, halves = f, (seed, seed // 2**32)
        self.keys = [[self.spread(half + k * step) for half, step in zip(halves, KEY_STEPS, strict=True)]
                     for k in range(ROUNDS)]  # fmt: skip
        self.numbers = Value(_LANES, f"<{', '.join(f'i64 {k}' for k in range(_COUNTERS))}>")

    def spread(self, word: Word) -> Value:
        return self.f.splat(Value("i64", str(word)), _COUNTERS)

    def with_constant(self, instruction: str, value: Value, constant: int) -> Value:
        return self.f.binary(instruction, value, _constant(constant))

    def blocks(self, counters: Value) -> Sequence[Value]:
        """Their four words."""
        f, words = self.f, [counters, self.with_constant("lshr", counters, 32), _constant(0), _constant(0)]
        for keys in self.keys:
            first, second = (
                self.with_constant("mul", self.with_constant("and", word, 2**32 - 1), multiplier)
                for word, multiplier in zip(words[::2], MULTIPLIERS, strict=True)
            )
            upper = [
                f.binary("xor", self.with_constant("lshr", product, 32), f.binary("xor", word, key))
                for product, word, key in zip((second, first), words[1::2], keys, strict=True)
            ]
            words = [upper[0], second, upper[1], first]
        return words

    def in_order(self, words: Sequence[Value]) -> Value:
        """All the words of all the blocks, one after the other."""
        f, count = self.f, 2 * _COUNTERS
        a, b, c, d = (f.cast("bitcast", word, vector(count, "i32")) for word in words)
        lower_halves = [k + offset for k in range(0, count, 2) for offset in (0, count)]
        pairs = [f.cast("bitcast", f.shuffle(*each, lower_halves), _LANES) for each in ((a, b), (c, d))]
        both = f.shuffle(*pairs, [k + offset for k in range(_COUNTERS) for offset in (0, _COUNTERS)])  # type: ignore[call-arg,arg-type]
        return f.cast("bitcast", both, vector(4 * _COUNTERS, "i32"))

    def store(self, words: Value, lanes: int, address: Word) -> None:
        f, floats = self.f, vector(lanes, "float")
        upper = f.binary("lshr", words, Value(words.type, f"splat (i32 {32 - BITS})"))
        f.store(
            f.binary("fmul", f.cast("sitofp", upper, floats), Value(floats, f"splat (float {2.0**-BITS:.30e})")),
            address,
        )

    def neighbours(self, buffer: Word, first: Word, count: Word) -> None:
        """From the start of the first draw's block. What that overwrites before the buffer is put back."""
        f, before = self.f, self.f.load(vector(4, "i32"), buffer - 16)
        at, counter, end = f.variable(buffer - (first & 3) * 4), f.variable(first // 4), buffer + count * 4
        with f.loop(lambda: at < end):
            words = self.blocks(f.binary("add", self.spread(counter), self.numbers))
            self.store(self.in_order(words), 4 * _COUNTERS, at)
            counter.add(_COUNTERS)
            at.add(16 * _COUNTERS)
        f.store(before, buffer - 16)

    def scattered(self, buffer: Word, first: Word, step: Word, count: Word) -> None:
        """A block for each draw."""
        f, done = self.f, self.f.variable(0)
        with f.loop(lambda: done < count):
            places = f.binary("add", self.spread(first + done * step), f.binary("mul", self.spread(step), self.numbers))
            a, b, c, d = self.blocks(self.with_constant("lshr", places, 2))
            is_odd, is_upper = (
                f.cast("trunc", self.with_constant("lshr", places, bit), vector(_COUNTERS, "i1")) for bit in (0, 1)
            )
            word = f.select(is_upper, f.select(is_odd, d, c), f.select(is_odd, b, a))
            self.store(f.cast("trunc", word, vector(_COUNTERS, "i32")), _COUNTERS, buffer + done * 4)
            done.add(_COUNTERS)


def draw_text(target: Target) -> str:
    f = Module(target).function("draw", 5)
    seed, buffer, first, step, count = f.args
    generator = _Generator(f, seed[0])
    with f.block() as done:
        with f.when(step.equals(1)):
            generator.neighbours(buffer, first, count)
            f.jump(done)
        generator.scattered(buffer, first, step, count)
    return f.module.text()
