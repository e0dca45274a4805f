"""The steps that it takes to reach a loss, from complete runs that end on either side of it."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

# Between the lengths of neighbouring runs.
SPACING = 1.3

# The final loss by the length of the run, each with a schedule that was made for it.
Losses = Mapping[int, float]


def steps_to(target: float, loss_after: Callable[[int], float], first: int, limit: int) -> float:
    """Makes runs until two enclose the target. NaN if that needs more than `limit` steps."""
    losses = {first: loss_after(first)}
    while (met := crossing(losses, target)) is None:
        longest, shortest = max(losses), min(losses)
        is_short = losses[longest] > target
        steps = math.ceil(longest * SPACING) if is_short else math.floor(shortest / SPACING)
        if not 1 <= steps <= limit:
            return math.nan
        losses[steps] = loss_after(steps)
    return met


def crossing(losses: Losses, target: float) -> float | None:
    """Interpolates the loss against the logarithm of the steps, and never extrapolates.

    If noise makes the loss cross the target twice, the later crossing counts.
    """
    for short, long in reversed(list(pairwise(sorted(losses)))):
        if losses[long] > target:
            break
        if losses[short] > target:
            share = (target - losses[long]) / (losses[short] - losses[long])
            return float(long * (short / long) ** share)
    return None


def median(ratios: Sequence[float]) -> float:
    """Of speed-ups. A run that never arrived counts as the slowest."""
    return statistics.median(0 if math.isnan(ratio) else ratio for ratio in ratios)


def spread(ratios: Sequence[float]) -> str:
    return "seeds: " + ", ".join(f"{ratio:.2f}" for ratio in ratios)
