"""Lets accelerate, and so transformers' Trainer, pass the backend's name on to torch.compile.

It takes only the names in an enum of its own. This adds one, and changes nothing for any other. Importing accelerate
takes seconds, so that is left to whoever needs it.
"""

import sys
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HOME, _NAME = "accelerate.utils.dataclasses", "NONLIN"


def _extend(module: ModuleType) -> None:
    with suppress(AttributeError, TypeError):  # a version that does without the enum
        backends: Any = module.DynamoBackend
        member: Any = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        others = backends._missing_
        backends._missing_ = classmethod(lambda _, value: member if value == _NAME else others(value))


class _Waiting(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _HOME or (spec := PathFinder.find_spec(name, path, target)) is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_extend(module: ModuleType) -> None:
            load(module)
            _extend(module)

        loader.exec_module = load_and_extend
        return spec


def admit_backend() -> None:
    if _HOME in sys.modules:
        _extend(sys.modules[_HOME])
    else:
        sys.meta_path.insert(0, _Waiting())
