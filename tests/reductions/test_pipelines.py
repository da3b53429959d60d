"""Light stages share a kernel once there are many blocks, and their float32 column sums go a few rows at a time."""

import pytest
import torch
from support.plain import both, derivatives, noise
from support.ulp import same_bits

import nonlin
from nonlin._backends.cpu import blocked

long = pytest.mark.long
CASES = [
    pytest.param(lambda n, x, w, b: n.layer_norm(x, (203,), w, b), [(1501, 203), (203,), (203,)], id="layer_norm"),
    pytest.param(lambda n, x: x - n.mean(x, 1), [(9, 50, 1001)], id="two loops are cut", marks=long),
    pytest.param(lambda n, x, w: n.rms_norm(x, (4100,), w, 1e-6), [(67, 4100), (4100,)], id="wide", marks=long),
    pytest.param(
        lambda n, x, w, b: n.relu(n.batch_norm(x, None, None, w, b, True)),
        [(5, 67, 999), (67,), (67,)],
        id="batch_norm",
        marks=long,
    ),
]


@pytest.mark.parametrize(("formula", "shapes"), CASES)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=long)], ids=str)
def test_a_pipeline_has_the_bits_of_its_stages(formula, shapes, dtype, monkeypatch):
    args = [noise(shape, k, dtype) for k, shape in enumerate(shapes)]
    joint, made = blocked.Blocked._joint, []
    monkeypatch.setattr(blocked.Blocked, "_joint", lambda self: made.append(self) or joint(self))
    (f, plain), (again, _) = both(formula), both(formula)
    found, true = derivatives(f, args, 1), derivatives(plain, [each.double() for each in args], 1)
    assert made
    for ours, exact in zip([*found[0], *found[1]], [*true[0], *true[1]], strict=True):
        assert (ours - exact).abs().max() <= 8 * torch.finfo(dtype).eps * exact.abs().max()
    monkeypatch.setattr(blocked.Blocked, "depth", 1)
    apart = derivatives(again, args, 1)
    assert all(map(torch.equal, [*found[0], *found[1]], [*apart[0], *apart[1]]))


def test_a_pipeline_in_place():
    x = noise((1501, 203), 0, torch.float32)
    expected = nonlin.layer_norm(x, (203,))
    assert same_bits(nonlin.layer_norm(x, (203,), out=x), expected)


def test_a_stage_with_too_many_operands_is_refused():
    f = nonlin.activation(lambda x: sum(nonlin.math.sum(x + k, -1) * x for k in range(210)))
    with pytest.raises(ValueError, match="at most 200 operands"):
        f(torch.ones(3, 40))
