"""`nonlin bench` runs, and compares like with like. How fast anything is, is not tested."""

import json

import numpy as np
import pytest
import torch

import nonlin
from nonlin._cli import main
from nonlin._cli.bench import contenders, timing
from nonlin._cli.bench.layers import LAYERS
from nonlin._cli.bench.session import disagreement, layer_disagreement
from nonlin._cli.bench.workloads import COMPOSED, workloads

IN_ONNX_RUNTIME = """celu elu gelu gelu_tanh hardshrink hardsigmoid hardswish leaky_relu mish quick_gelu relu selu
    sigmoid silu softplus softshrink softsign tanh"""
LACKING = {
    "numpy": {"gelu", "geglu"},
    "onnxruntime": {each.name for each in workloads([])} - {*IN_ONNX_RUNTIME.split()},
}


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    nonlin.set_num_threads(None)
    torch.set_num_threads(before)


@pytest.mark.parametrize("workload", workloads([]), ids=lambda each: each.name)
def test_every_peer_computes_what_nonlin_does(workload):
    for backward, peers in ((False, ("numpy", "onnxruntime")), (True, ("pytorch", "jax"))):
        problem = contenders.Problem(workload, *workload.arrays(256, "float32"), backward, "cpu", 1)
        ours = contenders.nonlin_on_tensors(problem)["nonlin"]()
        assert disagreement(ours, contenders.nonlin_on_arrays(problem)["nonlin"](), "float32") is None
        for name in peers:
            run = contenders.PEERS[name][0](problem)
            if workload.name in LACKING.get(name, ()):
                assert run is None, name
            else:
                assert disagreement(ours, run(), "float32") is None, name


@pytest.mark.parametrize(
    "layer",
    [pytest.param(each, marks=() if "_add_" in each.name else pytest.mark.long) for each in LAYERS],
    ids=lambda each: each.name,
)
def test_pytorch_computes_the_same_layer(layer):
    problem = contenders.Problem(layer, *layer.arrays(2**14, "float32"), True, "cpu", 1)
    statistics = problem.tensors[problem.differentiated : -1]
    before = [each.clone() for each in statistics]
    ours = contenders.nonlin_on_tensors(problem)["nonlin"]()
    assert not any(map(torch.equal, statistics, before))
    theirs = contenders.pytorch(problem)()
    assert len(ours) == 1 + layer.inputs + layer.weights
    assert layer_disagreement(ours, theirs, "float32", layer.is_random) is None
    assert "gradient differs" in layer_disagreement(ours, [*theirs[:-1], 1.2 * theirs[-1]], "float32", layer.is_random)
    if not layer.is_random:
        assert layer_disagreement(ours, contenders.nonlin_on_arrays(problem)["nonlin"](), "float32", False) is None


def test_layers_have_the_shapes_and_layouts_of_models():
    shapes = {each.name: each.shape(2**21) for each in LAYERS}
    assert (shapes["rms_norm"], shapes["batch_norm"]) == ((2048, 1024), (8, 64, 64, 64))
    assert all(np.prod(each.shape(size)) == size for each in LAYERS for size in (2, 100, 2**10, 3 * 2**12, 2**26))
    (last,) = (each for each in LAYERS if each.channels_last)
    x, *_, g = contenders.Problem(last, *last.arrays(2**14, "bfloat16"), True, "cpu", 1).tensors
    assert all(each.is_contiguous(memory_format=torch.channels_last) and not each.is_contiguous() for each in (x, g))


def test_layers_are_timed_with_backward_in_two_types(capsys):
    main(["bench", "softmax", "--sizes", "2^10", "--peers", "pytorch", "numpy", "--rounds", "1", "--json"])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["dtype"], row["mode"]) for row in rows] == [(t, "forward+backward") for t in ("float32", "bfloat16")]
    assert all(row["microseconds"].keys() == {"nonlin", "copy", "pytorch"} for row in rows)


def test_json_has_a_row_for_each_size_and_pass(capsys):
    main(["bench", "elu", "--sizes", "2^10", "100", "--peers", "pytorch", "--rounds", "1", "--json"])
    printed = capsys.readouterr()
    rows = json.loads(printed.out)["rows"]
    assert [(row["size"], row["mode"]) for row in rows] == [
        (n, m) for n in (1024, 100) for m in ("forward", "forward+backward")
    ]
    assert all(row["microseconds"].keys() >= {"nonlin", "copy", "pytorch"} for row in rows)
    assert "0/2" in printed.err


def test_a_peer_that_disagrees_is_not_timed(monkeypatch, capsys):
    monkeypatch.setitem(COMPOSED, "relu6", lambda f, x: np.clip(x, 0, 1))
    main(["bench", "relu6", "--sizes", "64", "--peers", "numpy", "--rounds", "1", "--modes", "forward"])
    printed = capsys.readouterr()
    assert "numpy not timed: its output differs" in printed.err
    assert "relu6" in printed.out
    assert "numpy" not in printed.out


@pytest.mark.parametrize("arguments", [["nothing"], ["--sizes", "0"], ["--device", "tpu"]], ids=" ".join)
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert repr(arguments[-1]) in capsys.readouterr().err


def test_the_device_clock_reads_events_around_the_calls(monkeypatch):
    calls = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.after = len(calls)

        def synchronize(self):
            self.waited = True

        def elapsed_time(self, end):
            assert end.waited
            return 2.0 * (end.after - self.after)  # milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    assert timing.device_clock(lambda: calls.append(0), 25) == pytest.approx(0.002)
