"""Activations travel to other processes, wherever they were defined."""

import copy
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nonlin
from nonlin import math as m

NOTEBOOK = """
import threading
import nonlin
from nonlin import math as m

SHIFT = 0.25

class Settings:
    gain = 3.0
    lock = threading.Lock()

settings = Settings()

def halved(x, times):
    return halved(x / 2, times - 1) if times else x

@nonlin.activation
def inner(x):
    return x + SHIFT

@nonlin.activation(channelwise="gain")
def outer(x, gain=2.0, *, approximate="none"):
    "A docstring."
    return gain * nonlin.gelu(sum(inner(halved(x, k)) for k in (1, 2)), approximate)

@nonlin.activation
def configured(x, negate=False):
    return settings.gain * (-x if negate else x)

@nonlin.activation
def f(x):
    return x + 1

first = f

@nonlin.activation
def f(x):
    return x + 2
"""

RECEIVER = """
import pickle, sys
import numpy as np

parcel = sys.stdin.buffer.read()
got, x = pickle.loads(parcel), np.linspace(-2, 2, 6).reshape(1, 3, 2)
try:
    got["configured"](x, True)
    refusal = None
except ValueError as error:
    refusal = str(error)
results = {
    "values": {name: f(x) for name, f in got.items()},
    "untraced": got["outer"](x, np.arange(3.0), approximate="tanh"),
    "gradient": got["outer"].grad(x, x, 1.5, wrt="gain"),
    "about": (got["outer"].__name__, got["outer"].__doc__),
    "refusal": refusal,
    "once": pickle.loads(parcel)["outer"] is got["outer"],
    "returned": got["outer"],
}
sys.stdout.buffer.write(pickle.dumps(results))
"""
X = np.linspace(-2, 2, 6).reshape(1, 3, 2)


def notebook():
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK, namespace)
    return namespace


@pytest.fixture(scope="module")
def journey():
    cells, gain = notebook(), 5.0
    sent = {name: cells[name] for name in ("outer", "configured", "first", "f")}
    sent["closure"] = nonlin.activation(lambda x: gain * m.tanh(x))
    sent["partial"] = nonlin.activation(functools.partial(cells["halved"], times=False))
    sent["deep"] = nonlin.activation(lambda x: functools.reduce(lambda y, _: y + x, range(900), x))
    sent["built-in"] = nonlin.silu
    environment = os.environ | {"PYTHONPATH": str(Path(nonlin.__file__).parents[1])}
    child = subprocess.run(
        [sys.executable, "-c", RECEIVER], input=pickle.dumps(sent), capture_output=True, env=environment
    )
    assert child.returncode == 0, child.stderr.decode()
    return sent, pickle.loads(child.stdout)


def test_another_process_computes_the_same(journey):
    sent, results = journey
    for name, f in sent.items():
        np.testing.assert_array_equal(results["values"][name], f(X), err_msg=name)
    assert results["gradient"] == sent["outer"].grad(X, X, 1.5, wrt="gain")
    assert results["about"] == ("outer", "A docstring.")


def test_options_that_were_never_traced_work_there(journey):
    sent, results = journey
    np.testing.assert_array_equal(results["untraced"], sent["outer"](X, np.arange(3.0), approximate="tanh"))


def test_a_function_that_cannot_travel_limits_only_new_options(journey):
    assert "call it once with them before pickling" in journey[1]["refusal"]


def test_both_definitions_of_one_name_arrive(journey):
    np.testing.assert_array_equal(journey[1]["values"]["first"], X + 1)
    np.testing.assert_array_equal(journey[1]["values"]["f"], X + 2)


def test_a_process_holds_one_copy_so_kernels_are_compiled_once(journey):
    sent, results = journey
    assert results["once"]
    assert results["returned"] is sent["outer"]
    assert copy.deepcopy(sent["closure"]) is sent["closure"]


def test_built_ins_go_by_name():
    for f in nonlin.catalog().values():
        assert len(pickle.dumps(f)) < 100 and b"_activations" not in pickle.dumps(f)
        assert pickle.loads(pickle.dumps(f)) is f


def test_a_formula_that_names_itself_can_be_pickled():
    @nonlin.activation
    def mirrored(x, flip=True):
        return mirrored(-x, False) if flip else x + 1

    assert pickle.loads(pickle.dumps(mirrored))(2.0) == -1
