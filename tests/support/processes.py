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


def _environment(env, path=()):
    usual = {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT / "tests", *path])),
        "PYTHONFAULTHANDLER": 1,
        "PYTHONIOENCODING": "utf-8",
        "PYTHONDONTWRITEBYTECODE": None,
        "OPENBLAS_NUM_THREADS": 1,
    }
    return {name: str(value) for name, value in (os.environ | usual | (env or {})).items() if value is not None}


def _abort(process):
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        os.killpg(process.pid, signal.SIGABRT)  # faulthandler then prints each thread's stack


def run(command, *, env=None, path=(), timeout=600, check=True, cwd=None):
    """The finished process. One that hangs is ended with its children. A variable set to None is removed."""
    variables = _environment(env, path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "encoding": "utf-8"}
    with subprocess.Popen([*map(str, command)], env=variables, cwd=cwd, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            _abort(process)
            pytest.fail(f"no end after {timeout} s\n{process.communicate()[1]}", pytrace=False)
    if check and process.returncode:
        pytest.fail(f"exit status {process.returncode}\n{out[-4000:]}\n{err[-8000:]}", pytrace=False)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(code, **options):
    return run([sys.executable, "-c", inspect.cleandoc(code)], **options)


def two_ranks(script, *arguments):
    """Run `script rank *arguments` for ranks 0 and 1 at once, with gloo on loopback."""
    if sys.platform == "win32":
        pytest.skip("knows the loopback interface of Linux and macOS")
    env = _environment({"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1})
    ranks = [subprocess.Popen([sys.executable, script, rank, *arguments], env=env) for rank in "01"]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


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
