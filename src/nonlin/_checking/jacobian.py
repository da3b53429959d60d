"""`nonlin.gradient_error`."""

import copy
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import numpy as np

from nonlin import graph
from nonlin._definition import Activation, activation
from nonlin._definition.arguments import variant_of
from nonlin._definition.calls import sources_of
from nonlin._frontends import registry
from nonlin._kernels.framing import is_shape_aware
from nonlin.graph._devices import as_array, is_tensor
from nonlin.graph._node import Placeholder, ordered


class _Problem(NamedTuple):
    """A function of float64 NumPy arrays, whatever it is computed with."""

    point: list[Any]
    value: Callable[[Sequence[Any]], Any]
    pullback: Callable[[Any], Sequence[Any]]  # the gradients at `point`, given that of the value
    rounded: Callable[[int, float], float] = lambda position, value: value  # as an input's dtype holds it


def _in_float64(value: Any) -> Any:
    return np.array(value.detach().cpu().double().numpy() if is_tensor(value) else value, np.float64)


def _is_real(value: Any) -> bool:
    """Whether an input has a gradient. Integers do not: they may be an axis or a count."""
    return isinstance(value, float | list | tuple) or "float" in str(getattr(value, "dtype", ""))


def _of_graph(output: graph.Node, feed: Mapping[Any, Any]) -> _Problem:
    """Differences are taken in float64, and the gradients in the dtypes that are fed."""
    values: dict[graph.Node, Any] = {}
    for node in ordered([output]):
        if node in feed or (not node.inputs and node.name in feed):
            values[node] = as_array(feed[node if node in feed else node.name], f"{node.name}: the value")
        elif isinstance(node, graph.Variable):
            values[node] = node.value
    nodes, seed = [node for node, value in values.items() if _is_real(value)], graph.placeholder("output gradient")
    forward, backward = graph.Executor(output), graph.Executor(graph.gradients(output, nodes, seed))
    return _Problem(
        [_in_float64(values[node]) for node in nodes],
        lambda point: forward.run(values | dict(zip(nodes, point, strict=True))),
        lambda g: backward.run(values | {seed: g}),
    )


def _with(inputs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`inputs`, with `values` in place of the real ones."""
    replacements = iter(values)
    return [next(replacements) if _is_real(each) else each for each in inputs]


def _of_formula(f: Callable[..., Any], inputs: Sequence[Any]) -> _Problem:
    feed = {graph.variable(f"input {k + 1}", each): each for k, each in enumerate(inputs) if _is_real(each)}
    output = f(*_with(inputs, list(feed)))
    if not isinstance(output, graph.Node):
        raise TypeError(
            f"gradient_error: f must return one array that depends on its inputs, got {type(output).__name__}"
        )
    return _of_graph(output, feed)


def _of_torch(function: Callable[..., Any], inputs: Sequence[Any], takes_float64: bool) -> _Problem:
    """Differences are taken in the tensors' own dtypes, unless the function is an activation and so takes any."""
    torch, like = sys.modules["torch"], next(filter(is_tensor, inputs))
    leaves = [
        (each.detach() if is_tensor(each) else like.new_tensor(each)).requires_grad_()
        for each in filter(_is_real, inputs)
    ]
    models = [leaf.double() for leaf in leaves] if takes_float64 else leaves

    def f(*args: Any) -> Any:
        """Every call drops the same elements."""
        with torch.random.fork_rng([like.device] if like.is_cuda else []):
            return function(*args)

    with torch.enable_grad():
        output = f(*_with(inputs, [leaf.clone() for leaf in leaves]))  # f may work in place

    def pullback(g: Any) -> Any:
        if not output.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        return torch.autograd.grad(output, leaves, output.new_tensor(g), retain_graph=True, materialize_grads=True)

    return _Problem(
        [*map(_in_float64, leaves)],
        lambda point: f(*_with(inputs, [model.new_tensor(each) for model, each in zip(models, point, strict=True)])),
        pullback,
        lambda position, value: float(models[position].new_tensor(value)),
    )


def _of_jax(f: Callable[..., Any], inputs: Sequence[Any]) -> _Problem:
    jax = sys.modules["jax"]
    leaves = [jax.numpy.asarray(each) for each in filter(_is_real, inputs)]
    output, pullback = jax.vjp(lambda *values: f(*_with(inputs, values)), *leaves)
    return _Problem(
        [*map(_in_float64, leaves)],
        lambda point: f(*_with(inputs, [jax.numpy.asarray(a, b.dtype) for a, b in zip(point, leaves, strict=True)])),
        lambda g: pullback(jax.numpy.asarray(g, output.dtype)),
        lambda position, value: float(leaves[position].dtype.type(value)),
    )


class _Bound:
    """An activation as a function of the inputs that have gradients. Running statistics are left as they are."""

    def __init__(self, f: Activation, inputs: Sequence[Any]) -> None:
        values = f._formula.bind(tuple(inputs), {})
        pattern = f._resolver.pattern(registry.unwrapped(values))
        variant = variant_of(f._formula, pattern, values)
        self._f, self._given, self.is_shape_aware = f, inputs, is_shape_aware(variant.op)
        self._updated = {sources_of(pattern, variant)[position] for position, _ in variant.updates}
        self._free = [k for k, each in enumerate(inputs) if k in {*pattern.runtime} - self._updated and _is_real(each)]
        self.inputs = [inputs[k] for k in self._free]

    def _args(self, values: Sequence[Any]) -> list[Any]:
        args = dict(enumerate(self._given)) | {k: copy.deepcopy(self._given[k]) for k in self._updated}
        return [*(args | dict(zip(self._free, values, strict=True))).values()]

    def __call__(self, *values: Any) -> Any:
        return self._f(*self._args(values))

    def of_arrays(self) -> _Problem:
        args = self._args([as_array(each, "gradient_error: an input") for each in self.inputs])
        wrt = tuple(self._f._formula.names[k] for k in self._free)
        if isinstance(y := self(*(args[k] for k in self._free)), tuple):
            raise TypeError("gradient_error: f must return one array that depends on its inputs, got tuple")
        return _Problem(
            [*map(_in_float64, self.inputs)],
            lambda point: self(*point),
            lambda g: self._f.grad(g.astype(y.dtype), *args, wrt=wrt),
        )


def _as_formula(f: Callable[..., Any], inputs: Sequence[Any]) -> _Bound | None:
    """A function that is no activation may be one's formula. A graph can say why any other is not."""
    reals = [*filter(_is_real, inputs)]

    def formula(*values: Any) -> Any:
        return f(*_with(inputs, values))

    names = (Parameter(f"input{k + 1}", Parameter.POSITIONAL_ONLY) for k in range(len(reals)))
    formula.__signature__ = Signature([*names])  # type: ignore[attr-defined]
    with suppress(TypeError, ValueError, AttributeError):
        return _Bound(activation(name="gradient_error")(formula), reals)
    return None


def _problem(f: Any, inputs: Sequence[Any]) -> _Problem:
    if isinstance(f, graph.Node):
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return _of_graph(f, inputs[0])
        placeholders = [node for node in ordered([f]) if isinstance(node, Placeholder)]
        placeholders.sort(key=lambda node: node._serial)
        if len(inputs) != len(placeholders):
            raise ValueError(f"gradient_error: {f.name} takes a value for each of {placeholders}, got {len(inputs)}")
        return _of_graph(f, dict(zip(placeholders, inputs, strict=True)))
    if not callable(f):
        raise TypeError(f"gradient_error: f must be a function or a graph node, got {type(f).__name__}")
    if not any(map(_is_real, inputs)):
        raise TypeError("gradient_error: needs a floating-point input to differentiate along")
    bound = None
    if isinstance(f, Activation) and (bound := _Bound(f, inputs)).is_shape_aware:
        f, inputs = bound, bound.inputs
    if any(map(is_tensor, inputs)):
        return _of_torch(f, inputs, bound is not None)
    if any(isinstance(each, getattr(sys.modules.get("jax"), "Array", ())) for each in inputs):
        return _of_jax(f, inputs)
    bound = bound or _as_formula(f, inputs)
    return bound.of_arrays() if bound and bound.is_shape_aware else _of_formula(f, inputs)


def _difference(problem: _Problem, position: int, element: int, step: float) -> Any:
    point = [each.copy() for each in problem.point]
    centre = float(point[position].flat[element])
    ends, values = [problem.rounded(position, centre + each) for each in (-step, step)], []
    if ends[0] == ends[1]:
        raise ValueError(f"gradient_error: a step of {step} is lost beside {centre}; use a wider dtype or step")
    for end in ends:
        point[position].flat[element] = end
        values.append(_in_float64(problem.value(point)).ravel())
    return (values[1] - values[0]) / (ends[1] - ends[0])


def gradient_error(f: Callable[..., Any] | graph.Node, /, *inputs: Any, step: float = 1e-3) -> float:
    """The largest gap between f's Jacobian and its central differences, over every floating-point input. NaN gives inf.

    `f` is an activation; a function of NumPy arrays that is written with activations, operators and `nonlin.math`; any
    function of PyTorch tensors or JAX arrays; or a graph node. A node takes a feed_dict, or a value for each
    placeholder in the order that they were made, and is checked along its variables too. Keep the inputs small, and
    more than `step` from any kink.
    """
    if not step > 0:
        raise ValueError(f"gradient_error: step must be positive, got {step!r}")
    problem = _problem(f, inputs)
    if not problem.point:
        raise TypeError("gradient_error: needs a floating-point input to differentiate along")
    shape = _in_float64(problem.value(problem.point)).shape
    count = math.prod(shape)
    rows = [problem.pullback(np.eye(1, count, k).reshape(shape)) for k in range(count)]
    gap = 0.0
    for position, each in enumerate(problem.point if count else ()):
        jacobian = np.stack([_in_float64(row[position]).ravel() for row in rows])
        for element in range(each.size):
            with np.errstate(all="ignore"):
                largest = float(np.abs(jacobian[:, element] - _difference(problem, position, element, step)).max())
            gap = math.inf if math.isnan(largest) else max(gap, largest)
    return gap
