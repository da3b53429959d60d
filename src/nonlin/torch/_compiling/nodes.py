"""What a node of a captured graph is. Nothing here adds a guard: a size that is a symbol stays one."""

from __future__ import annotations

import inspect
import math
import operator
import re
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from nonlin._definition.compiling import activation_behind

Shape = tuple[Hashable, ...]
NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "bool"})
# They copy one tensor, so running them again costs little.
COPIES = frozenset({"to", "pad", "reshape", "flatten", "contiguous", "clone", "repeat", "repeat_interleave", "roll"})
# Whatever their arguments' strides, they give new memory, and keep none of it.
PRODUCTS = frozenset({
    "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "linear", "matmul", "mm",
})  # fmt: skip

_UNKNOWN_SIZE = 1024  # of an axis whose size depends on data
# Lines of these say less than the line that calls them. PyTorch's Transformer has whole layers, as a user's file would.
_LIBRARY_FILE = r"[/\\](nonlin[/\\]|torch[/\\](_dynamo|nn[/\\](functional|modules[/\\](?!transf))))"
_HOMES = (torch, functional, torch.special, torch.linalg, torch.fft, torch.Tensor)
# Beside the functions that are named after an operator of ATen.
_IN_PYTHON = frozenset({
    "adaptive_avg_pool2d", "alpha_dropout", "bfloat16", "bool", "cpu", "cross_entropy", "cuda", "dim", "double",
    "dropout1d", "dropout2d", "dropout3d", "float", "gumbel_softmax", "half", "int", "interpolate", "logsigmoid",
    "long", "multi_head_attention_forward", "normalize", "softmin", "softsign", "tanhshrink", "type", "unfold", "fold",
    "grid_sample", "local_response_norm", "lp_pool1d", "lp_pool2d", "sym_float", "sym_int", "sym_max", "sym_min",
    "sym_not", "sym_sum", "sym_ite", "ndimension", "nelement", "tensor", "as_tensor",
})  # fmt: skip
# What Dynamo makes of a tensor's T, mT, H and mH from PyTorch 2.14 on.
_PROPERTIES = frozenset(getattr(torch.ops.aten, name) for name in ("numpy_T", "mT", "matrix_H", "mH"))
# Operators of ATen with effects, though their names do not say so.
_WITH_EFFECTS = frozenset({
    "backward", "fused_moving_avg_obs_fake_quant", "manual_seed", "record_stream", "retain_grad", "save", "seed",
    "set_grad_enabled", "wait",
})  # fmt: skip
_DRAWING = "dropout|gumbel|attention|fractional"  # in Python, where nothing is tagged
_OPERATORS = frozenset(
    getattr(operator, name)
    for name in "abs add and_ eq floordiv ge getitem gt invert le lt matmul mod mul ne neg not_ or_ pos pow sub "  # noqa: SIM905
    "truediv xor".split()
)
_AUGMENTED = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor")
}


def value(node: Any) -> Any:
    """The fake value of a node, or a constant itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensor(node: Any) -> Tensor | None:
    found = value(node)
    return found if isinstance(found, Tensor) else None


def tensors_in(found: Any) -> Iterator[Tensor]:
    if isinstance(found, Tensor):
        yield found
    for each in found if isinstance(found, tuple | list) else ():
        yield from tensors_in(each)


def operands(node: Node) -> list[Node]:
    """The tensors that it reads."""
    return [arg for arg in node.all_input_nodes if tensor(arg) is not None]


def is_recorded(node: Node) -> bool:
    return any(x.requires_grad for x in tensors_in(value(node)))


def symbol(size: Any) -> Hashable:
    """Equal for sizes that are sure to be."""
    if isinstance(size, int | float):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def hint(size: Any) -> int:
    """The size in the call that is being compiled."""
    return size if isinstance(size, int) else _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def shape(node: Node) -> Shape:
    if "shape" not in node.meta:
        node.meta["shape"] = tuple(map(symbol, value(node).shape))
    found: Shape = node.meta["shape"]
    return found


def elements(node: Node) -> int:
    return math.prod(map(hint, value(node).shape))


def size_of(x: Tensor) -> int:
    return math.prod(map(hint, x.shape)) * x.element_size()


def nbytes(node: Node) -> int:
    return sum(map(size_of, tensors_in(value(node))))


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(keyword, default)


def dropout_is_idle(node: Node) -> bool | None:
    """Whether F.dropout returns its argument, or None if only a call can tell."""
    p, training = argument(node, 1, "p", 0.5), argument(node, 2, "training", True)
    if training is False or (not isinstance(p, Node) and p == 0):
        return True
    return None if isinstance(p, Node) or isinstance(training, Node) else False


def function(node: Node) -> Any:
    """What it calls. A method is the function of that name on Tensor."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None) if tensor(node.args[0]) is not None else None
    return node.target if node.op == "call_function" else None


def name(node: Node) -> str:
    if (activation := activation_behind(node.target, node.args)) is not None:
        return f"nonlin.{activation.__name__}"
    return str(getattr(node.target, "__name__", node.target))


def place(node: Node) -> str:
    """The innermost line of the user's source, or failing that the module's name, or else a line of PyTorch's."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [each for each in frames if not re.search(_LIBRARY_FILE, each[0])]
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]  # as L['self']._modules['0'].norm
    modules = [".".join(each for each in re.findall(r"\w+", path)[2:] if each != "_modules") for path in paths]
    return ":".join((own or [("module", name) for name in modules if name] or frames or [("?",)])[-1])


@cache
def home(called: Any) -> tuple[Any, str] | None:
    """The namespace and the name of one of PyTorch's own functions."""
    given = getattr(called, "__name__", "")
    if isinstance(called, BuiltinFunctionType) and called.__module__ == functional.linear.__module__:
        return sys.modules[called.__module__], given  # which torch.nn.functional wraps
    names = given.lstrip("_"), given, re.sub("^(special|linalg|fft)_", "", given), given.replace("_", "")
    return next(((space, each) for space in _HOMES for each in names if getattr(space, each, None) is called), None)


@cache
def only_computes(called: Any) -> bool:
    """An operator that writes has a name that ends in an underscore."""
    if called in _OPERATORS or getattr(called, "__module__", None) == math.__name__:
        return True
    if (found := home(called)) is None or found[1].startswith("_") or found[1].endswith("_"):
        return False
    overloads = _overloads(called.__name__) or _overloads(found[1])
    return found[1] in _IN_PYTHON or (bool(overloads) and found[1] not in _WITH_EFFECTS)


@cache
def may_draw(called: Any) -> bool:
    """Whether one of PyTorch's functions may move a random number generator."""
    name = called.__name__ if (found := home(called)) is None else found[1]
    tags = [tag for overload in _overloads(name) for tag in overload.tags]
    return torch.Tag.nondeterministic_seeded in tags or bool(re.search(_DRAWING, name))


@cache
def inplace_at(called: Any) -> int | None:
    """The position of the parameter `inplace`, which comes last in the functions of PyTorch that have it."""
    names = [*inspect.signature(called).parameters] if isinstance(called, FunctionType) and home(called) else []
    return names.index("inplace") if "inplace" in names else None


def out_of_place(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """For a call that overwrites its first argument and returns it, the call that would return a new tensor."""
    called, args, kwargs = function(node), node.args, dict(node.kwargs)
    if called is None or not args or tensor(args[0]) is None:
        return None
    if called in _AUGMENTED:
        return _AUGMENTED[called], args, kwargs
    if (at := inplace_at(called)) is not None:
        is_in_place = args[at] if len(args) > at else kwargs.pop("inplace", False)
        return (called, args[:at], kwargs) if is_in_place else None
    if (found := home(called)) and re.fullmatch(r"[a-z]\w*[a-z\d]_", found[1]):
        twin = getattr(found[0], found[1][:-1], None)
        return (twin, args, kwargs) if twin is not None and not _is_inplace_view(found[1]) else None
    return None


@cache
def _overloads(operation: str) -> list[Any]:
    packet = getattr(torch.ops.aten, operation, None)
    return [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]


def _is_inplace_view(operation: str) -> bool:
    return any(torch.Tag.inplace_view in overload.tags for overload in _overloads(operation))


def reshapes_in_place(node: Node) -> bool:
    """As unsqueeze_ does. The fake value of every earlier node of that tensor then has the shape that it ends with."""
    operation = name(node).partition(".")[0]
    return node.op.startswith("call") and operation != "detach_" and _is_inplace_view(operation)


def updated(node: Node) -> list[Node]:
    """The running statistics that it may write to, which no version counter shows."""
    if not (node.op.startswith("call") and re.search("(batch|instance)_norm", name(node))):
        return []
    given: list[Any] = node.all_input_nodes
    if node.target in (functional.batch_norm, functional.instance_norm):
        flag = ("training", False) if node.target is functional.batch_norm else ("use_input_stats", True)
        given = (
            [argument(node, 1, "running_mean"), argument(node, 2, "running_var")] if argument(node, 5, *flag) else []
        )
    elif node.args:
        given = given[1:]
    return [arg for arg in given if (x := tensor(arg)) is not None and not x.requires_grad]


def is_understood(node: Node) -> bool:
    """Whether all that it does is known: it gives values, and writes at most what `out_of_place` and `updated` say."""
    if "is_understood" not in node.meta:
        node.meta["is_understood"] = _is_understood(node)
    return bool(node.meta["is_understood"])


def _is_understood(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return True
    if (called := function(node)) is None or node.kwargs.get("out") is not None or not isinstance(called, Hashable):
        return False
    if (activation := activation_behind(called, node.args)) is not None:
        return not _asks_to_write(activation, *node.args[2:])
    if called is getattr or called in _PROPERTIES:
        return called is not getattr or node.args[1] in ("T", "mT", "H", "mH", "real", "imag", "shape")
    if (twin := out_of_place(node)) is not None:
        return only_computes(twin[0])
    if node.kwargs.get("inplace"):  # of a tensor that is passed by keyword
        return False
    gives_values = isinstance(value(node), (Tensor, tuple, list, *NUMBERS))
    renormalizes = called in (functional.embedding, functional.embedding_bag) and argument(node, 3, "max_norm")
    return gives_values and only_computes(called) and not renormalizes


def _asks_to_write(activation: Any, args: Any, kwargs: Any) -> bool:
    given = dict(zip(activation.__signature__.parameters, args, strict=False)) | dict(kwargs)
    return bool(given.get("inplace")) or given.get("out") is not None
