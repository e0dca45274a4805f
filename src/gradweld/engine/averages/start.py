"""Where a teacher's average starts: at the teacher's own values, or at the model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradweld.interop.tensors import dtensor
from gradweld.params.placement import Placement

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]


def first_difference(pairs: Pairs) -> int | None:
    """The place of a (teacher's, model's) pair that differs on this rank, beyond rounding."""
    found = [_differ(*pair) for pair in pairs]
    return found.index(True) if any(found) else None


def fingerprint(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Changes with their values. A version counter would miss a write through `.data`."""
    parts = (part.detach() for part in dtensor.locals_of(tensors) if not part.is_meta)
    return [repr((part.sum().item(), part.square().sum().item())) for part in parts]


def _differ(target: torch.Tensor, source: torch.Tensor) -> bool:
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
