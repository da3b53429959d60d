"""A hook or a mode has to see the original calls. But a checkpoint needs a call to save the same tensors in both of its
runs, and only one of them may be watched.

So where there are saved-tensor hooks, the original calls run behind a shield, and the kernel runs too, for what it
saves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nonlin._frontends.torch import private
from nonlin.torch._patching.fusing import Waiting
from nonlin.torch._recipes import Kept, Ledger, Saved


@private.never_compiled
def _opened(box: list[Saved]) -> Tensor:
    return box[0].unpack()


class Shield:
    """It keeps what the original calls save, until the kernel turns out to have saved the same."""

    def __init__(self) -> None:
        self._boxes: list[tuple[Tensor, Any, list[Saved]]] = []

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with saved_tensors_hooks(self._pack, _opened):
            return function(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> list[Saved]:
        box: list[Saved] = [Kept(tensor)]
        self._boxes.append((tensor, private.saving.version(tensor), box))
        return box

    def seen(self, value: Any) -> Any:
        """As the original calls give it."""
        if type(value) is not Waiting:
            return value
        if value.value is None and value.seen is None:
            value.seen = self.run(value.call, [*map(self.seen, value.operands)])
        return value.seen if value.value is None else value.value

    def hand_over(self, ledger: Ledger, unused: Tensor, y: Tensor) -> None:
        """Within the ledger in which a kernel has given `unused`, where the original calls give y."""
        for tensor, version, box in self._boxes:
            if private.saving.is_at(tensor, version) and (saved := ledger.shared(tensor)):
                box[0] = saved
        self._boxes.clear()
        ledger.pass_on(unused, Kept(y).unpack, [], y)  # so that y's readers save what those of `unused` would

    def close(self) -> None:
        """Each saved tensor holds on to this."""
        self._boxes.clear()
