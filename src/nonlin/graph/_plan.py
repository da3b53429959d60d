"""The passes that compute some nodes from values of given shapes, dtypes and devices, and their running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from nonlin._kernels.fusion import FUSED, Pass, Spec, Step, nodes_among, passes
from nonlin.graph import _devices as devices
from nonlin.graph._devices import Device


class Computed(Protocol):
    """What a plan needs of a node whose value is not given."""

    name: str
    inputs: list[Any]
    ctx: Any

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None: ...

    def _infer(self, specs: Sequence[Spec]) -> Spec: ...

    def _step(self, specs: Mapping[Any, Spec], device: Device) -> Step[Any]: ...


class Plan:
    """`placed` has each node that is computed, after its inputs. The others are in `values`."""

    def __init__(
        self, outputs: Sequence[Any], placed: Sequence[Computed], ctx: Any, values: Mapping[Any, Any], fed: Device
    ) -> None:
        self._outputs, self._key = outputs, _key(placed, ctx, values, fed)
        specs = {node: devices.spec_of(value, f"{node.name}: the value") for node, value in values.items()}
        steps = {}
        for node in placed:
            specs[node] = node._infer([specs[each] for each in node.inputs])
            steps[node] = node._step(specs, devices.device_for(ctx if node.ctx is None else node.ctx, fed))
        self._passes = passes(outputs, steps, specs)
        self.listing: tuple[tuple[Any, ...], ...] = tuple(each.results for each in self._passes)
        last = {node: index for index, each in enumerate(self._passes) for node in nodes_among(each.args)}
        self._last_reads: list[list[Any]] = [[] for _ in self._passes]  # the values that can be freed after each pass
        for node in last.keys() - outputs:
            self._last_reads[last[node]].append(node)

    def run(self, values: dict[Any, Any], stream_handle: Any, out: Sequence[Any] = ()) -> list[Any]:
        """`values` is used up."""
        for step, finished in zip(self._passes, self._last_reads, strict=True):
            with devices.running_on(step.device, stream_handle):
                values.update(zip(step.results, _perform(step, values, stream_handle, out), strict=True))
            for node in finished:
                del values[node]
        return [values[node] for node in self._outputs]


def planned(
    last: Plan | None, outputs: Sequence[Any], placed: Sequence[Computed], ctx: Any, values: Mapping[Any, Any],
    out: Sequence[Any] = (),
) -> Plan:  # fmt: skip
    """The `last` plan for these nodes, unless a shape, dtype or device has changed."""
    fed = devices.device_of([*values.values(), *out])
    if last is not None and last._key == _key(placed, ctx, values, fed):
        return last
    return Plan(outputs, placed, ctx, values, fed)


def _key(placed: Sequence[Computed], ctx: Any, values: Mapping[Any, Any], fed: Device) -> tuple[Any, ...]:
    return (fed, ctx, *[node.ctx for node in placed], *[(each.shape, each.dtype) for each in values.values()])


def _perform(step: Pass[Computed], values: Mapping[Any, Any], stream_handle: Any, out: Sequence[Any]) -> Sequence[Any]:
    args = [
        arg if isinstance(arg, int | float)
        else devices.outline(arg, step.device) if isinstance(arg, Spec)
        else devices.moved(values[arg], step.device)
        for arg in step.args
    ]  # fmt: skip
    if step.op is not None:
        args = [devices.widened(arg, step.loop.dtype) for arg in args]
        try:
            return devices.frontend_for(step.device).apply(step.op, args, out)
        except ValueError as error:
            names = ", ".join(node.name for node in step.results)
            raise ValueError(f"{names}: {str(error).removeprefix(f'{FUSED}: ')}") from None
    result = devices.empty(step.loop, step.device)
    step.results[0].compute(args, result, stream_handle)
    return [result]
