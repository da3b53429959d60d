"""One call of a patched module. Its own code runs, each time, so nothing is assumed of what it reads.

Only a call of the operation table is put off, until its result is needed or something runs that is not understood.
By then the calls that follow it have joined it, and one kernel does them all.

A child's code is inlined on trial, and the child is called after all if it does more than that. So a trial must leave
no trace: it runs no kernel, touches no large tensor, and shows nothing to a hook or a mode.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nonlin._activations import glu
from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import PLAIN_TYPES, is_plain
from nonlin._functions import dropout
from nonlin.torch._patching import state, understood
from nonlin.torch._patching.bytecode import NULL, Code
from nonlin.torch._patching.copies import Copies
from nonlin.torch._patching.fusing import Waiting, chain_to, is_large
from nonlin.torch._patching.interpreting import Keywords
from nonlin.torch._patching.launching import Launcher, hidden, is_saving_watched, unseen
from nonlin.torch._patching.probing import Form, form_of, is_in_table, probed

_MOST_NUMBERS = 4  # choices of floats at one call that are compiled in; further ones are passed to a general kernel
_PROPERTIES = {"dtype": 0, "shape": 1, "device": 3, "requires_grad": 4}  # places in a Form
_SIZES = frozenset({Tensor.size, Tensor.dim, Tensor.numel})
_NO_TENSORS = understood.CONSTANTS | understood.ITERATORS | {float}
_BINDERS = MethodType, partial
# A child is inlined if it has no effects, so that this can be given up halfway, or is a batch norm, whose are known.
_PURE, _BATCH_NORM = object(), object()


class _NotInlined(BaseException):
    """A child does more than call the operation table. Nothing of that has been done yet."""


class Run(Launcher):
    """With `is_watched` the original calls run too, at once. With `defers` off, only they do."""

    def __init__(self, *, own_dropout: bool, defers: bool, is_watched: bool, precision: str) -> None:
        super().__init__(is_watched=is_watched, precision=precision)
        self._own_dropout, self._defers = own_dropout, defers
        self._child: object = None  # the kind that is being inlined
        self._is_rehearsal = False  # that child will be called too

    def result(self, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
        try:
            (y,) = self._real([self.call(function, args, kwargs)])
            self._update(())
            return y
        except Exception:
            self._update(())
            raise
        finally:
            self._shield.close()

    def _is_trial(self) -> bool:
        return self._child is _PURE or self._is_rehearsal

    def _is_careful(self) -> bool:
        return self._is_waiting or self._is_trial()

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else bool(self.call(bool, [value], {}))

    def following(self, iterator: Any) -> Any:
        """A loop's own iterator, unlike one that a module holds, may be advanced on trial."""
        return next(iterator, NULL) if type(iterator) in understood.ITERATORS else super().following(iterator)

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Waiting:
            if owner.value is None and (name in _PROPERTIES or name == "ndim"):
                return len(owner.call.result.shape) if name == "ndim" else owner.call.result[_PROPERTIES[name]]
            (owner,) = self._real([owner])
        if self._is_careful() and not understood.is_stored(owner, name):
            self._settle(())
        return getattr(owner, name)

    def method(self, owner: Any, name: str) -> tuple[Any, Any]:
        if (type(owner) is Waiting or type(owner) in PLAIN_TYPES) and (found := understood.tensor_method(owner, name)):
            return found, owner
        return self.attribute(owner, name), NULL

    def call(self, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
        if type(function) in _BINDERS:
            function, args, kwargs = understood.unbound(function, args, kwargs)
        given = [*args, *kwargs.values()] if kwargs else args
        if is_in_table(function):
            with unseen():
                is_worthwhile = any(map(is_large, given))
                if is_worthwhile and function in _SIZES and type(args[0]) is Waiting and args[0].value is None:
                    return function(torch.empty(args[0].call.result.shape, device="meta"), *args[1:], **kwargs)
            if is_worthwhile and function is functional.dropout and self._own_dropout and _draws(*args, **kwargs):
                function = _dropout
            elif is_worthwhile and function is functional.glu and self._defers and not self._is_watched:
                function, self.kernels = partial(_glu, self._precision), self.kernels + 1
            elif is_worthwhile and self._defers and (y := self._put_off(function, given, (*kwargs,))) is not None:
                return y
        elif isinstance(function, nn.Module):
            return self._module(function, args, kwargs, given)
        elif function is operator.is_ and (args[0] is None or args[1] is None):
            return args[0] is args[1]
        elif function is iter and type(args[0]) is nn.Sequential:
            return self.call(nn.Sequential.__iter__, args, kwargs)
        elif self._child is _BATCH_NORM and function is Tensor.add_:  # it counts its batches
            return args[0] if self._is_rehearsal else function(*args)
        if type(code := understood.code_of(function)) is Code and (frame := self.frame(function, code, args, kwargs)):
            del args, kwargs, given
            return self.run(frame)
        if self._is_trial() and not understood.only_looks(function):
            with unseen():
                if any(map(is_large, given)):
                    raise _NotInlined
        (function, *given) = self._real([function, *given])
        args, kwargs = given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))
        if self._is_careful() and not understood.is_pure(function, args, kwargs):
            self._settle(())
        elif self._updating and not all(type(each) in _NO_TENSORS or each is NULL for each in given):
            self._update(())
        return function(*args, **kwargs)

    def _put_off(self, function: Any, given: Sequence[Any], keywords: tuple[str, ...]) -> Any:
        """What stands for the result. None if no kernel can make this call."""
        with unseen():
            if (found := _described(given, self._varies(given))) is None:
                return None
            items, operands = found
            device = next(each.device.type for each in items if type(each) is Form)
            if device not in ("cpu", "cuda"):
                return None
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            call = probed((function, *_behind(function, given)), items, keywords, modes)
        if call is None:
            return None
        if call.member is None:
            if self._is_watched and not self._is_rehearsal:
                self._shield.run(call, [*map(self._shield.seen, operands)])
            return operands[0]
        if call.writes and not self._is_spent(operands):
            if not call.result.requires_grad:
                return None
            self._settle(operands)
            return self._launch(Waiting(call, self._real(operands)))
        if self._reads_statistics(operands):
            self._update(operands)
        if call.updates and self._child is not _BATCH_NORM:
            self._settle(operands)
            return self._launch(Waiting(call, self._real(operands)))
        y, self._is_waiting = Waiting(call, operands), True
        self._updating += [y] if call.updates and not self._is_rehearsal else []
        is_seen = self._is_watched or any(type(each) is Waiting and each.seen is not None for each in operands)
        if is_seen and not self._is_rehearsal:
            self._shield.seen(y)
        return y

    def _is_spent(self, operands: Sequence[Any]) -> bool:
        """Whether nothing else can read the first, so that overwriting it is like making a new tensor."""
        return type(x := operands[0]) is Waiting and not any(
            x in chain_to(each).members for each in self._waiting(operands[1:])
        )

    def _varies(self, given: Sequence[Any]) -> bool:
        """Whether this call's floats have been others too often. The answer for any choice of them never changes."""
        if not self.frames or not (numbers := tuple([each for each in given if isinstance(each, float)])):
            return False
        if len(known := self.frames[-1].code.numbers[self.frames[-1].position - 1]) < _MOST_NUMBERS:
            known.add(numbers)
        return numbers not in known

    def _module(self, module: nn.Module, args: Sequence[Any], kwargs: Keywords, given: Sequence[Any]) -> Any:
        if self._child is _PURE:
            raise _NotInlined
        with unseen():
            may_inline = self._defers and _may_inline(module, self._precision) and any(map(is_large, given))
        if may_inline:
            if is_norm := understood.is_batch_norm(module):
                self._real(given)
                self._settle(())
            is_seen = self._is_watched or any(type(each) is Waiting and each.seen is not None for each in given)
            if not (private.has_hooks(module) or (is_seen and not is_norm)):
                if (y := self._inlined(module, args, kwargs)) is not NULL:
                    return y
            elif is_saving_watched() and (y := self._shown(module, args, kwargs, given)) is not NULL:
                return y
        given = self._real(given)
        spares = [spare for each in self._waiting(()) if each.value is None and (spare := self._outlast(module, each))]
        self._update(())
        had_gradients = torch.is_grad_enabled()
        y = module(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        for each in spares:
            each.use_if_written()
        if torch.is_grad_enabled() is not had_gradients:
            with torch.set_grad_enabled(had_gradients):
                self._settle(())
        return y

    def _inlined(self, module: nn.Module, args: Sequence[Any], kwargs: Keywords, *, is_rehearsal: bool = False) -> Any:
        outer = self._child, self._is_rehearsal
        self._child, self._is_rehearsal = _BATCH_NORM if understood.is_batch_norm(module) else _PURE, is_rehearsal
        try:
            with hidden() if is_rehearsal and self._is_watched else nullcontext():
                y = self.call(type(module).forward, [module, *args], kwargs)
            return NULL if type(y) is Waiting and _overwrites_on_the_way(y, [*args, *kwargs.values()]) else y
        except _NotInlined:
            return NULL
        finally:
            self._child, self._is_rehearsal = outer

    def _shown(self, module: nn.Module, args: Sequence[Any], kwargs: Keywords, given: Sequence[Any]) -> Any:
        """For a hook or a mode: the child is inlined as ever, and called as well."""
        shield = self._shield
        if (y := self._inlined(module, args, kwargs, is_rehearsal=True)) is NULL:
            return NULL
        for each in (*self._waiting(given), *self._updating):  # before a hook can change what they read
            shield.seen(each)
        before = dict(vars(module))
        seen = shield.run(module, *map(shield.seen, args), **{name: shield.seen(x) for name, x in kwargs.items()})
        if any(before.get(name, NULL) is not each for name, each in vars(module).items()):
            y = self._inlined(module, args, kwargs, is_rehearsal=True)  # as a checkpoint's second run will find it
        if any(y is each for each in given):
            return y if seen is shield.seen(y) else seen
        if not (type(y) is Waiting and y.value is None and type(seen) is Tensor and is_plain(seen)):
            return seen
        if form_of(seen)._replace(strides=()) != y.call.result._replace(strides=()):
            return seen
        y.seen = seen
        self._updating += [y] if y.call.updates else []  # so that it is launched when it would have been
        return y

    def _outlast(self, module: nn.Module, waiting: Waiting) -> Copies | None:
        """An activation may wait for the second tensor of a gate. Its inputs are copied if the module might write.

        A kernel saves otherwise with copies, so a hook that a checkpoint's other run may lack gets only spare ones.
        """
        members, inputs, _ = chain_to(waiting)
        with unseen():
            large = [x for x in inputs if isinstance(x, Tensor) and 2 * x.numel() >= waiting.call.result.shape.numel()]
        if len(large) != 1 or any(each.call.updates for each in members):
            self._force(waiting, ())
        elif not (is_harmless := understood.writes_nothing(module)) or private.has_hooks(module):
            copies = Copies(members, inputs, is_spare=(is_spare := is_harmless and is_saving_watched()))
            if is_spare:
                return copies
            copies.use()
        return None

    def _settle(self, held: Sequence[Any]) -> None:
        if self._is_trial():
            raise _NotInlined
        super()._settle(held)

    def _force(self, last: Waiting, held: Sequence[Any]) -> Tensor:
        if last.value is None and self._is_trial():
            raise _NotInlined
        return super()._force(last, held)


def _overwrites_on_the_way(y: Waiting, given: Sequence[Any]) -> bool:
    """Once such a child has been called, the values within it could not be worked out from its arguments again."""
    return any(each.call.writes and any(each.operands[0] is x for x in given) for each in chain_to(y).members[:-1])


def _may_inline(module: nn.Module, precision: str) -> bool:
    features = state.features_of(module)
    is_fused = state.FUSED in features and state.is_ours(vars(module).get("forward"), module)
    is_plain_call = understood.only_runs_forward(module) and type(module) not in state.REGISTERED
    return is_fused and is_plain_call and state.precision_in(features) == precision and not private.children(module)


def _described(given: Sequence[Any], varies: bool) -> tuple[tuple[Any, ...], list[Any]] | None:
    """The arguments as `probed` takes them, and the operands among them."""
    items, operands = list[Any](), list[Any]()
    for each in given:
        value: Any = each.value if type(each) is Waiting and each.value is not None else each
        if (kind := type(value)) is Waiting or (
            kind in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested
        ):
            items.append(value.call.result if kind is Waiting else form_of(value))
            operands.append(value)
        elif kind is float or kind is np.float64:
            is_operand = varies and value not in (0, 1)  # at which a call may do less
            items.append(None if is_operand else (float, float(value), value.hex()))
            operands += [float(value)] * is_operand
        elif kind in understood.CONSTANTS:
            items.append((kind, value))
        elif kind in (tuple, list, torch.Size) and all(type(size) is int for size in value):
            items.append((kind, tuple(value)))
        else:
            return None
    return tuple(items), operands


def _behind(function: Any, given: Sequence[Any]) -> tuple[Any, ...]:
    """The method of Tensor that an operator leads to."""
    if getattr(function, "__module__", None) != operator.add.__module__:
        return ()
    is_reflected = not (type(given[0]) is Waiting or isinstance(given[0], Tensor))
    name = function.__name__.strip("_")
    return (getattr(Tensor, f"__r{name}__" if is_reflected else f"__{name}__", function),)


def _draws(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    is_float = type(input) is Waiting or (type(input) in PLAIN_TYPES and input.is_floating_point())
    return is_float and training is True and isinstance(p, float) and 0 < p < 1


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """It draws alike whoever is watching, and with or without gradients, as a checkpoint's two runs have to."""
    return (dropout if is_large(input) else functional.dropout)(input, p, training, bool(inplace))


def _glu(precision: Any, input: Any, dim: Any = -1) -> Any:
    """No stretch takes a tensor apart."""
    is_usual = is_plain(input) and input.is_floating_point() and -input.ndim <= dim < input.ndim
    if is_usual and input.shape[dim] % 2 == 0:
        return glu(input, dim, precision=precision)
    return functional.glu(input, dim)
