"""Every private interface of PyTorch that nonlin uses, and what stands in for it.

Each function below a `_probed` fetches one interface, tries it for the behaviour that nonlin needs, and returns it. If
any of that fails, its name is bound to the fallback, which uses public interfaces alone and costs some microseconds.
NONLIN_TORCH_FALLBACKS forces those that it names, separated by commas, or `all`.
"""

from __future__ import annotations

import operator
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import BackwardCFunction, FunctionCtx

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
_FORCED = os.environ.get("NONLIN_TORCH_FALLBACKS", "").split(",")

FALLBACKS: dict[str, str] = {}  # those in use so far, each with the reason


def on_a_new_thread(function: Callable[[], T]) -> T:
    """It has none of the caller's modes, hooks and tracers. A pool would refuse once the main thread has ended."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return outcome.result()


def _chosen(fallback: Any, probe: Callable[..., T], *args: Any) -> T:
    try:
        if "all" in _FORCED or probe.__name__ in _FORCED:
            raise LookupError("NONLIN_TORCH_FALLBACKS names it")
        return on_a_new_thread(partial(probe, *args))
    except Exception as error:
        FALLBACKS[probe.__name__] = f"{type(error).__name__}: {error}"
        return cast(T, fallback)


def _probed(fallback: Any) -> Callable[[Callable[[], T]], T]:
    return partial(_chosen, fallback)


def _probed_when_needed(fallback: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """For a probe that would load or start what most programs do without."""
    return lambda probe: cache(partial(_chosen, fallback, probe))


def _expect(*facts: object) -> None:
    if not all(facts):
        raise RuntimeError(f"it behaves differently, in check {[*map(bool, facts)].index(False) + 1}")


def _sample() -> Tensor:
    return torch.ones(2, 3, dtype=torch.float32, device="cpu")


def has_memory(tensor: Tensor) -> bool:
    """False for a wrapper, a lazy zero and the like. Memory that has been freed counts."""
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        return False


# Who is watching

_QUESTIONS = torch.library.Library("nonlin", "FRAGMENT")


@cache
def _mode_question() -> Callable[[], bool]:
    """An operator that answers in the place of any dispatch mode, which therefore never sees it."""
    _QUESTIONS.define("has_modes() -> bool")
    _QUESTIONS.impl("has_modes", lambda: False, "CompositeExplicitAutograd")
    _QUESTIONS.impl("has_modes", lambda: True, "Python")
    _QUESTIONS.impl("has_modes", torch.library.fallthrough_kernel, "Tracer")
    ask: Callable[[], bool] = torch.ops.nonlin.has_modes.default
    return ask


def _has_function_modes() -> bool:
    """Tracing ahead of the dispatcher comes with one of these, and would record that question."""
    return torch.overrides.has_torch_function((None,))


@_probed(lambda: _has_function_modes() or _mode_question()())
def dispatch_modes() -> Callable[[], int]:
    from torch.utils._python_dispatch import TorchDispatchMode

    count: Callable[[], int] = _C._len_torch_dispatch_stack
    with TorchDispatchMode():
        _expect(count())
    _expect(not count())
    return count


@_probed(_has_function_modes)
def is_tracing_before_dispatch() -> Callable[[], bool]:
    is_on = partial(_C._dispatch_tls_is_dispatch_key_included, torch.DispatchKey.PreDispatch)
    with _C._IncludeDispatchKeyGuard(torch.DispatchKey.PreDispatch):
        _expect(is_on())
    _expect(not is_on())
    return lambda: _has_function_modes() and is_on()


class _HasTransforms(Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> bool:
        return False


def _is_refused() -> bool:
    try:
        return not torch.jit.is_tracing() and bool(_HasTransforms.apply())
    except RuntimeError:
        return True


@_probed(_is_refused)
def is_transforming() -> Callable[[], bool]:
    is_on: Callable[[], bool] = _C._are_functorch_transforms_active
    _expect(not is_on(), torch.func.functionalize(is_on)())
    return is_on


def is_intercepted() -> bool:
    """Whether a dispatch mode, a torch.func transform or a tracer has to see each operation."""
    return bool(is_tracing_before_dispatch() or dispatch_modes() or is_transforming() or torch.jit.is_tracing())


class Modes(NamedTuple):
    """Those of both kinds, for `__torch_function__` and for `__torch_dispatch__`."""

    depth: Callable[[], int]  # of the first kind's stack
    watching: Callable[[], list[Any]]  # but for the one that sets the default device
    unseen_by_functions: Callable[[], AbstractContextManager[Any]]
    unseen_by_dispatch: Callable[[], AbstractContextManager[Any]]


@_probed(None)
def modes() -> Modes | None:
    from torch.utils import _python_dispatch as dispatch
    from torch.utils._device import DeviceContext

    depth, at, count = _C._len_torch_function_stack, _C._get_function_stack_at, _C._len_torch_dispatch_stack

    def watching() -> list[Any]:
        found = [mode for mode in map(at, range(depth())) if type(mode) is not DeviceContext]
        return [*found, *dispatch._get_current_dispatch_mode_stack()] if count() else found

    found = Modes(depth, watching, _C.DisableTorchFunction, dispatch._disable_current_modes)
    with torch.device("cpu"), torch.overrides.TorchFunctionMode() as first, dispatch.TorchDispatchMode() as second:
        _expect(depth() == 2, watching() == [first, second])
        with found.unseen_by_functions(), found.unseen_by_dispatch():
            _expect(_sample().sum() == 6)  # either mode would refuse
    return found


class Variable(NamedTuple):
    """`space[key]`, which generated code reads without a call."""

    space: Any
    key: Any

    def __call__(self) -> Any:
        return self.space[self.key]


class _Calling:
    def __getitem__(self, function: Callable[[], Any]) -> Any:
        return function()


def _dual_level() -> int:
    """Outside forward mode, `unpack_dual` hands back whatever it is given."""
    try:
        forward_ad.unpack_dual(None)
    except (TypeError, RuntimeError):
        return 0
    return -1


@_probed(Variable(_Calling(), _dual_level))
def dual_level() -> Variable:
    """Below 0 unless tensors may have tangents. There is one for all threads, and it cannot be entered twice."""
    level = Variable(vars(forward_ad), "_current_level")
    _expect(level() == _dual_level())
    if level() < 0:
        with forward_ad.dual_level():
            _expect(level() == 0)
    return level


@_probed(Variable([False], 0))
def is_profiling() -> Variable:
    """Only the name of a call that autograd does not record depends on it. That is worth neither starting a profiler
    to probe it, nor the 12 µs of opening an event for each call without it."""
    is_on = Variable(vars(torch.autograd.profiler), "_is_profiler_enabled")
    _expect(type(is_on()) is bool)
    return is_on


def _looks_symbolic(tensor: Tensor) -> bool:
    own = type(tensor).__module__.startswith("torch.") and not hasattr(tensor, "__tensor_flatten__")
    return own and is_intercepted()


@_probed(_looks_symbolic)
def is_symbolic() -> Callable[[Tensor], bool]:
    """Whether it is what a plain tensor becomes under torch.compile."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    _expect(issubclass(FakeTensor, Tensor), issubclass(FunctionalTensor, Tensor))
    return lambda tensor: type(tensor) in (FakeTensor, FunctionalTensor)


# A prepared call


class Guards(NamedTuple):
    like: Callable[[Tensor], Callable[[Tensor], bool]]  # a test for tensors of this type and layout, in these modes
    is_blind: Callable[[], object]  # whether PyTorch is watching in a way that those tests would miss


def _facts(x: Tensor) -> tuple[Any, ...]:
    layout = type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad, x.is_neg()
    return layout, has_memory(x), x.is_inference(), torch.is_inference_mode_enabled()


def _like(model: Tensor) -> Callable[[Tensor], bool]:
    facts = _facts(model)
    return lambda tensor: _facts(tensor) == facts


@_probed(Guards(_like, is_intercepted))
def guards() -> Guards:
    """Dynamo's, which compare all that and the dispatch keys of the tensor and of the thread in one call. They end the
    process if given a tensor without strides."""
    make = partial(_C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    x, other = _sample(), _sample()
    check = make(x).check
    strangers = x.int(), x[:1], x.t().contiguous().t(), nn.Parameter(x, False), torch._neg_view(x), x.to("meta")
    _expect(check(other), not any(map(check, strangers)), not check(other.requires_grad_()))
    _expect(not torch.func.functionalize(lambda: check(x))())
    with torch.inference_mode():
        _expect(not check(x))
    return Guards(lambda tensor: make(tensor).check, dispatch_modes)


@_probed(lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
def empty_on_cpu() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Inductor's allocator. It skips the dispatcher, and takes half the time."""
    empty: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
    x, y = empty((2, 3), (1, 2), torch.float16), empty((2, 3), (1, 2), torch.float16)
    _expect(type(x) is Tensor, x.is_cpu, (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.float16))
    _expect(x.untyped_storage().nbytes() == 12, x.data_ptr() != y.data_ptr())
    return empty


def _witness(tensor: Tensor) -> Callable[[], bool]:
    """A test that a plain tensor has not been written to, which does not keep its memory. A detached tensor shares its
    version, and a view gets a new grad_fn when that has changed."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or not has_memory(tensor):
        return bool
    witness = tensor.detach()
    witness.data = witness.new_empty(0, dtype=torch.float32)
    with torch.enable_grad():
        view = witness.requires_grad_().view(0)
    node = view.grad_fn
    return lambda: view.grad_fn is node


@_probed(torch.autograd.graph.increment_version)
def increment_versions() -> Callable[[tuple[Tensor, ...]], None]:
    increment: Callable[[tuple[Tensor, ...]], None] = _C._increment_version
    is_unchanged = _witness(x := _sample())
    increment((_sample(), x))
    _expect(not is_unchanged())
    return increment


@_probed("libtorch_cpu.so")
def library() -> str:
    """A loaded library that leads to PyTorch's OpenMP runtime."""
    _expect(os.path.isfile(_C.__file__))
    return str(_C.__file__)


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


@_probed_when_needed(_current_stream)
def current_stream(device: int) -> Callable[[int], int]:
    """The handle of a device's."""
    raw: Callable[[int], int] = _C._cuda_getCurrentRawStream
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        _expect(raw(device) == _current_stream(device) != 0)
    return raw


# Dynamo, which takes any frame that runs under torch.compile: those of a backward pass that a compiled step starts, too

_hidden = ContextVar("hidden", default=False)


def _disabled(function: F) -> F:
    @wraps(function)
    def hidden(*args: Any) -> Any:
        token = _hidden.set(True)
        try:
            return function(*args)
        finally:
            _hidden.reset(token)

    return torch.compiler.disable(hidden)  # type: ignore[no-any-return]


class Frames(NamedTuple):
    hide: Callable[[Any], Any]  # keeps Dynamo out of a function and all that it calls
    are_exposed: Callable[[], object]  # whether it may take the frames that this one calls


@_probed(Frames(_disabled, lambda: not _hidden.get()))
def frames() -> Frames:
    dynamo = _C._dynamo.eval_frame

    def hide(function: F) -> F:
        """At no cost to a call."""
        skip = dynamo._FrameAction.SKIP
        dynamo.set_code_exec_strategy(function.__code__, dynamo._FrameExecStrategy(skip, skip))
        return function

    def take(*_: Any) -> None:
        raise RuntimeError("Dynamo is offered a hidden frame")

    are_exposed = dynamo.get_eval_frame_callback
    hidden = hide(lambda: (lambda: are_exposed())())
    before = dynamo.set_eval_frame(take)
    try:
        outside, inside = are_exposed(), hidden()
    finally:
        dynamo.set_eval_frame(before)
    _expect(outside, not inside, not are_exposed())
    return Frames(hide, are_exposed)


def never_compiled(function: F) -> F:
    return frames.hide(function)  # type: ignore[no-any-return]


# Autograd

Methods = Mapping[str, Callable[..., Any]]
Apply = Callable[..., Any]
_DOUBLE: Methods = {"forward": lambda ctx, x: x + x, "backward": lambda ctx, g: 3 * g}


def subclass(base: Any, name: str, methods: Methods) -> Any:
    """A Function. Profiler events and grad_fn take its name."""
    return type(base)(name, (base,), {"__module__": __name__} | {k: staticmethod(f) for k, f in methods.items()})


@_probed(lambda name, methods: subclass(Function, name, {**methods, "backward": _disabled(methods["backward"])}).apply)
def function() -> Callable[[str, Methods], Apply]:
    """A Function's `apply`, without the Python around it and its backward pass, which takes longer than a kernel."""

    def make(name: str, methods: Methods) -> Apply:
        from torch._compile import _disable_dynamo  # which loads Dynamo only when compiled autograd calls this one

        backward = methods["backward"]
        cls = subclass(Function, name, {**methods, "backward": _disable_dynamo(backward)})
        cls._backward_cls.apply = never_compiled(backward)
        return super(Function, cls).apply  # type: ignore[no-any-return]

    x, g = _sample().requires_grad_(), _sample()
    usual, y = subclass(Function, "probe", _DOUBLE).apply(x), make("probe", _DOUBLE)(x)
    _expect(y.equal(usual), usual.grad_fn.apply(g).equal(3 * g), y.grad_fn.apply(g).equal(3 * g))
    return make


@_probed("ctx.save_for_backward({}); ctx.set_materialize_grads(False)")
def save_statement() -> str:
    """For generated code: what those two methods assign."""
    written: Any = SimpleNamespace()
    FunctionCtx.save_for_backward(written, x := _sample())
    FunctionCtx.set_materialize_grads(written, False)
    _expect(vars(written) == {"to_save": (x,), "materialize_grads": False})
    return "ctx.to_save, ctx.materialize_grads = ({}), False"


class Levels(NamedTuple):
    """For recording at one level of torch.func, from within an operator's autograd kernel."""

    function: Callable[[str, Methods], Apply]
    has_forward_mode: Callable[[], bool]
    forward_mode: Callable[[bool], AbstractContextManager[Any]]


@_probed_when_needed(None)
def levels() -> Levels | None:
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    def make(name: str, methods: Methods) -> Apply:
        apply: Apply = subclass(_SingleLevelFunction, name, methods).apply
        return enable_single_level_autograd_function()(apply)

    found = Levels(make, _C._is_fwd_grad_enabled, forward_ad._set_fwd_grad_enabled)
    with found.forward_mode(False):
        _expect(not found.has_forward_mode())
    _expect(found.has_forward_mode(), torch.func.grad(make("probe", _DOUBLE))(_sample()[0, 0]) == 3)
    return found


class Batches(NamedTuple):
    """Of the older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` use."""

    holds: Callable[[Tensor], bool]
    add: Callable[[Tensor, int, int], Tensor] | None = None  # of the tensor, the axis and the level
    remove: Callable[[Tensor, int, int, int], Tensor] | None = None  # of the tensor, the level, the size and the axis


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        return type(tensor) is Tensor and tensor.untyped_storage() is None
    except RuntimeError:
        return torch.func.debug_unwrap(tensor, recurse=False) is tensor  # torch.func's wrappers have none either


@_probed(Batches(_has_no_storage))
def legacy_batches() -> Batches:
    holds, add, remove = _C._functorch.is_legacy_batchedtensor, torch._add_batch_dim, torch._remove_batch_dim
    batch = add(x := _sample(), 0, 1)
    _expect(holds(batch), not holds(x), remove(batch, 1, 5, 0).shape == (2, 3), remove(x, 1, 5, 0).shape == (5, 2, 3))
    return Batches(holds, add, remove)


def _try_writing(x: Tensor) -> bool | None:
    """Copying x onto itself moves no data. Only a view then gets a new grad_fn from a new version."""
    try:
        node = x.copy_(x).grad_fn
    except RuntimeError:
        return None
    torch.autograd.graph.increment_version(x)
    return x.grad_fn is not node


@_probed(_try_writing)
def is_writable_view() -> Callable[[Tensor], bool | None]:
    """For a tensor that autograd lets be changed in place, whether it is a view. For any other, None."""
    made_by, ordinary = _C._autograd._get_creation_meta, _C._autograd.CreationMeta.DEFAULT

    def judge(x: Tensor) -> bool | None:
        base = x._base
        if x.is_leaf and x.requires_grad:
            return None
        return base is not None and (None if (base.is_leaf and base.requires_grad) or made_by(x) != ordinary else True)

    leaf = _sample().requires_grad_()
    cases = leaf, leaf[0], leaf * 1, (leaf * 1)[0], (leaf * 1).chunk(2)[0]
    _expect([*map(judge, cases)] == [None, None, False, True, None])
    return judge


_VIEW = re.compile(r"(View|ReshapeAlias|T|Transpose|Permute|Slice|Select|Squeeze|Unsqueeze|Expand)Backward\d")


def _maker(tensor: Tensor) -> object:
    node = tensor.grad_fn
    while node is not None and _VIEW.fullmatch(node.name()):
        node = node.next_functions[0][0]
    return node if isinstance(node, BackwardCFunction) else tensor


@_probed(_maker)
def origin() -> Callable[[Tensor], object]:
    """The same object for a Function's result and for its views."""
    x = _sample()
    _expect(x._base is None, x[0][1:]._base is x, x.detach()._base is None)
    return lambda tensor: tensor if tensor._base is None else tensor._base


Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Saving(NamedTuple):
    version: Callable[[Tensor], Any]
    is_at: Callable[[Tensor, Any], bool]  # of a tensor, and an earlier version of it or of its base
    hooks: Callable[[], Hooks | None] | None = None  # the innermost `saved_tensors_hooks`, if they can be found


@_probed(Saving(_witness, lambda _, is_unchanged: bool(is_unchanged())))
def saving() -> Saving:
    hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)
    found, x = Saving(operator.attrgetter("_version"), lambda x, version: x._version == version, hooks), _sample()
    _expect(hooks() is None, found.is_at(x[0], version := found.version(x)), not found.is_at(x[0].zero_(), version))
    context = torch.autograd.graph.saved_tensors_hooks
    with context(id, torch.tensor), context(Tensor.detach, Tensor.clone):
        _expect(hooks() == (Tensor.detach, Tensor.clone))
    return found


@_probed_when_needed(lambda: True)
def may_be_reentrant() -> Callable[[], bool]:
    """Whether this may be either run of a reentrant checkpoint, PyTorch's or another library's: a Function's forward
    pass, or a backward pass other than where a checkpoint that is not reentrant runs again."""
    from torch.utils.checkpoint import checkpoint

    has_forward_mode, task = _C._is_fwd_grad_enabled, _C._current_graph_task_id

    def judge() -> bool:
        if not has_forward_mode():
            return not torch.is_inference_mode_enabled()
        return task() >= 0 and all(frame.f_code.co_name != "recompute_fn" for frame, _ in traceback.walk_stack(None))

    seen: list[bool] = []

    def run(x: Tensor) -> Tensor:
        seen.append(judge())
        return x.exp()

    for is_reentrant in (True, False):
        checkpoint(
            run, _sample().requires_grad_(), use_reentrant=is_reentrant, preserve_rng_state=False
        ).sum().backward()
    _expect(seen == [True, True, False, False])
    return judge


# Captured graphs


class Captured(NamedTuple):
    """For the fake tensors that Dynamo has run a graph on."""

    is_written: Callable[[Tensor], bool]
    saved: Callable[[Any], list[Tensor]]  # by one grad_fn; it raises RuntimeError if one has since been written to


@_probed_when_needed(None)
def captured() -> Captured | None:
    @cache
    def names(kind: type) -> list[str]:
        return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]

    def saved(node: Any) -> list[Tensor]:
        own = isinstance(node, BackwardCFunction)
        try:
            found = node.saved_tensors if own else [getattr(node, name) for name in names(node.__class__)]
        except RuntimeError as error:
            if "freed" not in str(error):  # as by torch.func.grad within the graph
                raise
            return []
        flat = (each for value in found for each in (value if isinstance(value, tuple) else [value]))
        return [each for each in flat if isinstance(each, Tensor)]

    found, x = Captured(lambda tensor: tensor._version > 0, saved), _sample().requires_grad_()
    y = x.exp()
    _expect([each.data_ptr() for each in saved(y.grad_fn)] == [y.data_ptr()], not saved((x + 1).grad_fn))
    _expect(not found.is_written(y), found.is_written((x + 1).mul_(2)[0]))
    return found


# Shapes, subclasses and modules


def _refuse_if_false(condition: Any, message: Callable[[], str]) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        raise ValueError(message())


@_probed_when_needed(_refuse_if_false)
def require_of_sizes() -> Callable[[Any, Callable[[], str]], None]:
    """A ValueError unless a condition holds. One on sizes that depend on data is checked when the graph runs."""
    torch._check_value(True, str)
    with suppress(ValueError):
        torch._check_value(False, str)
        _expect(False)
    return torch._check_value


@_probed_when_needed(lambda x: {})
def known_lengths() -> Callable[[Any], dict[str, Any]]:
    """What a jagged tensor knows of its longest and shortest rows, which would otherwise be worked out again."""

    def lengths(x: Any) -> dict[str, Any]:
        return {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}

    x = torch.nested.nested_tensor_from_jagged(_sample(), torch.arange(3), min_seqlen=1, max_seqlen=2)
    _expect(lengths(x) == {"min_seqlen": 1, "max_seqlen": 2})
    return lengths


@_probed_when_needed({})
def other_shards() -> dict[type, Callable[[Any, int], Any]]:
    """The kinds of placement that shard an axis, beside `Shard`, each with the same placement for another axis.
    A tensor with any other is gathered."""
    from torch.distributed.tensor.placement_types import _StridedShard

    def along(placement: Any, axis: int) -> Any:
        return _StridedShard(axis, split_factor=placement.split_factor)

    moved = along(_StridedShard(0, split_factor=2), 1)
    _expect(moved.dim == 1, moved == _StridedShard(1, split_factor=2) != _StridedShard(1, split_factor=3))
    return {_StridedShard: along}


@_probed(lambda module: dict(module.named_children()))
def children() -> Callable[[nn.Module], Mapping[str, nn.Module | None]]:
    parent = nn.Sequential(child := nn.Module())
    _expect(parent._modules == {"0": child})
    return operator.attrgetter("_modules")


# Attributes of a module that matter only for as long as PyTorch has them.
CALLS = "_call_impl", "_compiled_call_impl"  # with one of its own, a call may do more than run the hooks and forward
REPLICATE = "_replicate_for_data_parallel"


def _holds_hooks(module: nn.Module) -> bool:
    """Whatever they are called, hooks are kept in the dictionaries that a new module has for them."""
    spaces = vars(module), vars(sys.modules[nn.Module.__module__])
    return any(
        v
        for each in spaces
        for k, v in each.items()
        if "hook" in k and not re.search("state|registration", k) and isinstance(v, dict)
    )


@_probed(_holds_hooks)
def has_hooks() -> Callable[[nn.Module], bool]:
    """Whether a call of the module runs any, its own or global ones."""
    is_global = nn.modules.module._has_any_global_hook

    def own(m: nn.Module) -> bool:
        return bool(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks)

    def hooked(kind: str) -> nn.Module:
        getattr(module := nn.Module(), f"register_{kind}_hook")(id)
        return module

    kinds = "forward", "forward_pre", "full_backward", "full_backward_pre"
    _expect(
        not own(nn.Module()), all(own(hooked(kind)) for kind in kinds), bool(is_global()) == _holds_hooks(nn.Module())
    )
    return lambda module: own(module) or bool(is_global())
