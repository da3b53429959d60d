"""Keras variables, such as a layer's weights, which stand for a tensor of whichever backend Keras runs on."""

from collections.abc import Sequence
from typing import Any

import keras

from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._kernels.op import Op


def _tensor(value: Any) -> Any:
    """To TensorFlow the variable itself is a tensor already."""
    return keras.ops.convert_to_tensor(value.value) if isinstance(value, keras.Variable) else value


class KerasFrontend(Frontend):
    name = "Keras variables"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        """The backend's own front end has the last word."""
        return keras.ops.convert_to_tensor(value, like.dtype) if isinstance(value, list | tuple) else value

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        frontend, tensors = registry.resolve(op, [*map(_tensor, args)])
        return frontend.apply(op, tensors, out)

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Sequence[Any]:
        frontend, tensors = registry.resolve(op, [*map(_tensor, args)])
        return frontend.activate(op, tensors, save, inplace)

    def before_update(self, array: Any, label: str) -> Any:
        if not isinstance(array, keras.Variable):
            return registry.frontend_of(array, label).before_update(array, label)
        if "float" not in array.dtype:
            raise TypeError(f"{label} is updated in place, so it must be a variable of floats, got {array.dtype}")
        return keras.ops.copy(keras.ops.stop_gradient(_tensor(array)))

    def update(self, array: Any, value: Any) -> None:
        if isinstance(array, keras.Variable):
            array.assign(keras.ops.stop_gradient(value))
        else:
            registry.frontend_of(array, "a statistic").update(array, value)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        return _tensor(low) + (_tensor(high) - _tensor(low)) * keras.random.uniform(keras.ops.shape(x))

    def unstack(self, array: Any) -> Sequence[Any]:
        return list(keras.ops.unstack(array))

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return keras.ops.stack(entries)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return keras.ops.reshape(array, shape)


FRONTEND = KerasFrontend()
