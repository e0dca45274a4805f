"""Tunes AdamW's rate on each task, and runs the fine-tuning preset against it.

Runs that are in the folder already are not made again.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import transformers

from benchmarks.finetune import training
from benchmarks.finetune.tasks import TASKS, Task
from benchmarks.finetune.training import Run
from benchmarks.harness import report
from benchmarks.race import clock
from benchmarks.race.crossing import SPACING, median, spread, steps_to

_RATES = [float(f"{m}e{e}") for e in range(-6, 0) for m in (1, 2.2, 4.7)]


def tuned(task: Task, rival: str, folder: Path) -> Run:
    """The run whose rate does better than both its neighbours."""
    at = _RATES.index(task.first_rate) - 2 * (rival == "lora+")
    while True:
        runs = {i: Run(rival, _RATES[i], task.steps) for i in (at, at - 1, at + 1)}
        best = min(runs, key=lambda i: training.result(task, runs[i], folder).loss)
        if best == at:
            return runs[at]
        at = best


def race(task: Task, rival: Run, folder: Path, seeds: Sequence[int], is_timed: bool) -> None:
    def loss(seed: int, steps: int) -> float:
        return training.result(task, Run("preset", 1.0, steps, seed), folder).loss

    label = f"{task.name}: {{}}, {rival.contender} / gradweld"
    theirs = [training.result(task, rival._replace(seed=seed), folder) for seed in seeds]
    print(f"{task.name}: {rival.contender} at {rival.rate:g} ends at {theirs}", flush=True)
    if not task.rank:
        starts, ours = (
            [training.result(task, run._replace(seed=seed), folder) for seed in seeds]
            for run in (Run("untrained", 0, 0), Run("preset", 1.0, task.steps))
        )
        print(f"{task.name}: from {starts}, the preset ends at {ours}")
        triples = zip(starts, ours, theirs, strict=True)
        gains = [(a.loss - b.loss) / (a.loss - c.loss) for a, b, c in triples]
        report(f"{task.name}: share of the gain", median(gains), "", spread(gains), at_least=0.9)
        return
    first, limit = math.floor(task.steps / SPACING), 2 * task.steps
    needed = [
        steps_to(target.loss, partial(loss, seed), first, limit)
        for seed, target in zip(seeds, theirs, strict=True)
    ]
    ratios = [task.steps / steps for steps in needed]
    report(label.format("steps"), median(ratios), "x", spread(ratios), at_least=1.25)
    if is_timed:
        runs = {"theirs": rival, "ours": Run("preset", 1.0, first)}
        costs = clock.costs({k: partial(training.start, task, run) for k, run in runs.items()}, 2)
        ratios = [costs["theirs"].of(task.steps) / costs["ours"].of(steps) for steps in needed]
        report(label.format("time"), median(ratios), "x", spread(ratios), at_least=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--rival", choices=["adamw", "lora+"], default="adamw")
    parser.add_argument("--tried", type=Path, default=training.FOLDER, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--untimed", action="store_true", help="only count steps")
    options = parser.parse_args()
    for unknown in set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for task in (TASKS[name] for name in options.tasks or TASKS):
        rival = tuned(task, options.rival, options.tried)
        race(task, rival, options.tried, options.seeds, not options.untimed)


if __name__ == "__main__":
    main()
