"""When the calls that have been put off are run, and which of them share a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from nonlin._frontends.torch import private
from nonlin.torch import _recompute
from nonlin.torch._patching.fusing import Fused, Waiting, chain_to, fused
from nonlin.torch._patching.interpreting import Interpreter
from nonlin.torch._patching.watching import Shield
from nonlin.torch._recipes import SHUT, Ledger

unseen: Any = private.modes.unseen_by_functions if private.modes else nullcontext


@contextmanager
def hidden() -> Iterator[None]:
    """From modes of both kinds."""
    with unseen(), private.modes.unseen_by_dispatch() if private.modes else nullcontext():
        yield


class Launcher(Interpreter):
    """Its frames may hold `Waiting`s. With `is_watched` the original calls run too, and the kernel only saves."""

    def __init__(self, *, is_watched: bool, precision: str) -> None:
        super().__init__()
        self._is_watched, self._precision, self._shield = is_watched, precision, Shield()
        self._is_waiting = False  # some call may be
        self._updating: list[Waiting] = []  # batch norms, which have to run even if nothing reads them
        self.launches = self.kernels = 0

    def _waiting(self, more: Iterable[Any]) -> list[Waiting]:
        """Those whose results may yet be read."""
        values = (*self.live(), *more) if self._is_waiting else ()
        return [*dict.fromkeys(each for each in values if type(each) is Waiting and each.value is None)]

    def _settle(self, held: Sequence[Any]) -> None:
        """Before anything that may have effects."""
        self._real(self._waiting(held))
        self._update(())
        self._is_waiting = False

    def _update(self, held: Sequence[Any]) -> None:
        while self._updating:
            self._force(self._updating[-1], held)

    def _reads_statistics(self, operands: Sequence[Any]) -> bool:
        """Whether a batch norm that is waiting will write to one of them."""
        written = [each.operands[k] for each in self._updating for k in each.call.updates]
        return bool(written) and not _places(written).isdisjoint(_places(operands))

    def _real(self, values: Sequence[Any]) -> list[Any]:
        return [self._force(each, values) if type(each) is Waiting else each for each in values]

    def _force(self, last: Waiting, held: Sequence[Any]) -> Tensor:
        """A result that may be read again gets a kernel of its own, since its gradient may be asked for. So does a
        batch norm that another call is waiting for too, since it must run once."""
        if last.value is not None:
            return last.value
        if others := [each for each in self._waiting(held) if each is not last]:
            shared = {each for other in others for each in chain_to(other).members if each.call.updates}
            for each in chain_to(last).members[:-1]:
                if (each in others or each in shared) and each.value is None:
                    self._launch(each)
        y = self._launch(last)
        for frame in self.frames:  # a spent one would hold its operands
            for name, value in [*frame.variables.items()]:
                if type(value) is Waiting and value.value is None and name not in frame.needed():
                    del frame.variables[name]
        return y

    def _launch(self, last: Waiting) -> Tensor:
        """If the chain takes several kernels, a batch norm in it ends the first, so that no other repeats it."""
        block = _recompute.current()
        while True:
            members, inputs, wiring = chain_to(last)
            is_watched = self._is_watched or any(each.seen is not None for each in members)
            writes = last.call.writes and len(members) == 1
            with unseen():
                recipes = tuple(map(block.has_recipe, inputs)) if block else None
                is_spent = writes and not is_watched and private.is_writable_view(inputs[0]) is False
                if not isinstance(found := fused(wiring, recipes, is_spent, self._precision), int):
                    break
            self._launch(next(each for each in members if each.call.updates or each is members[found]))
        inputs = [inputs[k] for k in found.order]
        if is_watched:
            y = self._beside_the_kernel(last, found, inputs)
        elif not found.is_kernel:
            (y,) = found.run(*inputs)
        else:  # a ledger takes masks safely through the hooks further out
            with unseen(), Ledger() if not block and _recompute.SEES_MODES_AND_HOOKS and is_saving_watched() else SHUT:
                (y,) = found.run(*inputs)
                y = _written(inputs[0], y) if writes and y is not inputs[0] else y
        last.value, last.operands, last.seen = y, [], None
        self._updating = [each for each in self._updating if each not in members]
        self.launches, self.kernels = self.launches + 1, self.kernels + found.is_kernel
        return y

    def _beside_the_kernel(self, last: Waiting, found: Fused, inputs: list[Any]) -> Tensor:
        block = _recompute.keeper()
        ledger = block.ledger if block else Ledger()
        with block.around() if block else ledger:
            with hidden():
                spared = found.updated | ({0} if last.call.writes and not found.is_kernel else set())
                (unused,) = found.run(*(x.clone() if k in spared else x for k, x in enumerate(inputs)))
            y: Tensor = unused if unused is inputs[0] else self._shield.seen(last)
            self._shield.hand_over(ledger, unused, y)
        return y


def is_saving_watched() -> bool:
    """Whether there may be saved-tensor hooks."""
    return torch.is_grad_enabled() and (private.saving.hooks is None or private.saving.hooks() is not None)


def _places(values: Iterable[Any]) -> set[int]:
    with unseen():
        return {each.untyped_storage().data_ptr() for each in values if isinstance(each, Tensor)}


class _Overwritten(torch.autograd.Function):
    """Tells autograd that x now is y, which has been computed in its memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor]:
        return None, g


def _written(x: Tensor, y: Tensor) -> Tensor:
    x = _Overwritten.apply(x, y) if x.data_ptr() == y.data_ptr() else x.copy_(y)
    if block := _recompute.keeper():
        block.ledger.pass_on(y, lambda y: y, [y], x)
    return x
