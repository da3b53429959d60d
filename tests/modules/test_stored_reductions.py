"""Formulas with reductions, static arguments, dropout and running statistics, pickled by value in format 2.

Never write the sample again. Running this file wrote it.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import nonlin
from nonlin._definition import parcel

SAMPLE = Path(__file__).parent / "stored" / "formulas" / "format-2-reductions.pickle"
X = np.sin(np.arange(24.0)).reshape(2, 4, 3)
SCRIPT = """
import numpy as np
import nonlin
from nonlin import math as m

@nonlin.activation(static="groups")
def grouped(x, groups, gain):
    return nonlin.relu(nonlin.group_norm(x, groups, gain))

@nonlin.activation
def centred(x, dim=(1, ...)):
    return x - m.mean(x, dim) + m.amax(x, -1)

@nonlin.activation
def tracked(x, mean, variance, training=True):
    return nonlin.dropout(nonlin.batch_norm(x, mean, variance, training=training, momentum=0.25), 0.5, training)

@nonlin.activation(static="shape")
def scores(x, shape):
    return nonlin.logsumexp(nonlin.layer_norm(x, shape), -1)

x = np.ones((2, 4, 3))
grouped(x, 2, np.ones(4)), scores(x, (4, 3)), tracked(x, np.ones(4), np.ones(4), False)
"""


def defined():
    namespace = {"__name__": "__main__"}
    exec(compile(SCRIPT, "script.py", "exec"), namespace)
    return {name: each for name, each in namespace.items() if isinstance(each, nonlin.Activation)}


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=1e-11, atol=1e-14, strict=True)


@pytest.mark.parametrize("is_new", [False, True])
def test_the_traces_alone_compute_what_they_did(is_new, loads, monkeypatch):
    got = loads(pickle.dumps(defined()) if is_new else SAMPLE.read_bytes())
    monkeypatch.delattr(parcel.Sealed, "__call__")
    gain, mean, variance = np.arange(4.0), np.zeros(4), np.ones(4)
    close(got["grouped"](X, 2, gain), standardized(X.reshape(2, 2, 6), 2).reshape(X.shape).clip(0) * gain[:, None])
    close(got["centred"](X), X - X.mean((1, 2), keepdims=True) + X.max(2, keepdims=True))
    close(got["scores"](X, (4, 3)), np.log(np.exp(standardized(X, (1, 2))).sum(2)))
    y = got["tracked"](X, mean, variance)
    assert 0 < np.count_nonzero(y) < y.size
    close(y, 2 * (y != 0) * standardized(X, (0, 2)))
    close(np.stack([mean, variance]), np.stack([X.mean((0, 2)) / 4, 0.75 + X.var((0, 2), ddof=1) / 4]))
    close(got["tracked"](X, mean, variance, False), (X - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5))


def test_a_new_static_value_is_traced_from_the_parcel(loads):
    got = loads(pickle.dumps(defined()))
    close(got["grouped"](X, 4, 1.0), standardized(X, 2).clip(0))


def test_the_built_in_functions_are_stored_by_their_public_names():
    for function in (nonlin.softmax, nonlin.batch_norm, nonlin.dropout):
        assert b"nonlin._" not in (data := pickle.dumps(function)) and pickle.loads(data) is function


if __name__ == "__main__":
    with SAMPLE.open("xb") as file:
        pickle.dump(defined(), file, protocol=2)  # as torch.save does
