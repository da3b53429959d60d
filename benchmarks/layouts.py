"""What strides and per-channel parameters cost, beside contiguous data and beside PyTorch on the same layout.

python benchmarks/layouts.py [--json FILE]
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import nonlin
from nonlin._cli.bench.timing import interleaved, steady_the_allocator

SIZE = 2**20
Contenders = dict[str, Callable[[], object]]
BACKWARD = {"relu": partial(torch.ops.aten.threshold_backward, threshold=0), "silu": torch.ops.aten.silu_backward}


def data(*shape: int) -> torch.Tensor:
    return 2 * torch.randn(shape)


def strided_inputs() -> Iterator[tuple[str, torch.Tensor]]:
    yield "channels_last", data(16, 64, 32, 32).contiguous(memory_format=torch.channels_last)
    yield "a half from chunk()", data(1024, 2048).chunk(2, -1)[1]
    for run in (3, 8, 16):
        yield f"inner runs of {run}", data(SIZE // run, run + 5)[:, :run]
    yield "step 2", data(2 * SIZE)[::2]


def comparisons() -> Iterator[tuple[str, Contenders]]:
    for name, backward in BACKWARD.items():
        ours, theirs = getattr(nonlin, name), getattr(functional, name)
        for layout, x in strided_inputs():
            plain = partial(ours, x.contiguous())
            yield f"{name}, {layout}", {"nonlin": partial(ours, x), "contiguous": plain, "pytorch": partial(theirs, x)}
        x, g = data(1024, 1024), data(1024, 1024)
        runs = {"nonlin": partial(ours.grad, g.T, x), "contiguous": partial(ours.grad, g, x)}
        yield f"{name} backward, a transposed g", runs | {"pytorch": partial(backward, g.T, x)}

    for layout, x in (("NCHW", data(16, 64, 32, 32)), next(strided_inputs())):
        weight, g, both = torch.rand(64) + 0.5, torch.randn_like(x), ("x", "alpha")
        alpha, one = weight[:, None, None], torch.tensor(0.75)
        runs = {"nonlin": partial(nonlin.prelu, x, weight), "contiguous": partial(nonlin.prelu, x, one)}
        yield f"prelu, per channel, {layout}", runs | {"pytorch": partial(functional.prelu, x, weight)}
        runs = {"nonlin": partial(nonlin.snake, x, alpha), "contiguous": partial(nonlin.snake, x, one)}
        yield f"snake, per channel, {layout}", runs
        grad = partial(nonlin.snake.grad, g, x, wrt=both)
        yield (
            f"snake backward, per channel, {layout}",
            {"nonlin": partial(grad, alpha), "contiguous": partial(grad, one)},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    steady_the_allocator()
    rows: list[dict[str, Any]] = []
    print(f"{'float32, 2^20 elements':44}{'µs':>7}{'cost over contiguous':>22}{'speed over PyTorch':>20}")
    for name, contenders in comparisons():
        if "pytorch" in contenders:
            torch.testing.assert_close(contenders["nonlin"](), contenders["pytorch"]())
        times = {key: round(seconds * 1e6, 1) for key, seconds in interleaved(contenders, rounds=5).items()}
        rows.append({"case": name, "microseconds": times})
        speed = f"{times['pytorch'] / times['nonlin']:.2f}x" if "pytorch" in times else ""
        print(f"{name:44}{times['nonlin']:7.0f}{times['nonlin'] / times['contiguous']:21.2f}x{speed:>20}")
    if args.json:
        args.json.write_text(json.dumps({"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
