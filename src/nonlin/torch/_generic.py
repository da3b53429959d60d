"""A module for any activation, with learnable and per-channel parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin._catalog import catalog
from nonlin._definition import Activation
from nonlin._definition.formula import MISSING
from nonlin.torch._options import WithOptions


@dataclass(frozen=True)
class Learnable:
    """Marks a parameter of an `ActivationModule` as trained.

    init      its first value, or one for each channel, or the entries of a vector that the formula indexes
    channels  how many values it has, where `init` is one number; by default one, shared by all elements
    dim       the input's axis along which the channels run, unless they are a norm's weights, which it places itself
    positive  keep it above 0, by training `raw_<name>` and using the softplus of that
    """

    init: float | Sequence[float] | Tensor
    channels: int | None = None
    _: KW_ONLY
    dim: int = 1
    positive: bool = False


def inverse_softplus(y: Tensor) -> Tensor:
    return y + torch.log(-torch.expm1(-y))


def kept_positive(raw: Tensor) -> Tensor:
    """Softplus alone underflows to 0, which a long run of steps in one direction would reach."""
    return nn.functional.softplus(raw) + torch.finfo(raw.dtype).tiny


def _first_values(label: str, learnable: Learnable) -> float | list[float]:
    init, channels = torch.as_tensor(learnable.init, dtype=torch.float64, device="cpu"), learnable.channels
    if channels is not None and (not isinstance(channels, int) or channels < 1):
        raise ValueError(f"{label} must have a positive whole number of channels, got {channels!r}")
    if init.ndim > 1 or (init.ndim == 1 and channels not in (None, len(init))):
        raise ValueError(f"{label} must start from a number or one for each channel, got shape {tuple(init.shape)}")
    if learnable.positive and not (init > 0).all():
        raise ValueError(f"{label} must start positive, got {learnable.init}")
    values: float | list[float] = (init if channels is None else init.expand(channels)).tolist()
    return values


class ActivationModule(WithOptions):
    """Any activation as a module: `ActivationModule(serf, beta=Learnable(1.0, channels=64))`.

    Each of the formula's parameters becomes an attribute of its name. A `Learnable` or an `nn.Parameter` is trained, a
    tensor becomes a buffer, and anything else stays as it is. A parameter named `training` follows the module's mode.
    """

    # These, the parameters and the options are what a pickle holds. A later attribute needs a default on the class.
    _function: Activation
    _names: tuple[str, ...]
    _learned: dict[str, dict[str, Any]]  # by name: init, positive, and dim, which is None for a vector

    def __init__(
        self,
        function: Activation,
        /,
        *,
        precision: str | None = None,
        save: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **parameters: Any,
    ) -> None:
        if not isinstance(function, Activation):
            raise TypeError(f"{type(self).__name__}: function must be made by @nonlin.activation, got {function!r}")
        super().__init__(precision=precision, save=save)
        formula = function._formula
        self._function, self._names, self._learned = function, formula.names[formula.data_count :], {}
        if unknown := [name for name in parameters if name not in self._names]:
            raise TypeError(f"{formula.name}: takes the parameters {self._names}, got {unknown[0]}=")
        for name, default in zip(self._names, formula.defaults[formula.data_count :], strict=True):
            if name != "training" or name in parameters:
                self._add(name, parameters.get(name, default), device, dtype)
        lists = {name: each["init"] for name, each in self._learned.items() if isinstance(each["init"], list)}
        if lists and catalog().get(formula.name) is not function:
            for name in lists.keys() & formula.vectors(parameters | lists):
                self._learned[name]["dim"] = None
        ActivationModule.reset_parameters(self)

    def _add(self, name: str, value: Any, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        label = f"{self._function.__name__}: {name}"
        if value is MISSING:
            raise TypeError(f"{label} has no default, so it must be given: a number, a tensor or a Learnable")
        if hasattr(self, name):
            raise TypeError(f"{label} cannot be a module's parameter, since nn.Module has an attribute of that name")
        if isinstance(value, Learnable):
            init = _first_values(label, value)
            self._learned[name] = {"init": init, "dim": value.dim, "positive": value.positive}
            empty = torch.empty((len(init),) if isinstance(init, list) else (), device=device, dtype=dtype)
            self.register_parameter(self._key(name), nn.Parameter(empty))
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value.to(device=device, dtype=dtype))
        else:
            setattr(self, name, value)

    def _key(self, name: str) -> str:
        return f"raw_{name}" if self._learned[name]["positive"] else name

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give each `Learnable` its first value again."""
        for name, learned in self._learned.items():
            stored, init = (
                getattr(self, self._key(name)),
                torch.tensor(learned["init"], dtype=torch.float64, device="cpu"),
            )
            stored.copy_((inverse_softplus(init) if learned["positive"] else init).reshape(stored.shape))

    def __getattr__(self, name: str) -> Any:
        """A positive parameter reads as its value."""
        if self.__dict__.get("_learned", {}).get(name, {}).get("positive"):
            return kept_positive(getattr(self, f"raw_{name}"))
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        """A built-in function is stored as its name, which does not depend on the file that defines it."""
        name = self._function.__name__
        return {
            **super().__getstate__(),
            "_function": name if catalog().get(name) is self._function else self._function,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        function = state["_function"]
        super().__setstate__({**state, "_function": catalog()[function] if isinstance(function, str) else function})

    def _argument(self, name: str, x: Tensor) -> Any:
        if name not in self._learned:
            return getattr(self, name)
        learned, value = self._learned[name], getattr(self, self._key(name))
        if learned["positive"]:
            value = kept_positive(value)
        if (dim := learned["dim"]) is None:
            return value
        if value.numel() == 1:
            return value.reshape(()) if value.ndim else value
        if not -x.ndim <= dim < x.ndim or x.shape[dim] == 1:  # which would broadcast; the call checks other sizes
            raise ValueError(
                f"{self._function.__name__}: {name} has {value.numel()} channels along axis {dim}, "
                f"got an input of shape {tuple(x.shape)}"
            )
        shape = [1] * x.ndim
        shape[dim] = -1
        return value.reshape(shape)

    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        return self._run(self._function, input, *others, **{name: self._argument(name, input) for name in self._names})

    def _described(self) -> list[str]:
        def shown(name: str) -> str:
            if name in self._learned:
                return f"learnable({getattr(self, self._key(name)).numel()})"
            value = getattr(self, name)
            return f"tensor{tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)

        function = [self._function.__name__] if type(self) is ActivationModule else []
        return function + [f"{name}={shown(name)}" for name in self._names if name != "training"]
