"""The main job: a network trains on real data through the compiled kernels, as it does through PyTorch's ops."""

import runpy

import pytest
from support.processes import ROOT
from torch.nn import functional

import nonlin


def test_the_demo_trains_alike_and_keeps_less():
    demo = runpy.run_path(str(ROOT / "examples/train_digits.py"))
    theirs = demo["train"](functional, demo["composed_scaled_softplus"], epochs=8)
    ours = demo["train"](nonlin, nonlin.scaled_softplus, epochs=8)
    assert ours.accuracy > 0.8
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-2)
    assert ours.alpha == pytest.approx(theirs.alpha, rel=1e-4)
    assert ours.alpha != pytest.approx(1, rel=1e-3)
    assert ours.saved_bytes < 0.7 * theirs.saved_bytes
