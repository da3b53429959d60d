"""Print the CPU target, threads, backends and versions."""

import argparse
import importlib
import platform
from importlib import metadata

from nonlin import __version__
from nonlin._backends.cpu import cores, jit

_DEPENDENCIES = ("numpy", "llvmlite", "ml_dtypes")
_OPTIONAL = ("torch", "triton", "jax", "tensorflow", "keras", "dask", "xarray", "pandas", "mpmath", "matplotlib")


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> None:
    installed = {name: found for name in (*_DEPENDENCIES, *_OPTIONAL) if (found := _version(name))}
    limits = cores.limits()
    _row("nonlin", __version__)
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _row("threads", f"{min(limits.values())} ({', '.join(f'{name}: {count}' for name, count in limits.items())})")
    print("\nbackends")
    _row("  cpu", _cpu())
    _row("  gpu", _gpu(installed))
    _row("  portable", "available")
    if "torch" in installed:
        _row("  pytorch", _pytorch())
    print("\nversions")
    for name, version in installed.items():
        _row(f"  {name}", version)
    if missing := [name for name in (*_DEPENDENCIES, *_OPTIONAL) if name not in installed]:
        print(f"\nnot installed: {', '.join(missing)}")


def _row(label: str, text: str) -> None:
    print(f"{label:<14}{text}", flush=True)


def _version(name: str) -> str | None:
    """Read without importing. Some builds have a distribution name of their own."""
    for distribution in (name, f"{name}-cpu", f"{name}-rocm", f"pytorch-{name}", f"pytorch-{name}-rocm"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def _cpu() -> str:
    try:
        target = jit.host()
    except jit.UnsupportedHostError as error:
        return f"unavailable, because {error}"
    return f"{target.name}, tuned for {target.cpu} ({target.triple}, LLVM {jit.llvm_version()})"


def _pytorch() -> str:
    try:
        fallbacks = importlib.import_module("nonlin._frontends.torch.private").FALLBACKS
    except Exception as error:
        return f"unavailable, because {error}"
    return f"with slower fallbacks for {', '.join(fallbacks)}" if fallbacks else "with no fallbacks"


def _gpu(installed: dict[str, str]) -> str:
    if "torch" not in installed or "triton" not in installed:
        return "unavailable, because it needs the extra nonlin[triton]"
    if installed["torch"].endswith("+cpu"):
        return "unavailable, because this build of PyTorch has no GPU support"
    try:
        cuda = importlib.import_module("torch").cuda
        devices = [cuda.get_device_name(k) for k in range(cuda.device_count())]
    except Exception as error:  # this command is what people run when their installation is broken
        return f"unavailable, because PyTorch fails with {error!r}"
    return f"Triton on {', '.join(devices)}" if devices else "unavailable, because PyTorch sees no GPU"
