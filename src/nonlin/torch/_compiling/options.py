"""What `torch.compile(..., options={...})` may say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from nonlin._kernels.dtypes import precision_of


class Options(NamedTuple):
    recompute: bool = True  # keep recipes in place of tensors
    dropout: bool = True  # draw from nonlin's own stream
    precision: str = "default"


def options_of(given: Mapping[str, Any] | None) -> Options:
    if unknown := sorted(set(given or ()) - set(Options._fields)):
        raise ValueError(f"nonlin: the backend's options are {', '.join(Options._fields)}, got {', '.join(unknown)}")
    options = Options(**given or {})
    for name in ("recompute", "dropout"):
        if not isinstance(value := getattr(options, name), bool):
            raise TypeError(f"nonlin: the option {name} must be True or False, got {value!r}")
    return options._replace(precision=precision_of(options.precision, "nonlin"))
