"""Compile the GPU kernels of the catalog and the norms ahead of time, check them, and write the table in docs/gpu.md.

    python tools/compile_gpu.py                      every target and dtype, about a second a kernel
    python tools/compile_gpu.py silu layer_norm --targets sm_90 --dtypes bfloat16

It needs PyTorch and Triton, and no GPU. The table is rewritten by a run that covers all of it. The exit status is 1 if
any kernel has narrow accesses, local memory, atomics, an inexact instruction or a contraction.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from generated import replace_section, table
from gpu_reporting import layers

import nonlin
from nonlin._backends.gpu import audit, listing
from nonlin._backends.gpu.launch import Launch
from nonlin._cli.bench.layers import LAYERS, Layer
from nonlin._frontends.torch import devices
from nonlin._kernels import dtypes
from nonlin._kernels.op import Op, vjp

PAGE = Path(__file__).parents[1] / "docs/gpu.md"
TABLE_TARGET, TABLE_DTYPES, PASSES = "sm_90", ("bfloat16", "float16", "float32"), ("forward", "backward")
VARIANTS = {"gelu": [{"approximate": "tanh"}], "geglu": [{"approximate": "tanh"}]}

Cell = tuple[float, int]  # instructions an element, and their budget


def forward_ops(names: list[str]) -> Iterator[tuple[str, Op]]:
    for name in names:
        formula = nonlin.catalog()[name]._formula
        for options in [{}, *VARIANTS.get(name, [])]:
            label = name + "".join(f" ({value})" for value in options.values())
            yield label, formula.variant(formula.usual_selectors(options)).op


def launch_of(op: Op, direction: str, dtype: str) -> Launch:
    data = tuple(position for position in range(len(op.inputs)) if position not in op.parameters)
    return listing.typical_launch(op if direction == "forward" else vjp(op, data), dtypes.BY_NAME[dtype], op.parameters)


def launches_of(layer: Layer, dtype: str) -> list[Launch]:
    """Those of a forward and a backward pass on 2^23 elements. None is run."""
    found: list[Launch] = []
    args = layers.arguments(layer, 2**23, lambda shape: torch.empty(shape, dtype=getattr(torch, dtype)))
    with devices.interpreting(), mock.patch.object(Launch, "run", lambda launch, *_: found.append(launch)):
        layers.step(layer, layer.function(args[0].shape[1]), args)
    return found


def check_layer(layer: Layer, target: str, dtype: str) -> int:
    """Returns how many kernels have faults. Only those that go over the data have to load 16 bytes at a time."""
    failures = 0
    for number, launch in enumerate(launches_of(layer, dtype), 1):
        kernel = listing.compile_for(launch, target)
        faults = audit.faults(kernel, ["load"] if any(not stage.is_small for stage, _ in launch.tiling.stages) else [])
        failures += bool(faults)
        notes = [f"{launch.source.threads} threads", f"{audit.resources(kernel)[0]} registers", *faults]
        print(f"{layer.name:30}{target:8}{dtype:10}launch {number:<3}" + ", ".join(notes), flush=True)
    return failures


def counts(cells: dict[tuple[str, str, str], Cell]) -> str:
    def text(count: float, budget: int) -> str:
        return f"**{count:.0f}**" if round(count) > budget else f"{count:.0f}"

    rows = [
        [label, *(" / ".join(text(*cells[label, dtype, each]) for each in PASSES) for dtype in TABLE_DTYPES)]
        for label in dict.fromkeys(label for label, _, _ in cells)
    ]
    return table(["Function", *TABLE_DTYPES], rows)


def main() -> int:
    floats = [dtype.name for dtype in dtypes.FLOATS]
    named = {layer.name: layer for layer in LAYERS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*sorted(nonlin.catalog()), *named], metavar="NAME")
    parser.add_argument("--targets", nargs="+", default=list(listing.TARGETS), choices=listing.TARGETS)
    parser.add_argument("--dtypes", nargs="+", default=floats, choices=floats)
    options = parser.parse_args()
    if unknown := set(options.names) - {*nonlin.catalog(), *named}:
        parser.error(f"not in the catalog, nor a layer of nonlin bench: {', '.join(sorted(unknown))}")

    cells, failures = {}, 0
    for (label, op), target, dtype, direction in product(
        forward_ops([name for name in options.names if name not in named]), options.targets, options.dtypes, PASSES
    ):
        launch = launch_of(op, direction, dtype)
        kernel = listing.compile_for(launch, target)
        notes = [f"{audit.resources(kernel)[0]} registers"]
        if target == TABLE_TARGET:
            cells[label, dtype, direction] = (
                audit.instructions_an_element(kernel, launch.tiling),
                audit.budget(launch.tiling),
            )
            notes.append("{:.1f} instructions an element, of {}".format(*cells[label, dtype, direction]))
        faults = audit.faults(kernel)
        failures += bool(faults)
        print(f"{label:18}{target:8}{dtype:10}{direction:10}" + ", ".join(notes + faults), flush=True)

    for name, target, dtype in product(filter(named.get, options.names), options.targets, options.dtypes):
        failures += check_layer(named[name], target, dtype)

    if cells and set(options.names) >= set(nonlin.catalog()) and set(TABLE_DTYPES) <= set(options.dtypes):
        replace_section(PAGE, "instructions", counts(cells))
    print(f"{failures} kernels with faults")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
