"""Sparse gradients as the rows that they list, for updates that need no other rows."""

from __future__ import annotations

import math

import torch

from gradweld.plan.passes import real_type

# Room grows by whole multiples of this, so that kernels sum in the same order at any size.
_MULTIPLE = 64


class ListedRows:
    """One parameter's last sparse gradient, with each row once, in room of a fixed size.

    A program is built for that size, so it only ever grows. The rest is filled with idle rows.
    """

    def __init__(self) -> None:
        self.count = 0
        self.index = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._values = torch.zeros(0, device="cpu")

    def take(self, gradient: torch.Tensor, marks_zeros: bool) -> torch.Tensor:
        """The dense gradient of those rows. For `marks_zeros`, see `ir.program.LISTED`."""
        # Repeats are summed in at least fp32.
        gradient = gradient.detach().to(real_type(gradient.dtype)).coalesce()
        index, values = gradient.indices()[0], gradient.values()
        self.count = count = len(index)
        kind = values.shape[1:], values.dtype, values.device
        room = self._values
        if count > len(room) or kind != (room.shape[1:], room.dtype, room.device):
            size = _MULTIPLE * (math.ceil(1.125 * count / _MULTIPLE) or 1)
            with torch.inference_mode(False):
                self._values = room = values.new_empty(size, *values.shape[1:])
                self.index = index.new_empty(size)
        self.index[:count], self.index[count:] = index, 0
        room[count:] = 0
        if marks_zeros:
            # 0 - x is 0.0 for either zero, and its negative is -0.0.
            torch.sub(values.new_zeros(()), values, out=room[:count]).neg_()
        else:
            room[:count] = values
        return room
