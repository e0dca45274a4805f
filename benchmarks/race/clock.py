"""What a run costs by the clock. The contenders take turns, so the load falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

ROUNDS = 5


class Cost(NamedTuple):
    """In seconds."""

    building: float
    step: float

    def of(self, steps: int) -> float:
        return self.building + steps * self.step


# Takes a number of steps, makes them, and gives their seconds.
Train = Callable[[int], float]
# Gives a new run, and the seconds that its optimizer took to build.
Start = Callable[[], tuple[Train, float]]


def costs(starts: Mapping[str, Start], turn: int) -> dict[str, Cost]:
    """The median of the rounds. A turn must cover whole periods of any periodic work."""
    # Compiling kernels and importing modules is done once in a process, and is not timed.
    for start in starts.values():
        start()[0](2)
    runs = {name: start() for name, start in starts.items()}
    rounds = [{name: train(turn) for name, (train, _) in runs.items()} for _ in range(ROUNDS)]
    return {
        name: Cost(building, statistics.median(each[name] for each in rounds) / turn)
        for name, (_, building) in runs.items()
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
