"""The race itself: the steps and the time that the preset takes to each tuned rival's loss."""

import statistics
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import torch

import gradweld as gw
from benchmarks.harness import report
from benchmarks.race import clock, ledger, records, tuning
from benchmarks.race.contenders import RIVALS, Contender, preset
from benchmarks.race.crossing import median, spread, steps_to
from benchmarks.race.tasks import LANGUAGE, Task
from benchmarks.race.training import Run

# Not the seed of the tuning, so that no setting is chosen for its luck here.
SEEDS = 1, 2, 3
# The geometric means over the language tasks, by rival: in steps, and by the clock.
TARGETS = {"muon": (1.2, 1.1), "adamw": (None, 1.35)}


class Heat:
    """The contenders on one task."""

    def __init__(self, task: Task, device: str, folder: Path) -> None:
        self.task, self.record = task, records.load(task, folder)
        if not all(map(self.record.tried, RIVALS)):
            command = f"python -m benchmarks.race tune {task.name} --device {device}"
            raise SystemExit(f"{task.name} has no tuned rivals in {folder}. Run `{command}`")
        self.settings = {rival: self.record.best(rival).setting for rival in RIVALS}
        self.contenders: dict[str, Contender] = {"gradweld": preset}
        self.contenders |= {name: partial(RIVALS[name], self.settings[name]) for name in RIVALS}
        self.data = cache(lambda: task.data().to(device))
        with torch.device("meta"):
            self.model = task.model(task.width, task.depth)

    def loss(self, name: str, seed: int, steps: int) -> float:
        def make() -> Mapping[str, float]:
            run = Run(self.task, self.data(), self.contenders[name], steps, seed)
            return {"loss": round(run.advance().final_loss(), 4)}

        settings = self.settings.get(name) or gw.presets.pretrain(self.model, steps=steps)
        key = {"contender": name, "seed": seed, "steps": steps, "recipe": ledger.digest(settings)}
        return float(ledger.recorded(self.record.path.with_suffix(".jsonl"), key, make)["loss"])

    def steps_to_loss_of(self, rival: str, seed: int) -> float:
        target = self.loss(rival, seed, self.task.length(rival))
        first = round(self.task.muon_steps / 1.3)
        return steps_to(target, partial(self.loss, "gradweld", seed), first, 2 * self.task.steps)

    def costs(self) -> dict[str, clock.Cost]:
        def start(name: str) -> tuple[clock.Train, float]:
            length = max(self.task.length(name), clock.ROUNDS * turn)
            run = Run(self.task, self.data(), self.contenders[name], length, SEEDS[0])
            return run.seconds_of, run.seconds

        turn = 10 if self.task.steps < 200 else 30
        return clock.costs({name: partial(start, name) for name in self.contenders}, turn)


def race(
    tasks: Sequence[Task],
    device: str,
    folder: Path,
    seeds: Sequence[int] = SEEDS,
    is_timed: bool = True,
) -> dict[tuple[str, str, str], float]:
    """The median speed-ups, by task, rival, and "steps" or "time"."""
    found = {}
    for task in tasks:
        heat = Heat(task, device, folder)
        parameters = sum(p.numel() for p in heat.model.parameters())
        print(f"{task.name}: {parameters:,} parameters, {task.size}", flush=True)
        needed = {rival: [heat.steps_to_loss_of(rival, seed) for seed in seeds] for rival in RIVALS}
        costs = heat.costs() if is_timed else {}
        for name, cost in costs.items():
            print(f"{task.name} {name}: {cost.step * 1e3:.1f} ms a step")
        for rival, ours in needed.items():
            print(tuning.summary(task, heat.record, rival))
            theirs = task.length(rival)
            ratios = {"steps": [theirs / steps for steps in ours]}
            if costs:
                ratios["time"] = [costs[rival].of(theirs) / costs["gradweld"].of(n) for n in ours]
            for unit, each in ratios.items():
                found[task.name, rival, unit] = median(each)
                report(f"{task.name}: {unit}, {rival} / gradweld", median(each), "x", spread(each))
    for rival, targets in TARGETS.items():
        for unit, target in zip(("steps", "time"), targets, strict=True):
            each = [found.get((name, rival, unit)) for name in LANGUAGE]
            if all(each):
                mean = statistics.geometric_mean(filter(None, each))
                report(f"language tasks: {unit}, {rival} / gradweld", mean, "x", at_least=target)
    return found
