"""One run of a contender on a task, and the file that remembers it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from benchmarks.finetune.tasks import Rows, Task
from benchmarks.race import clock, ledger

FOLDER = Path(__file__).parent / "tried"
# LoRA+ gives B this many times the rate of A.
_PLUS = 8


class Run(NamedTuple):
    # "adamw", "lora+", "drop-in", "preset", or "untrained" with 0 steps. ", low_memory" and
    # ", bf16" may follow.
    contender: str
    # The rival's rate, or the preset's `lr_scale`.
    rate: float
    steps: int
    seed: int = 0


class Result(NamedTuple):
    loss: float
    earlier_loss: float | None


def result(task: Task, run: Run, folder: Path = FOLDER) -> Result:
    key = run._asdict()
    if run.contender.startswith("preset"):
        key["recipe"] = ledger.digest(_recipe(_unseeded(task), run))
    line = ledger.recorded(folder / f"{task.name}.jsonl", key, lambda: _train(task, run)._asdict())
    return Result(*(line[field] for field in Result._fields))


def start(task: Task, run: Run) -> tuple[clock.Train, float]:
    training = Training(task, run)
    return lambda steps: clock.seconds(lambda: training.advance(steps)), training.building


@functools.lru_cache(maxsize=1)
def _unseeded(task: Task) -> nn.Module:
    return task.model(0)


def _recipe(model: nn.Module, run: Run) -> list:
    low_memory = "low_memory" in run.contender
    return gw.presets.finetune(model, steps=run.steps, lr_scale=run.rate, low_memory=low_memory)


def _stepper(model: nn.Module, run: Run) -> Callable[[], object]:
    if run.contender.startswith("preset"):
        return gw.Optimizer(model, _recipe(model, run)).step
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    is_fast = {name: run.contender == "lora+" and "lora_B" in name for name in trained}
    groups = [
        {"params": [p for name, p in trained.items() if is_fast[name] == fast], "lr": rate}
        for fast, rate in ((False, run.rate), (True, _PLUS * run.rate))
    ]
    kind = gw.optim.AdamW if run.contender.startswith("drop-in") else torch.optim.AdamW
    opt = kind(groups, weight_decay=0, fused=True)
    warmup = run.steps // 10
    shape = gw.schedules.warmup_linear(1, warmup, run.steps, start=1 / (warmup + 1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, shape)
    return lambda: (nn.utils.clip_grad_norm_(trained.values(), 1.0), opt.step(), scheduler.step())


class _WideProducts(TorchDispatchMode):
    """bf16 products with sums in fp32, as a GPU makes them. Most CPUs are very slow at bf16."""

    _PRODUCTS = tuple(getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm"))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in self._PRODUCTS:
            return op(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return op(*args, **kwargs or {})


class Training:
    def __init__(self, task: Task, run: Run) -> None:
        # Without dropout, which in so few steps only adds noise.
        self.model, self.rows = task.model(run.seed).eval(), task.data().train
        self.is_narrow = run.contender.endswith("bf16")
        self.model.to(torch.bfloat16 if self.is_narrow else torch.float32)
        generator = torch.Generator().manual_seed(run.seed)
        order = torch.randperm(len(self.rows["labels"]), generator=generator)
        self.batches = (
            order[(n + torch.arange(task.batch)) % len(order)] for n in count(0, task.batch)
        )
        began = time.perf_counter()
        self.step = _stepper(self.model, run) if run.steps else None
        self.building = time.perf_counter() - began

    def advance(self, steps: int) -> Training:
        for rows in islice(self.batches, steps):
            with _WideProducts() if self.is_narrow else nullcontext():
                self.model(**{key: each[rows] for key, each in self.rows.items()}).loss.backward()
            self.step()
            self.model.zero_grad()
        return self


def _train(task: Task, run: Run) -> Result:
    model, data = Training(task, run).advance(run.steps).model.float(), task.data()
    return Result(_loss(model, data.held_out), data.earlier and _loss(model, data.earlier))


@torch.no_grad()
def _loss(model: nn.Module, rows: Rows) -> float:
    parts = zip(*(value.split(16) for value in rows.values()), strict=True)
    losses = [model(**dict(zip(rows, part, strict=True))).loss for part in parts]
    return round(float(torch.stack(losses).mean().nan_to_num(99)), 4)
