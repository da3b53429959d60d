"""What an activation asks of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nonlin._kernels.op import Op

Function = Callable[..., Any]


class Site(NamedTuple):
    """How the values of a call, in the order in which the caller wrote them, reach an op."""

    frontend: Frontend
    op: Op
    kinds: tuple[type, ...]
    constants: tuple[Any, ...]  # numbers and layouts, which count as further values
    inputs: tuple[int, ...]  # the position of each of the op's inputs
    out: tuple[int, ...] = ()  # the position of each array that is written into
    channelwise: tuple[int, ...] = ()  # the op's inputs that `Frontend.along_channels` has yet to shape
    several: bool = False  # the answer is a tuple
    is_activation: bool = False  # as opposed to a gradient or a derivative
    save: str | None = None

    @property
    def names(self) -> list[str]:
        return [f"v{position}" for position in range(len(self.kinds))]

    @property
    def arrays(self) -> list[int]:
        """Their positions, that of the op's first input first."""
        given = [position for position in (*self.inputs, *self.out) if position < len(self.kinds)]
        return [position for position in dict.fromkeys(given) if not issubclass(self.kinds[position], float | int)]

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """The op's inputs."""
        available = (*values, *self.constants)
        args = [available[position] for position in self.inputs]
        for k in self.channelwise:
            args[k] = self.frontend.along_channels(args[k], args[0], f"{self.op.name}: {self.op.names[k]}")
        return args


class Frontend(ABC):
    """`args` has a value for each of the op's inputs: an array of this library, or a Python number.

    The first is always an array. Both `apply` and `activate` check the op's requirements.
    """

    name: str  # of the arrays, for error messages

    @abstractmethod
    def adopt(self, value: Any, like: Any, label: str) -> Any:
        """An argument of another type than this library's arrays as one of them, or a TypeError that starts with
        `label`. `like` is an array of this library from the same call, if there is one."""

    @abstractmethod
    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        """The op's results, differentiable if the library has autodiff. `out` is empty or has one array for each."""

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Any:
        """An activation's one result. `save` says what autodiff is to keep."""
        return self.apply(op, args, args[:1] if inplace else ())[0]

    def prepare(self, op: Op, kinds: Sequence[type], save: str | None, inplace: bool) -> Function:
        """`activate` as a function of arguments of these types, which later calls go straight to."""
        return lambda *args: self.activate(op, args, save, inplace)

    def shortcut(self, site: Site, long_way: Function) -> Function:
        """A quicker equal of `long_way`, which takes a call's values as they were written, if there is one."""
        return long_way

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        """Draws in the shape of x, from the library's own generator."""
        raise TypeError(
            f"{op.name}: {self.name} have no global generator to draw from; "
            "draw the slopes yourself and pass them to leaky_relu"
        )

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    def along_channels(self, array: Any, x: Any, label: str) -> Any:
        """A channelwise parameter, shaped to broadcast. PyTorch's rule for prelu: a 1-D one runs along axis 1 of x."""
        if len(own := self.shape(array)) != 1:
            return array
        size, shape = own[0], self.shape(x)
        channels = shape[1] if len(shape) > 1 else 1
        if size != 1 and channels is not None and size != channels:
            raise ValueError(f"{label} must have size 1 or that of axis 1, {channels}, when it is 1-D, got {size}")
        if len(shape) in (1, 2):
            return array
        return self.reshape(array, (size, *[1] * (len(shape) - 2)) if shape else ())

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.reshape(shape)
