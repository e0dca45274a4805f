"""Reducing and gathering small values over a set of ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from gradweld import torch_private

Vector = npt.NDArray[np.float64]
T = TypeVar("T")


class Ranks:
    """Ranks that can reduce together: one process group, or the axes of a grid of them."""

    def __init__(self, axes: Sequence[Any], device: torch.device) -> None:
        self.axes = [axis for axis in axes if axis.size() > 1]
        self.size: int = math.prod(axis.size() for axis in self.axes)
        self.rank = 0
        for axis in self.axes:
            self.rank = self.rank * axis.size() + axis.rank()
        self.device = device

    def contain(self, group: Any) -> bool:
        """Whether all ranks of a process group lie along one of the axes."""
        return any(members(group) <= members(axis) for axis in self.axes)

    def device_for(self, device: torch.device) -> torch.device:
        """Where a message from this device must be: there, if the group has a back end for it."""
        kinds = (kind for axis in self.axes for kind in torch_private.device_types(axis))
        return device if device.type in kinds else self.device

    def reduce(self, message: Vector, op: str = "sum") -> Vector:
        # A maximum over gloo loses NaN.
        tensor = torch.from_numpy(
            message if op == "sum" else np.where(np.isnan(message), np.inf, message)
        )
        for axis in self.axes:
            # The message is on the host, and stays there if the group has a back end for that.
            on_host = "cpu" in torch_private.device_types(axis)
            tensor = tensor.to("cpu" if on_host else self.device)
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, axis)
        return tensor.cpu().numpy()

    def gather(self, thing: T) -> list[T]:
        """Everyone's `thing`, by rank."""
        things = [thing]
        for axis in reversed(self.axes):
            lists: list[Any] = [None] * axis.size()
            dist.all_gather_object(lists, things, axis)
            things = [each for part in lists for each in part]
        return things


def members(group: Any) -> frozenset[int]:
    """The ranks of a process group, by their numbers in the world."""
    return frozenset(dist.get_process_group_ranks(group))
