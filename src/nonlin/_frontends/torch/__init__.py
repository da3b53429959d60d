"""PyTorch tensors."""

from nonlin._frontends.torch.frontend import FRONTEND

__all__ = ["FRONTEND"]
