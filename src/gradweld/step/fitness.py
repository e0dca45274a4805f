"""Which tensors a kernel may read or write, and the reason where it may not."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.launch import layout

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_trainable(weight: torch.Tensor, name: str) -> None:
    problem = _unreadable(weight) or _unreal(weight)
    if problem is None and weight.is_inference():
        problem = "was made in inference mode, and cannot be trained. Clone it outside that mode"
    if problem is None and layout.is_read_only(weight):
        problem = "lies in read-only memory. Clone it, or map its file copy-on-write"
    if problem:
        raise RecipeError(f"{name} {problem}")


def check_gradient(gradient: torch.Tensor, name: str) -> None:
    if problem := _unreadable(gradient) or _unreal(gradient):
        raise RecipeError(f"{name} {problem}")


def check_state(value: Any, name: str) -> None:
    """For what a user or a checkpoint has put in the state. Any real dtype can be converted."""
    if isinstance(value, torch.Tensor):
        if not value.is_complex() and (value._is_zerotensor() or not _unreadable(value)):
            return
    elif isinstance(value, numbers.Real):
        return
    raise RecipeError(f"{name} is not a plain, dense tensor with real values in memory")


def is_writable(state: torch.Tensor) -> bool:
    return not (state.is_inference() or state._is_zerotensor() or layout.is_read_only(state))


def _unreadable(tensor: torch.Tensor) -> str | None:
    if isinstance(tensor, torch.nn.parameter.UninitializedParameter):
        return "is lazy and has no shape yet. Run one forward pass first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, a subclass whose memory gradweld cannot know"
    if tensor.is_meta:
        return "is on the meta device and has no values. Materialise the model first"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is not a dense tensor. Train a dense one, under gw.sparse if need be"
    # Other devices, such as XLA, may keep their values where no pointer leads.
    if (tensor.is_cpu or tensor.is_cuda) and layout.outruns_storage(tensor):
        return "has no memory: its storage was freed or shrunk"
    return None


def _unreal(tensor: torch.Tensor) -> str | None:
    if tensor.is_complex():
        return "is complex. Keep it real, and use torch.view_as_complex in the forward pass"
    if tensor.dtype not in _DTYPES:
        return f"has dtype {tensor.dtype}, not one of {', '.join(map(str, _DTYPES))}. Freeze it"
    return None
