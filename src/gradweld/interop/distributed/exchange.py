"""Collectives on flat tensors of any type, which run while the caller goes on working."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from gradweld.interop.distributed.collectives import Ranks

# Waits for a collective, and gives what came from all ranks, in their order. On a GPU it is the
# stream that waits, and not the host.
Arrival = Callable[[], torch.Tensor]
# The first name is that of newer versions of torch, which warn of the second.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def all_to_all(
    ranks: Ranks, message: torch.Tensor, sent: Sequence[int], received: Sequence[int]
) -> Arrival:
    """`sent` and `received` count the elements by rank. The ranks must be one process group."""
    ranks.note(partial(all_to_all, sent=sent, received=received), message)
    given, width = message.to(ranks.device_for(message.device)), message.itemsize
    answer = given.new_empty(sum(received))
    sizes = [n * width for n in received], [n * width for n in sent]
    work = dist.all_to_all_single(_bytes(answer), _bytes(given), *sizes, ranks.axes[0], True)
    return partial(_arrived, work, answer, message.device)


def all_gather(ranks: Ranks, message: torch.Tensor) -> Arrival:
    """All ranks' messages must have one length."""
    ranks.note(all_gather, message)
    answer, work = message.to(ranks.device_for(message.device)), None
    for axis in reversed(ranks.axes):
        given = _arrived(work, answer, answer.device)
        answer = given.new_empty(axis.size() * len(given))
        work = _all_gather(_bytes(answer), _bytes(given), axis, async_op=True)
    return partial(_arrived, work, answer, message.device)


def broadcast(ranks: Ranks, message: torch.Tensor, source: int) -> Arrival:
    """In place."""
    ranks.note(partial(broadcast, source=source), message)
    work = dist.broadcast(_bytes(message), group=ranks.axes[0], async_op=True, group_src=source)
    return partial(_arrived, work, message, message.device)


def all_reduce(ranks: Ranks, message: torch.Tensor, op: str) -> Arrival:
    """In place. It has arrived when this returns."""
    ranks.note(partial(all_reduce, op=op), message)
    ranks.reduce_in_place(message, op)
    return lambda: message


def _arrived(work: dist.Work | None, answer: torch.Tensor, device: torch.device) -> torch.Tensor:
    if work is not None:
        work.wait()
    return answer.to(device)


def _bytes(vector: torch.Tensor) -> torch.Tensor:
    """Not every back end takes every type."""
    return vector.view(torch.uint8)
