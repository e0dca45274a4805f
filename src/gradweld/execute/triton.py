"""Launching a Triton kernel over its table of chunks."""

from __future__ import annotations

import functools

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.execute.buffers import Buffers
from gradweld.lower import chunks
from gradweld.program.commands import Sweep


class Launch:
    def __init__(self, sweep: Sweep, buffers: Buffers) -> None:
        # Imported here, as Triton is never needed on a CPU.
        from gradweld.lower.triton import jit

        assert sweep.walk is not None
        assert sweep.table is not None
        self._sweep = sweep
        self._buffers = buffers
        self._values = buffers.values_on(sweep.device)
        table = chunks.located(sweep.table, sweep.walk, self._values.data_ptr())
        kernel = jit.function(sweep.walk)
        self._launch = functools.partial(
            jit.launch, kernel, sweep.walk, upload(table, sweep.device)
        )

    def __call__(self) -> None:
        sweep, buffers = self._sweep, self._buffers
        refuse_capture(sweep.device)
        # If the program's values are on the host, the kernel works on a copy of its own.
        mirrored = self._values is not buffers.values
        for slot in sweep.reads if mirrored else ():
            self._values[slot.range] = upload(buffers.host[slot.range], sweep.device)
        current = buffers.pointers.tobytes()
        if buffers.uploaded.get(sweep.device, (None,))[0] != current:
            buffers.uploaded[sweep.device] = current, upload(buffers.pointers, sweep.device)
        # Triton's interpreter computes in numpy, also in lanes that are masked off.
        with np.errstate(all="ignore"):
            self._launch(buffers.uploaded[sweep.device][1])
        for slot in sweep.writes if mirrored else ():
            buffers.values[slot.range] = self._values[slot.range]


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device, made without waiting for it."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device, copy=True)
    # A copy from pageable memory may wait for the stream. torch keeps pinned memory from reuse
    # until the copy is done.
    return tensor.pin_memory().to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RecipeError(
            "a CUDA graph cannot capture a step: each replay would reuse this step's rates, "
            "counters and noise. Capture the forward and backward passes, and step outside"
        )
