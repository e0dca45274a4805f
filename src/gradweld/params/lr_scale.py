"""Finding that a loop applies `lr_scale`, as it must with torch, where a recipe does so too."""

from __future__ import annotations

from collections.abc import Sequence

from gradweld.params.groups import Group

TWICE = (
    "the groups' lr is set in proportion to their lr_scale, and gw.Optimizer would multiply "
    "by lr_scale again. Give every group the base rate, or use a class of gw.optim, which ignores "
    "lr_scale as torch does"
)


def is_applied_twice(groups: Sequence[Group]) -> bool:
    """Whether two groups of one rule have different scales, and rates in proportion to them."""
    # For each rule and rate before scaling, the scales of the groups that have it.
    bases: dict[tuple[int, str], set[float]] = {}
    for group in groups:
        rate, scale = group.numbers["lr", 0], group.numbers["lr_scale", 0]
        if scale and rate > 0:
            bases.setdefault((group.position, f"{rate / scale:.4e}"), set()).add(scale)
    return any(len(each) > 1 for each in bases.values())
