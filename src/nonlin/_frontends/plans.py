"""A bounded memory of plans, keyed by the layouts of a call's arrays."""

from typing import Any, TypeVar

from nonlin._kernels.op import Op

T = TypeVar("T")

_MOST = 512  # for each op; a program with ever new shapes would otherwise grow without end


def remember(op: Op, key: tuple[Any, ...], plan: T) -> T:
    remember_in(op.plans, key, plan)
    return plan


def remember_in(plans: dict[Any, T], key: Any, plan: T) -> T:
    if len(plans) >= _MOST:
        plans.clear()
    plans[key] = plan
    return plan
