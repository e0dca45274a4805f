"""The presets' schedule, and the checks of the keywords that they share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gradweld import schedules
from gradweld.errors import RecipeError

# A run without an end gets the numbers of one with so many steps.
OPEN_ENDED = 10_000


class Shape(NamedTuple):
    """A run's schedule, in updates."""

    steps: int
    warmup: int
    # None if the run has no end.
    cooldown: int | None

    @classmethod
    def of(
        cls, steps: int | None, warmup: Any, cooldown: Any, usual: Callable[[int], tuple[int, int]]
    ) -> Shape:
        """`usual` gives both lengths for a run. Each gives way to one that the user has chosen."""
        if steps is None:
            if cooldown is not None:
                raise RecipeError("with steps=None, opt.cool_down(n) starts the cool-down")
            if not isinstance(warmup, numbers.Integral | None):
                raise RecipeError(f"with steps=None, warmup is a number of updates; got {warmup!r}")
            up = usual(OPEN_ENDED)[0] if warmup is None else _updates("warmup", warmup, 0)
            return cls(OPEN_ENDED, up or 0, None)
        steps = int(steps)
        up, down = _updates("warmup", warmup, steps), _updates("cooldown", cooldown, steps)
        if (up or 0) + (down or 0) > steps:
            raise RecipeError(f"warmup and cooldown are together longer than steps={steps}")
        up = min(usual(steps)[0], steps - (down or 0)) if up is None else up
        return cls(steps, up, min(usual(steps)[1], steps - up) if down is None else down)

    def rate(self, peak: float) -> schedules.Schedule:
        # From a start of 0 the first update would be wasted.
        start = rounded(peak / (self.warmup + 1)) if self.warmup else 0.0
        if self.cooldown is None:
            end = max(self.warmup, 1)
            return schedules.warmup_linear(peak, self.warmup, end, start=start, end=peak)
        return schedules.warmup_stable_decay(
            peak, self.warmup, self.steps, self.cooldown, start=start
        )


def rounded(value: float) -> float:
    """To three digits, so that the recipe prints plainly."""
    return float(f"{value:.3g}")


def check(model: object, steps: Any, **positive: Any) -> None:
    if not isinstance(model, nn.Module):
        raise RecipeError(
            f"it needs the model itself, to see its layers; got {type(model).__name__}"
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise RecipeError("the model has lazy layers without shapes. Run one batch first")
    if next(model.parameters(), None) is None:
        raise RecipeError("the model has no parameters")
    is_count = _is_number(steps) and isinstance(steps, numbers.Integral) and int(steps) > 0
    if not (is_count or steps is None):
        raise RecipeError(f"steps must be a whole number of updates above 0; got {steps!r}")
    for name, value in positive.items():
        if value is not None and not (_is_number(value) and 0 < value < math.inf):
            raise RecipeError(f"{name} must be a number above 0; got {value!r}")


def _updates(name: str, value: Any, steps: int) -> int | None:
    if value is None:
        return None
    if _is_number(value) and isinstance(value, numbers.Integral) and int(value) >= 0:
        return int(value)
    if _is_number(value) and 0 <= value <= 1:
        return round(float(value) * steps)
    raise RecipeError(
        f"{name} is a whole number of updates, or a share of the run such as 0.1; got {value!r}"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
