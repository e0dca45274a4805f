"""Sparse gradients: 8,192 lookups, with repeats, in a table of 1M x 32."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

import gradweld as gw
from benchmarks.harness import Step, race, report, report_speedup

ROWS, WIDTH, LOOKUPS = 1_000_000, 32, 8192
ROUNDS = 60


def run(device: str) -> None:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    for name in "Adagrad", "SparseAdam":
        ours, theirs = getattr(gw.optim, name), getattr(torch.optim, name)
        contenders = {
            "gradweld": _stepper(ours, ROWS, device),
            "torch": _stepper(theirs, ROWS, device),
            "larger": _stepper(ours, 8 * ROWS, device),
        }
        result = race(contenders, ROUNDS, device)
        report_speedup(name, result, "torch", 1.5)
        growth, detail = result.ratio("larger", "gradweld"), result.times("larger", "gradweld")
        report(f"{name}: time with 8M rows / with 1M", growth, "x", detail)

    recipe = [gw.clip_norm(1.0), gw.rowwise_adagrad()]
    contenders = {
        "gradweld": _stepper(lambda tables: gw.Optimizer(tables, recipe), ROWS, device),
        "torch's Adagrad": _stepper(torch.optim.Adagrad, ROWS, device),
    }
    report_speedup("clip + row-wise Adagrad", race(contenders, ROUNDS, device), "torch's Adagrad")


def _stepper(build: Callable[[Any], torch.optim.Optimizer], rows: int, device: str) -> Step:
    table = torch.nn.Parameter(torch.full((rows, WIDTH), 0.02, device=device))
    optimizer, generator = build([table]), torch.Generator().manual_seed(0)
    for state in optimizer.state[table].values():
        # Untouched memory is mapped on first use, which is no cost of a step in a long run.
        state.add_(0)

    def gradient() -> torch.Tensor:
        # A quarter of the lookups go to a thousand popular rows, as real ones would.
        index = torch.randint(rows, (1, LOOKUPS), generator=generator)
        index[:, ::4] = torch.randint(1000, (LOOKUPS // 4,), generator=generator) * (rows // 1000)
        values = torch.randn(LOOKUPS, WIDTH, generator=generator)
        return torch.sparse_coo_tensor(index, values, table.shape).to(device)

    gradients = itertools.cycle([gradient() for _ in range(32)])

    def step() -> None:
        table.grad = next(gradients)
        optimizer.step()

    return step
