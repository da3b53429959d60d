"""AVX-512, AVX2 and NEON give the same bits."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import fingerprint
from support.processes import ROOT, native_fingerprint, python, run

from nonlin._backends.cpu import jit

AARCH64 = Path(os.environ.get("NONLIN_AARCH64_ROOT", ROOT / "build" / "aarch64"))
sample_or_all = pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.long)])


@sample_or_all
def test_avx512_and_avx2(everything):
    """Without AVX-512, the text that is written for it, 16 lanes wide, is compiled to pairs of AVX2 registers."""
    if not jit.host().is_x86:
        pytest.skip("runs x86 code")
    other = "target_for('avx512', host.triple, host.cpu)._replace(features=host.features)"
    code = f"""
        import json
        from support.fingerprint import fingerprint
        from nonlin._backends.cpu import jit
        from nonlin._backends.cpu.target import target_for
        host = jit.host()
        jit.host = lambda: {other} if host.name == "avx2" else target_for("avx2", host.triple, host.cpu)
        print(json.dumps(fingerprint({everything})))
    """
    assert not fingerprint.differences(json.loads(python(code).stdout), native_fingerprint(everything))


def on_aarch64(*arguments):
    """nonlin, llvmlite and NumPy in Debian's AArch64 Python."""
    assert shutil.which("qemu-aarch64"), "install Debian's qemu-user"
    assert (AARCH64 / "complete").exists(), f"run tools/fetch_aarch64.sh {AARCH64}"
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", AARCH64, AARCH64 / "usr" / "bin" / "python3"]
    caches = {"PYTHONPYCACHEPREFIX": AARCH64 / "bytecode"}
    return run(
        [*emulator, *arguments], path=[AARCH64 / "site"], env=caches | {"NONLIN_CPU": "neon"}, timeout=1800
    ).stdout


@pytest.mark.qemu
def test_neon():
    found = json.loads(on_aarch64("-W", "error:nonlin", "-m", "support.fingerprint", "all"))
    assert not fingerprint.differences(found, native_fingerprint(True))


@pytest.mark.qemu
def test_threads_and_flush_to_zero_on_aarch64():
    code = """if True:
        import ctypes, os, numpy as np, nonlin
        x = np.full(1 << 18, 77, np.uint32)
        libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 2)(1 << 24, 0)
        libm.fesetenv(mode)
        nonlin.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))
        for _ in range(20):
            assert np.all(nonlin.leaky_relu(x.view("f4"), 2.0).view("u4") == 77)
        assert not (x.view("f4") * 2).view("u4").any()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert on_aarch64("-c", code) == "2\n"
