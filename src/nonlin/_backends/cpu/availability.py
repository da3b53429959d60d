"""Whether this machine can run compiled kernels."""

import os
import sys
import warnings
from functools import cache
from types import FrameType

from nonlin._backends.cpu import jit

_first_caller = iter([True])  # threads may race into `can_compile`; one of them gets this


@cache
def can_compile() -> bool:
    """Warns, once, if not, unless NONLIN_CPU asks for the portable backend."""
    try:
        jit.host()
    except jit.UnsupportedHostError as error:
        if os.environ.get("NONLIN_CPU") != "portable" and next(_first_caller, False):
            message = f"nonlin uses its slower portable backend, because {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=_frames_to_the_user())
        return False
    return True


def _frames_to_the_user() -> int:
    frame: FrameType | None = sys._getframe()
    frames = 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nonlin."):
        frame, frames = frame.f_back, frames + 1
    return frames
