"""Two ways of changing a gradient that no call shows: turning grad mode off, and a custom Function.

A trace would pass through both and differentiate what they compute, so both are refused.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from nonlin._ir.expr import Expr, FormulaError
from nonlin._ir.tracing import Trace
from nonlin._operations.constants import Constants


def _check_grad_mode() -> None:
    if not torch.is_grad_enabled():
        raise FormulaError(
            "a formula cannot follow no_grad or a custom Function's backward: use .detach(), "
            "m.surrogate(value, like) or value.detach() + (like - like.detach())"
        )


def _check_call(frame: FrameType, event: str, _: Any) -> None:
    """A Function's forward runs with grad mode off, but one that only returns its argument computes nothing there."""
    if event == "call" and not torch.is_grad_enabled():
        given = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if any(type(each) is Expr for each in given):
            _check_grad_mode()


@contextmanager
def watching(trace: Trace) -> Iterator[None]:
    """Around a trace in a process that has PyTorch. It starts in grad mode, whatever the first call's mode is."""
    with ExitStack() as stack:
        if not torch.is_grad_enabled():
            stack.enter_context(torch.inference_mode(False))  # torch.export would record enable_grad
        trace.number, trace.check = stack.enter_context(Constants()).number, _check_grad_mode
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(_check_call)
        yield
