"""Compiling kernels for this machine, and keeping the recent ones."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.lower.llvm import emit

# LLVM's context is shared by all threads.
_lock = threading.Lock()


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""


class Compiled:
    """Machine code, which lives as long as this object."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.address: int = engine.get_function_address("kernel")
        self.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.lru_cache(maxsize=256)
def compile(walk: Walk, target: Target) -> Compiled:
    return assemble(emit.module(walk, target.cpu), target)


def assemble(text: str, target: Target) -> Compiled:
    """Compiles a module whose entry point is named `kernel`."""
    # The IR is already vectorised and in SSA form, so LLVM's slow middle end has nothing to add.
    with _lock:
        module = llvm.parse_assembly(text)
        module.triple = target.triple
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine(target))
        engine.finalize_object()
        return Compiled(engine)


def machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
