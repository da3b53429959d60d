"""Philox, inside a walker. It writes draws as float32 into a buffer, which needs `SLACK` bytes on either side.

Each 32-bit word has a 64-bit lane, whose upper half is ignored, so that one instruction gives both halves of a product.
"""

from collections.abc import Callable, Sequence

from nonlin._backends.cpu.writer import Function, Value, Word, vector
from nonlin._kernels.philox import BITS, KEY_STEPS, MULTIPLIERS, ROUNDS

_CHAINS = 2  # of vectors; more would not fit in 16 registers
SLACK = 512

Block = Sequence[Value]  # four words


class Generator:
    def __init__(self, f: Function, seed: Word) -> None:
        self.f, self.lanes = f, max(f.module.target.register_bits // 64, 4)
        self.type, self.step = vector(self.lanes, "i64"), 4 * self.lanes * _CHAINS  # in draws
        halves = [*zip((seed, seed // 2**32), KEY_STEPS, strict=True)]
        self.keys = [[self._spread(half + k * step) for half, step in halves] for k in range(ROUNDS)]

    def neighbours(self, buffer: Word, first: Word, count: Word, meanwhile: Callable[[Word], None]) -> None:
        """From the start of the first draw's block. What that overwrites before the buffer is put back. `meanwhile` is
        called at each step, with the number of draws before it."""
        f, before, half = self.f, self.f.load(vector(4, "i32"), buffer - 16), self.lanes // 2
        start, done = buffer - (first & 3) * 4, f.variable(0)
        # With the counters in this order, no word has to leave its 128 bits on the way to its place.
        order = [k // 2 + k % 2 * half for k in range(self.lanes)]
        with f.loop(lambda: done < count + (first & 3)):
            meanwhile(done)
            counter = self._spread((first + done) // 4)
            counters = [
                f.binary("add", counter, self._listed([k + n * self.lanes for k in order])) for n in range(_CHAINS)
            ]
            for n, words in enumerate(each for block in self._blocks(counters) for each in self._side_by_side(block)):
                self._store(words, start + (done + n * words.lanes) * 4)
            done.add(self.step)
        f.store(before, buffer - 16)

    def scattered(self, buffer: Word, first: Word, step: Word, count: Word) -> None:
        """A block for each draw."""
        f, done = self.f, self.f.variable(0)
        steps = f.binary("mul", self._spread(step), self._listed(range(self.lanes)))
        with f.loop(lambda: done < count):
            places = f.binary("add", self._spread(first + done * step), steps)
            ((a, b, c, d),) = self._blocks([self._with("lshr", places, 2)])
            is_odd, is_upper = (
                f.cast("trunc", self._with("lshr", places, bit), vector(self.lanes, "i1")) for bit in (0, 1)
            )
            word = f.select(is_upper, f.select(is_odd, d, c), f.select(is_odd, b, a))
            self._store(f.cast("trunc", word, vector(self.lanes, "i32")), buffer + done * 4)
            done.add(self.lanes)

    def _blocks(self, counters: Sequence[Value]) -> Sequence[Block]:
        zero = self._listed([0] * self.lanes)
        blocks: Sequence[Block] = [(each, self._with("lshr", each, 32), zero, zero) for each in counters]
        for keys in self.keys:
            blocks = [self._round(block, keys) for block in blocks]
        return blocks

    def _round(self, words: Block, keys: Sequence[Value]) -> Block:
        f = self.f
        first, second = (self._with("mul", self._with("and", words[2 * k], 2**32 - 1), MULTIPLIERS[k]) for k in (0, 1))
        upper = [
            f.binary("xor", self._with("lshr", product, 32), f.binary("xor", word, key))
            for product, word, key in zip((second, first), words[1::2], keys, strict=True)
        ]
        return upper[0], second, upper[1], first

    def _side_by_side(self, block: Block) -> Sequence[Value]:
        """Two vectors of 32-bit words: those of the even lanes, and of the odd ones."""
        f, count = self.f, 2 * self.lanes

        def picked(a: Value, b: Value, odd: int) -> Value:
            return f.shuffle(
                a, b, [k + side + odd + j for k in range(0, count, 4) for side in (0, count) for j in (0, 2)]
            )

        words = [f.cast("bitcast", word, vector(count, "float")) for word in block]
        halves = [picked(words[0], words[1], 0), picked(words[2], words[3], 0)]
        return [f.cast("bitcast", picked(halves[0], halves[1], odd), vector(count, "i32")) for odd in (0, 1)]

    def _store(self, words: Value, address: Word) -> None:
        f, floats = self.f, vector(words.lanes, "float")
        upper = f.cast("sitofp", f.binary("lshr", words, Value(words.type, f"splat (i32 {32 - BITS})")), floats)
        f.store(f.binary("fmul", upper, Value(floats, f"splat (float {2.0**-BITS:.30e})")), address)

    def _spread(self, word: Word) -> Value:
        return self.f.splat(Value("i64", str(word)), self.lanes)

    def _listed(self, numbers: Sequence[int]) -> Value:
        return Value(self.type, f"<{', '.join(f'i64 {number}' for number in numbers)}>")

    def _with(self, instruction: str, value: Value, constant: int) -> Value:
        return self.f.binary(instruction, value, Value(self.type, f"splat (i64 {constant})"))
