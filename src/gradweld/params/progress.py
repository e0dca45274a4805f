"""The optimizer's own counters: updates, skips, the loss scale and accumulated calls."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gradweld.params.settings import DynamicScale

# The version of the checkpoint's layout. docs/checkpoints.md describes it.
FORMAT = 1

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

    def count(self, updated: bool, weight: float, held: bool) -> None:
        self.updates += updated
        self.held_calls = self.held_calls + 1 if held else 0
        self.held_weight = self.held_weight + weight if held else 0.0

    def skip(self) -> None:
        self.skips += 1
        self.skips_in_a_row += 1

    def back_off(self, dynamic: DynamicScale | None, used: float) -> None:
        """The scale `used` overflowed. Several optimizers may say so of one backward pass."""
        if dynamic is not None:
            self.loss_scale = max(min(self.loss_scale, used * dynamic.backoff_factor), _FP32.tiny)
            self.clean_steps = 0

    def pass_guard(self, dynamic: DynamicScale | None) -> None:
        self.skips_in_a_row = 0
        if dynamic is not None:
            self.clean_steps += 1
            if self.clean_steps >= dynamic.growth_interval:
                grown = self.loss_scale * dynamic.growth_factor
                self.loss_scale = grown if grown <= _FP32.max else self.loss_scale
                self.clean_steps = 0
