"""Dynamo's nodes for checkpoints, autograd Functions and forward mode, which count on AOTAutograd to follow.

Each is given back what it means in eager code. A checkpoint's graph is compiled too, and any other runs as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from nonlin._frontends.torch import private
from nonlin.torch._compiling import nodes, running

Function = Callable[..., Any]


def restore(module: GraphModule, graph: Graph, compiled: Callable[[GraphModule], Function]) -> None:
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        match nodes.name(node):
            case "tag_activation_checkpoint" | "wrap_activation_checkpoint":
                _restore_checkpoint(module, node, compiled)
            case "autograd_function_apply":
                node.target = _once_differentiable(node.target)
            case "_enter_dual_level":  # which does not tell Python, so a kernel would drop the tangents
                node.target = forward_ad.enter_dual_level
            case "_exit_dual_level":
                level = nodes.argument(node, 0, "level")
                node.target, node.args, node.kwargs = forward_ad.exit_dual_level, (), {"level": level}


def _restore_checkpoint(module: GraphModule, node: Node, compiled: Callable[[GraphModule], Function]) -> None:
    """Dynamo's would not replay random numbers. It has traced the body with gradients, as one not reentrant runs."""
    source, *args = node.args
    assert isinstance(source, Node)
    body = module.get_submodule(str(source.target))
    assert isinstance(body, GraphModule)
    options = {**node.kwargs, "use_reentrant": False}
    if context := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context
    state = {k for k, arg in enumerate(args) if _is_state(arg)}
    node.target, node.args, node.kwargs = _checkpointed(compiled(body), state, options), tuple(args), {}


def _is_state(arg: Any) -> bool:
    """Whether it is a module's parameter or buffer, which Dynamo names after the way there."""
    is_input = isinstance(arg, Node) and arg.op == "placeholder"
    return is_input and (isinstance(nodes.value(arg), torch.nn.Parameter) or "_buffers_" in arg.name)


def _checkpointed(body: Function, state: Collection[int], options: dict[str, Any]) -> Function:
    """As in eager code, `state` is no argument of the checkpoint: no hook saves it, and the body may update it."""

    def checkpointed(*args: Any) -> Any:
        own = {k: args[k] for k in state}
        is_unwatched = not (running.is_watched() or "context_fn" in options)

        def run(*given: Any) -> Any:
            token = running.UNWATCHED.set(is_unwatched)
            try:
                return body(*[own.get(k, arg) for k, arg in enumerate(given)])
            finally:
                running.UNWATCHED.reset(token)

        given = [None if k in own else arg for k, arg in enumerate(args)]
        return checkpoint(private.never_compiled(run), *given, **options)

    return checkpointed


def _once_differentiable(apply: Any) -> Function:
    """Dynamo traces a Function's backward pass without gradients, so a second derivative would silently lack terms."""

    def autograd_function(*args: Any, **kwargs: Any) -> Any:
        results = apply(*args, **kwargs)
        inputs = [x for x in nodes.tensors_in(args) if x.requires_grad]
        step = next((y.grad_fn for y in nodes.tensors_in(results) if y.grad_fn is not None), None)
        if step is not None and not private.is_transforming():
            # Inputs that it overwrote would lead back to it, in a cycle.
            _refuse_twice(step, _Refusal.apply(torch.empty(0), *(x for x in inputs if x.grad_fn is not step)))
        return results

    return autograd_function


def _refuse_twice(step: Any, anchor: Tensor) -> None:
    """The anchor leads to the step's inputs, without keeping them."""
    is_recorded = False

    def before(given: Sequence[Tensor | None]) -> None:
        nonlocal is_recorded
        is_recorded = torch.is_grad_enabled()  # which the traced pass leaves changed

    def after(found: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
        if is_recorded and not private.is_transforming():
            with torch.enable_grad():
                return tuple(g if g is None else _Refusal.apply(g, anchor, *given) for g in found)
        return None

    step.register_prehook(private.never_compiled(before))
    step.register_hook(private.never_compiled(after))


class _Refusal(torch.autograd.Function):
    """Its first argument, which now depends on the others in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor | None) -> Tensor:
        return x.clone()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Tensor | None) -> Tensor:
        return tangent

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(
            "nonlin: torch.compile has traced a custom autograd.Function, which can then be differentiated only once. "
            "Call it from a function that is decorated with torch.compiler.disable"
        )
