"""The groups' learning rates: those that they are given, and those that their rules estimate."""

from __future__ import annotations

import math

from gradweld.params.groups import Group
from gradweld.params.state import StateStore


def given(group: Group) -> float:
    """With `lr_scale`. It is NaN for a class of torch's that has `lr=None`."""
    return group.numbers.get(("lr", 0), math.nan) * group.numbers["lr_scale", 0]


def estimates(store: StateStore) -> dict[int, float]:
    """By group, the state that its rule has declared with `is_rate`, once that has a value."""
    found: dict[int, float] = {}
    # Shared state is among these, so most recipes have nothing to look through.
    if not (special := store.traces.special_starts):
        return found
    for number, group in enumerate(store.table.groups):
        if param := next((param for param in group.params if param.format is not None), None):
            for state in special.get(param.signature, ()):
                if state.is_rate and (value := float(param.state.get(state.key, 0))) > 0:
                    found[number] = value
    return found
