"""Copies to and from a CUDA device that do not wait for it, and stepping out of a graph's capture.

Under Triton's interpreter the device is the CPU, so all of this works there too.
"""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

# CU_STREAM_CAPTURE_MODE_RELAXED
_RELAXED = 2


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A new tensor on the device."""
    return pinned(torch.from_numpy(array), device).to(device, non_blocking=True, copy=True)


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from other memory may wait. torch keeps this from reuse until its copies are done."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """Copies one tensor to the host, again and again."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source
        self._target = pinned(torch.empty_like(source, device="cpu"), source.device)
        self._done = torch.Event(source.device) if source.is_cuda else None

    def start(self) -> None:
        self._target.copy_(self._source, non_blocking=True)
        if self._done is not None:
            self._done.record(torch.accelerator.current_stream(self._source.device))

    def wait(self) -> np.ndarray:
        """The last copy. All that was queued before it is then done too."""
        if self._done is not None:
            with outside_capture():
                self._done.synchronize()
        return self._target.numpy()


def wait_for(device: torch.device) -> None:
    """Waits for all streams. That is forbidden in a capture, which has waited when it began."""
    if device.type == "cuda" and not is_capturing():
        torch.cuda.synchronize(device)


def is_on_side_stream(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor's device now goes to another stream than the default."""
    device = tensor.device
    return tensor.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


@contextmanager
def outside_capture() -> Iterator[None]:
    """Work in here runs at once and may wait, even while a graph is being captured."""
    if not is_capturing():
        yield
        return
    # torch offers no way to lift a capture's ban on waiting, so ask the driver.
    exchange = _capture_mode_exchange()
    mode, stream = ctypes.c_int(_RELAXED), torch.cuda.default_stream()
    exchange(ctypes.byref(mode))
    try:
        with _on_wait("default"), torch.cuda.stream(stream):
            yield
            stream.synchronize()
    finally:
        exchange(ctypes.byref(mode))


def _capture_mode_exchange() -> Callable[..., int]:
    is_windows = sys.platform == "win32"
    if not torch.version.hip:
        driver = ctypes.CDLL("nvcuda.dll" if is_windows else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    # By the name with its version, which finds the copy that torch has loaded.
    major = torch.version.hip.partition(".")[0]
    runtime = ctypes.CDLL(f"amdhip64_{major}.dll" if is_windows else f"libamdhip64.so.{major}")
    return runtime.hipThreadExchangeStreamCaptureMode


def waiting_raises() -> AbstractContextManager[None]:
    """A wait that reached the driver would spoil the capture, whose error would then hide ours."""
    return _on_wait("error") if torch.cuda.is_initialized() else nullcontext()  # type: ignore[no-untyped-call]


@contextmanager
def _on_wait(reaction: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(reaction)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
