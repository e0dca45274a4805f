"""Hooks on parameters that do not keep their owner alive, and go away with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch


class TensorHooks:
    """Calls `method` whenever a gradient is computed for one of the tensors.

    With `accumulated`, the call comes only once a gradient has been added to `.grad`.
    """

    def __init__(self, method: Callable[[], None], accumulated: bool = False) -> None:
        self._call = _Call(method)
        self._register = "register_post_accumulate_grad_hook" if accumulated else "register_hook"
        self._handles: dict[torch.Tensor, Any] = {}
        weakref.finalize(self, _remove, self._handles)

    def move_to(self, tensors: Iterable[torch.Tensor]) -> None:
        wanted = {tensor for tensor in tensors if tensor.requires_grad}
        for tensor in self._handles.keys() - wanted:
            self._handles.pop(tensor).remove()
        for tensor in wanted - self._handles.keys():
            self._handles[tensor] = getattr(tensor, self._register)(self._call)


class _Call:
    # Tells torch.save that the hook is not meant to be saved.
    __torch_unserializable__ = True

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, _: torch.Tensor) -> None:
        if (method := self._method()) is not None:
            method()


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    for handle in handles.values():
        handle.remove()


def around_backward(loss: torch.Tensor, begin: Callable[[], Callable[[bool], None]]) -> None:
    """Calls `begin` when a backward pass reaches the loss, and its result when that pass is over.

    That gets False if the pass has ended well, and then, in any case, True.
    """

    def hook(_: torch.Tensor) -> None:
        end, queue = begin(), torch.autograd.Variable._execution_engine.queue_callback

        def finish() -> None:
            end(False)

        # Autograd drops the callbacks of a failed pass without a call.
        weakref.finalize(finish, end, True).atexit = False
        # Queued twice, so that it follows the callbacks in which DDP and FSDP2 finish `.grad`.
        queue(lambda: queue(finish))

    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
    if loss.requires_grad:
        loss.register_hook(hook)  # type: ignore[no-untyped-call]
