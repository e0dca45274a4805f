"""One run of a contender on a task, and the file that remembers it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import gradweld as gw
from benchmarks.finetune.tasks import Rows, Task

FOLDER = Path(__file__).parent / "tried"
# LoRA+ gives B this many times the rate of A.
_PLUS = 8


class Run(NamedTuple):
    # "adamw", "lora+", "preset", or "untrained" with 0 steps.
    contender: str
    # The rival's rate, or the preset's `lr_scale`.
    rate: float
    steps: int
    seed: int = 0


class Result(NamedTuple):
    loss: float
    earlier_loss: float | None


def result(task: Task, run: Run, folder: Path = FOLDER) -> Result:
    """A run is made only once. The preset's are made again if its recipe has changed."""
    model, key = task.model(run.seed), run._asdict()
    if run.contender == "preset":
        key["recipe"] = hashlib.sha256(repr(_recipe(model, run)).encode()).hexdigest()[:8]
    path = folder / f"{task.name}.jsonl"
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if key.items() <= line.items():
            return Result(*(line[field] for field in Result._fields))
    found = _train(task, model, run)
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(key | found._asdict()), file=file)
    return found


def _recipe(model: nn.Module, run: Run) -> list:
    return gw.presets.finetune(model, steps=run.steps, lr_scale=run.rate)


def _stepper(model: nn.Module, run: Run) -> Callable[[], object]:
    if run.contender == "preset":
        return gw.Optimizer(model, _recipe(model, run)).step
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    is_fast = {name: run.contender == "lora+" and "lora_B" in name for name in trained}
    groups = [
        {"params": [p for name, p in trained.items() if is_fast[name] == fast], "lr": rate}
        for fast, rate in ((False, run.rate), (True, _PLUS * run.rate))
    ]
    opt = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    warmup = run.steps // 10
    shape = gw.schedules.warmup_linear(1, warmup, run.steps, start=1 / (warmup + 1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, shape)
    return lambda: (nn.utils.clip_grad_norm_(trained.values(), 1.0), opt.step(), scheduler.step())


def _train(task: Task, model: nn.Module, run: Run) -> Result:
    data, generator = task.data(), torch.Generator().manual_seed(run.seed)
    order = torch.randperm(len(data.train["labels"]), generator=generator)
    # Without dropout, which in so few steps only adds noise.
    model.eval()
    step = _stepper(model, run) if run.steps else None
    for number in range(run.steps):
        rows = order[(number * task.batch + torch.arange(task.batch)) % len(order)]
        model(**{key: value[rows] for key, value in data.train.items()}).loss.backward()
        step()
        model.zero_grad()
    return Result(_loss(model, data.held_out), data.earlier and _loss(model, data.earlier))


@torch.no_grad()
def _loss(model: nn.Module, rows: Rows) -> float:
    parts = zip(*(value.split(16) for value in rows.values()), strict=True)
    losses = [model(**dict(zip(rows, part, strict=True))).loss for part in parts]
    return round(float(torch.stack(losses).mean().nan_to_num(99)), 4)
