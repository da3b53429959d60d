"""How Keras writes an activation into a saved model, and finds it again. Nothing here imports Keras."""

import sys
from collections.abc import Mapping
from functools import reduce
from typing import Self


def _find(module: str, name: str) -> object:
    """Only in what has been imported, since a saved model must not choose which code is run."""
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


class SavedByName:
    __qualname__: str

    def get_config(self) -> dict[str, str]:
        """For Keras, which saves an activation by name."""
        public = _find("nonlin", self.__qualname__) is self
        return {"module": "nonlin" if public else self.__module__, "name": self.__qualname__}

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Self:
        """For Keras: load a model with ``custom_objects={"Activation": nonlin.Activation}``."""
        found = _find(config["module"], config["name"])
        if not isinstance(found, cls):
            raise ValueError(
                f"the model uses the activation {config['name']}: import {config['module']}, with it defined"
            )
        return found
