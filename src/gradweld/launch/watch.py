"""Noticing, on every step and cheaply, that a tensor is no longer what a launch was built for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

try:
    # torch.compile's own check, in C++: six times as fast as reading the same from Python.
    from torch._C._dynamo.guards import TensorGuards
except ImportError:
    TensorGuards = None  # type: ignore[assignment,misc]


class Watch:
    """Remembers the type, dtype, device, shape and strides of each tensor in a list."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._facts = list(map(_facts, tensors))
        self._guards = _guards(tensors)

    def holds(self, tensors: Sequence[Any]) -> bool:
        if self._guards is not None and self._guards.check(*tensors):
            return True
        # The fast check also fails on what does not matter here, such as an autocast region.
        if self._facts != list(map(_facts, tensors)):
            return False
        self._guards = _guards(tensors)
        return True


def _facts(t: Any) -> Any:
    if not isinstance(t, torch.Tensor) or t.layout is not torch.strided:
        return None
    return type(t), t.dtype, t.device, t.shape, t.stride(), t.is_neg()


def _guards(tensors: Sequence[torch.Tensor]) -> Any:
    try:
        return TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(t.shape) for t in tensors],
            dynamic_dims_strides=[list(t.stride()) for t in tensors],
        )
    except TypeError:
        return None
