"""Sparse gradients as the rows that they list, for updates that need no other rows."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from gradweld.compiler.plan.passes import real_type
from gradweld.interop import torch_private

# Room grows by whole multiples of this, so that kernels sum in the same order at any size.
_MULTIPLE = 64


class ListedRows:
    """Which rows a parameter's last sparse gradient lists, in room of a fixed size.

    A program is built for that size, so it only ever grows. The rest repeats row 0 as an idle row.
    """

    def __init__(self) -> None:
        self.count = 0
        self.index = torch.zeros(0, dtype=torch.int64, device="cpu")

    def take(self, gradient: torch.Tensor, marks_zeros: bool) -> torch.Tensor:
        """The dense gradient of those rows. For `marks_zeros`, see `ir.program.LISTED`."""
        lookups, order = torch_private.uncoalesced_indices(gradient)[0].sort(stable=True)
        index, repeats = lookups.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        self.count, size = len(index), len(self.index)
        if self.count > size or not size:
            size = _MULTIPLE * (math.ceil(1.125 * self.count / _MULTIPLE) or 1)
        self.index = functional.pad(index, (0, size - self.count))
        # This sums each row's repeats in at least fp32, and in half the time of `coalesce`.
        values = torch_private.uncoalesced_values(gradient).detach()
        values = values.to(real_type(gradient.dtype)).flatten(1)
        bounds = functional.pad(repeats, (1, size - self.count)).cumsum(0)
        sums = functional.embedding_bag(order, values, bounds, mode="sum", include_last_offset=True)
        if marks_zeros:
            # 0 - x is 0.0 for either zero, and the negative of that is -0.0.
            listed = sums[: self.count]
            torch.sub(listed.new_zeros(()), listed, out=listed).neg_()
        return sums.view(size, *gradient.shape[1:])
