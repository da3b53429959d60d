"""What `torch.compile(..., options={...})` may say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Options(NamedTuple):
    recompute: bool = True  # keep recipes in place of tensors
    dropout: bool = True  # draw from nonlin's own stream
    precision: str | None = None

    @property
    def is_high(self) -> bool:
        return self.precision == "high"


def options_of(given: Mapping[str, Any] | None) -> Options:
    if unknown := sorted(set(given or ()) - set(Options._fields)):
        raise ValueError(f"nonlin: the backend's options are {', '.join(Options._fields)}, got {', '.join(unknown)}")
    options = Options(**given or {})
    for name in ("recompute", "dropout"):
        if not isinstance(value := getattr(options, name), bool):
            raise TypeError(f"nonlin: the option {name} must be True or False, got {value!r}")
    if options.precision not in (None, "default", "high"):
        raise ValueError(f"nonlin: precision must be 'default' or 'high', got {options.precision!r}")
    return options
