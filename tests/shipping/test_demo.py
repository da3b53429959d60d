"""The main job: a network trains on real data through nonlin as it does in eager PyTorch, in less memory."""

import runpy

import pytest
from support.processes import ROOT


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_demo_trains_alike_in_less_memory():
    """Without dropout, whose masks would differ."""
    results = runpy.run_path(str(ROOT / "examples/train_digits.py"))["compare"](epochs=2, dropout=0.0)
    eager = results.pop("eager")
    assert list(results) == ["backend", "patch"]
    for own in results.values():
        assert own["accuracy"] > 0.85
        assert own["loss"] == pytest.approx(eager["loss"], rel=1e-3)
        assert own["peak"] < 0.85 * eager["peak"]
