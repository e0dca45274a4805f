"""Reducing and gathering small values over a set of ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from gradweld.interop import torch_private

Vector = npt.NDArray[np.float64]
T = TypeVar("T")
_CPU = torch.device("cpu")


class Sent(NamedTuple):
    """A collective without its data."""

    # Starts it, given the ranks and a flat message. Its result waits.
    send: Callable[..., Callable[[], object]]
    size: int
    dtype: torch.dtype
    device: torch.device


class Ranks:
    """Ranks that can reduce together: one process group, or the axes of a grid of them."""

    def __init__(self, axes: Sequence[Any], near: torch.Tensor | torch.device) -> None:
        """`near` is a tensor that is trained, which may yet move to another device, or a device."""
        self.axes = [axis for axis in axes if axis.size() > 1]
        self.size: int = math.prod(axis.size() for axis in self.axes)
        self.rank = 0
        for axis in self.axes:
            self.rank = self.rank * axis.size() + axis.rank()
        # While this is a list, it gets the collectives of `exchange.py`.
        self.sent: list[Sent] | None = None
        self._near = near
        self._kinds = [torch_private.device_types(axis) for axis in self.axes]

    @property
    def device(self) -> torch.device:
        return self._near.device if isinstance(self._near, torch.Tensor) else self._near

    def contain(self, group: Any) -> bool:
        """Whether all ranks of a process group lie along one of the axes."""
        return any(members(group) <= members(axis) for axis in self.axes)

    def device_for(self, device: torch.device) -> torch.device:
        """Where a message from this device must be: there, if the ranks have a back end for it."""
        for choice in device, self.device:
            if all(choice.type in kinds or not kinds for kinds in self._kinds):
                return choice
        # Such as weights that FSDP2 keeps on the CPU, in a group that has only NCCL.
        return self.axes[0].bound_device_id or torch.device(self._kinds[0][0])

    def note(self, send: Callable[..., Callable[[], object]], message: torch.Tensor) -> None:
        if self.sent is not None:
            self.sent.append(Sent(send, message.numel(), message.dtype, message.device))

    def reduce(self, message: Vector, op: str = "sum") -> Vector:
        self.reduce_in_place(torch.from_numpy(message), op)
        return message

    def reduce_in_place(self, message: torch.Tensor, op: str = "sum") -> None:
        """All messages go from one device, so that they meet wherever each rank has its own."""
        if self.axes:
            if op == "max":
                # A maximum over gloo loses NaN.
                message.nan_to_num_(math.inf, math.inf, -math.inf)
            sent = message.to(self._message_device())
            kind = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
            for axis in self.axes:
                dist.all_reduce(sent, kind, axis)
            if sent is not message:
                message.copy_(sent)

    def gather(self, thing: T) -> list[T]:
        """Everyone's `thing`, by rank."""
        things = [thing]
        for axis in reversed(self.axes):
            lists: list[Any] = [None] * axis.size()
            # NCCL sends objects from the current device, which the user may not have set.
            with torch.accelerator.device_index(self._accelerator_index()):
                dist.all_gather_object(lists, things, axis)
            things = [each for part in lists for each in part]
        return things

    def _message_device(self) -> torch.device:
        # MPS has no fp64.
        return self.device_for(_CPU if self.device.type == "mps" else self.device)

    def _accelerator_index(self) -> int | None:
        device = self.device_for(_CPU)
        return None if device.type == "cpu" else device.index


class Stages(Ranks):
    """One rank of each pipeline stage."""

    def _message_device(self) -> torch.device:
        # A stage may have no parameter, and so could not tell which back end the others take.
        return self.device_for(_CPU)


def members(group: Any) -> frozenset[int]:
    """The ranks of a process group, by their numbers in the world."""
    return frozenset(dist.get_process_group_ranks(group))
