"""Autograd, in both directions. A derivative is itself an op, so it is differentiable in the same way, to any order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, is_grad_enabled
from torch._C._functorch import unwrap_if_dead
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from nonlin._frontends.torch import batching, dispatcher, execute, export
from nonlin._frontends.torch.context import SYMBOLIC_TYPES, is_exporting, is_intercepted, never_compiled
from nonlin._frontends.torch.library import TORCH_DTYPES
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, jvp, vjp
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, ...]


def direct(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python that PyTorch wraps around it and its backward pass, which takes longer than
    a small kernel and refuses torch.func."""
    function._backward_cls.apply = never_compiled(function.backward)
    function.backward = staticmethod(_disable_dynamo(function.backward))  # the one that compiled autograd calls
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def needing_grad(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments whose gradients autograd would record."""
    if not is_grad_enabled():
        return ()
    return tuple([k for k, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad])


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def _save(ctx: Any, kept: list[Any]) -> list[Tensor]:
    """Takes the tensors out of `kept`, and leaves None in their places."""
    tensors = []
    for position, value in enumerate(kept):
        if isinstance(value, Tensor):
            tensors.append(value)
            kept[position] = None
    ctx.others, ctx.to_save, ctx.materialize_grads = kept, tuple(tensors), False
    return tensors


def _saved(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if other is None else other for other in ctx.others]


def _spread(gradients: Sequence[Tensor], positions: Sequence[Any], count: int) -> Gradients:
    spread: list[Tensor | None] = [None] * count
    for k, gradient in enumerate(gradients):
        spread[positions[k]] = gradient
    return tuple(spread)


def alive(args: Sequence[Any]) -> list[Any]:
    """Without the wrappers of torch.func transforms that have ended."""
    return [unwrap_if_dead(arg) if isinstance(arg, Tensor) else arg for arg in args]


def apply(op: Op, args: Sequence[Any], anchors: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """The op's results, recorded if need be. They also count as functions of the anchors; see `Activate`."""
    is_ordinary = not (is_grad_enabled() or forward_ad._current_level >= 0 or is_intercepted())
    if is_ordinary and (found := execute.on_ordinary_tensors(op, args)) is not None:
        return found
    if _are_functorch_transforms_active():
        return dispatcher.call(op, args)
    if any(map(batching.is_legacy, args)):
        return batching.legacy(op, args, lambda op, args: apply(op, args, anchors))
    args = alive(args)
    if torch._C._is_tracing():  # it would record a Function as a call to Python
        return export.run(op, args)
    if may_have_tangents() or needing_grad((*args, *anchors)):
        results: Sequence[Tensor] = _apply(*args, *anchors, op, execute.execute)
        return results
    return export.run(op, args) if is_exporting() else execute.execute(op, args)


class Apply(torch.autograd.Function):
    """Any op, keeping all its inputs. Takes those, any anchors, the op, and the function that computes it."""

    @staticmethod
    def forward(ctx: Any, *args_and_options: Any) -> tuple[Tensor, ...]:
        *args, op, compute = args_and_options
        ctx.op, tensors = op, _save(ctx, args.copy())
        if may_have_tangents():
            ctx.save_for_forward(*tensors)
        return tuple(compute(op, args[: len(op.inputs)]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        args, count = _saved(ctx), len(ctx.op.inputs)
        inputs, anchors = args[:count], args[count:]
        wrt = tuple(k for k in range(count) if ctx.needs_input_grad[k])
        given = tuple(k for k, gradient in enumerate(gradients) if gradient is not None)
        if not given:
            return (None,) * (len(args) + 2)
        found = apply(vjp(ctx.op, wrt, given), [*inputs, *(gradients[k] for k in given)], anchors) if wrt else ()
        return *_spread(found, wrt, count), *anchors, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
        op: Op = ctx.op
        given = tuple(k for k in range(len(op.inputs)) if tangents[k] is not None)
        # PyTorch turns forward mode off here, and jacfwd of jacfwd would then see a constant. Turn it on again, with
        # this level's own tangents set aside.
        with forward_ad._set_fwd_grad_enabled(True):
            args = [*_saved(ctx)[: len(op.inputs)], *(tangents[k] for k in given)]
            found = apply(jvp(op, given), [_primal(arg) for arg in args])
        return _spread(found, [k for k, output in enumerate(op.outputs) if not output.is_condition], len(op.outputs))


def _primal(arg: Any) -> Any:
    if not isinstance(arg, Tensor) or batching.is_legacy(arg):
        return arg
    return forward_ad.unpack_dual(arg).primal


_apply = direct(Apply)


def _recording_kernel(keys: Any, *arguments: Any) -> Sequence[Tensor]:
    """The operator's autograd kernel. torch.func calls it once for each level of grad or jvp, as for a built-in op."""
    reverse, forward = is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below(*_: Any) -> Any:
        # A Function turns both modes off, but the levels below have to go on recording.
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
            return redispatch()

    def redispatch() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return dispatcher.RUN.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    if not (needing_grad(arguments[1]) or (forward and may_have_tangents())):
        return list(redispatch())
    op, args = dispatcher.unflatten(*arguments)
    with enable_single_level_autograd_function() if _are_functorch_transforms_active() else nullcontext():
        return list(_apply(*args, op, below))


dispatcher.LIBRARY.impl("run", _recording_kernel, "Autograd", with_keyset=True)


class Activate(torch.autograd.Function):
    """An activation, which keeps only what its scheme reads. See `record`.

    A mask cuts the backward pass off from x, so that PyTorch would refuse to differentiate it along x, where its own
    ops give zeros. An empty second output, the anchor, is saved with the mask and leads back to x instead.
    """

    @staticmethod
    def forward(ctx: Any, *args_and_options: Any) -> Any:
        *kept, (scheme, stand_ins, compute, inplace) = args_and_options
        x, results = kept[0], compute()
        result = results[0]
        if inplace:
            ctx.mark_dirty(x)
        for position in stand_ins:
            kept[position] = stand_ins[position]
        if scheme.save != "input":
            kept.append(results[-1])
        if scheme.save == "mask" and not (inplace and x._is_view()):  # such a view may have no output beside it
            kept.append(anchor := x.new_empty(0, dtype=torch.float32))
            result = result, anchor
        ctx.scheme = scheme
        _save(ctx, kept)
        return result

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, anchored: Tensor | None = None) -> Gradients:
        op: Op = ctx.scheme.backward
        count = len(ctx.scheme.forward.inputs) + 1
        if g is None:
            return through_anchor(ctx.others[0], anchored), *[None] * (count - 1)
        args = _saved(ctx)
        anchors = [args.pop()] if len(args) == len(op.inputs) else ()
        args.append(g)
        return _spread(apply(op, args, anchors), op.like, count)


_activate = direct(Activate)


def through_anchor(x: Operand, anchored: Tensor | None) -> Tensor | None:
    """x's gradient when the output has none."""
    return None if anchored is None else anchored.new_zeros(x.shape, dtype=TORCH_DTYPES[x.dtype])


def record(
    scheme: Scheme,
    args: Sequence[Any],
    stand_ins: Mapping[int, Any],
    compute: Callable[[], Sequence[Tensor]],
    inplace: bool,
) -> Tensor:
    """An activation's output, with a backward pass. `compute` gives the results of the scheme's forward op.

    `stand_ins` are kept in place of the arguments at their positions: a layout, or a copy of an x that is overwritten.
    """
    result = _activate(*args, (scheme, stand_ins, compute, inplace))
    y: Tensor = result[0] if type(result) is tuple else result
    if (observer := OBSERVER.get()) is not None and type(y) not in SYMBOLIC_TYPES:
        observer(scheme, [stand_ins[0], *args[1:]] if inplace and scheme.save == "input" else args, y)
    return y
