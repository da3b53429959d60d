"""What a user stored with an earlier release must load in this one.

Never write an existing file again. When a release stores something new, run this file to add one for that release.
"""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from support.modules import kernels_in
from torch import nn

import nonlin
import nonlin.torch as nt

STORED = Path(__file__).parent / "stored"
RELEASES = sorted(each.name for each in STORED.glob("[0-9]*"))
OTHERS = {"backend", "explain", "ActivationModule", "Learnable", "Report", "patch", "recompute", "register", "unpatch"}


def modules():
    arguments = {"Threshold": (0.5, -1.0), "PReLU": (4,), "Snake": (4, 1.5, 2.0), "ScaledSoftplus": (0.5, 3.0)}
    arguments |= {"LayerNorm": (6,), "RMSNorm": (6,), "GroupNorm": (2, 4), "Softmax": (-1,), "LogSoftmax": (-1,)}
    arguments |= {f"BatchNorm{rank}d": (4,) for rank in (1, 2, 3)}
    made = {name: getattr(nt, name)(*arguments.get(name, ())) for name in nt.__all__ if name not in OTHERS}
    beta = nt.Learnable(1.5, 6, dim=-1, positive=True)
    return nn.ModuleDict(made | {"generic": nt.ActivationModule(nonlin.swish, beta=beta, precision="high")}).eval()


def load(release, name):
    return torch.load(STORED / release / f"{name}.pt", weights_only=name in ("state_dict", "expected"))


def test_there_is_something_to_load():
    assert "0.1.0" in RELEASES and len([*STORED.glob("0.1.0/examples/*.pt")]) == 3


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("form", ["modules", "state_dict"])
def test_stored_modules_compute_what_they_did(release, form):
    expected, loaded = load(release, "expected"), load(release, form)
    if form == "state_dict":
        state, loaded = loaded, nn.ModuleDict({name: each for name, each in modules().items() if name in expected})
        loaded.load_state_dict(state)
    assert set(loaded) == set(expected) - {"x", "patched"}
    for name, module in loaded.items():
        assert name in repr(module) or name == "generic"
        torch.testing.assert_close(module(expected["x"]), expected[name], msg=name)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_patched_model_is_still_patched(release, any_size):
    expected, model = load(release, "expected"), load(release, "patched")
    y = model(expected["x"])
    torch.testing.assert_close(y, expected["patched"])
    assert kernels_in(y) == 2
    assert nt.patch(model).recompute
    nt.unpatch(model)
    assert [type(each) for each in (model, model[1], model[3])] == [nn.Sequential, nn.GELU, nn.PReLU]


@pytest.mark.parametrize("file", sorted(STORED.glob("*/examples/*.pt")), ids=lambda file: file.stem)
def test_a_stored_example_gives_its_value_and_gradient(file):
    """Formulas from a script are among them, which are pickled by value."""
    example = torch.load(file, weights_only=False)
    y = example["stored"](x := example["x"].detach().requires_grad_())
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (example["y"], example["dx"]))


def patched():
    model = nn.Sequential(nn.Linear(6, 6), nn.GELU("tanh"), nn.Linear(6, 6), nn.PReLU(4))
    nt.patch(model, recompute=True)
    return model


def test_pickles_name_no_private_module():
    stream = pickletools.genops(pickle.dumps([modules(), patched()], protocol=2))
    named = {argument.split()[0] for opcode, argument, _ in stream if opcode.name == "GLOBAL"}
    assert {name for name in named if name.startswith("nonlin")} == {"nonlin.torch"}


if __name__ == "__main__":
    folder = STORED / nonlin.__version__
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x, trained, model = 3 * torch.randn(1, 4, 6), modules(), patched()
    del trained["BatchNorm2d"], trained["BatchNorm3d"]  # x has not their rank, and their state is BatchNorm1d's
    with torch.no_grad():
        for each in trained.parameters():
            each += torch.rand_like(each) / 2
        outputs = {"x": x, "patched": model(x)} | {name: module(x) for name, module in trained.items()}
    files = {"modules": trained, "state_dict": trained.state_dict(), "patched": model, "expected": outputs}
    for name, value in files.items():
        torch.save(value, folder / f"{name}.pt")
