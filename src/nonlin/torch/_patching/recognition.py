"""Decide what a module computes, once for each class and state of the attributes that it reads."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from nonlin._frontends.torch import private
from nonlin.torch._patching import region
from nonlin.torch._patching.guards import Path, fingerprints, original_class
from nonlin.torch._patching.program import Program, program_for
from nonlin.torch._patching.purity import Refusal, isolated, refuse
from nonlin.torch._patching.tracing import Trace

_MOST_STATES = 1024  # for each class; an attribute on a schedule would otherwise be traced at every step, without end
_EXPERTS_GATE = "_apply_gate"  # where transformers' mixtures of experts keep their activation


class Verdict(NamedTuple):
    program: Program | None
    text: str  # the kernel, or why there is none
    inlined: tuple[Path, ...] = ()  # children that the program does not call
    bare: bool = False  # the kernel is all that the module does
    globals: tuple[tuple[Any, str, Any], ...] = ()  # (namespace, name, value) that the trace relied on


def method_of(cls: type) -> str:
    return _EXPERTS_GATE if hasattr(cls, _EXPERTS_GATE) else "forward"


class Verdicts:
    """Those for one class."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._known: dict[tuple[Path, ...], dict[Hashable, Verdict]] = {}

    def of(self, module: nn.Module) -> Verdict:
        for paths, states in tuple(self._known.items()):
            verdict = states.get(fingerprints(module, paths))
            if verdict and (not verdict.globals or all(space.get(name) is old for space, name, old in verdict.globals)):
                return verdict
        if sum(map(len, tuple(self._known.values()))) >= _MOST_STATES:
            return Verdict(None, "its attributes have had too many different values")
        trace = Trace(
            module, [(name,) for name, child in private.children(module).items() if _is_bare_activation(child)]
        )
        verdict = isolated(lambda: _judge(trace, self._cls))._replace(globals=tuple(trace.watch.globals.values()))
        paths = tuple(trace.reads)
        self._known.setdefault(paths, {})[fingerprints(module, paths)] = verdict
        return verdict


_VERDICTS: dict[type, Verdicts] = {}


def verdicts_for(cls: type) -> Verdicts:
    return _VERDICTS.setdefault(original_class(cls), Verdicts(original_class(cls)))


def _is_bare_activation(child: nn.Module | None) -> bool:
    if child is None or private.children(child) or type(child).__call__ is not nn.Module.__call__:
        return False
    return method_of(type(child)) == "forward" and verdicts_for(type(child)).of(child).bare


def _judge(trace: Trace, cls: type) -> Verdict:
    try:
        routes = [(route, region.find(route)) for route in trace.routes(getattr(cls, method_of(cls)))]
        if any(all(step.inlined for step in found.steps) for _, found in routes):
            refuse("its activation is a child, which is patched by itself")
    except Refusal as refusal:
        return Verdict(None, str(refusal))
    (route, found), *others = routes
    bare = not others and len(found.entries) == 1 and found.steps == route.steps[2:-1]
    kernels = " or ".join(dict.fromkeys(str(found.kernel) for _, found in routes))
    return Verdict(program_for(routes), kernels, tuple(trace.inlined), bare)
