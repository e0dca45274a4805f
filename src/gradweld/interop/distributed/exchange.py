"""Sending many tensors of any types in one collective, while the caller goes on working."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# Each tensor starts at a multiple of this many bytes, as kernels like it.
_ALIGNMENT = 16


class TensorHeader(NamedTuple):
    """What a receiver must know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return -(-self.size // _ALIGNMENT) * _ALIGNMENT


# Waits for the collective, and gives the tensors that came from each rank.
Arrival = Callable[[], list[list[torch.Tensor]]]


def all_to_all(
    group: Any,
    outgoing: Sequence[Sequence[torch.Tensor]],
    incoming: Sequence[Sequence[TensorHeader]],
    device: torch.device,
) -> Arrival:
    """Both lists are by rank. The results are on `device`, for which the group must work."""
    sent, received = [_room(list(map(_item, each))) for each in outgoing], [*map(_room, incoming)]
    message = _packed([tensor for each in outgoing for tensor in each], sum(sent), device)
    answer = message.new_empty(sum(received))
    work = dist.all_to_all_single(answer, message, received, sent, group, async_op=True)
    return _arrival(work, answer.split(received), incoming)  # type: ignore[no-untyped-call]


def all_gather(
    group: Any,
    own: Sequence[torch.Tensor],
    incoming: Sequence[Sequence[TensorHeader]],
    device: torch.device,
) -> Arrival:
    message = _packed(own, max(map(_room, incoming)), device)
    answers = message.new_empty(len(incoming), len(message)).unbind()
    return _arrival(
        dist.all_gather(list(answers), message, group, async_op=True), answers, incoming
    )


def broadcast(group: Any, tensor: torch.Tensor, source: int) -> Callable[[], object]:
    """In place, for a contiguous tensor. The result waits for it."""
    message = tensor.view(-1).view(torch.uint8)
    return dist.broadcast(message, group=group, async_op=True, group_src=source).wait  # type: ignore[no-any-return]


def _arrival(
    work: Any, parts: Sequence[torch.Tensor], items: Sequence[Sequence[TensorHeader]]
) -> Arrival:
    def wait() -> list[list[torch.Tensor]]:
        work.wait()
        return list(map(_unpacked, parts, items))

    return wait


def _packed(tensors: Sequence[torch.Tensor], size: int, device: torch.device) -> torch.Tensor:
    message = torch.empty(size, dtype=torch.uint8, device=device)
    for place, tensor in zip(_unpacked(message, list(map(_item, tensors))), tensors, strict=True):
        place.copy_(tensor)
    return message


def _unpacked(message: torch.Tensor, items: Sequence[TensorHeader]) -> list[torch.Tensor]:
    tensors, start = [], 0
    for item in items:
        tensors.append(message[start : start + item.size].view(item.dtype).view(item.shape))
        start += item.room
    return tensors


def _item(tensor: torch.Tensor) -> TensorHeader:
    return TensorHeader(tuple(tensor.shape), tensor.dtype)


def _room(items: Sequence[TensorHeader]) -> int:
    return sum(item.room for item in items)
