"""Philox as lines of Triton."""

from nonlin._backends.gpu.operations import Body
from nonlin._kernels.philox import BITS, KEY_STEPS, MULTIPLIERS, ROUNDS

WORDS = 4  # of a block


def _word(value: int) -> str:
    return f"tl.full((), {value % 2**32}, tl.uint32)"


class Generator:
    """`seed` is a pointer. The keys are worked out once for a program."""

    def __init__(self, body: Body, seed: str) -> None:
        self.let = body.let
        halves = self._halves(self.let(f"tl.load({seed}).to(tl.uint64)"))
        self.keys = [
            [self.let(f"{half} + {_word(k * step)}") for half, step in zip(halves, KEY_STEPS, strict=True)]
            for k in range(ROUNDS)
        ]

    def _halves(self, value: str) -> list[str]:
        return [self.let(f"{value}.to(tl.uint32)"), self.let(f"({value} >> 32).to(tl.uint32)")]

    def _block(self, counter: str) -> list[str]:
        words = [*self._halves(self.let(f"({counter}).to(tl.uint64)")), _word(0), _word(0)]
        for keys in self.keys:
            first, second = (
                self._halves(self.let(f"{word}.to(tl.uint64) * {_word(multiplier)}.to(tl.uint64)"))
                for word, multiplier in zip(words[::2], MULTIPLIERS, strict=True)
            )
            upper = [
                self.let(f"{product[1]} ^ {word} ^ {key}")
                for product, word, key in zip((second, first), words[1::2], keys, strict=True)
            ]
            words = [upper[0], second[0], upper[1], first[0]]
        return words

    def _chosen(self, words: list[str], index: str) -> str:
        """The draw from one of these words, whose number is a power of two."""
        for bit in range(len(words).bit_length() - 1):
            is_set, pairs = self.let(f"({index} & {1 << bit}) != 0"), zip(words[::2], words[1::2], strict=True)
            words = [self.let(f"tl.where({is_set}, {odd}, {even})") for even, odd in pairs]
        return self.let(f"({words[0]} >> {32 - BITS}).to(tl.float32) * {2.0**-BITS}")

    def neighbours(self, first: str, lanes: int) -> str:
        """The draws first + lane, for whole blocks. A thread knows its lanes, so the choice costs nothing."""
        return self._chosen(
            [word for k in range(lanes // WORDS) for word in self._block(f"({first} >> 2) + {k}")], "lane"
        )

    def scattered(self, places: str) -> str:
        """A block for each draw."""
        return self._chosen(self._block(f"{places} >> 2"), places)
