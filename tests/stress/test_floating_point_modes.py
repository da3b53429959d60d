"""Results do not depend on the caller's flush-to-zero or rounding mode, and the caller gets its mode back."""

import ctypes
import platform
import sys

import numpy as np
import pytest
from support import fingerprint
from support.processes import isolated, native_fingerprint

import nonlin

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.libc_ver()[0]) != ("linux", "glibc") or platform.machine() not in ("x86_64", "aarch64"),
    reason="knows glibc's fenv_t",
)


def control(value=None):
    """Read or set MXCSR or FPCR, without the sticky flags."""
    libm, words = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(words)
    position = 7 if platform.machine() == "x86_64" else 0
    if value is not None:
        words[position] = value
        libm.fesetenv(words)
    return words[position] & ~0x3F


FLUSH, TOWARD_ZERO = (0x8040, 0x6000) if platform.machine() == "x86_64" else (1 << 24, 3 << 22)


def _results_in(mode, everything):
    calls, usual = dict(fingerprint.calls(everything)), control()
    nonlin.set_num_threads(2)
    control(usual | mode)
    found = {name: fingerprint.digest(call()) for name, call in calls.items()}
    tiny = np.array([1], np.uint32).view(np.float32)
    assert control() == usual | mode and not (tiny * 1.5).view(np.uint32)[0]
    control(usual)
    return found


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.long)])
def test_flush_to_zero_and_rounding_toward_zero(everything):
    """The kernels are compiled, and the workers started, with flush-to-zero already on."""
    compare(everything=everything, expected=native_fingerprint(everything))


@isolated
def compare(everything, expected):
    for mode in (FLUSH, FLUSH | TOWARD_ZERO):
        assert not (wrong := fingerprint.differences(_results_in(mode, everything), expected)), wrong
