"""Tunes each rival on a task, at the length of its own run."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.race import records
from benchmarks.race.contenders import RIVALS, Setting
from benchmarks.race.search import GRID, descend, edges, nearest
from benchmarks.race.tasks import TASKS, Task
from benchmarks.race.training import Run

# The race has other seeds, so that no setting is chosen for its luck there.
SEED = 0


def tune(task: Task, device: str, folder: Path, rivals: Sequence[str], trials: int) -> None:
    """Stored trials are not run again, so an interrupted search goes on where it stopped."""
    tuner = Tuner(task, device, folder, trials)
    for rival in rivals:
        tuner.tune(rival)


class Tuner:
    def __init__(self, task: Task, device: str, folder: Path, trials: int) -> None:
        self.task, self.trials = task, trials
        self.record = records.load(task, folder)
        self.data = task.data().to(device)

    def tune(self, rival: str) -> None:
        record, start = self.record, _start(rival, self.task)
        record.lengths[rival] = self.task.length(rival)

        def loss(setting: Setting) -> float:
            tried = [trial.setting for trial in record.tried(rival)]
            if len(tried) >= self.trials and setting not in tried:
                return math.inf
            return self.loss(rival, record.lengths[rival], setting)

        # The best value on one axis moves with the others, so all are searched until none moves.
        while (best := descend(loss, start, list(start))) != start:
            start = best
        print(summary(self.task, record, rival), flush=True)

    def loss(self, rival: str, steps: int, setting: Setting) -> float:
        for trial in self.record.trials:
            if (trial.rival, trial.steps, trial.setting) == (rival, steps, setting):
                return trial.loss
        run = Run(self.task, self.data, partial(RIVALS[rival], setting), steps, SEED).advance()
        loss = round(run.final_loss(), 4)
        self.record.trials.append(records.Trial(rival, steps, loss, setting))
        self.record.save()
        result = f"{steps} steps, {run.seconds:.1f} s, loss {loss:.4f}"
        print(f"{self.task.name} {rival}: {result}, {_shown(setting)}", flush=True)
        return loss


def summary(task: Task, record: records.Record, rival: str) -> str:
    best, tried = record.best(rival), [trial.setting for trial in record.tried(rival)]
    text = (
        f"{task.name} {rival}: best of {len(tried)} at {best.steps} steps: {_shown(best.setting)}"
    )
    open_axes = edges(best.setting, tried)
    return f"{text}; NOT TRIED ON BOTH SIDES: {', '.join(open_axes)}" if open_axes else text


def _start(rival: str, task: Task) -> Setting:
    if task.like:
        setting = _moved(rival, TASKS[task.like], task)
    else:
        own = {"lr": 0.5 / task.width, "warmup": 0.2}
        if rival == "muon":
            own = {"lr": 0.033, "momentum": 0.8, "warmup": 0.03}
        common = {"beta1": 0.8, "decay": 0.1, "embedding_lr": 0.047, "head_lr": 0.25 / task.width}
        setting = {**own, **common, "beta2": 0.95, "cooldown": 0.75}
    return {axis: nearest(axis, setting[axis]) for axis in GRID if axis in setting}


def _moved(rival: str, tuned: Task, task: Task) -> Setting:
    """Another task's best setting, with the changes that an expert would make before any trial."""
    best = records.load(tuned).best(rival)
    setting, narrower = dict(best.setting), tuned.width / task.width
    shorter = min(best.steps / task.length(rival), 1)
    # Adam's best rate for a matrix falls as it gets wider, and Muon's does not.
    setting["lr"] *= shorter**0.3 * (narrower if rival == "adamw" else 1)
    setting["head_lr"] *= shorter**0.3 * narrower
    setting["embedding_lr"] *= shorter**0.3
    for axis in "decay", "warmup":
        setting[axis] *= shorter**0.5
    for axis in {"momentum", "beta1", "beta2"} & set(setting):
        setting[axis] = 1 - (1 - setting[axis]) * shorter**0.5
    return setting


def _shown(setting: Setting) -> str:
    return " ".join(f"{axis}={value:g}" for axis, value in setting.items())
