"""The modules for norms, softmax and dropout, beside PyTorch's."""

import copy
import inspect
import pickle

import pytest
import torch
from support.modules import assert_same, kernels_in
from torch import nn
from torch.testing import assert_close

import nonlin
import nonlin.torch as nt
from nonlin import math as m

IMAGE = (3, 4, 2, 5)
CASES = [
    ("Softmax", IMAGE, {"dim": 1}),
    ("LayerNorm", IMAGE, {"normalized_shape": (2, 5), "eps": 0.1}),
    ("BatchNorm2d", IMAGE, {"num_features": 4, "momentum": None}),
    ("LogSoftmax", IMAGE, {"dim": -1}),
    ("RMSNorm", IMAGE, {"normalized_shape": 5}),
    ("RMSNorm", IMAGE, {"normalized_shape": [2, 5], "eps": 0.1, "elementwise_affine": False}),
    ("LayerNorm", IMAGE, {"normalized_shape": 5, "bias": False}),
    ("GroupNorm", IMAGE, {"num_groups": 2, "num_channels": 4}),
    ("GroupNorm", (3, 4, 5), {"num_groups": 4, "num_channels": 4, "affine": False}),
    ("BatchNorm1d", (5, 4), {"num_features": 4, "momentum": 0.3}),
    ("BatchNorm1d", (3, 4, 5), {"num_features": 4, "affine": False}),
    ("BatchNorm2d", IMAGE, {"num_features": 4, "track_running_stats": False}),
    ("BatchNorm2d", (0, 4, 2, 5), {"num_features": 4}),
    ("BatchNorm3d", (*IMAGE, 2), {"num_features": 4}),
]


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def pair(name, options):
    ours, theirs = (getattr(each, name)(**options).double() for each in (nt, nn))
    for k, parameter in enumerate(theirs.parameters()):
        parameter.data = randn(*parameter.shape, seed=k)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [pytest.param(*each, marks=() if k < 3 else pytest.mark.long) for k, each in enumerate(CASES)],
)
def test_a_module_trains_and_evaluates_as_pytorchs(name, shape, options):
    ours, theirs = pair(name, options)
    for step, training in enumerate((True, True, False)):
        assert_same(theirs.train(training), ours.train(training), 3 * randn(*shape, seed=step) + 1)
        assert_close(ours.state_dict(), theirs.state_dict())
    assert kernels_in(ours(randn(*shape).requires_grad_())) == 1


@pytest.mark.parametrize(("name", "shape", "options"), [*CASES, ("Dropout", IMAGE, {"p": 0.25, "inplace": True})])
def test_a_module_has_pytorchs_interface(name, shape, options):
    ours, theirs = pair(name, options)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    own, their = (inspect.signature(type(each)).parameters for each in (ours, theirs))
    assert [*own] == [*their, "precision", "save"]
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin) is type(ours) and twin.state_dict()._metadata == theirs.state_dict()._metadata
        assert_close(twin.state_dict(), theirs.state_dict())
    assert b"nonlin.torch._" not in pickle.dumps(ours)
    with torch.device("meta"):
        hollow = getattr(nt, name)(**options)
        assert hollow(torch.empty(shape)).shape == shape
    if hollow.state_dict():
        hollow.to_empty(device="cpu").reset_parameters()
        assert_close(hollow.state_dict(), type(theirs)(**options).state_dict())
        assert {each.dtype for each in nn.utils.skip_init(type(ours), **options, dtype=torch.half).parameters()} <= {
            torch.half
        }


def test_a_checkpoint_without_a_count_of_batches_loads():
    state = {k: v for k, v in nn.BatchNorm2d(4).state_dict().items() if k != "num_batches_tracked"}
    assert not any(nt.BatchNorm2d(4).load_state_dict(state))


def test_pytorchs_tools_and_patch_take_the_modules():
    model = nn.Sequential(nt.BatchNorm2d(4), nt.Softmax(1), nt.Dropout(), nn.GELU())
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))[0]) is nn.SyncBatchNorm
    report = nt.patch(model)
    assert ([each.kind for each in report.replaced], report.skipped) == (["GELU"], ())


class Block(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.norm, self.gate, self.up = library.LayerNorm(5), nn.Linear(5, 8), nn.Linear(5, 8)
        self.drop, self.batch = library.Dropout(), library.BatchNorm2d(4)

    def forward(self, x):
        x = self.norm(self.batch(x))
        return self.drop(nn.functional.silu(self.gate(x)) * self.up(x))


def test_patching_a_module_that_calls_them_changes_nothing():
    model = Block(nt).double()
    twin = copy.deepcopy(model)
    nt.patch(twin, recompute=True)
    assert_close(twin.state_dict(), model.state_dict())
    assert_same(model, twin, randn(*IMAGE))
    assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(("shape", "message"), [((1, 4), "more than one"), ((3, 5), "shape"), (IMAGE, "2D or 3D")])
def test_a_bad_batch_changes_no_buffer(shape, message):
    module = nt.BatchNorm1d(4)
    with pytest.raises(ValueError, match=message):
        module(torch.randn(shape))
    assert_close(module.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


def test_statistics_that_are_no_longer_tracked_stay():
    ours, theirs = pair("BatchNorm2d", {"num_features": 4})
    ours.track_running_stats = theirs.track_running_stats = False
    assert_close((ours(randn(*IMAGE)), ours.state_dict()), (theirs(randn(*IMAGE)), theirs.state_dict()))


def test_a_softmax_without_an_axis_guesses_as_pytorchs():
    with pytest.warns(UserWarning, match="implicit choice"):
        found = nt.Softmax()(randn(*IMAGE))
    assert_close(found, randn(*IMAGE).softmax(1))


def test_dropout_that_drops_nothing_neither_copies_nor_draws():
    x, state = torch.ones(100), torch.get_rng_state()
    assert nt.Dropout().eval()(x) is x and nt.Dropout(0.0)(x) is x
    assert torch.equal(torch.get_rng_state(), state)
    assert nt.Dropout(0.75, inplace=True)(x) is x and set(x.tolist()) == {0, 4}


@nonlin.activation(static="groups")
def group_block(x, groups, weight, bias):
    return nonlin.silu(nonlin.group_norm(x, groups, weight, bias))


@nonlin.activation
def scaled_l2(x, gain, dim=1):
    return gain * x * m.rsqrt(m.sum(x * x, dim))


@pytest.mark.parametrize(
    ("function", "options", "reference"),
    [
        (group_block, {"groups": 2, "weight": nt.Learnable(2.0, 4), "bias": nt.Learnable(0.5, 4)},
         lambda x: nn.functional.silu(2 * nn.functional.group_norm(x, 2) + 0.5)),
        (scaled_l2, {"gain": nt.Learnable(2.0, 4)}, lambda x: 2 * nn.functional.normalize(x)),
        (nonlin.rms_norm, {"normalized_shape": (5,), "weight": nt.Learnable(2.0, 5)},
         lambda x: 2 * nn.functional.rms_norm(x, (5,))),
    ],
)  # fmt: skip
def test_the_module_for_any_formula_takes_reductions(function, options, reference):
    module = pickle.loads(pickle.dumps(nt.ActivationModule(function, **options, dtype=torch.float64)))
    assert_close(module(randn(*IMAGE)), reference(randn(*IMAGE)))


def test_the_module_for_any_formula_keeps_running_statistics():
    statistics = {"running_mean": torch.zeros(4), "running_var": torch.ones(4)}
    ours = nt.ActivationModule(nonlin.batch_norm, **statistics, dtype=torch.float64)
    theirs = nn.BatchNorm2d(4, affine=False).double()
    for training in (True, False):
        assert_close(ours.train(training)(randn(*IMAGE)), theirs.train(training)(randn(*IMAGE)))


@pytest.mark.parametrize(
    ("name", "args"), [("LayerNorm", [4]), ("Softmax", [1]), ("GroupNorm", [3, 3]), ("BatchNorm1d", [3])]
)
def test_a_view_may_follow(name, args):
    x = torch.randn(2, 4, 3).transpose(1, 2)
    assert_close(getattr(nt, name)(*args)(x).view(6, 4), getattr(nn, name)(*args)(x).reshape(6, 4))


def test_training_between_an_evaluation_and_its_backward_pass():
    module, x = nt.BatchNorm1d(3), torch.randn(4, 3, requires_grad=True)
    y = module.eval()(x)
    module.train()(5 * torch.randn(4, 3))
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, (1 + module.eps) ** -0.5))


def test_fx_traces_a_batch_norm():
    module, x = nn.Sequential(nt.BatchNorm2d(3)).eval(), torch.randn(2, 3, 4, 4)
    assert_close(torch.fx.symbolic_trace(module)(x), module(x))


def test_dropout_in_place_writes_nothing_in_evaluation():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    y = x.relu()
    assert nonlin.dropout(y, 0.5, False, True) is y
    y.sum().backward()
    assert x.grad.tolist() == [0, 1]
