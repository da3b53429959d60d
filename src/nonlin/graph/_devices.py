"""Where a graph's values live. A device is PyTorch's name for one, or None for NumPy arrays."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from nonlin._extras import optional
from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._frontends.numpy import FRONTEND as NUMPY_FRONTEND
from nonlin._frontends.numpy_library import element_type, numpy_dtype
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.fusion import Spec

Device: TypeAlias = str | None
Shape: TypeAlias = tuple[int, ...]


def _torch() -> Any:
    return optional("torch", "torch", "a graph on a GPU")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def checked_ctx(ctx: Any) -> Any:
    if ctx is not None and not (hasattr(ctx, "type") or re.fullmatch(r"(cpu|cuda|mps|xpu|meta)(:\d+)?", str(ctx))):
        raise ValueError(f"ctx must be None, a torch.device or its name, such as 'cpu' or 'cuda:0', got {ctx!r}")
    return ctx


def device_for(ctx: Any, fed: Device) -> Device:
    """`fed` is the device of the values that came in. Arrays on the CPU stay with the library that they came from."""
    if ctx is None or (fed is None and str(ctx).startswith("cpu")):
        return fed
    return str(ctx)


def device_of(values: Any) -> Device:
    """That of the first tensor off the CPU, or else of any tensor."""
    return min((str(value.device) for value in values if is_tensor(value)), key="cpu".__eq__, default=None)


def as_array(value: Any, label: str) -> Any:
    if type(value) is np.ndarray or is_tensor(value):
        return value
    return np.asarray(value) if hasattr(value, "dtype") else NUMPY_FRONTEND.adopt(value, None, label)


def spec_of(value: Any, label: str) -> Spec:
    if not is_tensor(value):
        return Spec(value.shape, element_type(value.dtype, label))
    name = str(value.dtype).removeprefix("torch.")
    if name not in dtypes.BY_NAME:
        raise TypeError(f"{label} must have dtype {dtypes.ACCEPTED}, got {value.dtype}")
    return Spec(tuple(value.shape), dtypes.BY_NAME[name])


def moved(value: Any, device: Device) -> Any:
    if device is None:
        return value.detach().cpu().numpy() if is_tensor(value) else value
    torch = _torch()
    if is_tensor(value):
        return value.to(device)
    if value.dtype.name == "bfloat16":  # which PyTorch does not know as a NumPy type
        return torch.from_numpy(value.astype(np.float32)).to(device, torch.bfloat16)
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="))).to(device)


def copied(value: Any) -> Any:
    return value.clone() if is_tensor(value) else value.copy("K")


def widened(value: Any, dtype: DType) -> Any:
    """PyTorch's kernels take no integer or boolean tensor beside a float, as NumPy's do."""
    if dtype.kind != "float" or not is_tensor(value) or value.is_floating_point():
        return value
    return value.to(getattr(_torch(), dtypes.compute_type(dtype).name))


def empty(spec: Spec, device: Device) -> Any:
    if device is None:
        return np.empty(spec.shape, numpy_dtype(spec.dtype))
    torch = _torch()
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device=device)


def outline(spec: Spec, device: Device) -> Any:
    """An array that takes no memory, for an operand of which only the shape and dtype matter."""
    element = empty(Spec((), spec.dtype), device)
    return np.broadcast_to(element, spec.shape) if device is None else element.expand(spec.shape)


def frontend_for(device: Device) -> Frontend:
    rank = None if device is None else registry.rank_of(_torch().Tensor)
    return NUMPY_FRONTEND if rank is None else registry.frontend_at(rank)


@contextmanager
def running_on(device: Device, stream_handle: Any) -> Iterator[None]:
    """Make a GPU current, and a `torch.cuda.Stream` or a raw handle its stream. Other devices have no streams."""
    if device is None or not device.startswith("cuda"):
        yield
        return
    cuda = _torch().cuda
    stream = stream_handle
    if isinstance(stream_handle, int):
        stream = cuda.ExternalStream(stream_handle, device) if stream_handle else cuda.default_stream(device)
    with cuda.stream(stream), cuda.device(device):
        yield
