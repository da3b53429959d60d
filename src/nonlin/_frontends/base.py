"""What an activation asks of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, led_by, swapped

Function = Callable[..., Any]


class Site(NamedTuple):
    """How the values of a call, in the order in which the caller wrote them, reach an op."""

    op: Op
    kinds: tuple[type, ...]
    constants: tuple[Any, ...]  # numbers, which count as further values
    inputs: tuple[int, ...]  # the position of each of the op's inputs
    out: tuple[int, ...] = ()  # the position of each array that is written into
    channelwise: tuple[int, ...] = ()  # the op's inputs that `Frontend.along_channels` has yet to shape
    several: bool = False  # the answer is a tuple
    is_activation: bool = False  # as opposed to a gradient, a derivative or a call with `out`
    save: str | None = None
    anchors: tuple[int, ...] = ()  # arrays that the op does not read, on which autodiff takes its results to depend
    is_inner: bool = False  # a part of another call, as a backward pass is

    @classmethod
    def in_order(cls, op: Op, kinds: tuple[type, ...], anchors: int = 0) -> Site:
        """For the op's inputs, then any outs, then this many anchors."""
        places, count, last = tuple(range(len(kinds))), len(op.inputs), len(kinds) - anchors
        return cls(op, kinds, (), places[:count], places[count:last], several=True, anchors=places[last:])

    @property
    def names(self) -> list[str]:
        return [f"v{position}" for position in range(len(self.kinds))]

    @property
    def addresses(self) -> list[str]:
        """Names for those of the arrays."""
        return [f"a{position}" for position in self.arrays]

    def _passed(self, kinds: Any, wanted: bool = True) -> list[int]:
        given = [position for position in dict.fromkeys((*self.inputs, *self.out)) if position < len(self.kinds)]
        return [position for position in given if issubclass(self.kinds[position], kinds) is wanted]

    @property
    def arrays(self) -> list[int]:
        """Their positions, in the order of the op's inputs."""
        return self._passed((float, int, Operand), wanted=False)

    @property
    def numbers(self) -> list[int]:
        return self._passed((float, int))

    @property
    def ints(self) -> list[int]:
        return self._passed(int)

    @property
    def layouts(self) -> list[int]:
        """The positions of those that stand in for arrays."""
        return self._passed(Operand)

    def targets(self, values: Sequence[Any]) -> list[Any]:
        """The arrays that were given as `out`."""
        return [] if self.is_activation else [values[position] for position in self.out]


def flat_results(site: Site, values: Sequence[Any]) -> list[int]:
    """The gradient of a channelwise parameter has the shape in which that was given. These are 1-D."""
    models = {j: values[site.inputs[k]] for j, k in enumerate(site.op.like) if k is not None and k in site.channelwise}
    return [j for j, model in models.items() if len(getattr(model, "shape", ())) == 1]


def led_by_floats(op: Op, args: Sequence[Any]) -> tuple[Op, Sequence[Any]]:
    """A boolean tensor has no dtype to give to the results, so it changes places with the first that has."""
    if op.axes[0] is not None or "bool" not in str(args[0].dtype):
        return op, args
    position = next((k for k, arg in enumerate(args) if "float" in str(getattr(arg, "dtype", ""))), 0)
    return (led_by(op, position), swapped(args, position)) if position else (op, args)


def keeps_integers(op: Op, x: Any) -> bool:
    """Whether the op computes on integers when this is its first input."""
    return op.integers and "int" in str(getattr(x, "dtype", ""))


class Frontend(ABC):
    """`args` has a value for each of the op's inputs: an array of this library, or a Python number.

    The first is always an array. Both `apply` and `activate` check the op's requirements.
    """

    name: str  # of the arrays, for error messages
    has_frames = False  # whether it runs ops with reductions

    @abstractmethod
    def adopt(self, value: Any, like: Any, label: str) -> Any:
        """An argument of another type than this library's arrays as one of them, or a TypeError that starts with
        `label`. `like` is an array of this library from the same call, if there is one."""

    @abstractmethod
    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        """The op's results, differentiable if the library has autodiff. `out` is empty or has one array for each."""

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Sequence[Any]:
        """An activation's results. `save` says what autodiff is to keep."""
        return self.apply(op, args, args[:1] if inplace else ())

    def prepare(self, site: Site) -> Function:
        """The calls at a site, as a function of their values. The first and all later ones go straight to it."""
        return partial(self._unprepared, site)

    def _unprepared(self, site: Site, *values: Any) -> Any:
        args = self.arguments(site, values)
        if site.is_activation:
            return self.answer(site, values, self.activate(site.op, args, site.save, bool(site.out)))
        return self.answer(site, values, self.apply(site.op, args, site.targets(values)))

    def arguments(self, site: Site, values: Sequence[Any]) -> list[Any]:
        """The op's inputs."""
        available = (*values, *site.constants)
        args = [available[position] for position in site.inputs]
        for k in site.channelwise:
            args[k] = self.along_channels(args[k], args[0], f"{site.op.name}: {site.op.names[k]}")
        return args

    def answer(self, site: Site, values: Sequence[Any], results: Sequence[Any]) -> Any:
        """The op's results as the caller gets them."""
        flat = flat_results(site, values)
        shaped = tuple(self.reshape(result, (-1,)) if k in flat else result for k, result in enumerate(results))
        return shaped if site.several else shaped[0]

    def can_seed(self, op: Op, args: Sequence[Any]) -> bool:
        """Whether a kernel can make the draws for these arguments. If so, `seed`, `axis_order` and `layout` work."""
        return False

    def seed(self, args: Sequence[Any]) -> Any:
        """An array of one int64, from the library's own generator."""
        raise NotImplementedError

    def axis_order(self, array: Any) -> Sequence[int]:
        """From the slowest in memory to the fastest."""
        raise NotImplementedError

    def layout(self, array: Any) -> Any:
        """Something hashable that determines the shape and `axis_order`."""
        raise NotImplementedError

    def before_update(self, array: Any, label: str) -> Any:
        """A copy of an argument that is about to get new values, or an error that starts with `label`."""
        raise TypeError(
            f"{label} is updated in place, which {self.name} cannot be; pass None, and keep the statistics yourself"
        )

    def update(self, array: Any, value: Any) -> None:
        """Unseen by autodiff."""
        array[...] = value

    def update_all(self, arrays: Sequence[Any], values: Sequence[Any]) -> None:
        """Or none, if one is refused."""
        for array, value in zip(arrays, values, strict=True):
            self.update(array, value)

    def frame_shapes(self, args: Sequence[Any]) -> Sequence[Sequence[Any]]:
        """Those to which a frame is fitted. A size of None may be any, and is not broadcast."""
        return [() if isinstance(arg, int | float) else self.shape(arg) for arg in args]

    def is_one(self, size: Any) -> bool:
        return bool(size == 1)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        """Draws in the shape of x, from the library's own generator."""
        raise TypeError(
            f"{op.name}: {self.name} have no global generator to draw from; "
            "draw the numbers yourself and pass them in, as slopes to leaky_relu or as a mask"
        )

    def negative_slopes(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        """Draws of which only those where x is at most 0 will be read."""
        return self.uniform(op, x, low, high)

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape)

    @property
    def shape_key(self) -> Function:
        """From an array to something hashable that determines its shape, at every call."""
        return self.shape

    def length(self, array: Any) -> int | None:
        """That of the first axis, if there is one and it is known."""
        shape = self.shape(array)
        return None if not shape or shape[0] is None or shape[0] != shape[0] else int(shape[0])

    def unstack(self, array: Any) -> Sequence[Any]:
        """The entries along the first axis, through which autodiff leads back to the array."""
        return [array[index, ...] for index in range(array.shape[0])]

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        """The reverse of `unstack` for the array or list `model`."""
        return np.stack(entries)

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

    def along_unknown_channels(self, args: Sequence[Any], position: int, label: str, rank: Function) -> Any:
        """The same for a call inside a formula, where some of `args` have no shape. `rank(shapes)` is that of x."""
        return self.along_channels(args[position], args[0], label)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.reshape(shape)
