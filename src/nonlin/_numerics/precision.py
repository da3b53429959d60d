"""Compute types, and how accurate a result of each dtype has to be."""

import math
from dataclasses import dataclass
from fractions import Fraction

from nonlin._ir.expr import Number


@dataclass(frozen=True)
class Precision:
    """`name` picks the polynomials. The other fields describe the floating-point type that evaluates them."""

    name: str
    width: int
    fraction_bits: int
    max_exponent: int
    has_spare_bits: bool  # the result is so much coarser than the compute type that rounding errors do not matter

    @property
    def is_fast(self) -> bool:
        return self.name == "fast"

    @property
    def is_narrow(self) -> bool:
        """Whether the inputs and the result have far fewer bits than the compute type."""
        return self.has_spare_bits and not self.is_fast

    @property
    def reach(self) -> int:
        """The largest exponent that an exponential takes in one piece. The fast sigmoids need room above it."""
        return self.max_exponent - (16 if self.is_fast else 2)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.fraction_bits, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.max_exponent)

    @property
    def shifter(self) -> float:
        """Adding this rounds a number to a whole one, which is left in the sum's lowest bits."""
        return 1.5 * 2.0**self.fraction_bits

    def round(self, value: Number) -> float:
        """The nearest number of the compute type, whatever the processor's rounding and flush modes."""
        if abs(value) >= 2 ** (self.max_exponent + 1):  # a Fraction may be beyond any float
            return math.inf if value > 0 else -math.inf
        if value == 0 or math.isnan(value):
            return float(value)
        exponent = max(math.frexp(value)[1] - 1, 1 - self.max_exponent) - self.fraction_bits
        quantum = Fraction(2) ** exponent
        magnitude = round(abs(Fraction(value)) / quantum) * quantum
        return math.copysign(math.inf if magnitude > self.largest else magnitude, value)

    def split(self, value: Number, parts: int) -> list[float]:
        """`value` as a sum of numbers of the compute type, largest first."""
        words: list[float] = []
        for _ in range(parts):
            words.append(self.round(Fraction(value) - sum(map(Fraction, words))))
        return words


BFLOAT16 = Precision("bfloat16", 32, 23, 127, has_spare_bits=True)
FLOAT16 = Precision("float16", 32, 23, 127, has_spare_bits=True)
FAST = Precision("fast", 32, 23, 127, has_spare_bits=True)
FLOAT32 = Precision("float32", 32, 23, 127, has_spare_bits=False)
HIGH = Precision("high", 64, 52, 1023, has_spare_bits=True)
FLOAT64 = Precision("float64", 64, 52, 1023, has_spare_bits=False)
