"""What a load has found that does not fit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Loaded(NamedTuple):
    """What `load_state_dict(strict=False)` could not carry over, each as "parameter: key"."""

    new: list[str]
    """State that starts afresh: what the checkpoint lacks, and the rest of that transform's."""
    dropped: list[str]
    """State in the checkpoint that has no place in this optimizer."""


@dataclass
class Findings:
    result: Loaded = field(default_factory=lambda: Loaded([], []))
    # What a strict load refuses.
    problems: list[str] = field(default_factory=list)
    # The saved values that differ from the recipe's, each listed once.
    differences: dict[str, None] = field(default_factory=dict)


def labels(name: str, keys: Iterable[Any]) -> list[str]:
    return [f"{name}: {key}" for key in keys]
