"""A host that cannot run kernels gets the portable backend and one warning."""

import ctypes
import inspect
import platform
import shutil
import sys

import pytest
from support.processes import linux_only, python, run

CALLS = """
import warnings, numpy as np, nonlin
x = np.linspace(-5, 5, 24, dtype=np.float32).reshape(4, 6)
s = 1 / (1 + np.exp(-x.astype(float)))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert np.allclose(nonlin.silu(x.T), (x * s).T) and np.allclose(nonlin.sigmoid.grad(x, x), x * s * (1 - s))
    assert np.array_equal(nonlin.relu(x, out=np.empty_like(x)), np.maximum(x, 0))
    {more}
for each in caught:
    print(each.category.__name__, each.filename, each.message)
"""
WITH_TENSORS = (
    "import torch; t = torch.tensor(x, requires_grad=True); nonlin.softplus(t).sum().backward(); "
    "assert np.allclose(t.grad.numpy(), s)"
)
WARNING = "RuntimeWarning <string> nonlin uses its slower portable backend, because "
PR_SET_MDWE, PR_GET_MDWE = 65, 66


def warnings_after(setup, more="", **options):
    return python(inspect.cleandoc(setup) + CALLS.format(more=more), **options).stdout.splitlines()


@linux_only
def test_a_host_that_forbids_executable_memory():
    """The kernel's own switch for that, as systemd's MemoryDenyWriteExecute uses it."""
    if ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) < 0:
        pytest.skip("needs Linux 6.3")
    setup = f"import ctypes; assert ctypes.CDLL(None).prctl({PR_SET_MDWE}, 1, 0, 0, 0) == 0"
    assert warnings_after(setup, WITH_TENSORS) == [WARNING + "this host forbids executable memory"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AArch64 always has FMA")
def test_a_cpu_that_reports_no_fma():
    setup = """
        from llvmlite import binding
        features = binding.get_host_cpu_features() | {"fma": False}
        binding.get_host_cpu_features = lambda: features
    """
    assert warnings_after(setup) == [WARNING + "this CPU lacks AVX2, FMA or F16C"]


@pytest.mark.qemu
def test_an_emulated_cpu_without_fma():
    assert shutil.which("qemu-x86_64"), "install Debian's qemu-user"
    finished = run(["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", CALLS.format(more="")])
    assert finished.stdout.splitlines() == [WARNING + "this CPU lacks AVX2, FMA or F16C"]


def test_llvmlite_that_does_not_load():
    (warning,) = warnings_after("import sys; sys.modules['llvmlite'] = None")
    assert warning.startswith(WARNING + "llvmlite does not load")


def test_asking_for_the_portable_backend_gives_no_warning():
    no_llvm = "import sys; assert 'llvmlite' not in sys.modules"
    assert warnings_after("", no_llvm, env={"NONLIN_CPU": "portable"}) == []
