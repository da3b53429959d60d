"""`nonlin info`."""

import re
import sys
from importlib.metadata import version

import pytest
from support.processes import run

import nonlin
from nonlin._backends.cpu import jit


def info(check=True, **env):
    return run([sys.executable, "-m", "nonlin", "info"], env=env, check=check)


def test_it_names_the_target_threads_backends_and_versions():
    rows = dict(re.findall(r"^ *(\w+)  +(.*)$", info(OMP_NUM_THREADS=1).stdout, re.MULTILINE))
    assert rows["nonlin"] == nonlin.__version__ and rows["llvmlite"] == version("llvmlite")
    assert rows["cpu"].startswith(jit.host().name) and rows["portable"] == "available" and rows["gpu"]
    assert rows["pytorch"] == "with no fallbacks"
    assert rows["threads"].startswith("1 (") and "OMP_NUM_THREADS: 1" in rows["threads"]


def test_it_names_the_fallbacks_in_use():
    assert "with slower fallbacks for guards, saving\n" in info(NONLIN_TORCH_FALLBACKS="saving,guards").stdout


@pytest.mark.parametrize(
    ("setting", "status", "text"),
    [("portable", 0, "unavailable, because NONLIN_CPU is 'portable'"), ("mmx", 2, "on this machine, got 'mmx'")],
)
def test_it_explains_a_setting(setting, status, text):
    finished = info(check=False, NONLIN_CPU=setting)
    assert finished.returncode == status and text in finished.stdout + finished.stderr
