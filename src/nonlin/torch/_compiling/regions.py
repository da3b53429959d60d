"""Graphs within a graph. A checkpoint's is compiled too, and any other runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from nonlin.torch._compiling import nodes

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def restore_checkpoints(module: GraphModule, graph: Any, compiled: Callable[[GraphModule], Callable[..., Any]]) -> None:
    """Dynamo's operator counts on AOTAutograd to replay random numbers, so PyTorch's own function takes its place.

    Of either kind, Dynamo has traced the body with gradients, as one that is not reentrant runs.
    """
    for node in [*graph.nodes]:
        if node.op == "call_function" and nodes.name(node) in _CHECKPOINTS:
            source: Node = node.args[0]
            body = module.get_submodule(str(source.target))
            assert isinstance(body, GraphModule)
            options = {**node.kwargs, "use_reentrant": False}
            if context := body.meta.get("_checkpoint_context_fn"):
                options["context_fn"] = context
            node.target, node.args, node.kwargs = _checkpointed(compiled(body), options), node.args[1:], {}


def _checkpointed(body: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    run = partial(checkpoint, body, **options)

    def checkpointed(*args: Any) -> Any:
        return run(*args)

    return checkpointed
