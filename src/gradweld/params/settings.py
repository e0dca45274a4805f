"""The keywords of an optimizer, checked."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from gradweld.compiler.lower.backends import BACKENDS
from gradweld.errors import RecipeError


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that shrinks on overflow and grows after a run of clean steps.

    The arguments and their defaults are those of `torch.amp.GradScaler`.
    """

    init_scale: float = 2.0**16
    """The first step's scale."""
    growth_factor: float = 2.0
    """Multiplies the scale after `growth_interval` clean steps."""
    backoff_factor: float = 0.5
    """Multiplies the scale after a step that overflowed."""
    growth_interval: int = 2000
    """How many steps in a row must be clean before the scale grows."""

    def __post_init__(self) -> None:
        _require(_between(self.init_scale, 0), "init_scale", self.init_scale, "above 0")
        _require(_between(self.growth_factor, 1), "growth_factor", self.growth_factor, "above 1")
        shrinks = _between(self.backoff_factor, 0, 1)
        _require(shrinks, "backoff_factor", self.backoff_factor, "between 0 and 1")
        interval = self.growth_interval
        _require(_whole(interval) and interval > 0, "growth_interval", interval, "a count above 0")


@dataclass(frozen=True)
class Settings:
    average: bool
    loss_scale: float | Literal["dynamic"] | DynamicScale | None
    nonfinite: Literal["skip", "raise", "ignore"]
    max_skips: int
    rounding: Literal["stochastic", "nearest", "exact"]
    state_dtype: torch.dtype | Literal["match"] | None
    update_in_backward: bool | Literal["auto"]
    seed: int | None
    backend: str
    shard_state: bool = False

    def __post_init__(self) -> None:
        _require(isinstance(self.average, bool), "average", self.average, "True or False")
        scale = self.loss_scale
        fits = scale is None or self.dynamic is not None or _between(scale, 0)
        _require(fits, "loss_scale", scale, 'a number above 0, "dynamic" or a gw.DynamicScale')
        _choose("nonfinite", self.nonfinite, ("skip", "raise", "ignore"))
        limit = self.max_skips
        _require(_whole(limit) and limit >= 0, "max_skips", limit, "a whole number, 0 or more")
        _require(self.seed is None or _whole(self.seed), "seed", self.seed, "a whole number")
        _choose("rounding", self.rounding, ("stochastic", "nearest", "exact"))
        if isinstance(self.state_dtype, str):
            named = _STATE_DTYPES.get(self.state_dtype.removeprefix("torch."), self.state_dtype)
            object.__setattr__(self, "state_dtype", named)
        types = None, torch.float32, torch.bfloat16, torch.int8, "match"
        _choose("state_dtype", self.state_dtype, types)
        _choose("update_in_backward", self.update_in_backward, (True, False, "auto"))
        _choose("shard_state", self.shard_state, (True, False))
        _choose("backend", self.backend, BACKENDS)
        if self.dynamic is not None and self.nonfinite != "skip":
            raise RecipeError(
                "a dynamic loss scale finds its level by overflowing and skipping the step, so it "
                f'needs nonfinite="skip"; got {self.nonfinite!r}'
            )

    @property
    def guarded(self) -> bool:
        return self.nonfinite != "ignore"

    @property
    def always_in_backward(self) -> bool:
        return self.update_in_backward not in (False, "auto")

    @cached_property
    def dynamic(self) -> DynamicScale | None:
        if isinstance(self.loss_scale, DynamicScale):
            return self.loss_scale
        return _DEFAULT_SCALE if self.loss_scale == "dynamic" else None

    @property
    def first_scale(self) -> float:
        return float(self.dynamic.init_scale if self.dynamic else self.loss_scale or 1)  # type: ignore[arg-type]


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise RecipeError(f"{name} must be {wanted}; got {value!r}")


def _choose(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    _require(value in choices, name, value, f"one of {', '.join(map(repr, choices))}")


def _between(value: Any, low: float, high: float = torch.finfo(torch.float32).max) -> bool:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return number and not math.isnan(value) and low < value < high


def _whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


_DEFAULT_SCALE = DynamicScale()
# As a config file names them.
_STATE_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    "int8": torch.int8,
}
