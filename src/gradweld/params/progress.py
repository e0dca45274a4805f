"""The optimizer's own counters: updates, skips, the loss scale and accumulated calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradweld.params.settings import DynamicScale, Settings

# The newest version of the checkpoint's layout. docs/reference/checkpoints.md describes it.
FORMAT = 2

_FP32 = torch.finfo(torch.float32)


@dataclass
class Progress:
    """Every group holds `vars()` of this, since a distributed checkpoint saves only groups."""

    format: int
    loss_scale: float
    updates: int = 0
    skips: int = 0
    skips_in_a_row: int = 0
    # Since the dynamic loss scale last changed.
    clean_steps: int = 0
    # The calls whose gradients are accumulated and not yet applied.
    held_calls: int = 0
    held_weight: float = 0.0

    @classmethod
    def first(cls, settings: Settings) -> Progress:
        return cls(FORMAT, settings.first_scale)

    def take(self, counters: Mapping[str, Any]) -> None:
        """In place, since the groups hold this object's dict."""
        vars(self).update(counters)

    def upgrade(self, settings: Settings) -> None:
        """Call it on the counters of a checkpoint or a pickle."""
        if self.format == 1 and settings.dynamic is not None:
            # That scale was multiplied by the window's weight, so it has settled too low.
            self.loss_scale = max(self.loss_scale, settings.first_scale)
        self.format = FORMAT

    def shrink_scale(self, dynamic: DynamicScale) -> None:
        self.loss_scale = max(self.loss_scale * dynamic.backoff_factor, _FP32.tiny)
        self.clean_steps = 0

    def grow_scale(self, dynamic: DynamicScale) -> None:
        """Call it after each clean step."""
        self.clean_steps += 1
        if self.clean_steps >= dynamic.growth_interval:
            grown = self.loss_scale * dynamic.growth_factor
            self.loss_scale = grown if grown <= _FP32.max else self.loss_scale
            self.clean_steps = 0
