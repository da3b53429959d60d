"""LLVM text to machine code. This is the only module that touches llvmlite."""

import os
from functools import cache
from typing import Any

from nonlin._backends.cpu.target import REQUIRED_FEATURES, Target, target_for
from nonlin._locks import ForkSafeLock

_lock = ForkSafeLock()


class UnsupportedHostError(RuntimeError):
    """This machine cannot run compiled kernels."""


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@cache
def host() -> Target:
    """The widest instruction set of this machine, or the one that NONLIN_CPU names."""
    with _lock:
        llvm = _llvm()
        triple, present = llvm.get_process_triple(), llvm.get_host_cpu_features()
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise UnsupportedHostError("this host forbids executable memory") from error
        names = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}.get(triple.split("-")[0], [])
        usable = [name for name in names if all(present.get(feature) for feature in REQUIRED_FEATURES[name])]
        if not usable:
            raise UnsupportedHostError("this CPU has neither AVX2 with FMA nor NEON")
        name = os.environ.get("NONLIN_CPU") or usable[0]
        if name not in usable:
            raise ValueError(f"NONLIN_CPU must be {' or '.join(usable)} on this machine, got {name!r}")
        return target_for(name, triple, llvm.get_host_cpu_name())


def _machine(target: Target, **options: Any) -> Any:
    return _llvm().Target.from_triple(target.triple).create_target_machine(features=target.features, opt=2, **options)


def _module(text: str, machine: Any, target: Target) -> Any:
    """Parse in a private context. The text is already the code that we want, but for its local variables."""
    llvm = _llvm()
    module = llvm.parse_assembly(text, context=llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class Code:
    """Machine code in this process. It is unmapped when the last reference goes."""

    def __init__(self, text: str) -> None:
        target = host()
        with _lock:
            machine = _machine(target, jit=True)
            self._engine = _llvm().create_mcjit_compiler(_module(text, machine, target), machine)
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(function))


def assembly(text: str, target: Target) -> str:
    with _lock:
        machine = _machine(target, reloc="pic", codemodel="small")
        return str(machine.emit_assembly(_module(text, machine, target)))


def object_file(text: str, target: Target) -> bytes:
    with _lock:
        machine = _machine(target, reloc="pic", codemodel="small")
        return bytes(machine.emit_object(_module(text, machine, target)))
