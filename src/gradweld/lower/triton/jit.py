"""Turning a kernel's source into a Triton function, and launching it."""

from __future__ import annotations

import functools
import hashlib
import linecache
from contextlib import nullcontext
from typing import Any

import torch
import triton

from gradweld.lower.chunks import Walk
from gradweld.lower.triton import emit


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set, under which kernels run on the host, in numpy."""
    return bool(triton.knobs.runtime.interpret)


def options(walk: Walk) -> dict[str, Any]:
    return {
        "num_warps": emit.warps(walk),
        # The planner has chosen which products to fuse, alike for all back ends.
        "enable_fp_fusion": False,
        # The noise wraps around on purpose, which TRITON_DEBUG=1 would take for a fault.
        "sanitize_overflow": False,
        # Or the floor of a negative subnormal number would be 0. AMD's compiler has no such option.
        **({} if torch.version.hip else {"enable_reflect_ftz": False}),
    }


@functools.lru_cache(maxsize=256)
def function(walk: Walk) -> Any:
    source = emit.source(walk)
    name = f"gradweld_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a function's source, and finds it here as it would a file's.
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace["kernel"]


def launch(kernel: Any, walk: Walk, table: torch.Tensor, pointers: torch.Tensor) -> None:
    with torch.cuda.device(table.device) if table.is_cuda else nullcontext():
        kernel[(len(table),)](table, pointers, **options(walk))
