"""The race itself: how long each contender takes to reach tuned AdamW's final loss."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import report
from benchmarks.race import records, tuning
from benchmarks.race.contenders import RIVALS, Contender, preset
from benchmarks.race.crossing import SPACING, Finish, crossing, next_length
from benchmarks.race.data import Data
from benchmarks.race.tasks import Task
from benchmarks.race.training import Run

SEEDS = 1, 2, 3
# Runs take this many turns each, so that the machine's drift falls on all alike.
TURNS = 10
TARGETS = {"adamw": 1.5, "muon": 1.0}

Finishes = dict[str, list[Finish]]


def race(tasks: Sequence[Task], device: str, folder: Path, output: Path | None = None) -> None:
    results: dict[str, Any] = {}
    for task in tasks:
        record = records.load(task, folder)
        if not all(map(record.tried, RIVALS)):
            command = f"python -m benchmarks.race tune {task.name} --device {device}"
            raise SystemExit(f"{task.name} has no tuned rivals in {folder}. Run `{command}`")
        contenders: dict[str, Contender] = {"gradweld": preset}
        for rival, build in RIVALS.items():
            contenders[rival] = partial(build, record.best(rival).setting)
            print(tuning.summary(task, record, rival), flush=True)
        data = task.data().to(device)
        # Compiling kernels and importing modules is done once in a process, and is not timed.
        for contender in contenders.values():
            model = Run(task, data, contender, task.steps, 0).advance(3 / task.steps).model
        parameters = sum(p.numel() for p in model.parameters())
        print(f"{task.name}: {parameters:,} parameters, {task.size}", flush=True)

        heats: list[Finishes] = []
        guesses = dict.fromkeys(("muon", "gradweld"), record.lengths["muon"])
        for seed in SEEDS:
            heats.append(finishes := heat(task, data, contenders, guesses, seed))
            levels = level(finishes)
            guesses |= {name: levels[name].steps for name in guesses if levels[name]}
            for name, runs in finishes.items():
                print(f"{task.name} seed {seed} {name}: {_shown(runs, levels[name])}", flush=True)
            results[task.name] = {
                **task.size,
                "parameters": parameters,
                "settings": {rival: record.best(rival)._asdict() for rival in RIVALS},
                "seeds": [{n: [f._asdict() for f in fs] for n, fs in h.items()} for h in heats],
                "speed-ups": {rival: speedups(heats, rival) for rival in RIVALS},
            }
            if output:
                output.write_text(json.dumps(results, indent=1))
        for rival, target in TARGETS.items():
            ratios = speedups(heats, rival)
            each = "seeds: " + ", ".join(f"{ratio:.2f}" for ratio in ratios)
            work = f"{task.name}: time to AdamW's loss, {rival} / gradweld"
            median = math.nan if any(map(math.isnan, ratios)) else statistics.median(ratios)
            report(work, median, "x", each, at_least=target)


def heat(
    task: Task,
    data: Data,
    contenders: Mapping[str, Contender],
    guesses: Mapping[str, int],
    seed: int,
) -> Finishes:
    """AdamW's run, and runs of the others until two of each end on either side of its loss."""
    finishes: Finishes = {name: [] for name in ("adamw", *guesses)}
    planned = [("adamw", task.steps)]
    for name, steps in guesses.items():
        short = max(round(steps / math.sqrt(SPACING)), 1)
        planned += [(name, short), (name, math.ceil(short * SPACING))]
    while planned:
        runs = [(name, Run(task, data, contenders[name], steps, seed)) for name, steps in planned]
        for turn in range(1, TURNS + 1):
            for _, run in runs:
                run.advance(turn / TURNS)
        for name, run in runs:
            finishes[name].append(Finish(run.steps, run.seconds, run.final_loss()))
        target = finishes["adamw"][0].loss
        lengths = {name: next_length(finishes[name], target, 2 * task.steps) for name in guesses}
        planned = [(name, steps) for name, steps in lengths.items() if steps]
    return finishes


def level(finishes: Finishes) -> dict[str, Finish | None]:
    """Where each contender is level with AdamW's final loss, if its runs show that."""
    (adamw,) = finishes["adamw"]
    return {name: crossing(runs, adamw.loss) for name, runs in finishes.items()} | {"adamw": adamw}


def speedups(heats: Sequence[Finishes], rival: str) -> list[float]:
    """The rival's time over gradweld's, for each seed. NaN where either time is unknown."""
    pairs = ((levels[rival], levels["gradweld"]) for levels in map(level, heats))
    return [
        theirs.seconds / ours.seconds if theirs and ours else math.nan for theirs, ours in pairs
    ]


def _shown(runs: Sequence[Finish], reached: Finish | None) -> str:
    text = "; ".join(f"{f.loss:.4f} in {f.steps} steps, {f.seconds:.2f} s" for f in sorted(runs))
    if reached is None:
        return f"{text}; DOES NOT CROSS AdamW's loss"
    if len(runs) == 1:
        return text
    return f"{text}; level at {reached.steps} steps, {reached.seconds:.2f} s"
