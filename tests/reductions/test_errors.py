"""A bad call names the function and the argument and changes nothing, whether or not a good one came before."""

import numpy as np
import pytest
import torch

import nonlin
from nonlin import batch_norm, dropout, group_norm, layer_norm, logsumexp, rms_norm, softmax
from nonlin import math as m

# A tuple of integers inside a list stands for an array of that shape.
X, C, L = [(2, 4, 3)], [(4,)], [(3,)]
GOOD = {
    softmax: {"x": X, "dim": 1},
    logsumexp: {"x": X, "dim": (0, 1)},
    rms_norm: {"x": X, "normalized_shape": (3,), "weight": L},
    layer_norm: {"x": X, "normalized_shape": (3,), "weight": L, "bias": L},
    group_norm: {"x": X, "num_groups": 2, "weight": C, "bias": C},
    batch_norm: {"x": X, "running_mean": C, "running_var": C, "weight": C, "training": True, "momentum": 0.5},
    dropout: {"x": X, "p": 0.5},
}
BAD = [
    (softmax, {"dim": 3}, IndexError, "dim must be from -3 to 2"),
    (softmax, {"x": L}, ValueError, "dim must be from -1 to 0"),
    *((softmax, {"dim": dim}, TypeError, "dim must be an integer") for dim in (1.0, True, None, "1", ())),
    (logsumexp, {"dim": (0, -3)}, ValueError, "dim must name each axis once"),
    (rms_norm, {"weight": C}, ValueError, r"weight must have shape \(3,\)"),
    (layer_norm, {"x": [(2, 3, 4)]}, ValueError, r"x must have shape \(\.\.\., 3\)"),
    (layer_norm, {"bias": [(1,)]}, ValueError, r"bias must have shape \(3,\)"),
    (layer_norm, {"weight": [(1, 3)]}, ValueError, r"weight must have shape \(3,\)"),
    *((layer_norm, {"normalized_shape": each}, TypeError, "normalized_shape must be an integer")
      for each in (None, (), 3.0)),
    *((group_norm, {"num_groups": count}, ValueError, "the number of groups must divide") for count in (3, 8, 0, -2)),
    *((group_norm, {"num_groups": count}, TypeError, ".*groups must be an integer") for count in (None, 2.0, True)),
    (group_norm, {"x": [(2, 5, 3)], "weight": [(5,)], "bias": [(5,)]}, ValueError, "the number of groups must divide"),
    (group_norm, {"x": C}, ValueError, "x must have shape"),
    (group_norm, {"bias": L}, ValueError, r"bias must have shape \(4,\)"),
    (batch_norm, {"x": [(1, 4, 1)]}, ValueError, "training takes more than one value for each channel"),
    (batch_norm, {"running_var": L}, ValueError, r"running_var must have shape \(4,\)"),
    (batch_norm, {"weight": L}, ValueError, r"weight must have shape \(4,\)"),
    (batch_norm, {"running_var": None}, ValueError, "running_mean and running_var must both be given"),
    (batch_norm, {"running_var": [()]}, ValueError, r"running_var is updated in place, so it must have shape \(4,\)"),
    (batch_norm, {"momentum": [(3, 1, 1)]}, ValueError, "running_mean is updated in place, so it must have shape"),
    *((batch_norm, {"running_var": each}, TypeError, "running_var is updated in place") for each in (1.0, (1,) * 4)),
    (batch_norm, {"momentum": None}, TypeError, "momentum must be a number"),
    *((dropout, {"p": p}, ValueError, "p must be between 0 and 1") for p in (-0.1, 1.1, np.nan)),
]  # fmt: skip
libraries = pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])


def made(library, arguments):
    return {name: library.ones(*each) if isinstance(each, list) else each for name, each in arguments.items()}


@libraries
@pytest.mark.parametrize(("f", "changes", "error", "message"), BAD, ids=[f"{f.__name__} {each}" for f, each, *_ in BAD])
def test_bad_arguments(library, f, changes, error, message):
    arguments = made(library, GOOD[f] | changes)
    for _ in range(2):
        with pytest.raises(error, match=f"^{f.__name__}: {message}"):
            f(**arguments)
        assert all((each == 1).all() for each in arguments.values() if hasattr(each, "shape"))
        f(**made(library, GOOD[f]))


def _made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(4)


@pytest.mark.parametrize(
    ("library", "variance"),
    [
        (np, lambda mean: mean),
        (np, lambda mean: np.broadcast_to(np.ones(4), 4)),
        (np, lambda mean: np.ones(4, int)),
        (torch, lambda mean: mean),
        (torch, lambda mean: torch.ones(1).expand(4)),
        (torch, lambda mean: torch.ones(4, requires_grad=True)),
        (torch, lambda mean: _made_in_inference_mode()),
    ],
)
def test_running_statistics_that_cannot_be_written(library, variance):
    x, mean = library.ones((2, 4, 3)), library.zeros(4)
    batch_norm(x, library.zeros(4), library.ones(4), training=True)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"^batch_norm: .*running_var"):
        batch_norm(x, mean, variance(mean), training=True)
    assert not mean.any()


def test_a_bad_out_leaves_the_running_statistics():
    mean = np.zeros(4)
    with pytest.raises(ValueError, match="batch_norm: out must have shape"):
        batch_norm(np.ones((2, 4)), mean, np.ones(4), training=True, out=np.empty(3))
    assert not mean.any()


def test_out_cannot_be_an_input_that_runs_along_another_axis():
    """Later rows would read what earlier ones have written."""
    x, w = np.ones((300, 300), "f4"), np.ones(300, "f4")
    with pytest.raises(ValueError, match="overlaps w"):
        nonlin.activation(lambda x, w: logsumexp(x + w, 1))(x, w, out=w)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, k: m.sum(x, k), "list it in static="),
        (lambda x, k: group_norm(x, k), "num_groups cannot be a run-time value"),
        (lambda x, k: x + m.sum(1.0, 0), "a constant has no axes"),
        (lambda x, k: m.mean(x, 1, groups=2) + m.mean(x, 1, groups=4), "one number of groups"),
        (lambda x, k: logsumexp(x, 1) + x, "keepdim=True"),
        (lambda x, k: batch_norm(x, k + 1, k, training=True), "must be an argument of the formula"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises((TypeError, ValueError), match=f"^f: .*{message}"):
        nonlin.activation(name="f")(formula)(np.ones((4, 4)), 1)
