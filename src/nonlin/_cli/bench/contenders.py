"""The things that are timed. Each makes a function of no arguments that returns the output, then any gradients."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import nonlin
from nonlin._cli.bench.layers import Layer
from nonlin._cli.bench.workloads import Operations, Workload

Run = Callable[[], Sequence[Any]]


@dataclass
class Problem:
    workload: Workload | Layer
    arrays: list[Any]
    g: Any
    backward: bool
    device: str
    threads: int
    with_fast: bool = False

    @cached_property
    def tensors(self) -> list[Any]:
        """The arrays and then g, in memory that PyTorch has allocated."""
        import torch

        dtype = getattr(torch, self.g.dtype.name)
        words = [torch.from_numpy(each.view(f"i{each.itemsize}")) for each in (*self.arrays, self.g)]
        return [each.view(dtype).to(self.device, copy=True) for each in words]

    @property
    def differentiated(self) -> int:
        """How many of the arrays have a gradient. Running statistics, which come last, have none."""
        return len(self.arrays) - (self.workload.statistics if isinstance(self.workload, Layer) else 0)

    @property
    def ours(self) -> tuple[nonlin.Activation, Mapping[str, Any]]:
        """nonlin's function of the arrays, and its other arguments."""
        if isinstance(workload := self.workload, Layer):
            return workload.function(self.arrays[0].shape[1]), {}
        return nonlin.catalog()[workload.entry or workload.name], workload.numbers

    def through_autograd(self, f: Callable[..., Any]) -> Run:
        import torch

        *inputs, g = self.tensors
        if not self.backward:
            return lambda: (f(*inputs),)
        leaves = [each.detach().requires_grad_() for each in inputs[: self.differentiated]]
        inputs[: len(leaves)] = leaves
        return lambda: (y := f(*inputs), *torch.autograd.grad(y, leaves, g))


def nonlin_on_tensors(problem: Problem) -> dict[str, Run]:
    import torch

    (f, numbers), (*inputs, g) = problem.ours, problem.tensors
    out = torch.empty_like(g)
    source = g if g.ndim == inputs[0].ndim else inputs[0]
    target = out if source is g else torch.empty_like(source)
    call = (lambda *arrays: f(*arrays, **numbers)) if numbers else f
    runs = {"nonlin": problem.through_autograd(call), "copy": lambda: (target.copy_(source),)}
    if problem.with_fast:
        runs["nonlin fast"] = problem.through_autograd(partial(f, **numbers, precision="fast"))
    if not problem.backward:
        runs["nonlin out="] = lambda: (f(*inputs, out=out, **numbers),)
    return runs


def nonlin_on_arrays(problem: Problem) -> dict[str, Run]:
    (f, numbers), arrays, g, out = problem.ours, problem.arrays, problem.g, np.empty_like(problem.g)
    wrt = f._formula.names[: problem.differentiated]
    source = g if g.ndim == arrays[0].ndim else arrays[0]
    target = out if source is g else np.empty_like(source)

    def copy() -> Sequence[Any]:
        target[...] = source
        return (target,)

    def run(**options: Any) -> Sequence[Any]:
        y = f(*arrays, **options)
        return (y, *f.grad(g, *arrays, wrt=wrt, **options)) if problem.backward else (y,)

    runs: dict[str, Run] = {"nonlin": partial(run, **numbers), "copy": copy}
    if problem.with_fast:
        runs["nonlin fast"] = partial(run, **numbers, precision="fast")
    if not problem.backward:
        runs["nonlin out="] = lambda: (f(*arrays, out=out, **numbers),)
    return runs


def _pytorch_function(problem: Problem) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    if isinstance(problem.workload, Layer):
        library = SimpleNamespace(**vars(functional), logsumexp=torch.logsumexp)
        return problem.workload.written(library, problem.arrays[0].shape[1])
    own = {
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "threshold": lambda x: functional.threshold(x, 0.5, -1.0),
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
    }
    return getattr(Operations(own, functional, torch), problem.workload.name)  # type: ignore[no-any-return, arg-type]


def pytorch(problem: Problem) -> Run:
    return problem.through_autograd(_pytorch_function(problem))


def compile(problem: Problem) -> Run:
    import torch

    torch.compiler.reset()  # each problem would otherwise count against one function's limit of recompilations
    f = _pytorch_function(problem)
    return problem.through_autograd(torch.compile(lambda *inputs: f(*inputs), dynamic=False))


def jax(problem: Problem) -> Run:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", problem.g.dtype == np.float64)
    nn = jax.nn
    own = {"gelu": partial(nn.gelu, approximate=False), "gelu_tanh": nn.gelu, "logsigmoid": nn.log_sigmoid}
    own |= {"hardsigmoid": nn.hard_sigmoid, "hardswish": nn.hard_swish, "hardtanh": nn.hard_tanh}
    f = getattr(Operations(own, nn, jax.numpy), problem.workload.name)

    @jax.jit  # type: ignore[untyped-decorator]
    def step(g: Any, *inputs: Any) -> Sequence[Any]:
        if not problem.backward:
            return (f(*inputs),)
        y, pull = jax.vjp(f, *inputs)
        return y, *pull(g)

    operands = [*map(jax.numpy.array, (problem.g, *problem.arrays))]
    return lambda: jax.block_until_ready(step(*operands))


def tensorflow(problem: Problem) -> Run:
    tf = importlib.import_module("tensorflow")
    if tf.config.threading.get_intra_op_parallelism_threads() != problem.threads:
        tf.config.threading.set_intra_op_parallelism_threads(problem.threads)
    own = {"gelu_tanh": partial(tf.nn.gelu, approximate=True), "leaky_relu": partial(tf.nn.leaky_relu, alpha=0.01)}
    own |= {"logsigmoid": tf.math.log_sigmoid, "clip": tf.clip_by_value}
    f = getattr(Operations(own, tf.nn, tf.math, tf), problem.workload.name)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def step(g: Any, *inputs: Any) -> Sequence[Any]:
        y = f(*inputs)
        return (y, *tf.gradients(y, list(inputs), g)) if problem.backward else (y,)

    with tf.device("CPU"):
        return partial(step, *map(tf.constant, (problem.g, *problem.arrays)))


_ONNX_NODES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name.lower(): (name, {}) for name in ("Celu", "Elu", "Gelu", "HardSwish", "Mish", "Relu", "Selu", "Sigmoid")},
    **{name.lower(): (name, {}) for name in ("Softplus", "Softsign", "Tanh")},
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hardshrink": ("Shrink", {}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "leaky_relu": ("LeakyRelu", {}),
    "quick_gelu": ("QuickGelu", {"alpha": 1.702, "domain": "com.microsoft"}),
    "silu": ("QuickGelu", {"alpha": 1.0, "domain": "com.microsoft"}),  # what its optimiser makes of x·sigmoid(x)
    "softshrink": ("Shrink", {"bias": 0.5}),
}


def onnxruntime(problem: Problem) -> Run | None:
    if (
        problem.backward
        or problem.workload.name not in _ONNX_NODES
        or problem.g.dtype.name not in ("float32", "float16")
    ):
        return None
    helper, runtime = importlib.import_module("onnx.helper"), importlib.import_module("onnxruntime")
    (x,), (op, attributes) = problem.arrays, _ONNX_NODES[problem.workload.name]
    ends = [[helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)] for name in "xy"]
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], **attributes)], op, *ends)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = problem.threads, 4
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    return partial(runtime.InferenceSession(model, options, ["CPUExecutionProvider"]).run, None, {"x": x})


def numpy(problem: Problem) -> Run | None:
    f = Operations({"relu": lambda x: np.maximum(x, 0)}, np)
    if problem.backward or problem.workload.name in ("gelu", "geglu"):  # NumPy has no autograd and no erf
        return None
    form = getattr(f, problem.workload.name)
    return lambda: (form(*problem.arrays),)


# Each peer, with the modules that it needs.
PEERS: dict[str, tuple[Callable[[Problem], Run | None], tuple[str, ...]]] = {
    "pytorch": (pytorch, ("torch",)),
    "compile": (compile, ("torch",)),
    "jax": (jax, ("jax",)),
    "onnxruntime": (onnxruntime, ("onnxruntime", "onnx")),
    "tensorflow": (tensorflow, ("tensorflow",)),
    "numpy": (numpy, ("numpy",)),
}
