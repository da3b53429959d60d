"""`patch` and `unpatch`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import cache

from torch import fx, jit, nn
from torch.nn.modules.lazy import LazyModuleMixin

from nonlin._kernels.dtypes import precision_of
from nonlin.torch._options import WithOptions
from nonlin.torch._patching.binding import bind
from nonlin.torch._patching.registry import disagreement
from nonlin.torch._patching.report import Entry, Report
from nonlin.torch._patching.state import (
    DROPOUT,
    FAST,
    FUSED,
    HIGH,
    RECOMPUTING,
    REGISTERED,
    features_of,
    is_ours,
    method_of,
)
from nonlin.torch._patching.survey import Verdict, surveyed


def patch(model: nn.Module, *, recompute: bool = False, dropout: bool = False, precision: str | None = None) -> Report:
    """Make a model's activations, gates and norms run nonlin's kernels, in place. Print the result to see which.

    Each module's own code still runs at every call, and its element-wise calls and reductions are fused as they come.
    With `recompute`, the model's forward also runs under `nonlin.torch.recompute()`. With `dropout`, masks come from
    nonlin's stream of random numbers, and are drawn again in the backward pass. `precision` is as in a call.
    """
    _check("patch", model)
    chosen = {precision_of(precision, "patch")} - {"default"}

    @cache
    def verdict(module: nn.Module) -> Verdict:
        if isinstance(module, WithOptions):
            return Verdict(None, None, False)
        if type(module) in REGISTERED:
            fault = _obstacle(module, "forward") or disagreement(module)
            return Verdict(None if fault else "as registered", fault, False)
        if not _is_method(module, name := method_of(type(module))):
            return Verdict(None, None, False)
        found = surveyed(module, name, lambda child: bool(verdict(child).fused))
        if found.has_dropout and (dropout or DROPOUT in features_of(module)):
            found = found._replace(fused="; ".join(filter(None, (found.fused, "dropout"))))
        obstacle = _obstacle(module, name)
        return Verdict(None, obstacle, False) if obstacle and (found.fused or found.missed) else found

    replaced, skipped, added = [], [], {module: set[str]() for module in model.modules()}
    for name, module in model.named_modules():
        fused, missed, has_dropout = verdict(module)
        replaced += [Entry(name, type(module).__name__, fused)] if fused else []
        skipped += [Entry(name, type(module).__name__, missed)] if missed else []
        added[module] |= {FUSED, *[DROPOUT] * (dropout and has_dropout), *chosen} if fused else set()
    encoders = [pair for pair in model.named_modules() if isinstance(pair[1], nn.TransformerEncoder)]
    for name, module in dict([*_entry_points("", model), *encoders]).items() if recompute else ():
        if obstacle := _obstacle(module, "forward"):
            skipped.append(Entry(name, type(module).__name__, f"no recompute: {obstacle}"))
        else:
            added[module].add(RECOMPUTING)
    for module in filter(added.__getitem__, added):
        bind(module, (features_of(module) - ({FAST, HIGH} if precision else set())) | added[module])
    return Report(tuple(replaced), tuple(skipped), any(RECOMPUTING in features_of(module) for module in added))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place."""
    _check("unpatch", model)
    for module in filter(features_of, model.modules()):
        bind(module, frozenset())


def _check(function: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _is_method(module: nn.Module, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(type(module), name))


def _obstacle(module: nn.Module, name: str) -> str | None:
    """Why a method of its own would have no effect on this module, or would break it."""
    if isinstance(module, jit.ScriptModule | fx.GraphModule):
        return "it is a TorchScript or fx module; patch the model before converting it"
    if not _is_method(module, name):
        return f"its {name} is no ordinary method"
    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
        return "it is lazy; patch the model after its first call"
    if name in vars(module) and not (features_of(module) or is_ours(vars(module)[name], module)):
        return f"its {name} is set on the instance; patch the model before that is done"
    return None


def _entry_points(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The model, or where that only holds others, as a ModuleList does, those."""
    if isinstance(module, jit.ScriptModule) or type(module).forward is not nn.Module.forward:
        yield name, module
        return
    for key, child in module.named_children():
        yield from _entry_points(f"{name}.{key}".lstrip("."), child)
