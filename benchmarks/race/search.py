"""The search for a rival's best setting: along one axis at a time, while the loss falls."""

import math
from collections.abc import Callable, Iterable, Sequence

from benchmarks.race.contenders import Setting

_RATES = tuple(float(f"{m}e{e}") for e in range(-5, 1) for m in (1, 1.5, 2.2, 3.3, 4.7, 6.8))
_AVERAGES = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)

# The values that each axis may take. The axes that usually matter most come first.
GRID: dict[str, Sequence[float]] = {
    "lr": _RATES,
    "momentum": _AVERAGES,
    "beta1": _AVERAGES,
    "decay": (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
    "warmup": (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85),
    "embedding_lr": _RATES[::2],
    "head_lr": _RATES[::2],
    "beta2": (0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999),
    "cooldown": (0.1, 0.25, 0.5, 0.75, 1.0),
}
# Nothing lies beyond these, so a best value here is not at an edge that a larger grid would move.
# In runs of these lengths, a beta2 of 0.9999 already gives the plain mean of all steps.
_LIMITS = {"momentum": 0, "beta1": 0, "decay": 0, "warmup": 0, "cooldown": 1, "beta2": 0.9999}


def nearest(axis: str, value: float) -> float:
    return min(GRID[axis], key=lambda point: abs(math.log((point + 1e-12) / (value + 1e-12))))


def descend(loss: Callable[[Setting], float], start: Setting, axes: Iterable[str]) -> Setting:
    """`loss` is called again for settings that it has seen, so it should remember them."""
    best = start
    for axis in axes:
        first = GRID[axis].index(best[axis])
        for onward in GRID[axis][first + 1 :], GRID[axis][:first][::-1]:
            for value in onward:
                # Out of a region that diverges, the way is downwards.
                lost = loss(best) == math.inf and value < best[axis]
                if not (loss(candidate := {**best, axis: value}) < loss(best) or lost):
                    break
                best = candidate
            if best[axis] != GRID[axis][first]:
                break
    return best


def edges(best: Setting, tried: Sequence[Setting]) -> list[str]:
    """The axes on which no lower value than the best was tried, or no higher one."""

    def is_inside(axis: str) -> bool:
        values = {setting[axis] for setting in tried}
        if best[axis] == _LIMITS.get(axis):
            return len(values) > 1
        return min(values) < best[axis] < max(values)

    return [axis for axis in best if not is_inside(axis)]
