"""Weights that are one parameter to the user, but a copy on each of several pipeline stages."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradweld.interop.distributed.collectives import Ranks


@dataclass
class Tie:
    names: tuple[str, ...]
    # The stages that hold a copy, and the numbers of this stage's own copies.
    holders: list[int]
    copies: list[int]
    compared: bool = False

    def summed(
        self, stages: Ranks, weight: torch.Tensor, gradients: Sequence[torch.Tensor], mean: bool
    ) -> tuple[torch.Tensor | None, bool]:
        """The gradient over all copies, and whether their weights agree, which is asked once.

        `mean` is for copies that each hold the sum already. Every holder adds the parts in the same
        order, so the copies stay bitwise equal.
        """
        wide = torch.promote_types(weight.dtype, torch.float32)
        device = stages.device_for(weight.device)
        message = torch.zeros(weight.numel() + 2, dtype=wide, device=device)
        for gradient in gradients:
            message[:-2] += gradient.detach().flatten().to(device)
        message[-2] = len(gradients)
        if not self.compared:
            # As many bits of a checksum as fp32 holds exactly.
            message[-1] = zlib.crc32(weight.detach().to("cpu", wide).contiguous().numpy().data) >> 8

        parts = [
            message if stage == stages.rank else torch.empty_like(message) for stage in self.holders
        ]
        transfers = [
            dist.P2POp(action, tensor, group=stages.axes[0], group_peer=stage)
            for stage, part in zip(self.holders, parts, strict=True)
            if stage != stages.rank
            for action, tensor in ((dist.isend, message), (dist.irecv, part))
        ]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        total = sum(parts[1:], parts[0]).to(weight.device)
        self.compared = self.compared or all(part[-1] == message[-1] for part in parts)
        if mean:
            total = total / total[-2].clamp(min=1)
        return total[:-2].view(weight.shape) if gradients or total[-2] else None, self.compared
