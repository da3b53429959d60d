"""The generator of all draws: Philox4x32 (Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3",
2011).

Draw n is the upper 24 bits of word n mod 4 of the block whose 128-bit counter is n div 4. The key is the seed.
"""

ROUNDS = 7  # the fewest with which it passes all of BigCrush, as the paper reports
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
BITS = 24  # of a draw, which a float32 holds exactly
STREAM = 1 << 52  # draws; each `m.uniform` of a formula starts at its own multiple of this
