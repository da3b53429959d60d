"""torch.export, ONNX and torch.jit.trace give programs of standard operations."""

import io

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES, GATED
from support.processes import python
from support.torch_cases import PAIRS, inputs, straight_through, value_and_gradients
from torch.testing import assert_close

import nonlin

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning"
)
ROWS = ({0: torch.export.Dim("rows")}, None)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, p):
        return self.function(x, p)


def exported(f, **options):
    return torch.export.export(Calling(f), inputs(), dynamic_shapes=ROWS, **options).module()


def jit_traced(f):
    stream = io.BytesIO()
    torch.jit.save(torch.jit.trace(Calling(f), inputs()), stream)
    stream.seek(0)
    return torch.jit.load(stream)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize("capture", [exported, jit_traced])
def test_values_and_gradients_at_another_size(capture, pair):
    x, p = inputs(7)
    x[0] = 0  # where autograd takes |x| to be flat
    assert_close(value_and_gradients(capture(pair.ours), x, p), value_and_gradients(pair.theirs, x, p))


def test_a_program_exported_under_no_grad_still_has_gradients():
    class Block(torch.nn.Module):
        def forward(self, x):
            return x + nonlin.silu(x)

    x = torch.linspace(-3, 3, 7)
    with torch.no_grad():
        program = torch.export.export(Block(), (x,)).module()
    (slope,) = torch.autograd.grad(program(x.requires_grad_()).sum(), x)
    assert_close(slope, 1 + nonlin.silu.derivative(x.detach()))


def test_strict_export():
    program = exported(PAIRS[-1].ours, strict=True)
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {"aten"}
    assert_close(value_and_gradients(program, *inputs(7)), value_and_gradients(PAIRS[-1].theirs, *inputs(7)))


@pytest.mark.parametrize("capture", [exported, jit_traced])
def test_declared_slopes_and_dead_branches_survive(capture):
    def f(x, p):
        return straight_through(x) + nonlin.elu(x) * p

    x, p = inputs()
    x[0, :3] = torch.tensor([1e4, -1e4, 0])
    assert_close(value_and_gradients(capture(f), x, p), value_and_gradients(f, x, p))


def test_a_second_derivative_of_a_program_is_no_plausible_number():
    x, p = inputs(requires_grad=True)
    (slope,) = torch.autograd.grad(exported(PAIRS[0].ours)(x, p).sum(), x, create_graph=True)
    assert not torch.autograd.grad(slope.sum(), x)[0].isfinite().any()


def test_derivatives_taken_inside_the_model_are_exported():
    def f(x, p):
        return nonlin.silu.derivative(x, order=2) + nonlin.snake.grad(x, x, p, wrt="alpha")

    assert_close(value_and_gradients(exported(f), *inputs(7)), value_and_gradients(f, *inputs(7)))


def test_a_saved_program_runs_without_nonlin(tmp_path):
    linear = torch.nn.Linear(6, 6, dtype=torch.float64)
    model = Calling(lambda x, p: nonlin.relu6(PAIRS[-1].ours(model.linear(x), p), inplace=True))
    model.linear = linear
    torch.export.save(torch.export.export(model, inputs(), dynamic_shapes=ROWS), tmp_path / "model.pt2")
    x, p = inputs(7)
    torch.save((x, p, F.relu6(PAIRS[-1].theirs(linear(x), p))), tmp_path / "data.pt")
    script = (
        "import sys, torch; x, p, y = torch.load('data.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x, p), y);"
        "assert 'nonlin' not in sys.modules"
    )
    python(script, cwd=tmp_path)


def catalog(x, p):
    values = [case.function(*(x, p) if case.name in GATED[1:] else (x,), **case.parameters) for case in CASES]
    return (*values, *(pair.ours(x, p) for pair in PAIRS[3:]))


def some(x, p):
    return nonlin.elu(x), nonlin.logsigmoid(x), nonlin.gelu(x), *(pair.ours(x, p) for pair in PAIRS[2:6])


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (some, {"dynamo": True, "dynamic_shapes": ROWS, "verbose": False}),
        (catalog, {"dynamo": False, "dynamic_axes": {"x": {0: "rows"}}}),
    ],
    ids=["dynamo", "torchscript"],
)
def test_onnx_runtime_runs_it_and_keeps_the_tails(f, options, tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(Calling(f).eval(), inputs(dtype=torch.float32), path, input_names=["x", "p"], **options)
    x, p = inputs(7, torch.float32)
    x[0] = torch.tensor([-1e-6, 1e-6, -6, 20, -20, 0])
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = session.run(None, {"x": x.numpy(), "p": p.numpy()})
    assert_close(tuple(map(torch.from_numpy, found)), f(x, p), rtol=1e-5, atol=0)
