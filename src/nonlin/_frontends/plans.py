"""A bounded memory of plans, keyed by the layouts of a call's arrays."""

from typing import Any, TypeVar

T = TypeVar("T")

_MOST = 8192  # in each memory; a program with ever new shapes would otherwise grow without end


def remember_in(plans: dict[Any, T], key: Any, plan: T) -> T:
    """A full memory loses a few plans of every age. Losing the oldest would fail a cycle that is one step too long."""
    if len(plans) >= _MOST:
        for old in list(plans)[::16]:
            plans.pop(old, None)
    plans[key] = plan
    return plan
