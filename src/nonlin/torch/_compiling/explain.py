"""Run one call through the backend, and watch. Each graph also runs as it was, on copies, to see what that saves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef

from nonlin._frontends.torch.context import is_plain
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.backend import compiled
from nonlin.torch._compiling.explanation import Call, Explanation, Stretch
from nonlin.torch._compiling.options import Options, options_of
from nonlin.torch._compiling.planning import Fused, Left

_WATCH: ContextVar[_Watch] = ContextVar("watch")


def explain(
    model: Callable[..., Any], /, *inputs: Any, options: Mapping[str, Any] | None = None, **keywords: Any
) -> Explanation:
    """What `torch.compile(model, backend="nonlin", options=options)` makes of `model(*inputs, **keywords)`. Print it.

    It makes that call once. Buffers, gradients and the random number generators are left as they were.
    """
    # So that the user's own compilations of this code do not reach their limit any sooner.
    apart: Any = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    run = torch.compile(model, backend=_watching(options_of(options)), dynamic=False, **apart)
    module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    token = _WATCH.set(watch := _Watch(module if isinstance(module, nn.Module) else nn.Module()))
    try:
        with _same_random_numbers(), watch.saving(watch.before, watch.after):
            run(*inputs, **keywords)
    finally:
        _WATCH.reset(token)
        watch.restore()
    return watch.explanation()


def _same_random_numbers() -> Any:
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


@cache
def _watching(options: Options) -> Callable[..., Any]:
    def explaining(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        forward, planned = compiled(graph, options)
        fused = [*map(_stretch, (each for each in planned if isinstance(each, Fused)))]
        left = [
            Call(nodes.name(each.node), nodes.place(each.node), each.reason)
            for each in planned
            if isinstance(each, Left) and each.reason and each.node.op.startswith("call")
        ]
        return lambda *args: _WATCH.get().run(graph.forward, forward, args, fused, left)

    return explaining


def _stretch(fused: Fused) -> Stretch:
    members = fused.group.members
    tensors = [each for each in (*members, *fused.group.inputs) if nodes.tensor(each) is not None]
    largest = nodes.value(max(tensors, key=nodes.elements))
    return Stretch((*map(nodes.name, members),), (*map(nodes.hint, largest.shape),), (*map(nodes.place, members),))


def _storage(x: Any) -> tuple[Any, int]:
    if is_plain(x) and x.layout is torch.strided:
        return StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()
    return object(), x.numel() * x.element_size()


class _Watch:
    def __init__(self, model: nn.Module) -> None:
        self.before, self.after = dict[Any, int](), dict[Any, int]()
        self._fused, self._left, self._graphs = list[Stretch](), list[Call](), 0
        self._gradients: dict[nn.Parameter, Tensor | None] = {}
        self._buffers = [(each, *pair) for each in model.modules() for pair in each.named_buffers(recurse=False)]
        self._contents = {buffer: buffer.detach().clone() for _, _, buffer in self._buffers}
        for each in model.parameters():
            self._spare(each)

    def _spare(self, parameter: nn.Parameter) -> None:
        if parameter not in self._gradients:
            self._gradients[parameter], parameter.grad = parameter.grad, None

    def restore(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)
        for tensor, content in self._contents.items():
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape != content.shape:
                    tensor.data = content
                elif not torch.equal(tensor, content):
                    tensor.data.copy_(content)

    @contextmanager
    def saving(self, *tallies: dict[Any, int]) -> Iterator[None]:
        def pack(x: Tensor) -> Tensor:
            for tally in tallies:
                tally.update([_storage(x)])
            return x.detach()

        with saved_tensors_hooks(pack, lambda x: x):
            yield

    def run(
        self, original: Callable[..., Any], forward: Callable[..., Any], args: Sequence[Any], fused: Sequence[Stretch],
        left: Sequence[Call],
    ) -> Any:  # fmt: skip
        self._fused, self._left, self._graphs = [*self._fused, *fused], [*self._left, *left], self._graphs + 1
        copies, saved = [self._stand_in(each) for each in args], dict[Any, int]()
        with _same_random_numbers(), self.saving(saved):
            unfused = original(*copies)
        for given, copy in zip(args, copies, strict=True):
            if copy is not given and given not in self._contents and not torch.equal(given, copy):
                self._contents[given] = given.detach().clone()
        with self.saving(self.after):
            results = forward(*args)
        pairs = zip(nodes.tensors_in([unfused, copies]), nodes.tensors_in([results, args]), strict=True)
        meant = {_storage(copy)[0]: _storage(real) for copy, real in pairs}  # which another graph may save too
        self.before.update(meant.get(storage, (storage, size)) for storage, size in saved.items())
        return results

    def _stand_in(self, x: Any) -> Any:
        if isinstance(x, nn.Parameter):
            self._spare(x)
        elif isinstance(x, Tensor) and is_plain(x) and x.layout is torch.strided and 0 not in x.stride():
            copy = (
                x.new_empty_strided(x.shape, x.stride()).copy_(x.detach()).requires_grad_(x.requires_grad and x.is_leaf)
            )
            with torch.enable_grad():
                return copy if x.is_leaf else copy.copy_(x)
        return x

    def explanation(self) -> Explanation:
        weights = {_storage(each)[0] for each in self._gradients}
        before, after = (
            sum(size for k, size in each.items() if k not in weights) for each in (self.before, self.after)
        )
        return Explanation(tuple(self._fused), tuple(self._left), self._graphs, before, after)
