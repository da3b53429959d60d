"""A way to learn of each activation that autograd records, on which recomputation is built."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from nonlin._kernels.saving import Scheme

# Called after the forward pass with the scheme, the op's inputs and the output.
OBSERVER: ContextVar[Callable[[Scheme, Sequence[Any], torch.Tensor], None] | None] = ContextVar(
    "observer", default=None
)
