"""What `import nonlin` costs, and its neighbours in a process: three of them carry an LLVM of their own."""

import inspect
import sys

import pytest
from support.processes import python

USES = {
    "nonlin": """
        import numpy as np, nonlin
        assert nonlin.activation(lambda x: x * {k})(np.ones(99)).sum() == 99 * {k}
    """,
    "numba": """
        import numba, numpy as np
        assert numba.njit(lambda x: x.sum() * {k})(np.ones(99)) == 99 * {k}
    """,
    "jax": """
        import jax
        assert jax.jit(lambda x: x.sum() * {k})(jax.numpy.ones(99)) == 99 * {k}
    """,
    "triton": """
        from triton._C.libtriton import llvm
        llvm.init_targets()
        text = "define void @f{k}() {{\\n  ret void\\n}}"
        assert "f{k}" in llvm.translate_to_asm(text, "nvptx64-nvidia-cuda", "sm_80", "", [], False, False, False)
    """,
}
NEIGHBOURS = ["numba", "jax", *["triton"] * (sys.platform == "linux")]
ORDERS = [
    ("nonlin", *NEIGHBOURS, "nonlin"),
    pytest.param((*NEIGHBOURS, "nonlin", *NEIGHBOURS), marks=pytest.mark.long),
    *(pytest.param(pair * 2, marks=pytest.mark.long) for n in NEIGHBOURS for pair in ((n, "nonlin"), ("nonlin", n))),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_each_compiles_beside_the_others(order):
    steps = [inspect.cleandoc(USES[name]).format(k=k + 2) for k, name in enumerate(order)]
    python("\n".join(steps), env={"JAX_PLATFORMS": "cpu"})


def test_import_loads_no_framework_and_no_llvm_and_starts_no_thread():
    python("""
        import os, sys, threading, numpy
        threads = lambda: len(os.listdir("/proc/self/task")) if sys.platform == "linux" else threading.active_count()
        before = set(sys.modules), threads()
        import nonlin
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names
        assert loaded <= {"nonlin", "numpy", "ml_dtypes"}, loaded
        assert threads() == before[1]
    """)


def test_kernels_write_nothing_to_disk(tmp_path):
    places = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], tmp_path)
    python("import numpy, nonlin; nonlin.gelu(numpy.ones((999, 999))[::2])", env=places, cwd=tmp_path)
    assert not list(tmp_path.iterdir())
