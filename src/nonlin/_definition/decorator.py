"""`@activation`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from nonlin._definition.activation import Activation
from nonlin._definition.formula import Formula
from nonlin._definition.signatures import Defined, P
from nonlin._kernels.saving import check_save


@overload
def activation(function: Callable[P, Any], /) -> Defined[P]: ...
@overload
def activation(
    *,
    inputs: int = 1,
    examples: Mapping[str, Any] | None = None,
    save: str | None = None,
    channelwise: Sequence[str] = (),
    integers: bool = False,
    name: str | None = None,
    static: Sequence[str] = (),
) -> Callable[[Callable[P, Any]], Defined[P]]: ...
def activation(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inputs: int = 1,
    examples: Mapping[str, Any] | None = None,
    save: str | None = None,
    channelwise: Sequence[str] = (),
    integers: bool = False,
    name: str | None = None,
    static: Sequence[str] = (),
) -> Any:
    """Make an activation of a formula written with `nonlin.math`. Nothing is traced or compiled until it is called.

    inputs       how many of the first arguments are data; the rest are parameters
    examples     values for parameters that have no default, at which it is checked and timed
    save         what autograd keeps by default, where that is possible: "input", "output" or "mask"
    channelwise  parameters that, when 1-D, run along axis 1 as prelu's weight does
    integers     integer arrays stay integer, for a formula that only compares and selects
    name         what errors and reports call it, if not the function's name
    static       parameters that reach the formula as they are, as `dim` does; each value is traced anew
    """
    check_save(save, "activation")
    names, fixed = ((each,) if isinstance(each, str) else tuple(each) for each in (channelwise, static))

    def decorate(function: Callable[..., Any]) -> Activation:
        if isinstance(function, Activation):
            function = function._formula.function
        if not callable(function):
            raise TypeError(f"activation: takes a function, and its options as keywords, got {function!r}")
        named = getattr(function, "func", function)  # a partial has no name of its own
        label = name or str(getattr(named, "__name__", type(named).__name__))
        return Activation(Formula(function, label, inputs, save, integers, names, dict(examples or {}), fixed))

    return decorate if function is None else decorate(function)
