"""Which tensors a kernel may read or write, and the reason where it may not."""

from __future__ import annotations

import ctypes
import errno
import numbers
import os
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor, layout

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_trainable(weight: torch.Tensor, name: str) -> None:
    problem = _unreadable(weight) or _untrainable_dtype(weight)
    if problem is None and weight.is_inference():
        problem = "was made in inference mode, and cannot be trained. Clone it outside that mode"
    if problem is None and _is_read_only(weight):
        problem = "lies in read-only memory. Clone it, or map its file copy-on-write"
    if problem:
        raise RecipeError(f"{name} {problem}")


def check_gradient(gradient: torch.Tensor, name: str) -> None:
    if problem := _unreadable(gradient) or _untrainable_dtype(gradient):
        raise RecipeError(f"{name} {problem}")


def check_state(value: Any, name: str) -> None:
    """For what a user or a checkpoint has put in the state. Any real dtype can be converted."""
    if isinstance(value, torch.Tensor):
        if not value.is_complex() and (
            torch_private.is_symbolic_zero(value) or not _unreadable(value)
        ):
            return
    elif isinstance(value, numbers.Real):
        return
    raise RecipeError(f"{name} is not a plain, dense tensor with real values in memory")


def is_writable(state: torch.Tensor) -> bool:
    return not (
        state.is_inference() or torch_private.is_symbolic_zero(state) or _is_read_only(state)
    )


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage was freed or shrunk, so that any use of it could crash the process."""
    local = dtensor.local(tensor)
    plain = type(local) in _PLAIN and local.layout is torch.strided
    return plain and (local.is_cpu or local.is_cuda) and layout.outruns_storage(local)


def _is_read_only(tensor: torch.Tensor) -> bool:
    """Whether a write would kill the process, as one to a file mapped for reading does."""
    storage: Any = tensor.untyped_storage()
    if storage.resizable() or hasattr(storage, "writable") or not hasattr(os, "readv"):
        return False
    if not tensor.is_cpu or not tensor.numel() or storage.is_shared():
        return False
    # The system writes one byte back as it was, and reports a fault rather than raising a signal.
    byte = (ctypes.c_char * 1).from_address(tensor.data_ptr())
    source, sink = os.pipe()
    try:
        os.write(sink, byte)
        os.readv(source, [byte])
    except OSError as error:
        return error.errno == errno.EFAULT
    finally:
        os.close(source)
        os.close(sink)
    storage.writable = True
    return False


def _unreadable(tensor: torch.Tensor) -> str | None:
    if (kind := type(tensor)) not in _PLAIN:
        if issubclass(kind, torch.nn.parameter.UninitializedParameter):
            return "is lazy and has no shape yet. Run one forward pass first"
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"is a {kind.__name__}, a subclass whose memory gradweld cannot know"
    if tensor.is_meta:
        return "is on the meta device and has no values. Materialise the model first"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is not a dense tensor. Train a dense one, under gw.sparse if need be"
    # Other devices, such as XLA, may keep their values where no pointer leads.
    if (tensor.is_cpu or tensor.is_cuda) and layout.outruns_storage(tensor):
        return "has no memory: its storage was freed or shrunk"
    return None


def _untrainable_dtype(tensor: torch.Tensor) -> str | None:
    if tensor.dtype in _DTYPES:
        return None
    if tensor.is_complex():
        return (
            "is complex, and is sharded or a lazy conjugate. Keep it real, and use "
            "torch.view_as_complex in the forward pass"
        )
    return f"has dtype {tensor.dtype}, not one of {', '.join(map(str, _DTYPES))}. Freeze it"
