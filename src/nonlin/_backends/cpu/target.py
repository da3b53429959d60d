"""The instruction sets that kernels are written for."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    features: str
    register_bits: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    def lanes(self, element_bytes: int) -> int:
        """Elements in a vector. At least 8, so that a vector's share of a mask is whole bytes."""
        return min(max(self.register_bits // (8 * element_bytes), 8), 16)


_AVX2_FEATURES = ("avx2", "fma", "f16c")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl")
REQUIRED_FEATURES = {"avx512": _AVX512_FEATURES, "avx2": _AVX2_FEATURES, "neon": ()}


def instruction_sets(triple: str) -> tuple[str, ...]:
    """Those that a platform may have, widest first. Windows on Arm has neither a loader nor a stack probe here."""
    architecture = triple.partition("-")[0]
    if architecture == "x86_64":
        return "avx512", "avx2"
    return ("neon",) if architecture in ("aarch64", "arm64") and "windows" not in triple else ()


def target_for(name: str, triple: str, cpu: str = "generic") -> Target:
    """`cpu` only tunes the schedule."""
    features = ",".join(f"+{feature}" for feature in REQUIRED_FEATURES[name] or ("neon",))
    bits, registers = {"avx512": (512, 32), "avx2": (256, 16), "neon": (128, 32)}[name]
    return Target(name, triple, cpu, features, bits, registers)
