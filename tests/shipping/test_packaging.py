"""Install into empty environments outside the checkout, and use nonlin there with no compiler and no PyTorch.

Unlike the other tests, these fetch the dependencies from the package index.
"""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import fingerprint
from support.processes import ROOT, native_fingerprint, run

import nonlin

pytestmark = pytest.mark.packaging
OUTSIDE = {"PYTHONPATH": None, "VIRTUAL_ENV": None}


def interpreter(version):
    """On the PATH, or else among pyenv's, whose shims work only for the versions that are selected."""
    candidates = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        versions = Path(run(["pyenv", "root"]).stdout.strip()) / "versions"
        candidates += sorted(versions.glob(f"{version}.*/bin/python"))
    for each in filter(None, candidates):
        if not subprocess.run([each, "-V"], capture_output=True).returncode:
            return each
    pytest.fail(f"Python {version} is not installed")


class Environment:
    def __init__(self, folder, version, *requirements):
        self.folder, self.bin = folder, folder / "env" / "bin"
        run([interpreter(version), "-m", "venv", "--without-pip", folder / "env"], env=OUTSIDE)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        options = ["--no-compile", "--only-binary", "numpy,llvmlite,ml_dtypes"]
        run([*pip, "install", *options, *requirements], env=OUTSIDE, cwd=folder)

    def __call__(self, program, *arguments, check=True, **env):
        """Nothing but the environment's own programs is on the PATH."""
        variables = OUTSIDE | {"PATH": self.bin} | env
        return run([self.bin / program, *arguments], env=variables, cwd=self.folder, check=check)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the source distribution, as a release is made."""
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder], cwd=ROOT)
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, *folder.glob("*.tar.gz")], env=OUTSIDE)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_is_pure_and_holds_the_whole_package(wheel):
    assert wheel.name == f"nonlin-{nonlin.__version__}-py3-none-any.whl"
    source = ROOT / "src"
    files = {each for each in (source / "nonlin").rglob("*") if each.is_file() and "__pycache__" not in each.parts}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {each.relative_to(source).as_posix() for each in files}
    assert {"nonlin/py.typed", "nonlin/_activations/__init__.pyi"} <= packed


@pytest.mark.parametrize("version", ["3.11", "3.13"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_bare_installation(origin, version, wheel, tmp_path):
    """The git URL gives the last commit."""
    inside = Environment(tmp_path, version, wheel if origin == "wheel" else f"git+{ROOT.as_uri()}")
    code = """if True:
        import importlib.util, sys, numpy as np, nonlin, nonlin.compat, nonlin.graph
        assert nonlin.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
        x = np.linspace(-5, 5, 1 << 20)
        assert np.allclose(nonlin.silu(x), x / (1 + np.exp(-x)))
        assert np.allclose(nonlin.tanh.grad(x, x), x / np.cosh(x) ** 2)
        assert nonlin.activation(lambda x: 2 * nonlin.relu(x))([3.0]) == 6
    """
    assert inside("python", "-W", "error", "-c", code).stderr == ""
    assert inside("nonlin", "--version").stdout == f"nonlin {nonlin.__version__}\n"
    assert re.search(r"cpu +(avx2|avx512|neon)\b.*not installed: torch", inside("nonlin", "info").stdout, re.DOTALL)
    assert inside("nonlin", "show", "silu").stdout

    for command, extra in [
        (["python", "-c", "import nonlin.torch"], "torch"),
        (["python", "-c", "import nonlin; nonlin.check(nonlin.silu)"], "check"),
        (["nonlin", "check", "silu"], "check"),
        (["nonlin", "plot", "silu"], "plot"),
    ]:
        failed = inside(*command, check=False)
        assert failed.returncode and f"nonlin[{extra}]" in failed.stderr, failed.stderr
        assert command[0] == "python" or "Traceback" not in failed.stderr


def test_the_oldest_dependencies_give_the_same_bits(wheel, tmp_path):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = ["==".join(re.match(r"([\w-]+)>=([\d.]+)", each).groups()) for each in required]
    inside = Environment(tmp_path, "3.11", wheel, "mpmath", *oldest)
    found = inside("python", "-W", "error:nonlin", "-m", "support.fingerprint", "all", PYTHONPATH=ROOT / "tests")
    assert not fingerprint.differences(json.loads(found.stdout), native_fingerprint(True))
