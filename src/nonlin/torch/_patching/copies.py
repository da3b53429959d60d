"""Copies of what waiting calls read, for as long as a module runs that might write to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin._frontends.torch import private
from nonlin.torch._patching.fusing import Waiting
from nonlin.torch._patching.launching import hidden


class Copies:
    def __init__(self, members: Sequence[Waiting], inputs: Sequence[Any], *, is_spare: bool) -> None:
        self._members = members
        with hidden():
            tensors = [x for x in inputs if isinstance(x, Tensor)]
            self._copies = [(x, x.clone()) for x in tensors]
            self._versions = [(x, private.saving.version(x)) for x in tensors if is_spare and not x.is_inference()]

    def use(self) -> None:
        copies = {id(x): copy for x, copy in self._copies}
        for each in self._members:
            operands = (x.value if type(x) is Waiting and x.value is not None else x for x in each.operands)
            each.operands = [copies.get(id(x), x) for x in operands]

    def use_if_written(self) -> None:
        """A write through `.data` shows only in the values, and reading those would wait for a GPU."""
        with hidden():
            are_current = all(private.saving.is_at(x, version) for x, version in self._versions)
            are_current = are_current and all(torch.equal(x, copy) for x, copy in self._copies if x.is_cpu)
        if not are_current:
            self.use()
