"""PyTorch modules for the catalog and the norms, the backend of torch.compile, `patch` and `recompute`."""

# ruff: noqa: E402
from nonlin._extras import optional as _optional

_optional("torch", "torch", "nonlin.torch")

from nonlin._frontends import torch as _frontend  # noqa: F401 (it checks the version)
from nonlin.torch._accelerate import admit_backend as _admit_backend
from nonlin.torch._additional import (
    XIELU,
    GeGLU,
    QuickGELU,
    ReGLU,
    ScaledSoftplus,
    Snake,
    SoftReLU,
    SquaredReLU,
    Squareplus,
    StarReLU,
    SwiGLU,
    Swish,
)
from nonlin.torch._compiling.backend import backend
from nonlin.torch._compiling.explain import explain
from nonlin.torch._functions import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Dropout,
    GroupNorm,
    LayerNorm,
    LogSoftmax,
    RMSNorm,
    Softmax,
)
from nonlin.torch._generic import ActivationModule, Learnable
from nonlin.torch._patching import Report, patch, register, unpatch
from nonlin.torch._patching.binding import _new_patched
from nonlin.torch._recompute import recompute
from nonlin.torch._standard import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    RReLU,
    Sigmoid,
    SiLU,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "XIELU",
    "ActivationModule",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Dropout",
    "GeGLU",
    "GroupNorm",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LayerNorm",
    "LeakyReLU",
    "Learnable",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "QuickGELU",
    "RMSNorm",
    "RReLU",
    "ReGLU",
    "ReLU",
    "ReLU6",
    "Report",
    "ScaledSoftplus",
    "SiLU",
    "Sigmoid",
    "Snake",
    "SoftReLU",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "SquaredReLU",
    "Squareplus",
    "StarReLU",
    "SwiGLU",
    "Swish",
    "Tanh",
    "Tanhshrink",
    "Threshold",
    "backend",
    "explain",
    "patch",
    "recompute",
    "register",
    "unpatch",
]

_admit_backend()

# Pickles name this package, so that the private files behind it can move.
for _stored in (_new_patched, *(globals()[_name] for _name in __all__)):
    _stored.__module__ = __name__
