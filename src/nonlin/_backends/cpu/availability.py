"""Whether this machine can run compiled kernels."""

import warnings
from functools import cache

from nonlin._backends.cpu import jit


@cache
def can_compile() -> bool:
    """Warns, once, if not."""
    try:
        jit.host()
    except jit.UnsupportedHostError as error:
        warnings.warn(f"nonlin uses its slower portable backend, because {error}", RuntimeWarning, stacklevel=2)
        return False
    return True
