"""JAX arrays, through the portable backend.

JAX differentiates the casts, splits and sums around a formula, which are linear. The formula itself is a `custom_jvp`
whose slopes are again such formulas, so every order comes from nonlin's rules, and reverse mode by transposition.
So it is with reductions, between which the tangents pass through JAX's own sums.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from nonlin._backends.portable import Evaluation, Library
from nonlin._backends.portable.evaluate import Interpreter
from nonlin._backends.portable.library import upper_half_mask
from nonlin._backends.portable.slopes import shielded_links
from nonlin._frontends.base import led_by_floats
from nonlin._frontends.immutable import ImmutableFrontend, as_tensor_data, check_parameters, tensor_type
from nonlin._frontends.numpy_library import numpy_dtype
from nonlin._ir.derivative import flattened_by, product
from nonlin._ir.expr import FALSE, ZERO, Expr, variable
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.integers import as_bound
from nonlin._kernels.layout import result_type
from nonlin._kernels.linear import loops_of
from nonlin._kernels.op import Op, derived


def _words(array: Any) -> Any:
    return jax.lax.bitcast_convert_type(array, f"int{8 * array.dtype.itemsize}")


class JaxLibrary(Library):
    lacks = frozenset({"exp", "expm1", "log1p"})  # XLA's own are slower than a polynomial

    def dtype_of(self, array: Any) -> DType:
        return dtypes.BY_NAME[array.dtype.name]

    def cast(self, value: Any, dtype: DType) -> Any:
        return jax.lax.convert_element_type(value, numpy_dtype(dtype))

    def truncate(self, array: Any) -> Any:
        return jax.lax.bitcast_convert_type(_words(array) & upper_half_mask(array.dtype.itemsize), array.dtype)

    def power_of_two(self, whole: Any) -> Any:
        """The sum leaves the biased exponent in the lowest bits."""
        info = np.finfo(whole.dtype)
        biased = whole + (1.5 * 2.0**info.nmant + info.maxexp - 1)
        return jax.lax.bitcast_convert_type(_words(biased) << info.nmant, whole.dtype)

    def size_as(self, size: Any, dtype: DType) -> Any:
        """A symbol of jax.export becomes an integer first."""
        return self.cast(float(size) if isinstance(size, int) else jnp.asarray(size), dtype)


JAX = JaxLibrary(jnp)
_TANGENT = variable("t[jax]")
_name = cache(str)  # NumPy builds a dtype's name anew each time, in Python


def _flat(slope: Expr, numbers: Sequence[Expr]) -> Expr:
    """Where `slope` belongs to a flat piece. A parameter that is 0 makes one only if nothing can differentiate it."""
    weighted = product(slope, _TANGENT)
    if weighted.op != "select":
        return flattened_by(slope, numbers)
    test, if_true, _ = weighted.args
    return (test if if_true is ZERO else ~test) | flattened_by(slope, numbers)


def _spread(value: Any, model: Any) -> Any:
    """With the model's shape and sharding. XLA drops the model."""
    return value if jax.typeof(value) == jax.typeof(model) else jnp.where(True, value, model)


def _models(interpret: Interpreter, roots: Sequence[Expr], values: Sequence[Any]) -> list[Any]:
    """For each root, what it would be like if it read every input. In a frame it keeps to its own loops."""
    whole = reduce(operator.add, values)
    if interpret.loops is None:
        return [whole] * len(roots)
    spans = [interpret.op.spans[root] for root in roots]
    models = {span: JAX.total(whole, tuple(sorted({*range(whole.ndim)} - span))) for span in dict.fromkeys(spans)}
    return [models[span] for span in spans]


def _formula(interpret: Interpreter, roots: tuple[Expr, ...], leaves: Sequence[Expr], numbers: Sequence[Expr]) -> Any:
    """The values of `roots`, as a function of the values of `leaves`."""
    op, loops = interpret.op, interpret.loops

    @jax.custom_jvp
    def formula(*values: Any) -> list[Any]:
        results = interpret(roots, dict(zip(leaves, values, strict=True)))
        return [*map(_spread, results, _models(interpret, roots, values))]

    def push_forward(values: Sequence[Any], given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        tangents = {leaf: t for leaf, t in zip(leaves, given, strict=True) if not isinstance(t, SymbolicZero)}
        links = shielded_links(op, roots, (*tangents,), loops is not None and 0 in loops.sizes)
        flats = {link.slope: _flat(link.slope, numbers) for own in links.values() for link in own}
        slopes = dict(zip(flats, _formula(interpret, (*flats,), leaves, numbers)(*values), strict=True))
        tests = tuple(flat for flat in dict.fromkeys(flats.values()) if flat is not FALSE)
        constant = dict(zip(leaves, map(jax.lax.stop_gradient, values), strict=True))
        masks = dict(zip(tests, interpret(tests, constant), strict=True))

        def term(below: Expr, slope: Expr) -> Any:
            """The select comes last here, so it comes first in reverse mode, where the slope is a finite 0."""
            value = slopes[slope] * tangents[below]
            return value if flats[slope] is FALSE else jnp.where(masks[flats[slope]], 0, value)

        for expr, own in links.items():
            tangent = reduce(operator.add, [term(*link) for link in own])
            tangents[expr] = loops.sum(tangent, op.spans[expr], over) if loops and (over := loops_of(expr)) else tangent
        results = formula(*values)
        zeros = zip(roots, map(jnp.zeros_like, results), strict=True)
        return results, [_spread(tangents.get(root, zero), zero) for root, zero in zeros]

    formula.defjvp(push_forward, symbolic_zeros=True)
    return formula


def _is_weak(array: Any) -> bool:
    return bool(jax.typeof(array).weak_type)


def _strong_types(args: Sequence[Any]) -> list[Any]:
    """Those to which a weakly typed first argument gives way. A float does not give way to an integer."""
    kind = jnp.floating if jnp.issubdtype(args[0].dtype, jnp.floating) else jnp.integer
    arrays = [arg for arg in args if not isinstance(arg, int | float)]
    return [each.dtype for each in arrays if jnp.issubdtype(each.dtype, kind) and not _is_weak(each)]


def _weakened(array: Any) -> Any:
    """No function of JAX's does this to an array, but its primitive does."""
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _function(op: Op, numbers: tuple[int, ...]) -> Callable[..., Sequence[Any]]:
    """The op, with Python numbers at the positions `numbers`."""
    constants = [op.inputs[position] for position in numbers if position in op.parameters]

    def run(*given: Any) -> list[Any]:
        compute = dtypes.compute_type(result_type(op, JAX.dtype_of(given[0])), op.precision)
        args = [JAX.cast(arg, compute) if position in numbers else arg for position, arg in enumerate(given)]
        call = Evaluation(op, args, JAX)
        inputs = call.inputs(range(len(args)))
        rank = max(each.ndim for each in inputs.values())  # a program may have forbidden implicit rank promotion
        values = [jax.lax.broadcast_to_rank(each, rank) if each.ndim else each for each in inputs.values()]
        results = call.results(_formula(call.values, call.roots, list(inputs), constants)(*values))
        if not _is_weak(x := given[0]) or _strong_types([a for k, a in enumerate(given) if k not in numbers]):
            return results
        return [y if op.own_type(k) or y.dtype != x.dtype else _weakened(y) for k, y in enumerate(results)]

    run.__name__ = op.name
    # The checkpoint makes the backward pass keep the arguments as they were given, not their slopes in float32.
    return jax.jit(jax.checkpoint(run, prevent_cse=False))


@derived
def _prepared(op: Op, names: tuple[str | None, ...]) -> tuple[DType, Callable[..., Sequence[Any]]]:
    """The result's dtype and the function, for arrays of these dtypes. A Python number has None."""
    return tensor_type(op, names), _function(op, tuple(k for k, name in enumerate(names) if name is None))


def _scalar(value: float, result: DType) -> Any:
    """A run-time argument that does not overflow JAX's default integer, and has one type however it was written."""
    return float(value) if result.kind == "float" else numpy_dtype(result).type(as_bound(value, result))


def _on_host(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return None
    return np.asarray(array) if all(device.platform == "cpu" for device in array.devices()) else None


class JaxFrontend(ImmutableFrontend):
    name = "JAX arrays"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        if type(value) in (int, float):
            return jnp.asarray(float(value))
        return jnp.asarray(as_tensor_data(value, label, self, wide=like.dtype == np.float64))

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if _is_weak(x := args[0]) and jnp.issubdtype(x.dtype, jnp.floating) and (strong := _strong_types(args)):
            args = [x.astype(reduce(jnp.promote_types, strong)), *args[1:]]
        names = tuple([None if isinstance(arg, int | float) else _name(arg.dtype) for arg in args])
        if names[0] == "bool" and (led := led_by_floats(op, args))[0] is not op:
            return self.compute(*led)
        result, function = _prepared(op, names)
        if op.precision == "high" and result.kind == "float" and not jax.config.read("jax_enable_x64"):
            raise ValueError(
                f"{op.name}: precision='high' computes in float64, which JAX has only after "
                "jax.config.update('jax_enable_x64', True)"
            )
        check_parameters(op, args, result, _on_host)
        return function(*[arg if name else _scalar(arg, result) for arg, name in zip(args, names, strict=True)])

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return jnp.stack(entries)


FRONTEND = JaxFrontend()
