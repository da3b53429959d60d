"""Programs that are written to catch the backend out. It may change rounding, and nothing else."""

import pytest
import torch
from support.compiling import Spy, kernels_run
from support.observing import after_writes, allowed_writes, observed
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("any_size")
INF, NAN = float("inf"), float("nan")


def arguments():
    """Two tensors that need gradients, one that does not, and two vectors of different lengths."""
    generator = torch.Generator().manual_seed(0)
    x, y, plain, row, channel = (torch.randn(each, generator=generator) for each in [*[(3, 4, 6)] * 3, (6,), (4,)])
    return [each.requires_grad_() for each in (x, y, row, channel)], [x, y, plain, row, channel]


def dead_branch(x, y, plain, row, channel):
    plain.mul(y)
    return (torch.tanh(x * 2 + plain) + y,)


def written_by_keyword(x, y, plain, row, channel):
    a = (x + plain).sin()
    F.relu(input=plain, inplace=True)
    return (a.tanh() + plain,)


def written_by_a_rare_function(x, y, plain, row, channel):
    a = (x + plain).sin()
    torch.manual_seed(0)
    b = (x - plain).cos()
    F.feature_alpha_dropout(plain, 0.5, True, True)
    return (a.tanh() + b,)


def written_through_a_view_without_gradients(x, y, plain, row, channel):
    a = x * 2
    with torch.no_grad():
        a.view(-1).add_(1)
    return ((a + y).tanh(),)


def written_through_an_alias(x, y, plain, row, channel):
    a = (plain @ torch.eye(6)).detach().mul_(2).add_(1)
    return ((a * x).tanh(),)


def returned_after_an_idle_write(x, y, plain, row, channel):
    a = (x * y).sin()
    b = (a * 2).tanh()
    return F.dropout(a, 0.5, False, True), b


def returned_after_an_unrecorded_write(x, y, plain, row, channel):
    a = (x * y).sin()
    b = (a * 2).tanh()
    with torch.no_grad():
        a += 1
    return a, b


def only_the_shape_of_a_sum(x, y, plain, row, channel):
    return torch.ones_like(x.tanh().sum(0, keepdim=True)).cos(), (y.tanh().sum(1) ** 0).sin(), (x * y).tanh()


def an_unread_write_of_higher_rank(x, y, plain, row, channel):
    h = x.tanh()
    (h.unsqueeze(1) + plain[None, :1]).mul_(2)
    return h.exp(), (x * y).tanh()


def a_constant_that_a_product_keeps(x, y, plain, row, channel):
    a = (x * y).softmax(-1)
    return (torch.full_like(a, 0.5) @ row + a.tanh() @ row,)


def saved_as_data(x, y, plain, row, channel):
    a = x * x.data
    return a, (a * (x > 0)).sin() * (x + 1).cos()


def biases_along_two_axes(x, y, plain, row, channel):
    return (F.layer_norm(x, (6,), plain[0, 0], row) + F.batch_norm(x * y, None, None, plain[0, :, 0], channel, True),)


def statistics_of_two_shapes(x, y, plain, row, channel):
    a = x * y
    rows, columns = a.mean(-1, keepdim=True), a.sum(1, keepdim=True)
    return (a - rows) * columns.tanh(), rows.sin(), columns + rows


def one_norm_called_twice(x, y, plain, row, channel):
    mean, var = plain[0, :, 0], plain[1, :, 1].abs_()
    a = F.batch_norm(x, mean, var, channel, None, True).tanh()
    return (F.batch_norm(a * y, mean, var, channel, None, True).tanh(),)


def one_tensor_for_both_statistics(x, y, plain, row, channel):
    both = torch.ones(4)
    return F.batch_norm(x, both, both, channel, None, True).tanh() * y, both


def an_unused_output_with_infinite_slopes(x, y, plain, row, channel):
    a = x * y
    return (a * 0).sqrt().detach() + a.exp(), a.tanh()


def a_model_for_a_dtype(x, y, plain, row, channel):
    return ((x.tanh() * y.new_ones(()) + plain.type_as(row) + torch.fill(channel[0], 2)).sin(),)


def numbers_out_of_range(x, y, plain, row, channel):
    return (torch.where(x < 1e300, x, y).tanh() + (y * 1e-300).sin() + (plain * 1e300).tanh(),)


@pytest.mark.parametrize(
    "program",
    [
        dead_branch, written_by_keyword, written_by_a_rare_function, written_through_a_view_without_gradients,
        written_through_an_alias, saved_as_data, biases_along_two_axes, statistics_of_two_shapes, one_norm_called_twice,
        one_tensor_for_both_statistics, an_unused_output_with_infinite_slopes, a_model_for_a_dtype,
        numbers_out_of_range, returned_after_an_idle_write, returned_after_an_unrecorded_write,
        only_the_shape_of_a_sum, an_unread_write_of_higher_rank, a_constant_that_a_product_keeps,
    ],
)  # fmt: skip
def test_nothing_but_rounding_changes(program):
    compiled = torch.compile(program, backend=Spy())
    (facts, ours), (expected, theirs) = observed(compiled, *arguments()), observed(program, *arguments())
    assert facts == expected
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    places = allowed_writes(program, arguments)
    ours, theirs = (after_writes(each, *arguments(), places) for each in (compiled, program))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert kernels_run(compiled, *arguments()[1])[1]


def test_a_graph_that_changes_a_shape_in_place_is_left():
    def program(x):
        a = x.sin()
        b = a.reshape(6, 4).tanh() * 2
        return a.t_(), b

    x, spy = torch.randn(4, 6), Spy()
    torch.testing.assert_close(torch.compile(program, backend=spy)(x), program(x))
    assert "t_ changes a tensor's shape in place" in spy.planned[0].reason


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_come_to_share_memory(mode):
    def program(x, y):
        a = (y * 2).sin()
        x.add_(1)
        return a.tanh() + y

    compiled = torch.compile(program, backend=(spy := Spy()))
    with mode():
        compiled(torch.randn(4, 6), torch.randn(4, 6))
        ours, theirs = torch.randn(24).repeat(2, 1).clone().chunk(2)
        torch.testing.assert_close(*(f(x.view(4, 6), x.view(4, 6)) for f, x in ((compiled, ours), (program, theirs))))
    assert spy.fused


def test_a_symbolic_size_that_comes_to_zero():
    def program(x):
        return torch.cat((-(x * x)[..., 2:].sin(), x[..., :2].sin().tanh()), -1)

    x, spy = torch.randn(1, 6, 2, requires_grad=True), Spy()
    torch.testing.assert_close(torch.compile(program, backend=spy, dynamic=True)(x), program(x))
    assert spy.fused


def test_a_view_as_another_dtype_is_no_cast():
    def program(x):
        return (x * 2).view(torch.bfloat16).float().abs().add(1).log()

    x, spy = torch.randn(4, 6).half(), Spy()
    torch.testing.assert_close(torch.compile(program, backend=spy)(x), program(x))
    assert spy.fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "jump",
    [
        lambda x, bound: x * (x > 0.1) + x * (x == 0.3) + x * x.le(0.7),
        lambda x, bound: x * (x >= bound) + x * (x > bound),
        lambda x, bound: x.clamp(0.1, 0.3) + x.clamp(min=0.7) + x.clamp(max=0.7),
        lambda x, bound: F.hardtanh(x, 0.1, 0.7) + F.threshold(x, 0.3, 2.0),
    ],
)
def test_a_number_is_compared_as_pytorch_compares_it(jump, dtype):
    x, bound = torch.tensor([0.1, 0.3, 0.7] * 16, dtype=dtype, requires_grad=True), torch.tensor(0.3)
    ours, theirs = torch.compile(jump, backend=(spy := Spy()))(x, bound), jump(x, bound)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
    assert spy.fused


@pytest.mark.parametrize(
    "program",
    [
        lambda x, keep: (x * 2).masked_fill(~keep, -INF).softmax(-1),
        lambda x, keep: (x * 2 + torch.where(keep, 0.0, torch.finfo(x.dtype).min)).softmax(-1),
        lambda x, keep: torch.where(keep, x.masked_fill(~keep, NAN), 1.0).tanh() * x,
        lambda x, keep: (x * 2).masked_fill(~keep, -INF).softmax(-1).masked_fill(~keep, 0) * 3,
        lambda x, keep: torch.maximum(x * keep, x.relu()).abs() + (x * keep).amax(-1, keepdim=True),
    ],
)
def test_masked_rows_and_ties(program):
    x, keep = torch.randn(4, 6, requires_grad=True), torch.ones(4, 6, dtype=torch.bool).tril(-1)
    ours, theirs = torch.compile(program, backend=(spy := Spy()))(x, keep), program(x, keep)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    g = torch.randn(4, 6)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, g) for y in (ours, theirs)), equal_nan=True)
    assert spy.fused
