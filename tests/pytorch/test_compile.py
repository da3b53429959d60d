"""torch.compile, and the operator that it records."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.optional import needs_inductor
from support.processes import python
from support.torch_cases import PAIRS, inputs, saved_by, serf, value_and_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nonlin
from nonlin import math as m

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def traced(f, **options):
    """Everything but Inductor, which takes seconds a graph."""
    return torch.compile(f, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_one_graph_serves_every_size(pair):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = traced(lambda x, p: pair.ours(x, p), backend=counter, dynamic=True)
    for rows in (4, 7, 33):
        assert_close(value_and_gradients(compiled, *inputs(rows)), value_and_gradients(pair.theirs, *inputs(rows)))
    assert counter.frame_count == 1


@needs_inductor
def test_inductor_gives_the_bits_of_an_eager_call():
    def f(x, p):
        h = nonlin.leaky_relu(nonlin.snake(x.t(), p[:, None]), 0.2, inplace=True)
        return nonlin.hardtanh(nonlin.glu(serf(h, beta=2), 0), -float("inf"), 0.4)

    # Inductor would otherwise spend seconds on finding out what the C++ compiler can vectorize.
    compiled = torch.compile(f, fullgraph=True, dynamic=True, options={"cpp.vec_isa_ok": True})
    for rows in (4, 37):
        ours, eager = (value_and_gradients(each, *inputs(rows, torch.float32)) for each in (compiled, f))
        assert_close(ours, eager, rtol=0, atol=0, check_stride=True)


_SCRIPT = """
import torch, nonlin
from nonlin import math as m

for shift in {shifts}:
    @nonlin.activation
    def mine(x, beta=1.0):
        return m.tanh(beta * x + shift)

    x = torch.linspace(-2, 2, 9, requires_grad=True)
    y = torch.compile(lambda x: mine(x, 2.0), fullgraph=True)(x)
    expected = torch.tanh(2 * x + shift)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@needs_inductor
def test_a_first_call_compiles_and_the_disk_cache_tells_formulas_of_one_name_apart(tmp_path):
    def cache_hits(shifts):
        env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_VEC_ISA_OK": 1}
        return int(python(_SCRIPT.format(shifts=shifts), env=env).stdout)

    assert cache_hits([1]) == 0
    assert cache_hits([-1, 1]) == 2  # the forward and backward graphs of the second


def test_methods_and_options():
    def f(x, p):
        out = torch.empty_like(x)
        nonlin.gelu(x, approximate="tanh", precision="high", out=out)
        gradients = nonlin.snake.grad(out, x, p, wrt=("x", "alpha"))
        return *gradients, nonlin.elu.grad_from_output(x, out, 0.5), nonlin.mish.derivative(x, order=2)

    assert_close(traced(f)(*inputs(dtype=torch.float32)), f(*inputs(dtype=torch.float32)), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_number_that_changes_is_not_baked_in(dynamic):
    x, _ = inputs()
    compiled = traced(lambda x, slope: nonlin.leaky_relu(x, slope), dynamic=dynamic)
    for slope in (0.1, 0.2, 0.3, 2, 3, 0.1):
        assert_close(compiled(x, slope), F.leaky_relu(x, slope))


class Holder(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.activation(x)


def test_an_attribute_that_changes_is_noticed():
    x, module = inputs()[0], Holder(None)
    compiled = traced(module)
    for scale in (1, 2, 3):
        module.activation = nonlin.activation(lambda x, *, _=None: m.tanh(scale * x))  # noqa: B023
        assert_close(compiled(x), torch.tanh(scale * x))


def test_an_activation_itself_compiles():
    x, _ = inputs()
    assert_close(traced(nonlin.silu)(x), F.silu(x))


@pytest.mark.parametrize("name", ["relu", "silu", "relu6"])
def test_an_input_is_changed_in_place(name):
    compiled = traced(lambda x: getattr(nonlin, name)(x, inplace=True) * 2)

    def mutated(f):
        def run(x):
            h = x * 3
            return f(h) + h

        return value_and_gradients(run, inputs()[0])

    assert_close(mutated(compiled), mutated(lambda x: getattr(F, name)(x, inplace=True) * 2))


def test_a_compiled_graph_keeps_a_mask():
    x, _ = inputs(64, requires_grad=True)
    _, saved = saved_by(traced(lambda x: nonlin.leaky_relu(x)), x)
    assert [tensor.nbytes for tensor in saved] == [x.numel() // 8]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data():
    def f(x, p):
        return nonlin.leaky_relu(nonlin.swiglu(nonlin.snake(x[x[:, 0] > 0], p)).t())

    assert_close(value_and_gradients(traced(f), *inputs(9)), value_and_gradients(f, *inputs(9)))


def test_transforms_compile():
    def gradients(f):
        return lambda x, p: torch.func.vmap(torch.func.grad(lambda x, p: f(x, p).sum(), 1), (0, None))(x, p)

    assert_close(traced(gradients(PAIRS[-1].ours))(*inputs()), gradients(PAIRS[-1].theirs)(*inputs()))


def test_a_parameter_is_checked_when_the_graph_runs():
    x, p = inputs()
    compiled = traced(lambda x, p: nonlin.scaled_softplus(x, p))
    compiled(x, p)
    with pytest.raises(ValueError, match="alpha must be positive"):
        compiled(x, -p)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_numpy_arrays_and_numbers_run_outside_the_graph():
    x, array = inputs()[0], np.linspace(-1, 1, 6)
    compiled = traced(lambda x: x * torch.from_numpy(nonlin.silu(array)) * nonlin.silu(0.5), fullgraph=False)
    assert_close(compiled(x), x * F.silu(torch.from_numpy(array)) * nonlin.silu(0.5))
    assert_close(traced(nonlin.silu, fullgraph=False)(x), F.silu(x))  # in a frame that Dynamo has given up on
    assert_close(traced(lambda x: nonlin.silu(x))(x), F.silu(x))


def test_rrelu_keeps_its_slopes_for_the_backward_pass():
    x = -torch.ones(64, requires_grad=True)
    y = traced(lambda x: nonlin.rrelu(x, training=True))(x)
    assert y.unique().numel() > 32
    assert_close(torch.autograd.grad(y.sum(), x)[0], -y)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_an_eager_graph_is_differentiated_inside_a_compiled_function(compiled_autograd):
    def f(x, p):
        return nonlin.leaky_relu(serf(nonlin.silu(x), p))

    expected = value_and_gradients(lambda x, p: f(x, p).sum(), *inputs())[1:]
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        step = traced(lambda loss: (-loss).backward(), fullgraph=False)
        for _ in range(2):
            x, p = inputs(requires_grad=True)
            step(f(x, p).sum())
            assert_close((x.grad, p.grad), expected)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nonlin":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("pair", [each for each in PAIRS if each.name in ("leaky", "glu", "serf")], ids=str)
def test_opcheck(pair):
    with OperatorCalls() as calls:
        value_and_gradients(pair.ours, *inputs())
    assert len(calls.seen) == 2
    for op, (name, tensors, *others) in calls.seen:
        leaves = [tensor.detach().clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        torch.library.opcheck(op, (name, leaves, *others))
