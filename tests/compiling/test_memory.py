"""What a compiled program keeps for the backward pass, and that its peak is never above eager's."""

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from support.peaks import peak
from torch import nn
from torch.nn import functional as F

ROWS, WIDTH = 256, 128
UNIT = 4 * ROWS * WIDTH  # the bytes of an input


class Program(nn.Module):
    """A function of some layers and an input, which is a matrix or a batch of pictures."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6))
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1, bias=False) for _ in range(4))
        self.batch, self.group, self.layer = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.LayerNorm(WIDTH)
        self.bias = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.function(self, x)


def pictures(x):
    return x.view(4, 8, 32, 32)


def in_place(m, x):
    h = m.linears[0](x)
    h += m.bias
    return h.relu_()


def in_place_on_two(m, x):
    h = m.linears[0](x)
    h *= m.linears[1](x)
    return m.linears[2](h.relu_()[:8])


def many_branches(m, x):
    return sum(F.gelu(linear(x)) for linear in m.linears)


def terms_made_first(m, x):
    a, b, c, d = (linear(x) for linear in m.linears[:4])
    a += b
    a += c
    a += d
    return a


def weighted_terms(m, x):
    return sum(linear(x) * (k + 2) for k, linear in enumerate(m.linears))


def many_results(m, x):
    h = m.linears[0](x).tanh()
    scaled = h * 2
    return sum(linear(scaled + k).mean(0) for k, linear in enumerate(m.linears))


def input_that_may_change(m, x):
    return m.linears[0]((x + m.bias).tanh() * (x * 2).sigmoid())


def short_rows(m, x):
    return F.layer_norm(m.linears[0](x).view(-1, 4), (4,))


def wide_recipe(m, x):
    h = F.pad(m.linears[0](x), (0, 0, 0, 16))
    return m.linears[1](h)[:4]


def chain_of_recipes(m, x):
    h = F.pad(F.silu(m.layer(m.linears[0](x))), (0, 0, 0, 8)).repeat(2, 1)
    return m.linears[1](h).mean(0)


def waiting_member(m, x):
    gate = m.linears[0](x).mean(1, keepdim=True)
    return m.linears[2](m.linears[1](x)) * gate.sigmoid()


def waiting_loss(m, x):
    loss = F.mse_loss(m.linears[0](x), x) * 2
    return F.silu(m.linears[2](m.linears[1](x))).max() + (loss + 1)


def conv_norm_act_conv(m, x):
    return m.convs[1](F.silu(m.batch(m.convs[0](pictures(x)))))


def group_norm_act_conv(m, x):
    return m.convs[1](F.silu(m.group(m.convs[0](pictures(x)))))


def squeeze_excite(m, x):
    h = F.silu(m.batch(m.convs[0](pictures(x))))
    return m.convs[2](h * m.convs[1](F.adaptive_avg_pool2d(h, 1)).sigmoid())


def padded(m, x):
    return m.convs[1](F.pad(F.relu6(m.batch(m.convs[0](pictures(x)))), (0, 1, 0, 1)))


def residual_sums(m, x):
    for linear in m.linears[:3]:
        x = x + linear(m.layer(x))
    return x


def leaky_chain(m, x):
    h = m.linears[0](x)
    return m.linears[3](F.leaky_relu(h + m.linears[2](F.leaky_relu(m.linears[1](F.leaky_relu(h, 0.1)), 0.1)), 0.1))


def leaky_branches(m, x):
    h = m.linears[0](x)
    return sum(h + linear(F.leaky_relu(h, 0.1)) for linear in m.linears[1:4])


def lstm_cell(m, x):
    i, f, g, o, c = (linear(x) for linear in m.linears[:5])
    return m.linears[5](o.sigmoid() * (f.sigmoid() * c + i.sigmoid() * g.tanh()).tanh())


def lstm(m, x):
    h = c = x
    for _ in range(4):
        i, f, g, o = (linear(h) for linear in m.linears[:4])
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


def repeated_keys(m, x):
    keys = m.linears[0](x).view(2, 1, -1, WIDTH).expand(2, 4, -1, WIDTH).reshape(8, -1, WIDTH)
    return (keys @ m.linears[1].weight).mean(1)


def two_layers_of_repeated_keys(m, x):
    """Alone, a copy that is made again beside its source would lift the peak."""
    return repeated_keys(m, x) + repeated_keys(m, x)


def attention(m, x):
    q, k, v = (linear(x).view(2, -1, WIDTH) for linear in m.linears[:3])
    return (q @ k.mT * 0.1 + m.bias).softmax(-1) @ v


# In units, beside the input: what eager code keeps, and what is left of that.
SAVINGS = {
    conv_norm_act_conv: (3, 1), group_norm_act_conv: (3, 1), squeeze_excite: (4, 1), padded: (3.06, 1),
    residual_sums: (5, 2), leaky_chain: (6, 3), attention: (4, 4),
    leaky_branches: (4, 1), lstm: (26, 20), two_layers_of_repeated_keys: (8, 2),
}  # fmt: skip
# Fusing these regardless would lift the peak.
HAZARDS = [in_place, in_place_on_two, terms_made_first, weighted_terms, lstm_cell, repeated_keys, waiting_loss]
OTHERS = [many_branches, many_results, input_that_may_change, short_rows, wide_recipe, chain_of_recipes, waiting_member]


def name_of(function):
    return function.__name__


def saved(run, model, x):
    return saved_bytes(run, x, weights=[x, *model.parameters(), *model.buffers()])[1]


@pytest.mark.parametrize("function", SAVINGS, ids=name_of)
def test_only_what_heavy_operations_give_is_kept(function):
    model, x = Program(function), torch.randn(ROWS, WIDTH)
    sizes = [saved(run, model, x) / UNIT for run in (model, torch.compile(model, backend="nonlin", fullgraph=True))]
    assert sizes == pytest.approx(SAVINGS[function], rel=0.06)


@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize(
    "function", [*HAZARDS, *(pytest.param(each, marks=pytest.mark.long) for each in (*OTHERS, *SAVINGS))], ids=name_of
)
def test_the_peak_never_rises(function, is_training):
    model, x = Program(function), torch.randn(ROWS, WIDTH)
    compiled = torch.compile(model, backend="nonlin", fullgraph=True)

    def step(run):
        with torch.set_grad_enabled(is_training):
            y = run(x)
        if is_training:
            torch.autograd.grad(y, [*model.parameters()], torch.ones_like(y), allow_unused=True)

    step(compiled)
    assert peak(step, compiled) <= 1.01 * peak(step, model) + 4096
    if is_training:
        assert saved(compiled, model, x) <= 1.01 * saved(model, model, x) + 4096


def test_only_the_group_at_the_peak_is_left():
    def function(m, x):
        return F.silu(m.linears[1](in_place(m, x)[:64])) * m.bias

    model, x, spy = Program(function), torch.randn(ROWS, WIDTH), Spy()
    compiled = torch.compile(model, backend=spy)
    with torch.no_grad():
        compiled(x)
        assert kernels_run(compiled, x)[1] == ["silu+mul"]
    assert [each.node.name for each in spy.planned if "peak" in (getattr(each, "reason", None) or "")] != []


def test_a_tensor_without_plain_sizes_does_not_upset_the_estimate():
    def function(rows, x):
        return (rows * 2).values(), F.silu(x) * 2

    rows = torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)
    x, spy = torch.randn(ROWS, WIDTH), Spy()
    torch.testing.assert_close(torch.compile(function, backend=spy)(rows, x), function(rows, x))
    assert spy.fused == ["silu+mul"]
