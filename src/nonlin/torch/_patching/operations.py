"""The PyTorch operations that a trace may hold, by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from nonlin._catalog import catalog

# These have PyTorch's names and arguments.
ACTIVATIONS = {name: function for name, function in catalog().items() if hasattr(functional, name)}

# What activations are spelled with.
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square", "erf", "sin", "expm1", "where", "gt", "min"}

# What may surround an activation without making it another function.
PLUMBING = {
    *("call", "getitem", "unpack", "chunk", "split", "unbind", "narrow", "dropout", "linear", "matmul", "bmm"),
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "contiguous"),
    *("to", "float", "type_as"),
}

# Properties and methods that tell of a tensor without reading it.
METADATA_PROPERTIES = {"dtype", "shape", "ndim", "device", "is_cuda"}
METADATA_METHODS = {"size", "dim", "numel"}

_ON_PARAMETERS = {"exp", "log", "sqrt", "rsqrt", "abs", "reciprocal", "clamp"}
SYNONYMS = {"truediv": "div", "multiply": "mul", "minimum": "min"}

FUNCTIONS: dict[Callable[..., Any], str] = {
    function: SYNONYMS.get(name, name)
    for name in (*ACTIVATIONS, *ARITHMETIC, *PLUMBING, *_ON_PARAMETERS, *SYNONYMS)
    for namespace in (torch, functional)
    if callable(function := getattr(namespace, name, None))
}
