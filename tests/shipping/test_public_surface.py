"""The public names and signatures are pinned. After a deliberate change, run this file as a script to record it."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import nonlin

RECORD = Path(__file__).parents[1] / "data" / "public_surface.txt"


def public_modules(module=nonlin):
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def signature(function):
    """Without annotations, whose spelling depends on the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def members(cls):
    """Those that nonlin's own classes define."""
    own = [vars(base) for base in cls.__mro__ if base.__module__.partition(".")[0] == "nonlin"]
    names = {name for each in own for name in (*each, *each.get("__annotations__", ()))}
    return sorted(name for name in names if not name.startswith("_"))


def described(path, value):
    if inspect.isclass(value):
        yield f"class {path}{signature(value) if inspect.isfunction(value.__init__) else ''}"
        for name in members(value):
            yield from described(f"{path}.{name}", getattr(value, name, None))
    elif (inspect.isroutine(value) and callable(value)) or isinstance(value, nonlin.Activation):
        yield f"{path}{signature(value)}"
    else:
        yield path


def surface():
    return [
        line
        for module in public_modules()
        for name in sorted(module.__all__)
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures_are_as_recorded():
    assert surface() == RECORD.read_text(encoding="utf-8").splitlines()


def test_the_top_level_has_no_stray_name():
    modules = {module.__name__.rpartition(".")[2] for module in public_modules()}
    assert {name for name in vars(nonlin) if not name.startswith("_")} - modules <= set(nonlin.__all__)


def test_every_public_function_and_class_has_a_docstring():
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in public_modules() for name in m.__all__}
    assert not [path for path, value in values.items() if callable(value) and not inspect.getdoc(value)]


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
