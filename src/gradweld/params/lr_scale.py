"""Warnings about `lr_scale`, which a recipe applies and torch leaves to the training loop."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from gradweld.params.groups import SCHEDULER_TRACES, Group

_TWICE = (
    "the groups' lr is set in proportion to their lr_scale, and gw.Optimizer multiplies by "
    "lr_scale again. Give every group the base rate, or use a class of gw.optim, which ignores "
    "lr_scale as torch does"
)
_IGNORED = (
    "the groups have an lr_scale that their lr does not follow. A class of gw.optim ignores that "
    "key, as torch does. Multiply each group's lr by it, or use gw.Optimizer, which applies it"
)


def problem(
    groups: Sequence[Group], live: Sequence[Mapping[str, Any]], like_torch: bool
) -> str | None:
    """What to warn of, if the scales seem to be applied twice or not at all."""
    scales = [values.get("lr_scale", 1) for values in live]
    if all(not isinstance(scale, numbers.Real) or scale == 1 for scale in scales):
        return None
    # For each rule and rate before scaling, the scales of the groups that have it.
    bases: dict[tuple[int, str], set[float]] = {}
    by_hand = False
    for group, values, scale in zip(groups, live, scales, strict=True):
        rate = group.numbers["lr", 0]
        if like_torch and scale == 0 and rate > 0:
            return _IGNORED
        if isinstance(scale, numbers.Real) and scale and rate > 0:
            bases.setdefault((group.position, f"{rate / scale:.4e}"), set()).add(float(scale))
            scheduled = "lr" in group.scheduled or SCHEDULER_TRACES["lr"] in values
            by_hand = by_hand or (not scheduled and rate != group.declared["lr"])
    follow = any(len(each) > 1 for each in bases.values())
    if not like_torch:
        return _TWICE if follow else None
    seen = set[float]().union(*bases.values())
    # With one scale for all, a rate that the loop has set by hand may include it.
    return None if follow or seen <= {1} or (len(seen) == 1 and by_hand) else _IGNORED
