"""Hooks on parameters that do not keep their owner alive, and go away with it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradweld.interop import torch_private


class TensorHooks:
    """Calls `method` with each gradient that is computed for one of the tensors.

    With `accumulated`, it is called with the tensor, once a gradient has been added to `.grad`.
    """

    def __init__(self, method: Callable[[Any], None], accumulated: bool = False) -> None:
        self._call = _Call(method)
        self._register = "register_post_accumulate_grad_hook" if accumulated else "register_hook"
        self._handles: dict[torch.Tensor, Any] = {}
        weakref.finalize(self, _remove, self._handles)

    def move_to(self, tensors: Sequence[torch.Tensor]) -> None:
        if len(tensors) == len(self._handles) and all(map(operator.is_, tensors, self._handles)):
            return
        wanted = {tensor: None for tensor in tensors if tensor.requires_grad}
        for tensor in self._handles.keys() - wanted.keys():
            self._handles.pop(tensor).remove()
        for tensor in wanted:
            if tensor not in self._handles:
                self._handles[tensor] = getattr(tensor, self._register)(self._call)


class _Call:
    # Tells torch.save that the hook is not meant to be saved.
    __torch_unserializable__ = True

    def __init__(self, method: Callable[[Any], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, tensor: torch.Tensor) -> None:
        if (method := self._method()) is not None:
            method(tensor)


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    for handle in handles.values():
        handle.remove()


def before_backward(loss: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> None:
    """`Tensor.register_hook`, for a hook that `torch.save` need not warn of."""
    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
    if loss.requires_grad:
        loss.register_hook(hook)  # type: ignore[no-untyped-call]


def after_backward(end: Callable[[bool], None]) -> None:
    """From inside a backward pass: calls `end` when it is over, with whether it has failed."""
    queue = torch_private.queue_after_backward

    def finish() -> None:
        on_failure.detach()
        end(False)

    # Autograd drops the callbacks of a failed pass without a call.
    on_failure = weakref.finalize(finish, end, True)
    # Queued twice, so that it follows the callbacks in which DDP and FSDP2 finish `.grad`.
    queue(lambda: queue(finish))
