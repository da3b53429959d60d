"""`patch` and `unpatch`."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator

from torch import fx, jit, nn
from torch.nn.utils import parametrize

from nonlin._frontends.torch import private
from nonlin.torch._options import WithOptions
from nonlin.torch._patching.classes import FUSED, RECOMPUTING, features_of, with_features
from nonlin.torch._patching.guards import ORIGINAL, original_class
from nonlin.torch._patching.operations import ACTIVATIONS
from nonlin.torch._patching.recognition import method_of, verdicts_for
from nonlin.torch._patching.registry import REGISTERED, disagreement
from nonlin.torch._patching.report import Entry, Report

_ACTIVATION_NAME = re.compile(r"Activation$|[EG]LU|Gelu|Swish|Mish|Snake")


def patch(model: nn.Module, *, recompute: bool = False) -> Report:
    """Make a model's activations and gated MLPs run nonlin's kernels, in place. Print the result to see which.

    A module is replaced only if a trace of its forward is exactly a function that nonlin has, or its class has been
    given to `register`. With `recompute`, the model's forward also runs under `nonlin.torch.recompute()`.
    """
    _check("patch", model)
    replaced, skipped, changes = [], [], []
    for name, module in model.named_modules():
        if isinstance(module, WithOptions):
            continue
        fused, detail = _decide(module)
        if fused:
            replaced.append(Entry(name, type(module).__name__, detail))
            changes.append((module, FUSED))
        elif _is_candidate(module):
            skipped.append(Entry(name, type(module).__name__, detail))
    for name, module in _entry_points("", model) if recompute else ():
        if obstacle := _obstacle(module):
            skipped.append(Entry(name, type(module).__name__, f"no recompute: {obstacle}"))
        else:
            changes.append((module, RECOMPUTING))
    for module, feature in changes:
        module.__class__ = with_features(type(module), features_of(type(module)) | {feature})
    recomputing = any(RECOMPUTING in features_of(type(module)) for module in model.modules())
    return Report(tuple(replaced), tuple(skipped), recomputing)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place."""
    _check("unpatch", model)
    for module in model.modules():
        if features_of(type(module)):
            module.__class__ = with_features(type(module), frozenset())


def _check(function: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _obstacle(module: nn.Module) -> str | None:
    """Why a new class would have no effect on this module, or would break it."""
    if "forward" in vars(module):
        return "its forward is set on the instance"
    if isinstance(module, jit.ScriptModule | fx.GraphModule):
        return "it is a TorchScript or fx module"
    if parametrize.is_parametrized(module) and not features_of(type(module)):
        return "it has a parametrization; patch before adding one"
    return None


def _decide(module: nn.Module) -> tuple[bool, str]:
    if obstacle := _obstacle(module):
        return False, obstacle
    cls = getattr(type(module), ORIGINAL, type(module))  # also from under a class that FSDP has put on top
    if cls in REGISTERED:
        fault = disagreement(module, cls)
        return fault is None, fault or "as registered"
    verdict = verdicts_for(cls).of(module)
    return verdict.program is not None, verdict.text


def _entry_points(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The model, or where that only holds others, as a ModuleList does, those."""
    if type(module).forward is not nn.Module.forward:
        yield name, module
        return
    for key, child in module.named_children():
        yield from _entry_points(f"{name}.{key}".lstrip("."), child)


def _instructions(module: nn.Module) -> list[dis.Instruction]:
    cls = original_class(type(module))
    code = getattr(inspect.unwrap(inspect.getattr_static(cls, method_of(cls))), "__code__", None)
    return list(dis.get_instructions(code)) if code else []


def _is_candidate(module: nn.Module) -> bool:
    """Whether a user would expect the module to be patched. This decides only what the report mentions."""
    if original_class(type(module)) in REGISTERED:
        return True
    instructions = _instructions(module)
    activates = any(isinstance(each.argval, str) and each.argval in ACTIVATIONS for each in instructions)
    if not private.children(module):
        kinds = type(module).__mro__
        return activates or any(_ACTIVATION_NAME.search(k.__name__) or "activation" in k.__module__ for k in kinds)
    multiplies = any(each.argrepr in ("*", "*=") or each.argval in ("mul", "mul_") for each in instructions)
    gates = activates or any(not private.children(child) and _is_candidate(child) for child in module.children())
    return gates and (multiplies or "super" in [each.argval for each in instructions])
