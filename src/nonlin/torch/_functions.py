"""Norms, softmax and dropout as modules. Each is a subclass of its namesake in torch.nn, with the same state."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from nonlin import _functions as functions
from nonlin.torch._options import WithOptions


def _axis(module: Any, x: Tensor) -> int:
    """Without a `dim`, the one that PyTorch guesses."""
    if module.dim is not None:
        return int(module.dim)
    if not torch.compiler.is_compiling():
        warnings.warn(f"{type(module).__name__}: the implicit choice of an axis is deprecated; give dim", stacklevel=5)
    return 0 if x.ndim in (0, 1, 3) else 1


def _dense(x: Any, *, images: bool = False) -> Any:
    """A result follows x's strides. PyTorch's is contiguous, or for `images` channels_last, and a `view` may follow."""
    if isinstance(x, torch.fx.Proxy) or x.is_nested:
        return x
    if images and x.ndim in (4, 5) and x.stride(1) == 1 and x.movedim(1, -1).is_contiguous():
        return x
    return x.contiguous()


class Softmax(WithOptions, nn.Softmax):
    """`nonlin.softmax` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(functions.softmax, _dense(input), _axis(self, input))


class LogSoftmax(WithOptions, nn.LogSoftmax):
    """`nonlin.log_softmax` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(functions.log_softmax, _dense(input), _axis(self, input))


class RMSNorm(WithOptions, nn.RMSNorm):
    """`nonlin.rms_norm` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return self._run(functions.rms_norm, x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(WithOptions, nn.LayerNorm):
    """`nonlin.layer_norm` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(functions.layer_norm, _dense(input), self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(WithOptions, nn.GroupNorm):
    """`nonlin.group_norm` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        x = _dense(input, images=True)
        return self._run(functions.group_norm, x, self.num_groups, self.weight, self.bias, self.eps)


def _batch_norm(module: Any, x: Tensor, ranks: tuple[int, ...]) -> Tensor:
    """The batch is counted last, so that a bad one changes no buffer."""
    if not isinstance(x, torch.fx.Proxy) and x.ndim not in ranks:
        raise ValueError(f"expected {' or '.join([f'{rank}D' for rank in ranks])} input (got {x.ndim}D input)")
    training, mean, variance, momentum = module.training, module.running_mean, module.running_var, module.momentum
    count = module.num_batches_tracked if training and module.track_running_stats else None
    if training and not module.track_running_stats:
        mean = variance = None
    if momentum is None and count is not None and mean is not None:  # a tensor: reading it would wait for its device
        momentum = 1 / (count + 1).to(torch.promote_types(mean.dtype, torch.float32))
    elif momentum is None:
        momentum = 0.0
    training = training or (mean is None and variance is None)
    if not training and torch.is_grad_enabled():  # autograd keeps them, and a training step may come before backward
        mean, variance = (None if each is None else each.clone() for each in (mean, variance))
    x = _dense(x, images=True)
    y: Tensor = module._run(
        functions.batch_norm, x, mean, variance, module.weight, module.bias, training, momentum, module.eps
    )
    if count is not None:
        count.add_(1)
    return y


class BatchNorm1d(WithOptions, nn.BatchNorm1d):
    """`nonlin.batch_norm` as a module, for (N, C) or (N, C, L)."""

    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm(self, input, (2, 3))


class BatchNorm2d(WithOptions, nn.BatchNorm2d):
    """`nonlin.batch_norm` as a module, for (N, C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm(self, input, (4,))


class BatchNorm3d(WithOptions, nn.BatchNorm3d):
    """`nonlin.batch_norm` as a module, for (N, C, D, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        return _batch_norm(self, input, (5,))


class Dropout(WithOptions, nn.Dropout):
    """`nonlin.dropout` as a module. In evaluation, or with p = 0, it returns its input and draws nothing."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return self._run(functions.dropout, input, self.p, True, self.inplace)
