"""Running a program with the backend and without it."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nonlin.torch._compiling import backend, options, planning


class Spy:
    """A backend that is nonlin's, and remembers what that did. `fused` has each stretch's calls, as in "add+relu"."""

    def __init__(self, **given):
        self.options, self.planned, self.graphs = options.options_of(given), [], 0

    def __call__(self, graph, example_inputs):
        forward, planned = backend.compiled(graph, self.options)
        self.planned += planned
        self.graphs += 1
        return forward

    @property
    def fused(self):
        return [each.runner.stretch.name for each in self.planned if isinstance(each, planning.Fused)]


def saved_bytes(function, *args, weights=()):
    """The function's result, and the bytes of the storages that it saves for the backward pass."""
    saved = {}

    def pack(tensor):
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function(*args)
    free = {StorageWeakRef(each.untyped_storage()) for each in weights}
    return result, sum(size for storage, size in saved.items() if storage not in free)


def kernels_run(function, *args):
    """The function's result, and the names of the kernels of nonlin that it ran, not counting a backward pass."""
    with torch.profiler.profile() as profile:
        result = function(*args)
    names = [event.name for event in profile.events()]
    return result, [
        name.removeprefix("nonlin::") for name in names if name.startswith("nonlin::") and "Backward" not in name
    ]
