"""From the types of a call's arguments to its front end, which is imported only when such an array is seen."""

import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from nonlin._frontends.base import Frontend
from nonlin._kernels.op import Op
from nonlin._locks import ForkSafeLock


class Entry(NamedTuple):
    library: str  # the module that defines the types; never imported from here
    types: tuple[str, ...]
    frontend: str  # a module with a FRONTEND


# When a call mixes types, the first entry that matches any of them gets the call, and adopts or refuses the rest.
ENTRIES = [
    Entry("nonlin.graph", ("Node",), "nonlin.graph._frontend"),
    Entry("xarray", ("DataArray", "Dataset", "Variable"), "nonlin._frontends.xarray"),
    Entry("pandas", ("DataFrame", "Series"), "nonlin._frontends.pandas"),
    Entry("keras", ("Variable",), "nonlin._frontends.keras"),
    Entry("torch", ("Tensor",), "nonlin._frontends.torch.frontend"),
    Entry("jax", ("Array", "core.Tracer"), "nonlin._frontends.jax"),
    Entry("tensorflow", ("Tensor", "Variable"), "nonlin._frontends.tensorflow"),
    Entry("dask.array", ("Array",), "nonlin._frontends.dask"),
    Entry("numpy", ("ndarray",), "nonlin._frontends.numpy"),
]
_LITERALS = (int, float, np.generic, list, tuple)
SUPPORTED = (
    "a NumPy array, a PyTorch tensor, a JAX array, a TensorFlow tensor, a Keras variable, a Dask array, "
    "an xarray DataArray or Dataset, a pandas Series or DataFrame, a list or a number"
)


def _gives_arithmetic_a_meaning(kind: type) -> bool:
    """Whether this is a NumPy subclass, such as one with units, that takes over what functions of it do."""
    return issubclass(kind, np.ndarray) and kind.__array_ufunc__ is not np.ndarray.__array_ufunc__


def _rank_of(kind: type) -> int | None:
    """The position of the entry for an array type."""
    for rank, entry in enumerate(ENTRIES):
        module: Any = sys.modules.get(entry.library)
        for name in entry.types:
            if issubclass(kind, reduce(lambda owner, part: getattr(owner, part, ()), name.split("."), module)):
                return None if _gives_arithmetic_a_meaning(kind) else rank
    return None


rank_of: Callable[[type], int | None] = lru_cache(maxsize=256)(_rank_of)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value if {float, int}.issuperset(map(type, value)) else unwrapped(value)
    convert = getattr(value, "__jax_array__", None)
    if convert is None or isinstance(value, type) or rank_of(type(value)) is not None:
        return value
    return sys.modules["jax"].numpy.asarray(convert())


def unwrapped(values: Sequence[Any]) -> Sequence[Any]:
    """With an array for each object that JAX takes as one, such as a Flax parameter. If there is none, `values`."""
    plain = [*map(_unwrapped, values)] if "jax" in sys.modules else values
    return values if all(map(operator.is_, plain, values)) else plain


_importing = ForkSafeLock()  # a child would wait for ever for a module that another thread was importing


@cache
def frontend_at(rank: int) -> Frontend:
    with _importing:
        frontend: Frontend = importlib.import_module(ENTRIES[rank].frontend).FRONTEND
    return frontend


def _rank(value: Any, label: str) -> int:
    rank = rank_of(np.ndarray if isinstance(value, _LITERALS) else type(value))
    if rank is None:
        raise TypeError(f"{label} must be or hold {SUPPORTED}, got {type(value).__name__}")
    return rank


def frontend_of(array: Any, label: str, *others: Any) -> Frontend:
    """The one that would get a call on these."""
    return frontend_at(min(_rank(each, label) for each in (array, *others)))


def resolve(op: Op, args: Sequence[Any]) -> tuple[Frontend, list[Any]]:
    """For arrays that another front end has unwrapped: their own front end, and the arguments as it takes them."""
    labels = [f"{op.name}: {name}" for name in (*op.names, *["g"] * len(args))]
    ranks = {k: _rank(arg, labels[k]) for k, arg in enumerate(args) if k == 0 or type(arg) not in (int, float)}
    first = min(ranks, key=ranks.__getitem__)
    frontend, ready = frontend_at(ranks[first]), list(args)
    for k, rank in ranks.items():
        if rank != ranks[first] or isinstance(args[k], _LITERALS):
            ready[k] = frontend.adopt(args[k], args[first], labels[k])
    return frontend, ready
