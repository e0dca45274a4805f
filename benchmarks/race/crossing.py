"""What it takes to reach a loss, found from complete runs that end on either side of it."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

# Between the lengths of neighbouring runs.
SPACING = 1.3


class Finish(NamedTuple):
    """The end of a run whose schedule was made for its length."""

    steps: int
    seconds: float
    loss: float


def crossing(finishes: Sequence[Finish], target: float) -> Finish | None:
    """Interpolates the loss against the logarithms of steps and time, and never extrapolates.

    If noise makes the loss cross the target twice, the later crossing counts.
    """
    for short, long in reversed(list(pairwise(sorted(finishes)))):
        if long.loss > target:
            break
        if short.loss > target:
            share = (target - long.loss) / (short.loss - long.loss)
            steps = long.steps * (short.steps / long.steps) ** share
            seconds = long.seconds * (short.seconds / long.seconds) ** share
            return Finish(round(steps), seconds, target)
    return None


def next_length(finishes: Sequence[Finish], target: float, limit: int) -> int | None:
    """The run to make next, or None if the target is crossed or needs more than `limit` steps."""
    if crossing(finishes, target):
        return None
    longest, shortest = max(finishes), min(finishes)
    if longest.loss > target:
        steps = math.ceil(longest.steps * SPACING)
    else:
        steps = math.floor(shortest.steps / SPACING)
    return steps if 1 <= steps <= limit else None
