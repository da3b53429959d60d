"""Run code in a new interpreter, where a crash or a hang fails one test and a setting touches no other."""

import functools
import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork or Linux's own system calls")


def run(command, *, env=None, path=(), timeout=600, check=True, cwd=None):
    """The finished process. One that hangs is ended with its children. A variable set to None is removed."""
    search = os.pathsep.join(map(str, [ROOT / "src", ROOT / "tests", *path]))
    usual = {"PYTHONPATH": search, "PYTHONFAULTHANDLER": 1, "OPENBLAS_NUM_THREADS": 1, "PYTHONDONTWRITEBYTECODE": None}
    variables = {name: str(value) for name, value in (os.environ | usual | (env or {})).items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "encoding": "utf-8"}
    with subprocess.Popen([*map(str, command)], env=variables, cwd=cwd, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGABRT)  # faulthandler then prints each thread's stack
            pytest.fail(f"no end after {timeout} s\n{process.communicate()[1]}", pytrace=False)
    if check and process.returncode:
        pytest.fail(f"exit status {process.returncode}\n{out[-4000:]}\n{err[-8000:]}", pytrace=False)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(code, **options):
    return run([sys.executable, "-c", inspect.cleandoc(code)], **options)


def isolated(test):
    """Run this test's body in a new interpreter. Its arguments must be literals."""
    file = Path(inspect.getfile(test))

    @functools.wraps(test)
    def in_a_new_interpreter(**arguments):
        python(f"import {file.stem} as m; m.{test.__name__}.__wrapped__(**{arguments!r})", path=[file.parent])

    return in_a_new_interpreter


def memory(field="VmRSS"):
    """Bytes, from Linux's status file. VmHWM is the peak since `reset_peak`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def thread_count():
    return len(os.listdir("/proc/self/task"))


@functools.cache
def native_fingerprint(everything, /):
    """What this machine's own kernels give in a new interpreter."""
    return json.loads(run([sys.executable, "-m", "support.fingerprint", *["all"] * everything]).stdout)
