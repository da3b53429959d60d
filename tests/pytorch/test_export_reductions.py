"""Reductions and dropout under torch.export, ONNX and torch.jit.trace."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from support.reductions import (
    PAIRS,
    SOME_QUICKLY,
    SPECIAL_ROWS,
    amax,
    arguments,
    assert_gradients,
    expected,
    far_from_zero,
)
from torch.testing import assert_close

import nonlin
from nonlin import math as m

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning"
)
SIZES = ({0: torch.export.Dim("n", min=2), 2: torch.export.Dim("h", min=2)}, None, None)
long = pytest.mark.long


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, x, w, v):
        return self.function(x, w, v)


class Training(Calling):
    def forward(self, x, w, v):
        return self.function(x, self.mean, self.variance, w, None, True)


def tensors(*sizes):
    return tuple(map(torch.from_numpy, arguments(*sizes)))


def exported(model, strict=False):
    program = torch.export.export(model, tensors(), dynamic_shapes=SIZES, strict=strict)
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {"aten"}
    return program.module()


def strictly_exported(model):
    return exported(model, strict=True)


def traced(model, sizes=()):
    program = torch.jit.trace(model, tensors(*sizes), check_trace=False)
    assert {node.kind().split("::")[0] for node in program.inlined_graph.nodes()} == {"aten", "prim"}
    assert "PythonOp" not in str(program.inlined_graph)
    return program


def in_onnx_runtime(f, example, path, dynamo):
    sizes = {"dynamic_shapes": SIZES, "verbose": False} if dynamo else {"dynamic_axes": {"x": {0: "n", 2: "h"}}}
    torch.onnx.export(Calling(f).eval(), example, path, input_names=[*"xwv"], dynamo=dynamo, **sizes)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    wanted = {each.name for each in session.get_inputs()}
    return lambda *args: session.run(None, {k: arg for k, arg in zip("xwv", args, strict=True) if k in wanted})


def check(program, pair):
    args = arguments(7, 2)
    g = np.sin(np.float32(wanted := expected(pair, *args)) * 9)
    given = [torch.from_numpy(each).requires_grad_() for each in args]
    y = program(*given)
    assert y.shape == wanted.shape
    assert_allclose(y.detach(), wanted, rtol=2e-6, atol=2e-6)
    gradients = torch.autograd.grad(y, given, torch.from_numpy(g), allow_unused=True)
    assert_gradients(pair, g, args, [None if each is None else each.numpy() for each in gradients])


@long
@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize("capture", [traced, exported, strictly_exported])
def test_values_and_gradients_at_other_sizes(capture, pair):
    check(capture(Calling(pair.ours)), pair)


@pytest.mark.parametrize("pair", SOME_QUICKLY, ids=str)
def test_a_trace_of_one_sample_serves_many(pair):
    pair.ours(*tensors(1, 1))  # what this prepares is for a single sample
    check(traced(Calling(pair.ours), (1, 1)), pair)


def test_a_trace_of_one_sample_still_broadcasts():
    shifted = nonlin.activation(lambda x, shift: nonlin.softmax(shift + x, 0))
    program = traced(Calling(lambda x, w, v: shifted(x, w.view(1, 4, 1, 1))), (1, 5))
    x, w, v = tensors(7, 2)
    assert_close(program(x, w, v), (x + w.view(4, 1, 1)).softmax(0))


def test_a_trace_never_sums_what_it_has_broadcast():
    scaled = nonlin.activation(lambda x, w: x * w / m.sum(w, (0, 1)))
    program = traced(Calling(lambda x, w, v: scaled(x, w.view(1, 4, 1, 1))), (1, 5))
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        program(*tensors(7, 5))


@pytest.mark.parametrize("capture", [traced, exported, pytest.param(strictly_exported, marks=long)])
def test_running_statistics_are_updated(capture):
    program, theirs = capture(Training(nonlin.batch_norm)), Training(F.batch_norm)
    theirs.load_state_dict(program.state_dict())
    for sizes in ((7, 2), (2, 3)):
        assert_close(program(*tensors(*sizes)), theirs(*tensors(*sizes)))
    assert_close(program.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("capture", [traced, *(pytest.param(f, marks=long) for f in (exported, strictly_exported))])
def test_dropout_draws_in_each_run_for_a_value_of_any_shape(capture):
    outer = nonlin.activation(lambda a, b: nonlin.dropout(a * b, 0.25))
    program = capture(Calling(lambda x, w, v: outer(x[..., :1], v)))
    x, w, v = (torch.ones_like(each).requires_grad_() for each in tensors(20, 10))
    y = program(x, w, v)
    assert_close(y.unique(), torch.tensor([0, 4 / 3]))
    assert abs((y == 0).float().mean() - 0.25) < 0.04 and (y.std(-1) > 0).any() and not y.equal(program(x, w, v))
    assert_close(torch.autograd.grad(y.sum(), v)[0], y.sum((0, 1, 2)))


def test_masks_have_gradients_of_zero_and_second_derivatives_are_no_plausible_numbers():
    program, (x, w, v) = traced(Calling(PAIRS[0].ours)), tensors()
    x[:, 0] = -torch.inf
    (got,), (wanted,) = (
        torch.autograd.grad(y, x, v.expand_as(x), create_graph=True)
        for y in (program(x.requires_grad_(), w, v) * w[:, None, None], x.softmax(1) * w[:, None, None])
    )
    assert_close(got, wanted)
    assert not torch.autograd.grad(got[:, 1].sum(), x)[0][:, 1:].isfinite().any()


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=long)])
def test_onnx_runtime(dynamo, tmp_path):
    def everything(x, w, v):
        rows = x.flatten(2)
        return *(pair.ours(x, w, v) for pair in PAIRS), nonlin.dropout(x), amax(x), nonlin.group_norm(rows, 4)

    run, args = in_onnx_runtime(everything, tensors(), tmp_path / "model.onnx", dynamo), arguments(7, 2)
    *found, dropped, _, _ = run(*args)
    for got, pair in zip(found, PAIRS, strict=True):
        assert_allclose(got, expected(pair, *args), rtol=3e-6, atol=3e-6, err_msg=pair.name)
    assert 0.3 < (dropped == 0).mean() < 0.7
    assert_array_equal(dropped[dropped != 0], 2 * args[0][dropped != 0])
    special = np.tile(SPECIAL_ROWS[None, :, None, :6], (2, 1, 2, 1))
    assert_array_equal(run(special, *args[1:])[-2], special.max(-1, keepdims=True))
    rows, _ = far_from_zero()
    rows = np.float64(rows[:, :996])
    wanted = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    assert_allclose(run(np.float32(rows).reshape(1, 4, -1, 6), *args[1:])[-1][0], wanted, atol=3e-6)
