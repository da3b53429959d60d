"""Tiny models from transformers and diffusers: none raises, differs from eager, or takes more memory."""

import copy
from functools import cache

import pytest
import torch
from support.architectures import ARCHITECTURES, build
from support.compiling import Spy, kernels_run, saved_bytes
from support.peaks import peak
from torch.utils._pytree import tree_leaves

from nonlin.torch import patch

EVERY_RUN = ("gpt_oss", "resnet")
# A kernel keeps a row's statistics in float64, and eager PyTorch in float32. With rows of 16 or 32 numbers, that shows.
STATISTICS = 1.01


class Variants:
    """Dynamo's work takes longest, so each of its graphs is compiled in several ways, of which `chosen` runs."""

    def __init__(self, model):
        self.chosen, self._spies = None, {"default": Spy(), "same draws": Spy(dropout=False)}
        self._compiled = torch.compile(model, backend=self._backend)

    def _backend(self, graph, example_inputs):
        forwards = {name: spy(graph, example_inputs) for name, spy in self._spies.items()} | {"dynamo": graph.forward}
        return lambda *args: forwards[self.chosen](*args)

    def __getitem__(self, name):
        def run(**inputs):
            self.chosen = name
            return self._compiled(**inputs)

        return run


class Step:
    """A training step or an inference, each time from the same buffers and the same seed."""

    def __init__(self, model, inputs, is_training):
        self._model, self._inputs, self._is_training = model.train(is_training), inputs, is_training
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._buffers = {name: each.clone() for name, each in model.named_buffers()}

    def forward(self, run):
        for name, each in self._model.named_buffers():
            each.data.copy_(self._buffers[name])
        torch.manual_seed(1)
        with torch.set_grad_enabled(self._is_training):
            return [y for y in tree_leaves(run(**self._inputs)) if isinstance(y, torch.Tensor)]

    def __call__(self, run):
        outputs, parameters = self.forward(run), self._parameters
        results = {f"output {k}": y for k, y in enumerate(outputs)}
        if self._is_training:
            ends = [y for y in outputs if y.requires_grad]
            seeds = [_seed(y.shape, y.dtype) for y in ends]
            gradients = torch.autograd.grad(ends, [*parameters.values()], seeds, allow_unused=True)
            results |= {f"gradient of {name}": each for name, each in zip(parameters, gradients, strict=True)}
        return results

    def results(self, run):
        return self(run) | {f"buffer {name}": each.clone() for name, each in self._model.named_buffers()}

    def saved(self, run):
        return saved_bytes(self.forward, run, weights=[*self._model.parameters(), *self._model.buffers()])[1]

    def in_float64(self):
        model = copy.deepcopy(self._model).double()
        for name, each in model.named_buffers():
            each.copy_(self._buffers[name])
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in self._inputs.items()}
        return Step(model, inputs, self._is_training).results(model)


@cache
def _seed(shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(dtype)


def _form(x):
    if x is None:
        return None
    return x.dtype, x.shape, x.requires_grad, [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]


def _distance(x, y):
    return torch.where(x == y, 0, x.double() - y.double()).norm().item()


def assert_same(step, ours, eager):
    """Within 10^-5 of eager's norm. Where terms cancel, at most 4 times as far from float64 as eager is."""
    assert {name: _form(x) for name, x in ours.items()} == {name: _form(x) for name, x in eager.items()}
    exact = cache(step.in_float64)
    for name, x in ours.items():
        if x is None or _distance(x, eager[name]) <= 1e-5 * eager[name].double().nan_to_num(0, 0, 0).norm():
            continue
        assert _distance(x, exact()[name]) <= 4 * _distance(eager[name], exact()[name]), name


MODES = pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
NAMES = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EVERY_RUN else pytest.mark.architectures) for name in ARCHITECTURES]
)


@MODES
@NAMES
def test_an_architecture_is_as_in_eager_and_takes_no_more_memory(name, is_training, any_size, record_property):
    model, inputs = build(name)
    step, variants = Step(model, inputs, is_training), Variants(model)
    eager = step.results(model)
    assert not any(x.isnan().any() for x in eager.values() if x is not None)
    assert_same(step, step.results(variants["same draws"]), eager)
    step(variants["default"])
    assert kernels_run(step.forward, variants["default"])[1]

    # transformers builds masks under Dynamo that it skips otherwise, whatever the backend.
    runs = variants["default"], model, variants["dynamo"]
    for measure in [lambda run: peak(step, run), step.saved][: 1 + is_training]:
        ours, *theirs = sizes = [*map(measure, runs)]
        record_property("bytes", sizes)
        assert ours <= STATISTICS * max(theirs)


@MODES
@NAMES
def test_a_patched_architecture_is_as_in_eager(name, is_training, any_size):
    with torch.random.fork_rng():  # weight_norm's modules cannot be copied
        twin, _ = build(name)
    model, inputs = build(name)
    patch(twin, recompute=True)
    step, patched = Step(model, inputs, is_training), Step(twin, inputs, is_training)
    assert_same(step, patched.results(twin), step.results(model))
    assert kernels_run(patched.forward, twin)[1]


def test_there_are_more_than_a_hundred():
    assert len(ARCHITECTURES) >= 115
