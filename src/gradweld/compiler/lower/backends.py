"""Which back end can run a tensor, and what happens when the wanted one cannot."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable

import torch

from gradweld.compiler.lower.chunks import Walk
from gradweld.errors import RecipeError

BACKENDS = ("auto", "llvm", "triton", "torch")
_DEFAULTS = {"cpu": "llvm", "cuda": "triton"}
# Their kernels run on a device that the host should not wait for.
ASYNCHRONOUS = {"triton"}
_warned: set[str] = set()


def wanted_on(wanted: str, device: torch.device) -> str | None:
    return _DEFAULTS.get(device.type) if wanted == "auto" else wanted


def choose(wanted: str, device: torch.device, name: str) -> tuple[str, str | None]:
    """The back end for the parameter `name` on this device, and why it is not a compiled one."""
    backend = wanted_on(wanted, device)
    if backend is None:
        return "torch", f"it is on {device}, so it runs in torch"
    problem = _problem(backend, device.type)
    return (backend, None) if problem is None else fall_back(wanted, name, problem)


def vet(
    wanted: str, device: torch.device, name: str, walks: Iterable[Walk]
) -> tuple[str, str | None]:
    """As `choose`, once the Triton kernels that the tensor needs are known."""
    from gradweld.compiler.lower.triton import probe

    for walk in walks:
        if (problem := probe.problem(walk, device)) is not None:
            return fall_back(wanted, name, problem)
    return "triton", None


def has_llvm() -> bool:
    return _problem("llvm", "cpu") is None


def fall_back(wanted: str, name: str, problem: str) -> tuple[str, str]:
    if wanted != "auto":
        raise RecipeError(f'backend="{wanted}" cannot run {name}: {problem}. Use "auto"')
    _warn_once(problem)
    return "torch", f"{problem}, so it runs in torch"


@functools.cache
def _problem(backend: str, device: str) -> str | None:
    try:
        if backend == "llvm":
            from gradweld.compiler.lower.llvm import jit

            jit.assemble("define void @kernel(ptr %job) { ret void }", jit.host())
            return None if device == "cpu" else f"it is on {device}, and llvm needs the CPU"
        if backend == "triton":
            from gradweld.compiler.lower.triton.jit import interpreting

            if device != ("cpu" if interpreting() else "cuda"):
                return f"it is on {device}, and Triton needs CUDA, or the CPU if TRITON_INTERPRET=1"
    except Exception as error:
        return f"{'llvmlite' if backend == 'llvm' else 'Triton'} is unusable ({error})"
    return None


def _warn_once(problem: str) -> None:
    # A compiler's own words, in brackets, differ from kernel to kernel.
    if (kind := problem.partition(" (")[0]) not in _warned:
        _warned.add(kind)
        warnings.warn(f"gradweld falls back to its slower torch back end: {problem}", stacklevel=2)
