"""When a kernel may touch a tensor's memory: the tensor is plain, and PyTorch is not watching the calls."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

F = TypeVar("F", bound=Callable[..., Any])
Tensor = torch.Tensor
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
SYMBOLIC_TYPES = frozenset({FakeTensor, FunctionalTensor})  # what plain tensors become under torch.compile
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values. A subclass, a wrapper or a lazy negation means something else."""
    return (
        type(tensor) in PLAIN_TYPES
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
    )


def is_intercepted() -> bool:
    """Whether a dispatch mode, a torch.func transform or a tracer has to see each operation."""
    return (
        _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def is_exporting() -> bool:
    """Whether this thread's operations are going into a program that has to run without nonlin."""
    return _is_tracing() or (torch.compiler.is_exporting() and is_intercepted())


def is_distributed(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def never_compiled(function: F) -> F:
    """Keep Dynamo out of the function and all that it calls, at no cost to a call. Dynamo takes any frame that runs
    under torch.compile, such as those of a backward pass that a compiled training step starts."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function
