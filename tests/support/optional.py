"""What only Linux is sure to have. There its absence is a failure of the test, not a reason to skip it."""

import os
import shutil
import sys

import pytest

_COMPILER = os.environ.get("CXX", "cl" if sys.platform == "win32" else "clang++")
needs_inductor = pytest.mark.skipif(
    sys.platform != "linux" and not shutil.which(_COMPILER), reason="Inductor needs a C++ compiler"
)


def triton():
    if sys.platform != "linux":
        return pytest.importorskip("triton")
    import triton

    return triton
