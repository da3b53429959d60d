"""The most memory that a call's tensors take at once."""

import gc
import itertools

import torch


def peak(function, *args):
    """In bytes, beyond what was there before the call."""
    was_enabled = gc.isenabled()
    gc.disable()  # older garbage that is freed meanwhile would count against the call's own memory
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            function(*args)
    finally:
        if was_enabled:
            gc.enable()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))
