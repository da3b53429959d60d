"""Move NumPy arrays to another library or device and back, keeping their strides and their bits."""

import numpy as np

from support.cases import BFLOAT16


class NumPyPlace:
    def put(self, array):
        return array

    def get(self, array):
        return array


class TorchPlace:
    def __init__(self, device="cpu"):
        self.device = device

    def put(self, array):
        """The tensor has memory of its own, with the array's gaps and repeats."""
        import torch

        strides = [stride // array.itemsize for stride in array.strides]
        span = 1 + sum((size - 1) * step for size, step in zip(array.shape, strides, strict=True)) if array.size else 0
        memory = np.zeros(span, array.dtype)
        np.lib.stride_tricks.as_strided(memory.view(f"V{array.itemsize}"), array.shape, array.strides)[...] = (
            array.view(f"V{array.itemsize}")
        )
        flat = torch.from_numpy(memory.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        return flat.to(self.device).as_strided(array.shape, strides)

    def get(self, tensor):
        import torch

        name = str(tensor.dtype).removeprefix("torch.")
        words = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
        return words.view(BFLOAT16 if name == "bfloat16" else name)
