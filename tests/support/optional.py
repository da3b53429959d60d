"""Triton exists for Linux alone. There a failure to import it is a failure of the test, not a reason to skip it."""

import sys

import pytest


def triton():
    if sys.platform != "linux":
        return pytest.importorskip("triton")
    import triton

    return triton
