"""Huge pages for large fresh outputs. Without them, page faults take several times as long as the kernel."""

import ctypes
import sys

HUGE_PAGE = 2 << 20
WORTH_ASKING = 4 * HUGE_PAGE  # bytes; below this the system call costs more than it tends to save

_MADV_HUGEPAGE = 14  # `mmap` lacks the name in a Python built against old headers
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def ask_for_huge_pages(address: int, size: int) -> None:
    """Only whole huge pages inside the allocation are named. The advice may be refused, which does no harm."""
    start, end = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if _madvise is not None and start < end:
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_HUGEPAGE)
