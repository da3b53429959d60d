"""The stubs and the catalog reference are current, and editors and type checkers read the stubs as meant."""

import inspect
import re
import runpy
import sys

import pytest
from support.processes import ROOT, run

import nonlin

USAGE = """\
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

import nonlin
from nonlin import math as m


@nonlin.activation
def serf(x: m.Expr, beta: m.Real = 1.0) -> m.Expr:
    \"\"\"A smooth ramp.\"\"\"
    return nonlin.leaky_relu(x, beta) * m.erf(m.softplus(beta * x))


x: npt.NDArray[np.float32] = np.ones(4, np.float32)
assert_type(nonlin.leaky_relu(x, 0.2, out=x), npt.NDArray[np.float32])
assert_type(nonlin.gelu([1.0, 2.0], "tanh", precision="high"), Any)
nonlin.scaled_softplus.grad(x, x, x, clip=6, wrt=("x", "alpha"))
nonlin.elu.grad_from_output(x, x, alpha=2)
nonlin.swiglu.derivative(x, x, order=2)
serf(x, 2.0, out=x), serf.grad(x, x, beta=2, wrt="beta")
functions: list[nonlin.Activation] = [nonlin.relu, serf]
nonlin.leaky_relu(x, slope=0.2)  # wrong
nonlin.prelu(x)  # wrong
nonlin.gelu(x, approximate=True)  # wrong
nonlin.silu(x, save="everything")  # wrong
nonlin.softplus.grad(x, x, alpha=2)  # wrong
"""


@pytest.mark.parametrize(("tool", "output"), [("generate_stubs.py", "STUB"), ("generate_catalog.py", "PAGE")])
def test_it_is_current(tool, output):
    names = runpy.run_path(ROOT / "tools" / tool)
    assert names[output].read_text(encoding="utf-8") == names["text"](), f"run python tools/{tool}"


def test_the_picture_has_every_activation():
    assert f"Description\0{' '.join(nonlin.catalog())}".encode() in (ROOT / "docs" / "catalog.png").read_bytes()


@pytest.mark.packaging
def test_mypy_accepts_good_calls_and_rejects_bad_ones(tmp_path):
    (tmp_path / "usage.py").write_text(USAGE + "reveal_type(serf)\n")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-torch.*,jax.*,triton.*,dask.*,xarray.*,pandas.*,matplotlib.*]\nfollow_imports = skip\n"
    )
    report = run([sys.executable, "-m", "mypy", "usage.py"], cwd=tmp_path, check=False).stdout
    wrong = {number for number, line in enumerate(USAGE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^usage.py:(\d+): error", report, re.MULTILINE))) == wrong, report
    assert re.search(r"Revealed type is .*\[x: .*Expr, beta: ", report), report


@pytest.mark.packaging
def test_an_editor_shows_signatures_and_docstrings(tmp_path, monkeypatch):
    import jedi

    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))

    def script(line):
        return jedi.Script(f"{USAGE}{line}", project=jedi.Project(tmp_path, added_sys_path=[ROOT / "src"]))

    def parameters(line):
        return [each.name for each in script(line).get_signatures()[0].params]

    for name, activation in nonlin.catalog().items():
        assert parameters(f"nonlin.{name}(") == list(inspect.signature(activation).parameters)
        assert script(f"nonlin.{name}").infer()[0].docstring(raw=True) == inspect.getdoc(activation)
    assert parameters("nonlin.elu.grad(") == ["g", "x", "alpha", "wrt", "out", "precision"]
