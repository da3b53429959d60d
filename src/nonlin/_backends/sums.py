"""What both compiled backends need for sums."""

from collections.abc import Sequence

from nonlin._ir.expr import variable
from nonlin._kernels.op import Op
from nonlin._kernels.stages import Array, Stage

# Float64 accumulators, summed to the shape of a model and rounded to its dtype.
TOTAL = Op("sum", (variable("total"), variable("model")), (variable("total"),), like=(1,), axes=(None, None))


def awaited(stages: Sequence[Stage]) -> set[Array]:
    """The arrays that a large stage waits for, directly or through small ones."""
    found: set[Array] = set()
    for stage in reversed(stages):
        if not stage.is_small or found.intersection(stage.writes):
            found.update(stage.reads)
    return found
