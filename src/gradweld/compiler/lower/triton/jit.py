"""Turning a kernel's source into a Triton function, and launching it."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import torch
import triton

from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.lower.triton import emit, scalars


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set, under which kernels run on the host, in numpy."""
    return bool(triton.knobs.runtime.interpret)


def options(warps: int) -> dict[str, Any]:
    return {
        "num_warps": warps,
        # The planner has chosen which products to fuse, alike for all back ends.
        "enable_fp_fusion": False,
        # The noise wraps around on purpose, which TRITON_DEBUG=1 would take for a fault.
        "sanitize_overflow": False,
        # Or the floor of a negative subnormal number would be 0. AMD's compiler has no such option.
        **({} if torch.version.hip else {"enable_reflect_ftz": False}),
    }


@functools.lru_cache(maxsize=256)
def sweep_kernel(walk: Walk) -> Any:
    return _function(emit.source(walk))


@functools.cache
def scalars_kernel() -> Any:
    return _function(scalars.source())


def _function(source: str) -> Any:
    name = f"gradweld_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a function's source, and finds it here as it would a file's.
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace["kernel"]


class Launch:
    """A kernel with its number of programs and its arguments, which stay the same."""

    def __init__(self, kernel: Any, programs: int, warps: int, *arguments: torch.Tensor) -> None:
        self.arguments = arguments
        self._grid = programs, 1, 1
        self._device = arguments[0].get_device()
        self._run = functools.partial(kernel[self._grid], **options(warps))
        self._is_compiled = False

    @classmethod
    def sweep(cls, walk: Walk, table: torch.Tensor, pointers: torch.Tensor) -> Launch:
        return cls(sweep_kernel(walk), len(table), emit.warps(walk), table, pointers)

    def __call__(self) -> None:
        # For a CPU tensor the index is negative, and then this does nothing.
        with torch.cuda.device(self._device):
            if self._is_compiled:
                self._run(*self.arguments)
                return
            # Triton's interpreter computes in numpy, also in lanes that are masked off.
            with np.errstate(all="ignore"):
                compiled = self._run(*self.arguments)
            if compiled is not None:
                # This skips Triton's search for the compiled kernel, which takes most of a launch.
                self._run, self._is_compiled = compiled[self._grid], True
