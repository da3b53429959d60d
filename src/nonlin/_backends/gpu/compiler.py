"""Hand a kernel's text to Triton.

Kernels go through `triton.compile` with an explicit signature, for a GPU that is present and for a listing alike. So
Triton specialises on nothing but what `Source` declares, and a launch takes plain addresses.
"""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from nonlin._backends.gpu import exact, mirror
from nonlin._backends.gpu.text import Source
from nonlin._backends.gpu.tiling import VECTOR
from nonlin._locks import ForkSafeLock

Aligned = tuple[bool, ...]  # for each operand, whether it is a pointer to a multiple of 16 bytes

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))

# The interpreter patches triton.language while it runs, so it excludes a compilation too.
LOCK = ForkSafeLock()

# No contraction of a·b + c, and subnormals kept in libdevice. A backend ignores the options that it does not know.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False, "num_stages": 1}
# A maximum that passes over NaN would, on AMD, also drop the number beside a signalling one.
_COMBINERS = {"add": ("a, b", "a + b"), "larger": ("a, b", "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)")}

# Never evicted: Triton unloads a kernel that is collected, and a CUDA graph may still refer to it.
_loaded: dict[tuple[Source, Aligned, int], Any] = {}


def define(name: str, text: str, **names: Any) -> Any:
    """A Python function whose source `inspect` can find, which is how Triton reads it."""
    filename = f"<nonlin {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace = {"__name__": __name__, "tl": tl, **names}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[name]


def define_each(forms: Mapping[str, tuple[str, str]]) -> dict[str, Any]:
    """Functions of one expression, from their parameters and that expression."""
    return {name: define(name, f"def {name}({given}):\n    return {value}\n") for name, (given, value) in forms.items()}


def text_of(source: Source) -> str:
    return mirror.for_version(source.text, source.rank, VERSION)


def multiples(source: Source, aligned: Aligned) -> dict[int, int]:
    """What the kernel is promised: these arguments are multiples of these numbers."""
    found = {k: each.multiple_of for k, each in enumerate(source.parameters) if each.multiple_of > 1}
    return {k: VECTOR for k, each in enumerate(aligned) if each and source.parameters[k].type[0] == "*"} | found


def build(source: Source, aligned: Aligned, target: Any) -> Any:
    """Triton's compiled kernel for a `GPUTarget`, which need not be present."""
    with LOCK:
        forms = _COMBINERS | exact.forms(target.backend, target.arch, VERSION)
        called = {name: triton.JITFunction(each) for name, each in define_each(forms).items()}
        function = triton.JITFunction(define(source.name, text_of(source), **called))
        signature = {each.name: each.type for each in source.parameters}
        attributes = {(k,): [["tt.divisibility", multiple]] for k, multiple in multiples(source, aligned).items()}
        options = _OPTIONS | {"num_warps": max(source.threads // target.warp_size, 1)}
        return triton.compile(ASTSource(function, signature, {}, attributes), target=target, options=options)


def launcher(source: Source, aligned: Aligned, programs: int, device: int) -> Callable[..., None]:
    """Takes the kernel's arguments and `stream=`. `device` has to be the current one, here and at each launch."""
    with LOCK:
        key = source, aligned, device
        if key not in _loaded:
            _loaded[key] = build(source, aligned, triton.runtime.driver.active.get_current_target())
        launch: Callable[..., None] = _loaded[key][programs, 1, 1]  # loads the code, the first time
        return launch


def check_toolchain() -> None:
    """Raises if Triton cannot serve the current device: its launcher needs a C compiler, and the GPU may be too old."""
    nothing = Source("nonlin_probe", "def nonlin_probe():\n    pass\n", ())
    build(nothing, (), triton.runtime.driver.active.get_current_target())
