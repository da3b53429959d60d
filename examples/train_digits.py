"""Train one small network on scikit-learn's handwritten digits twice, with PyTorch's ops and with nonlin's.

Both runs start from one seed and see the same batches. The last activation is a scaled_softplus with a learned alpha.
"""

import time
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

import nonlin

EPOCHS, BATCH = 12, 128
ScaledSoftplus = Callable[[Tensor, Tensor, float], Tensor]


def composed_scaled_softplus(x: Tensor, alpha: Tensor, clip: float) -> Tensor:
    return (alpha * functional.softplus(x / alpha)).clamp(max=clip)


class Network(nn.Module):
    def __init__(self, ops: ModuleType, scaled_softplus: ScaledSoftplus) -> None:
        super().__init__()
        self.ops, self.scaled_softplus = ops, scaled_softplus
        self.first, self.second, self.third = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1)
        self.head = nn.Linear(32 * 8 * 8, 10)
        self.log_alpha = nn.Parameter(torch.zeros(32, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        x = self.ops.leaky_relu(self.first(images), 0.1)
        x = self.ops.elu(self.second(x))
        x = self.scaled_softplus(self.third(x), self.log_alpha.exp(), 6.0)
        return self.head(x.flatten(1))


class Outcome(NamedTuple):
    loss: float
    accuracy: float
    alpha: float
    seconds: float
    saved_bytes: int


def saved_for_backward(network: Network, images: Tensor) -> int:
    """Bytes that autograd keeps of one batch, parameters aside."""
    kept: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        network(images.clone())
    parameters = {parameter.data_ptr() for parameter in network.parameters()}
    return sum(size for address, size in kept.items() if address not in parameters)


def train(ops: ModuleType, scaled_softplus: ScaledSoftplus, epochs: int = EPOCHS) -> Outcome:
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32").reshape(-1, 1, 8, 8), digits, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)
    torch.manual_seed(0)
    network = Network(ops, scaled_softplus)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        loss = functional.cross_entropy(network(images), labels).item()
        accuracy = (network(test_images).argmax(1) == test_labels).float().mean().item()
        alpha = network.log_alpha.exp().mean().item()
    return Outcome(loss, accuracy, alpha, seconds, saved_for_backward(network, images[:BATCH]))


def main() -> None:
    contenders = (functional, composed_scaled_softplus), (nonlin, nonlin.scaled_softplus)
    warm_up = [train(*each, epochs=1) for each in contenders]
    outcomes = [train(*each) for each in contenders]
    rows = {
        "training loss": [f"{each.loss:.5f}" for each in outcomes],
        "test accuracy": [f"{each.accuracy:.2%}" for each in outcomes],
        "mean learned alpha": [f"{each.alpha:.4f}" for each in outcomes],
        f"seconds for {EPOCHS} epochs": [f"{each.seconds:.2f}" for each in outcomes],
        "seconds for a first, cold epoch": [f"{each.seconds:.2f}" for each in warm_up],
        "MiB saved for backward": [f"{each.saved_bytes / 2**20:.2f}" for each in outcomes],
    }
    for label, (theirs, ours) in {"": ["PyTorch", "nonlin"], **rows}.items():
        print(f"{label:32}{theirs:>10}{ours:>10}")
    print()


if __name__ == "__main__":
    main()
