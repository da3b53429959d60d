"""Kernels, walkers and the runtime compile for every platform, with no call to a helper that the JIT would lack."""

import platform
import re

import lief
import numpy as np
import pytest
from support import fingerprint
from support.processes import isolated, native_fingerprint

import nonlin
from nonlin._backends.cpu import jit, native, plan
from nonlin._backends.cpu.target import target_for
from nonlin._frontends import numpy as numpy_frontend

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"
TARGETS = [
    ("avx2", LINUX, "haswell"),
    ("avx512", LINUX, "sapphirerapids"),
    ("avx2", WINDOWS, "znver3"),
    ("avx512", WINDOWS, "znver4"),
    ("avx2", "x86_64-apple-darwin22.0.0", "skylake"),
    ("neon", "aarch64-unknown-linux-gnu", "neoverse-n1"),
    ("neon", "arm64-apple-darwin23.0.0", "apple-m1"),
]
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="runs x86 code"
)


def undefined_symbols(code):
    binary = lief.parse(list(code))
    if isinstance(binary, lief.ELF.Binary):
        return {symbol.name for symbol in binary.symbols if symbol.name and not symbol.shndx}
    return {symbol.name for symbol in binary.symbols if symbol.type == lief.MachO.Symbol.TYPE.UNDEFINED}


def texts_for(target, calls):
    """The LLVM text of all that `calls` would compile on `target`. Each function is stood in for by an empty one."""
    texts, nothing = [], jit.Code("define void @nothing() {\n  ret void\n}\n")

    class Recorded:
        def __init__(self, text):
            texts.append(text)

        def address(self, name):
            return nothing.address("nothing")

    jit.host, jit.Code = lambda: target, Recorded
    native.launcher()
    plan.launcher = numpy_frontend.launcher = lambda *_: lambda *_: None
    for call in calls:
        call()
    return texts


def _skip_without_an_assembler(triple):
    if "windows" in triple and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("llvmlite assembles the stack probe only on x86")


@pytest.mark.parametrize("spec", TARGETS[1::2] + TARGETS[-1:], ids="-".join)
def test_the_search_finds_a_helper(spec):
    _skip_without_an_assembler(spec[1])
    text = "define float @f(float %x) {\n  %y = call float @llvm.exp.f32(float %x)\n  ret float %y\n}\n"
    assert undefined_symbols(jit.object_file(text, target_for(*spec))) in ({"expf"}, {"_expf"})


@isolated
def check_objects(spec, everything):
    target = target_for(*spec)
    texts = texts_for(target, [call for _, call in fingerprint.calls(everything)])
    names = "kernel", "walk", "enter", "launch", "serve", "run_blocks"
    assert all(any(f"@{name}(" in text for text in texts) for name in names)
    for text in dict.fromkeys(texts):
        assert not (found := undefined_symbols(jit.object_file(text, target))), found


@pytest.mark.parametrize(
    ("spec", "everything"),
    [
        *((spec, False) for spec in (TARGETS[3], TARGETS[6])),
        *(pytest.param(spec, k in (1, 2, 6), marks=pytest.mark.long) for k, spec in enumerate(TARGETS) if k != 3),
    ],
    ids=lambda value: "-".join(value[:2]) if isinstance(value, tuple) else "all" if value else "sample",
)
def test_no_undefined_symbol(spec, everything):
    """By default, two that the other tests never run."""
    _skip_without_an_assembler(spec[1])
    check_objects(spec=spec, everything=everything)


@pytest.mark.long
@isolated
def test_avx512_kernels_keep_whole_vectors():
    """Arithmetic on narrower registers would mean that LLVM had split or scalarised a vector."""
    target = target_for("avx512", LINUX, "skylake-avx512")
    cases = [(f, np.ones(99, dtype)) for f in (nonlin.gelu, nonlin.mish) for dtype in fingerprint.DTYPES]
    kernels = [text for text in texts_for(target, [lambda f=f, x=x: f(x) for f, x in cases]) if "@kernel(" in text]
    assert len(kernels) == len(cases)
    for text in kernels:
        arithmetic = re.findall(r"\tv(?:fn?m(?:add|sub)\d+|add|sub|mul|div)[ps][sd]\t.*", jit.assembly(text, target))
        assert len(arithmetic) > 20
        assert not (narrow := [line for line in arithmetic if "zmm" not in line]), narrow


@pytest.mark.long
@on_x86_linux
def test_windows_code_runs_behind_an_adapter():
    """The very objects that Windows gets, with its calling convention and its stack probe, on one thread."""
    run_windows_code(expected=native_fingerprint(False))


@isolated
def run_windows_code(expected):
    host = jit.host()
    jit.host = lambda: host._replace(triple=WINDOWS)
    launch, words = native.runtime().address("launch"), "i64 %a, i64 %b, i64 %c, i64 %d"
    windows, jit.host = jit.host, lambda: host
    # The entry is called by Python and calls it, so it keeps this system's convention.
    call = f"call win64cc void inttoptr (i64 {launch} to ptr)({words})"
    adapter = jit.Code(f"define void @launch({words}) {{\n  {call}\n  ret void\n}}\n")
    native.runtime = lambda: adapter
    native.launcher()
    jit.host = windows
    nonlin.set_num_threads(1)
    assert not (wrong := fingerprint.differences(fingerprint.fingerprint(), expected)), wrong
    assert any("callq\t__chkstk" in jit.assembly(text, jit.host()) for text in jit._engines if "@walk(" in text)
