"""Tunes AdamW's rate on each task, and runs the fine-tuning preset against it.

Runs that are in the folder already are not made again.
"""

import argparse
import math
from pathlib import Path

import transformers

from benchmarks.finetune import training
from benchmarks.finetune.tasks import TASKS, Task
from benchmarks.finetune.training import Run
from benchmarks.race.crossing import Finish, crossing, next_length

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


def race(task: Task, rival: Run, folder: Path) -> str:
    start, theirs, ours = (
        training.result(task, run, folder)
        for run in (Run("untrained", 0, 0), rival, Run("preset", 1.0, task.steps))
    )
    line = f"{task.name:<14}from {start.loss:.3f}: {rival.contender} at {rival.rate:g} ends at "
    line += f"{theirs.loss:.3f}, the preset at {ours.loss:.3f}"
    line += f" ({(start.loss - ours.loss) / (start.loss - theirs.loss):.0%} of the gain)"
    if start.earlier_loss:
        line += f"; earlier text from {start.earlier_loss:.3f} to {theirs.earlier_loss:.3f}"
        line += f" and {ours.earlier_loss:.3f}"
    if not task.rank:
        return line
    # These runs are not timed.
    finishes = [Finish(task.steps, math.nan, ours.loss)]
    while steps := next_length(finishes, theirs.loss, 2 * task.steps):
        found = training.result(task, Run("preset", 1.0, steps), folder)
        finishes.append(Finish(steps, math.nan, found.loss))
    if (met := crossing(finishes, theirs.loss)) is None:
        return f"{line}; it does not reach that loss in twice the steps"
    return f"{line}; it needs {task.steps / met.steps:.2f}x fewer steps"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--rival", choices=["adamw", "lora+"], default="adamw")
    parser.add_argument("--tried", type=Path, default=training.FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    for unknown in set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for task in (TASKS[name] for name in options.tasks or TASKS):
        print(race(task, tuned(task, options.rival, options.tried), options.tried), flush=True)


if __name__ == "__main__":
    main()
