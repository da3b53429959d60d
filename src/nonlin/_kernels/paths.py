"""The backward op of several operations that were fused, which has to give no more than they would have."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme


class Paths(NamedTuple):
    reach: tuple[frozenset[int], ...]  # for each of the first outputs, the inputs to which its gradient leads
    inputs: tuple[Hashable, ...]  # these are equal for arrays of one dtype, whose axes of size 1 are the same
    outputs: tuple[Hashable, ...]


def pruned(scheme: Scheme, wrt: tuple[int, ...], given: tuple[int, ...], paths: Paths) -> tuple[Op, list[int] | None]:
    """The op, and the place of each gradient `wrt` among its results, the gradients `given`, and None.

    An input that is not reached gets None, and the terms of a sum share a gradient. If neither is so, there are no
    places.
    """
    known = [index for index in given if index < len(paths.reach)]
    reached = tuple(k for k in wrt if len(known) < len(given) or any(k in paths.reach[index] for index in known))
    op = scheme.backward(reached, given)
    # Two arrays of one pattern may run along different loops, and then one expression is summed in two ways.
    read, made = (op.frame.inputs, op.frame.outputs) if op.frame else ([None] * len(op.inputs), [None] * len(reached))
    gradients = enumerate(zip(op.inputs[-len(given) :], read[-len(given) :], given, strict=True))
    passed = {(g, view, paths.outputs[j]): n for n, (g, view, j) in gradients if j in known}
    keys = {k: (y, view, paths.inputs[k]) for k, y, view in zip(reached, op.outputs, made, strict=True)}
    written = {key: reached.index(k) for k, key in reversed(keys.items()) if key not in passed}
    if len(chosen := sorted(written.values())) == len(wrt):
        return op, None
    places = {key: chosen.index(n) for key, n in written.items()} | {key: len(chosen) + n for key, n in passed.items()}
    frame = op.frame and op.frame._replace(outputs=tuple(op.frame.outputs[n] for n in chosen))
    fewer = replace(
        op, outputs=tuple(op.outputs[n] for n in chosen), like=tuple(op.like[n] for n in chosen), frame=frame
    )
    return fewer, [places[keys[k]] if k in keys else -1 for k in wrt]
