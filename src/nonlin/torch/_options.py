"""The keywords that every module takes."""

import inspect
from typing import Any

from torch import Tensor, nn

from nonlin._definition import Activation
from nonlin._kernels.dtypes import PRECISIONS
from nonlin._kernels.saving import PRESETS

_ACCEPTED = {"precision": (None, *PRECISIONS), "save": (None, *PRESETS)}


class WithOptions(nn.Module):
    """Adds `precision` and `save` to the constructor of the next class in line, and passes them to every call."""

    precision: str | None = None
    save: str | None = None

    def __init__(self, *args: Any, precision: str | None = None, save: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, value in (("precision", precision), ("save", save)):
            if value not in _ACCEPTED[name]:
                raise ValueError(f"{type(self).__name__}: {name} must be one of {_ACCEPTED[name]}, got {value!r}")
        self.precision, self.save = precision, save

    def __init_subclass__(cls) -> None:
        """Show the real arguments to `help`, and to `skip_init`, which looks for `device` among them."""
        super().__init_subclass__()
        cls.__signature__ = None  # type: ignore[attr-defined]
        if cls.__init__ is WithOptions.__init__:
            own = list(inspect.signature(super().__init__).parameters.values())[1:]
            named = [each for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
            added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _ACCEPTED]
            cls.__signature__ = inspect.Signature(named + added)  # type: ignore[attr-defined]

    def _run(self, function: Activation, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.precision or self.save:  # a call without keywords is a microsecond quicker
            kwargs.update(precision=self.precision, save=self.save)
        y: Tensor = function(*args, **kwargs)
        return y

    def _described(self) -> list[str]:
        return [super().extra_repr()]

    def extra_repr(self) -> str:
        options = [f"{name}={value!r}" for name in _ACCEPTED if (value := getattr(self, name)) is not None]
        return ", ".join(filter(None, self._described() + options))
