"""The warning about `lr_scale`, which a recipe applies and torch leaves to the training loop."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from gradweld.params.groups import Group

TWICE = (
    "the groups' lr is set in proportion to their lr_scale, and gw.Optimizer multiplies by "
    "lr_scale again. Give every group the base rate, or use a class of gw.optim, which ignores "
    "lr_scale as torch does"
)


def is_applied_twice(groups: Sequence[Group], live: Sequence[Mapping[str, Any]]) -> bool:
    """Whether two groups of one rule have different scales, and rates in proportion to them."""
    scales = [values.get("lr_scale", 1) for values in live]
    if all(not isinstance(scale, numbers.Real) or scale == 1 for scale in scales):
        return False
    # For each rule and rate before scaling, the scales of the groups that have it.
    bases: dict[tuple[int, str], set[float]] = {}
    for group, scale in zip(groups, scales, strict=True):
        rate = group.numbers["lr", 0]
        if isinstance(scale, numbers.Real) and scale and rate > 0:
            bases.setdefault((group.position, f"{rate / scale:.4e}"), set()).add(float(scale))
    return any(len(each) > 1 for each in bases.values())
