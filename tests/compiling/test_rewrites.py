"""Rewrites that let a stretch reach further: past views, through calls in disguise, and to equal calls."""

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from torch.nn import functional as F

import nonlin

pytestmark = pytest.mark.usefixtures("any_size")
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])


class Watch(Spy):
    """It also fails if the backend adds a guard, and knows the calls that were left."""

    def __call__(self, graph, example_inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        sizes = next(x for x in values if isinstance(x, torch.Tensor)).fake_mode.shape_env
        before = len(sizes.guards), dict(sizes.replacements)
        forward = super().__call__(graph, example_inputs)
        assert (len(sizes.guards), sizes.replacements) == before
        return forward

    @property
    def left(self):
        return [
            getattr(each.node.target, "__name__", each.node.target) for each in self.planned if hasattr(each, "node")
        ]


def cases(table, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in table]


def tensors(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def derivatives(function, args):
    y, leaves = function(*args), [x for x in args if x.requires_grad]
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    first = torch.autograd.grad((y * weights).sin().sum(), leaves, create_graph=True)
    return y, first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


def compared(function, *args, dynamic=False):
    spy = Watch()
    compiled = torch.compile(function, backend=spy, fullgraph=True, dynamic=dynamic)
    ours, theirs = derivatives(compiled, args), derivatives(function, args)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert ours[0].stride() == theirs[0].stride()
    assert (ours[0]._base is None) == (theirs[0]._base is None)
    assert kernels_run(compiled, *args)[1] == spy.fused
    return spy


def heavy(x):
    """No stretch takes it, and its result is laid out as its operand is."""
    return x.flip(-1)


def residual(a, b):
    h = a + b
    return heavy(F.layer_norm(h.transpose(1, 2), (h.shape[1],))).transpose(1, 2) @ h.mT


VIEWS = {
    "scale": (lambda x, g, y: x + (g * y).permute(0, 3, 1, 2), [(2, 5, 3, 4), (5,), (2, 3, 4, 5)], ["mul+add"]),
    "split axis": (
        lambda h, b, g: F.gelu(h + b).view(h.shape[0], 3, -1) * g, [(5, 12), (12,), (3, 4)], ["add+gelu+mul"]
    ),
    "norm first": (lambda x: heavy(F.silu(x.softmax(-1).transpose(1, 2))), [(2, 3, 4)], ["softmax+silu"]),
    "norm last": (lambda a, b: (a + b).movedim(1, -1).softmax(-1), [(2, 3, 4), (3, 1)], ["add+softmax"]),
    "attention": (
        lambda s, m: ((s * 0.3).view(m.shape[0], -1, *s.shape[1:]) + m).softmax(-1),
        [(6, 4, 5), (2, 1, 4, 5)], ["mul+add+softmax"],
    ),
    "two up": (lambda x, g: x.tanh().flatten(2).mT * g, [(2, 3, 4, 5), (3,)], ["tanh+mul"]),
    "two down": (
        lambda x, g: heavy(x.softmax(1).flatten(2).mT * g), [(2, 3, 4, 5), (3,)], ["softmax+mul"]
    ),
    "new axis": (lambda x, g: x.tanh()[None, :, None].squeeze(0) * g, [(3, 4), (3, 1, 1)], ["tanh+mul"]),
    "partly broadcast": (lambda x, b: heavy((x + b).flatten(1).tanh()), [(2, 3, 4), (4,)], ["add+tanh"]),
    "square": (lambda x, b, c: (x * b).t() + c, [(4, 4), (4,), (4,)], ["mul+add"]),
}  # fmt: skip


@static_and_dynamic
@pytest.mark.parametrize("case", cases(VIEWS, "attention", "two down", "square"))
def test_a_view_does_not_end_a_stretch(case, dynamic):
    function, shapes, fused = VIEWS[case]
    assert compared(function, *tensors(*shapes), dynamic=dynamic).fused == fused


def test_other_readers_get_a_moved_member_as_it_was():
    assert compared(residual, *tensors((2, 3, 4), (4,))).fused == ["add+layer_norm"]


@pytest.mark.long
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(-1).t().tanh(),  # the result would become a view
        lambda x: x.softmax(-1).t().softmax(-1),
        lambda x: x.tanh().t().reshape(-1).softmax(0),  # a copy
    ],
)
def test_a_view_stays_where_it_has_to(function):
    assert len(compared(function, *tensors((3, 4))).fused) == 2


def test_a_call_that_chooses_its_own_strides_stays_in_its_axes():
    mask = torch.rand(3, 4) < 0.5
    compared(lambda x: x.masked_fill(mask, 2.0).t().tanh(), *tensors((3, 4)))


def test_a_member_may_meet_its_own_transpose():
    compared(lambda x: heavy(((h := x.tanh()) + h.t()).exp()), *tensors((4, 4)))


@pytest.mark.long
def test_a_size_that_comes_to_one_still_broadcasts():
    def function(x):
        two, one = x.chunk(2)
        return (F.silu(two) * one).view(-1, x.shape[-1]).softmax(-1)

    compared(function, *tensors((3, 4, 6)), dynamic=True)


def test_an_unread_call_adds_no_axes_to_a_result():
    def function(x, b):
        h = x.tanh()
        _ = h.unsqueeze(1) + b
        return h.exp()

    assert compared(function, *tensors((3, 4)), torch.ones(1, 1, 4, dtype=torch.float64)).fused == ["tanh+exp"]


def test_a_write_through_a_view_is_seen():
    def function(x):
        h = x + 1
        v = h.t()
        h[0] = 0
        return v.tanh()

    compared(function, *tensors((3, 4)))


def test_equal_calls_are_made_once():
    def function(x, a, b):
        return F.silu(x) @ a + F.silu(x).view(-1, 4) @ b + F.silu(-x) @ b

    assert compared(function, *tensors((3, 4), (4, 4), (4, 4))).fused.count("silu") == 1


def test_equal_calls_stay_apart_across_a_write():
    def function(x, a):
        h = x + 1
        first = h.sigmoid() @ a
        h.mul_(2)
        return first + h.sigmoid() @ a

    compared(function, *tensors((3, 4), (4, 4)))


def test_equal_calls_stay_apart_for_two_backward_passes():
    """If the two shared a node, the second pass would raise."""
    x, a = tensors((3, 4), (4, 4))
    for y in torch.compile(lambda x, a: (F.silu(x) @ a, F.silu(x) @ a.t()), backend="nonlin")(x, a):
        y.sum().backward()


def test_equal_dropouts_differ():
    x, a = tensors((30, 4), (4, 4))
    assert torch.compile(lambda x, a: F.dropout(x) @ a - F.dropout(x) @ a, backend="nonlin")(x, a).any()


def rotated(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), -1) * sin


@static_and_dynamic
@pytest.mark.parametrize(
    ("function", "splits"),
    [
        (rotated, 1),
        (lambda q, a, b: q[:, -1:] * q[:, :1].tanh() + q[:, 1:-1] * a[0] * b[0], 1),
        (lambda q, a, b: q[:, 1:] * q[:, :-1].tanh() * a[0] * b[0], 0),
        (lambda q, a, b: q[..., ::2] * q[..., 1::2].tanh() * (a * b).sum(), 0),
    ],
)
def test_slices_that_cover_a_tensor_are_one_split(function, splits, dynamic):
    assert compared(function, *tensors((2, 5, 6), (5, 6), (5, 6)), dynamic=dynamic).left.count("split") == splits


def geglu(h):
    up, gate = h.chunk(2, -1)
    return up * F.gelu(gate)


GATES = {
    "chunks": (lambda x, b: geglu(x * 2 + b), ["mul+add+gelu"]),
    "slices": (lambda x, b: (h := x + b)[:, 4:].tanh() * h[:, :4], ["add+tanh+mul"]),
    "across the bias": (lambda x, b: F.glu(x + b, 0), ["add+sigmoid+mul"]),
    "glu": (lambda x, b: F.glu(x).tanh() * b[4:], ["sigmoid+mul+tanh"]),
    "glu and a view": (lambda x, b: F.glu(x + b, 0).t().tanh() @ x[:3], ["add+sigmoid+mul+tanh"]),
    "packed": (lambda x, b: nonlin.geglu(x + b, approximate="tanh"), ["add+geglu"]),
    "two streams": (lambda x, b: geglu((x + heavy(x * b)).tanh()), ["mul", "tanh+gelu+mul"]),
}


@static_and_dynamic
@pytest.mark.parametrize("case", cases(GATES, "chunks", "glu and a view", "packed"))
def test_a_gate_is_one_stretch_with_its_neighbours(case, dynamic):
    function, fused = GATES[case]
    assert compared(function, *tensors((6, 8), (8,)), dynamic=dynamic).fused == fused


@static_and_dynamic
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_global_pool_joins_the_stretch_before_it(layout, dynamic):
    def function(x, w):
        h = F.silu(F.batch_norm(x, None, None, training=True))
        return F.interpolate(F.conv2d(F.adaptive_avg_pool2d(h, 1), w), scale_factor=2.0) + heavy(h)[..., :1, :1]

    x, w = tensors((2, 3, 4, 5), (3, 3, 1, 1))
    assert compared(function, x.contiguous(memory_format=layout), w, dynamic=dynamic).fused == ["batch_norm+silu+mean"]


def test_a_mask_of_integers_is_cast():
    mask = torch.randint(2, (3, 1))
    assert compared(lambda x, mask: (x.tanh() * mask).exp(), *tensors((3, 8)), mask).fused == ["tanh+mul+exp"]


@pytest.mark.parametrize(("reduction", "ignored"), [("mean", -100), ("sum", 0), ("none", 3)])
def test_cross_entropy_is_a_stretch(reduction, ignored):
    def function(x, target):
        return F.cross_entropy(x, target, ignore_index=ignored, reduction=reduction)

    x, target = torch.randn(36, 70, dtype=torch.float64), torch.tensor([0, ignored, 69, 1, 3, 1] * 6)
    x[2:, 2] = -torch.inf
    assert compared(function, x.requires_grad_(), target).fused == ["log_softmax+eq+where+sum"]


@pytest.mark.parametrize("bad", [70, -1])
def test_cross_entropy_refuses_a_target_out_of_range(bad):
    spy = Spy()
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        torch.compile(lambda x, t: F.cross_entropy(x, t), backend=spy)(*tensors((36, 70)), torch.full((36,), bad))
    assert spy.fused


def test_cross_entropy_keeps_no_more_and_lets_its_logits_change():
    def function(x, target):
        return F.cross_entropy(x, target)

    (x,), target, spy = tensors((256, 512)), torch.randint(512, (256,)), Spy()
    logits = x.clone()
    loss, size = saved_bytes(torch.compile(function, backend=spy), logits, target)
    expected, eager = saved_bytes(function, x, target)
    assert spy.fused
    assert size <= 1.02 * eager
    logits.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
