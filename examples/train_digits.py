"""Train one small network on scikit-learn's handwritten digits: in eager PyTorch, and in both of nonlin's ways.

The network is plain PyTorch. All that concerns nonlin is in `WAYS`, and the call of `explain` at the end.
"""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional as F

import nonlin.torch

EPOCHS, BATCH, WIDTH = 8, 128, 32
WAYS: dict[str, Callable[[nn.Module], object]] = {
    "eager": lambda model: None,
    "backend": lambda model: model.compile(backend="nonlin"),
    "patch": lambda model: nonlin.torch.patch(model, recompute=True, dropout=True),
}


class Block(nn.Module):
    """A convolution, then a gated MLP at each pixel. Both are residual."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.spatial = nn.Sequential(nn.GroupNorm(8, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
        self.norm, self.dropout = nn.RMSNorm(WIDTH), nn.Dropout(dropout)
        self.gate, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.down = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.spatial(x)
        h = self.norm(x.movedim(1, -1))
        h = self.down(self.dropout(F.silu(self.gate(h)) * self.up(h)))
        return x + h.movedim(-1, 1)


def network(dropout: float) -> nn.Module:
    torch.manual_seed(0)
    stem, head = nn.Conv2d(1, WIDTH, 3, padding=1), nn.Linear(WIDTH * 8 * 8, 10)
    model = nn.Sequential(stem, Block(dropout), Block(dropout), Block(dropout), nn.Flatten(), head)
    return model.to(memory_format=torch.channels_last)


def digits() -> list[Tensor]:
    """Images to train on, images to test on, and the labels of each."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    return [*map(torch.from_numpy, train_test_split(images, labels, test_size=4 * BATCH, random_state=0))]


class Run:
    def __init__(self, way: str, dropout: float) -> None:
        self.model = network(dropout)
        WAYS[way](self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, images: Tensor, labels: Tensor) -> None:
        start = time.perf_counter()
        loss = F.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    def peak_bytes(self, images: Tensor, labels: Tensor) -> int:
        """The most that the tensors of a forward and backward pass take at once."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            F.cross_entropy(self.model(images), labels).backward()
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        guesses = torch.cat([self.model.eval()(batch).argmax(1) for batch in images.split(BATCH)])
        return (guesses == labels).float().mean().item()


def compare(epochs: int = EPOCHS, dropout: float = 0.1) -> dict[str, dict[str, float]]:
    """The runs start from the same weights and take turns on each batch, so a busy machine slows them all."""
    images, test_images, labels, test_labels = digits()
    runs, steps = {way: Run(way, dropout) for way in WAYS}, len(images) // BATCH
    order = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), generator=order).split(BATCH)[:steps]:
            for run in runs.values():
                run.step(images[batch], labels[batch])
    return {
        way: {
            "loss": statistics.mean(run.losses[-steps:]),
            "step": statistics.median(run.seconds),
            "first step": run.seconds[0],
            "peak": run.peak_bytes(images[:BATCH], labels[:BATCH]),
            "accuracy": run.accuracy(test_images, test_labels),
        }
        for way, run in runs.items()
    }


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    print(f"Training on handwritten digits, {EPOCHS} epochs each way. nonlin has its own dropout masks.\n", flush=True)
    results = compare()
    eager = results["eager"]
    rows: dict[str, Callable[[dict[str, float]], str]] = {
        "loss, last epoch": lambda each: f"{each['loss']:.4f}",
        "test accuracy": lambda each: f"{each['accuracy']:.1%}",
        "step time": lambda each: f"{1e3 * each['step']:.0f} ms",
        "  speed-up": lambda each: f"{eager['step'] / each['step']:.2f}x",
        "peak memory": lambda each: f"{each['peak'] / 2**20:.0f} MiB",
        "  of eager's": lambda each: f"{each['peak'] / eager['peak']:.0%}",
        "first step": lambda each: f"{each['first step']:.1f} s",
    }
    print(" " * 18, *(f"{way:>10}" for way in results))
    for label, cell in rows.items():
        print(f"{label:18}", *(f"{cell(each):>10}" for each in results.values()))
    print(f"\n{nonlin.torch.explain(network(0.1), digits()[0][:BATCH])}\n")


if __name__ == "__main__":
    main()
