"""Where a teacher's average starts: at the teacher's own values, or at the model's."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradweld.interop.tensors import dtensor
from gradweld.params.placement import Placement


def fingerprint(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Changes with their values, but not with a move to a device or a cast to bf16 or wider.

    A version counter would miss a write through `.data`.
    """
    parts = (part.detach() for part in dtensor.locals_of(tensors) if not part.is_meta)
    return [int(part.real.bfloat16().view(torch.int16).sum()) for part in parts]


def differ(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether a teacher's parameter differs from the model's on this rank, beyond rounding."""
    if dtensor.is_distributed(source):
        theirs = dtensor.part_for(source, target, Placement.of(source, "into").region)
        ours = dtensor.local(source)
    else:
        ours = dtensor.part_for(target, source, Placement.of(target, "into").region)
        theirs = dtensor.local(target)
    if ours.is_meta or theirs.is_meta:
        return False
    narrower = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    return not torch.equal(ours.to(theirs.device, narrower), theirs.to(narrower))
