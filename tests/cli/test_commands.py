"""nonlin check, plot and show."""

import argparse
import sys
from importlib import import_module

import numpy as np
import pytest
from support import optional

from nonlin._cli import main, plot

MODULE = """
import nonlin
from nonlin import math as m

@nonlin.activation
def naive(x, beta=1.0):
    return m.log(1 + m.exp(beta * x))
"""


@pytest.fixture
def nonlin_says(capsys, tmp_path, monkeypatch):
    """Run a command in a directory that holds my_activations.py."""
    (tmp_path / "my_activations.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, status=0):
        try:
            found = main(command.split())
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status == 2 else printed.out

    yield run
    sys.modules.pop("my_activations", None)


def test_check(nonlin_says):
    assert "swish at beta=2.0: ok" in nonlin_says("check swish --dtype float32 --set beta=2")
    for source in ("my_activations", "my_activations.py"):
        assert "exp(beta * x) overflows" in nonlin_says(f"check {source}:naive --dtype float32 --order 0", status=1)
    assert ": ok" in nonlin_says("check my_activations:naive --dtype float32 --domain -1 50")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check gelo", "did you mean gelu"),
        ("check my_activations:native", "did you mean naive"),
        ("check missing:f", "No module named 'missing'"),
        ("show missing.py:f", "no file missing.py"),
        ("show gelu --set approximate=fast", "'none' or 'tanh'"),
        ("show gelu --set approximate", "NAME=VALUE"),
        ("show relu --llvm --target sm_90", "is for CPUs"),
        ("plot relu --range 1 1", "the lower first"),
        ("plot relu --set beta=2", "'beta'"),
        ("plot relu -o missing/plot.png", "cannot write"),
    ],
)
def test_bad_commands(nonlin_says, command, message):
    assert message in nonlin_says(command, status=2)


def test_show_prints_each_stage(nonlin_says):
    assert nonlin_says("show my_activations:naive") == "y = log(1 + exp(beta * x))\n"
    assert nonlin_says("show relu --backward") == "dx = where(x <= 0, 0, g)\n"
    assert "dx[half 2] =" in nonlin_says("show glu --backward")
    assert "shift_left" in nonlin_says("show silu --format lowered")
    assert "x double>" in nonlin_says("show swish --llvm --dtype float64 --backward")
    assert "zmm" in nonlin_says("show swiglu --target avx512 --dtype bfloat16")
    assert "fmla" in nonlin_says("show glu --target neon --backward")


def test_show_compiles_for_a_gpu_that_is_absent(nonlin_says):
    optional.triton()
    assert ".target sm_90" in nonlin_says("show leaky_relu --backward --target sm_90")


@pytest.mark.long
def test_show_compiles_reductions_for_a_gpu(nonlin_says):
    optional.triton()
    assert ".target sm_90" in nonlin_says("show layer_norm --backward --target sm_90 --set normalized_shape=1024")


def test_plot_writes_a_picture(nonlin_says, tmp_path):
    import_module("matplotlib").use("agg")
    assert nonlin_says("plot relu my_activations:naive --set beta=2") == "wrote relu-naive.png\n"
    assert (tmp_path / "relu-naive.png").read_bytes().startswith(b"\x89PNG")


def test_plot_draws_the_value_the_derivative_and_their_errors():
    figure = import_module("matplotlib.figure").Figure()
    plot.draw(figure, argparse.Namespace(names=["tanh"], settings=[], range=(-2, 2), dtype="float32"))
    (x, value), (_, slope), *errors = (axes.lines[0].get_data() for axes in figure.axes)
    np.testing.assert_allclose([value, slope], [np.tanh(x), np.cosh(x) ** -2], rtol=1e-6)
    assert all(0.4 < ulps.max() < 6 for _, ulps in errors)


@pytest.mark.parametrize(("text", "said"), [("def f(x:", "SyntaxError"), ("\n1 / 0", "line 2: ZeroDivisionError")])
def test_a_file_that_does_not_run_gets_one_line(text, said, tmp_path, capsys):
    (file := tmp_path / "broken.py").write_text(text)
    with pytest.raises(SystemExit):
        main(["check", f"{file}:f"])
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and "broken.py" in line


def test_the_commands_on_functions_with_reductions(nonlin_says):
    assert "logsumexp at dim=0, keepdim=False: ok" in nonlin_says("check logsumexp --dtype float64 --set dim=0")
    assert "mean(x, dim=(1, ...), groups=4)" in nonlin_says("show group_norm --set num_groups=4")
    assert "y = squeeze(" in nonlin_says("show logsumexp")
    assert "new running_var = " in nonlin_says("show batch_norm")
    assert "dx = " in nonlin_says("show softmax --backward --set dim=[0,1]")
    assert "random(seed, stream=0, along i j) < p" in nonlin_says("show dropout --backward")
    stages = nonlin_says("show rms_norm --format stages")
    assert "s0 = sum(x * x, over j)" in stages and "# stage 2, in float64, for each i\n" in stages
    assert "shift_left" in nonlin_says("show softmax --format lowered")
    assert "fmla" in nonlin_says("show layer_norm --target neon --dtype bfloat16")
    assert "tl.store(" in nonlin_says("show dropout --backward --format triton")
    assert "no curve to plot" in nonlin_says("plot softmax", status=2)
