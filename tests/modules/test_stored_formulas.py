"""Formulas that are pickled by value: the samples of each format must load, and new pickles must be plain data.

Never write a sample again. For a new format, run this file with its number to add one.
"""

import dataclasses
import importlib.util
import io
import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import python

import nonlin

SAMPLES = Path(__file__).parent / "stored" / "formulas"
FORMATS = (1, 2)
X = np.linspace(-2, 2, 12).reshape(2, 3, 2)

# What a user's script might hold, by the format that could first store it. Each part ends with the calls that trace it.
SCRIPTS = {
    1: """
from fractions import Fraction
import nonlin
from nonlin import math as m
from nonlin.math import Expr

ROOT = m.sqrt(2)

def halved(x, times):
    return halved(x / 2, times - 1) if times else x

@nonlin.activation
def inner(x):
    return ROOT * x

@nonlin.activation(channelwise="gain")
def outer(x, /, gain=Fraction(2, 3), *, mode="mish"):
    "A docstring."
    m.require(gain > 0, "gain must be positive")
    assert isinstance(x, Expr)
    return gain * nonlin.mish(inner(x)) if mode == "mish" else gain * nonlin.elu(inner(halved(x, 2))) + ROOT

@nonlin.activation
def constants(x):
    return m.where(x < 0, -0.0, m.where(x > 1, float("nan"), m.wide(x - Fraction(1, 3))))

@nonlin.activation
def mirrored(x, flip=True, shift=None):
    return mirrored(-x, False) if flip else x + (1 if shift is None else shift)

@nonlin.activation(inputs=2, examples={"low": 0.25})
def noisy(x, y, low):
    return x * m.uniform(low, 0.5) + y

@nonlin.activation(integers=True, save="mask")
def floored(x):
    return m.maximum(x, 1)

gated = nonlin.activation(lambda x: nonlin.glu(x))
outer(1.0, precision="high")
""",
    2: """
import torch

@nonlin.activation(inputs=2)
def neuron(v, keep):
    return m.where(keep, v * v, 0), v > 0

@nonlin.activation
def polynomial(x, c):
    return sum(each * x**k for k, each in enumerate(c))

@nonlin.activation
def written_in_torch(x, negate=False):
    return x * torch.sigmoid(-x if negate else x)

renamed = nonlin.activation(name="renamed")(nonlin.gelu)
polynomial(1.0, [1, 2, 3]), polynomial(1.0, [1, 2])
""",
}


def defined(version):
    namespace = {"__name__": "__main__"}
    exec(compile("".join(SCRIPTS[k] for k in FORMATS if k <= version), "script.py", "exec"), namespace)
    found = {name: each for name, each in namespace.items() if isinstance(each, nonlin.Activation)}
    return found | {"python": importlib.util.MAGIC_NUMBER}


def close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=1e-12, atol=1e-15)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def check_traces(got):
    outer, u, gain = got["outer"], 2**0.5 * X, np.array([1.0, 2, 3])
    t = np.tanh(np.log1p(np.exp(u)))
    close(outer(X), 2 / 3 * u * t)
    close(outer(X, gain), gain[:, None] * u * t)
    dx, dgain = outer.grad(np.ones_like(X), X, gain, wrt=("x", "gain"))
    close(dx, gain[:, None] * 2**0.5 * (t + u * (1 - t * t) * sigmoid(u)))
    close(dgain, (u * t).sum((0, 2)))
    assert (outer.__name__, outer.__doc__) == ("outer", "A docstring.")
    assert str(outer.__signature__).startswith("(x, /, gain=Fraction(2, 3), *, mode='mish', ")
    with pytest.raises(ValueError, match="gain must be positive"):
        outer(X, -gain)

    zero, nan, residue = got["constants"](np.array([-1, 2, 1 / 3]))
    assert zero == 0 and np.signbit(zero) and np.isnan(nan)
    assert residue == pytest.approx(-(2.0**-54) / 3, rel=1e-12, abs=0)  # what the float 1/3 lacks
    close(got["gated"](X), X[..., :1] * sigmoid(X[..., 1:]))
    np.testing.assert_array_equal(got["floored"](np.array([0, 2])), np.array([1, 2]), strict=True)
    draws = got["noisy"](np.ones(50), 1.0, 0.4)
    assert 1.4 <= draws.min() < draws.max() <= 1.5
    if "neuron" in got:
        value, spiked = got["neuron"](X, X < 1)
        close(value, X * X * (X < 1))
        np.testing.assert_array_equal(spiked, X > 0, strict=True)
        close(got["neuron"].grad((X, None), X, X < 1), 2 * X * X * (X < 1))
        close(got["polynomial"](X, np.array([3.0, 4, 5])), 3 + 4 * X + 5 * X * X)
        close(got["polynomial"].grad(X + 1, X, np.ones(2), wrt="c"), [(X + 1).sum(), (X * X + X).sum()])
        close(got["written_in_torch"](X), X * sigmoid(X))


def check_functions(got):
    """Each of these calls needs a new trace."""
    u = 2**0.5 * X / 4
    close(got["outer"](X, 3.0, mode="elu"), 3 * np.where(u > 0, u, np.expm1(u)) + 2**0.5)
    close(got["mirrored"](X, True, 5.0), 1 - X)
    if "polynomial" in got:
        close(got["renamed"](X, "tanh"), X * sigmoid(math.sqrt(8 / math.pi) * (X + 0.044715 * X**3)))
        close(got["polynomial"](X, np.array([3.0, 4, 5, 6])), 3 + 4 * X + 5 * X * X + 6 * X**3)


def sample(version):
    return (SAMPLES / f"format-{version}.pickle").read_bytes()


def needs_same_python(got):
    if got["python"] != importlib.util.MAGIC_NUMBER:
        pytest.skip("the sample's functions are for another version of Python")


@pytest.mark.parametrize("version", FORMATS)
def test_a_sample_computes_what_it_did_and_traces_new_options(version, loads):
    check_traces(got := loads(sample(version)))
    needs_same_python(got)
    check_functions(got)


def names_in(data):
    """The globals of a pickle and of the parcels in it. It fails on a record that is not plain data."""
    names = set()

    def walk(value):
        assert type(value) in (dict, list, tuple, str, bytes, int, float, bool, type(None))
        if type(value) is dict and value.get("contents"):
            Scanner(io.BytesIO(value["contents"])).load()
        for each in value.items() if type(value) is dict else value if type(value) in (list, tuple) else ():
            walk(each)

    def entry(version, kind, *data):
        walk(() if kind == "scope" else data)  # which is the user's own objects
        return lambda: None

    class Scanner(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return entry if module.startswith("nonlin") else super().find_class(module, name)

    Scanner(io.BytesIO(data)).load()
    assert b"nonlin._" not in data  # as the argument of an import
    return names


NAMES = {
    "nonlin._unpickle",
    "importlib.import_module",
    "pkgutil.resolve_name",
    "functools.partial",
    "fractions.Fraction",
}


def test_a_new_pickle_is_plain_data_behind_one_name(loads):
    got = defined(2)
    assert names_in(pickle.dumps(got)) == NAMES
    sealed = loads(pickle.dumps(got["inner"])).__wrapped__
    data = pickle.dumps(nonlin.activation(lambda x, twice=False: sealed(x) * (1 + twice)))
    assert names_in(data) <= NAMES
    close(loads(data)(X, True), 2**1.5 * X)


def test_format_1_is_stored_again_as_format_2(loads):
    needs_same_python(old := loads(sample(1)))
    data = pickle.dumps(old)
    assert names_in(data) == NAMES
    check_functions(loads(data))


def test_a_parcel_that_does_not_open_here_is_passed_on(loads, monkeypatch):
    needs_same_python(old := loads(sample(1)))
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "MAGIC_NUMBER", b"")
        with pytest.raises(ValueError, match="another version of Python"):
            old["mirrored"](X, True, 5.0)
        data = pickle.dumps(old["mirrored"])
    close(loads(data)(X, True, 5.0), 1 - X)


def test_a_trace_comes_back_with_every_field(loads):
    """A field that `Formula`, `Variant` or `Op` gains, and that a trace sets, has to be added to the format."""

    def contents(value):
        if dataclasses.is_dataclass(value):
            kept = [each.name for each in dataclasses.fields(value) if each.init and each.name != "function"]
            return [contents(getattr(value, name)) for name in kept]
        return [*map(contents, value)] if isinstance(value, tuple) else id(value) if hasattr(value, "op") else value

    sent = defined(2)
    got = loads(pickle.dumps(sent))
    for name in sent.keys() - {"python"}:
        ours, theirs = sent[name]._formula, got[name]._formula
        assert theirs is not ours and contents(theirs) == contents(ours)
        assert {key: contents(each) for key, each in theirs.variants.items()} == {
            key: contents(each) for key, each in ours.variants.items() if each.op.precision == "default"
        }


def test_a_new_process_needs_no_pytorch(tmp_path):
    (file := tmp_path / "formulas.pickle").write_bytes(pickle.dumps(defined(2), protocol=2))
    code = f"""
        import pickle, sys, pytest

        class NoTorch:
            def find_spec(name, path, target=None):
                if name == "torch":
                    raise ModuleNotFoundError("No module named 'torch'")

        sys.meta_path.insert(0, NoTorch)
        import test_stored_formulas as t
        got = pickle.loads(open({str(file)!r}, "rb").read())
        t.check_traces(got)
        t.check_functions(got)
        with pytest.raises(ValueError, match="No module named 'torch'.*call it once with them before pickling"):
            got["written_in_torch"](t.X, True)
    """
    python(code, path=[Path(__file__).parent])


def test_pytorchs_calls_are_traced_again_where_it_is_installed(loads):
    close(loads(pickle.dumps(defined(2)["written_in_torch"]))(X, True), X * sigmoid(-X))


def test_what_a_later_release_stored_is_refused():
    entry, (version, kind, record) = nonlin.activation(lambda x: -x).__reduce__()
    with pytest.raises(pickle.UnpicklingError, match=r"later release of nonlin, in format 3.*upgrade nonlin"):
        entry(version + 1, kind, record)
    record["traces"][0]["nodes"][-1] = ("gamma", (0,), None)
    with pytest.raises(pickle.UnpicklingError, match="later release of nonlin, with the operation 'gamma'"):
        entry(version, kind, record)


if __name__ == "__main__":
    number = int(sys.argv[1])
    with (SAMPLES / f"format-{number}.pickle").open("xb") as file:
        pickle.dump(defined(number), file, protocol=2)  # as torch.save does
