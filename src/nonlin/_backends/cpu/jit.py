"""LLVM text to machine code. This is the only module that touches llvmlite.

Text is compiled to an object file in a private context, which is freed at once. An MCJIT engine serves only to load
that object, so a kernel holds on to little but its code, and can be freed from any thread at any time.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from nonlin._backends.cpu.signals import handlers_deferred
from nonlin._backends.cpu.stack import with_stack_probes
from nonlin._backends.cpu.target import REQUIRED_FEATURES, Target, instruction_sets, target_for
from nonlin._locks import ForkSafeLock, on_fork


class UnsupportedHostError(RuntimeError):
    """This machine cannot run compiled kernels."""


def _hold_llvmlite() -> None:
    """llvmlite has a lock of its own, which numba or a finalizer may hold. A child would wait for it for ever."""
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if hasattr(library, "_lock"):
        _held.enter_context(library._lock)  # type: ignore[union-attr]


_held = ExitStack()
on_fork(before=_hold_llvmlite, in_parent=_held.close, in_child=_held.close)
_lock = ForkSafeLock()  # made after that hook, so that a fork takes the two locks in the order that compiling does
_engines: WeakValueDictionary[str, Any] = WeakValueDictionary()  # by text


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


def llvm_version() -> str:
    with _lock:
        return ".".join(map(str, _llvm().llvm_version_info))


@cache
def host() -> Target:
    """The widest instruction set of this machine, or the one that NONLIN_CPU names."""
    chosen = os.environ.get("NONLIN_CPU")
    if chosen == "portable":
        raise UnsupportedHostError("NONLIN_CPU is 'portable'")
    with handlers_deferred(), _lock:
        try:
            llvm = _llvm()
        except (ImportError, OSError) as error:
            raise UnsupportedHostError(f"llvmlite does not load ({error})") from error
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise UnsupportedHostError("this host forbids executable memory") from error
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            present = llvm.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot read them on every system, and NEON needs none
            present = {}
    names = instruction_sets(triple)
    if not names:
        raise UnsupportedHostError(f"it has no kernels for {triple}")
    usable = [name for name in names if all(present.get(feature) for feature in REQUIRED_FEATURES[name])]
    if not usable:
        raise UnsupportedHostError("this CPU lacks AVX2, FMA or F16C")
    if chosen and chosen not in usable:
        raise ValueError(f"NONLIN_CPU must be {', '.join(usable)} or portable on this machine, got {chosen!r}")
    return target_for(chosen or usable[0], triple, cpu)


def _new_machine(target: Target) -> Any:
    """The small code model reads a constant in one instruction; the JIT's usual one first builds its address."""
    triple = f"{target.triple}-elf" if target.is_windows else target.triple  # MCJIT loads only ELF there
    backend = _llvm().Target.from_triple(triple)
    return backend.create_target_machine(features=target.features, opt=2, reloc="pic", codemodel="small")


_machine = cache(_new_machine)


@cache
def _passes() -> Any:
    """The text is already the code that we want, but for its local variables. llvmlite never frees a pass manager."""
    passes = _llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes


@contextmanager
def _module(text: str, target: Target) -> Iterator[Any]:
    """A context frees its modules, so it must go after them. The garbage collector would promise no order."""
    with _lock:
        llvm, machine = _llvm(), _machine(target)
        with llvm.create_context() as context, llvm.parse_assembly(with_stack_probes(text, target), context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
            yield module


def assembly(text: str, target: Target) -> str:
    with _module(text, target) as module:
        return str(_machine(target).emit_assembly(module))


def object_file(text: str, target: Target) -> bytes:
    with _module(text, target) as module:
        return bytes(_machine(target).emit_object(module))


def _load(code: bytes, target: Target) -> Any:
    """llvmlite's own memory manager maps an object in one piece, as the small code model needs."""
    llvm = _llvm()
    with llvm.parse_assembly("") as placeholder:  # an engine cannot be made without a module
        engine = llvm.create_mcjit_compiler(placeholder, _new_machine(target), use_lmm=True)
        engine.remove_module(placeholder)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


class Code:
    """Machine code in this process. Equal texts share it, and it is unmapped when the last reference goes."""

    def __init__(self, text: str) -> None:
        target = host()
        with handlers_deferred(), _lock:
            self._engine = _engines.get(text) or _engines.setdefault(text, _load(object_file(text, target), target))
        self._addresses: dict[str, int] = {}

    def address(self, function: str) -> int:
        if function not in self._addresses:
            with handlers_deferred():
                found = int(self._engine.get_function_address(function))
            if not found:
                raise LookupError(f"no function named {function} was compiled")
            self._addresses[function] = found
        return self._addresses[function]
