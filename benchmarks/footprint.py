"""The time to the first step, and the memory of a step. Each is measured in a new process."""

from __future__ import annotations

import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.core import recipe
from benchmarks.harness import report
from benchmarks.workloads import GPT2, MANY, SMALL


def run(device: str) -> None:
    for name, shapes in (("1M", SMALL), ("2,000 tensors", MANY), ("GPT-2", GPT2)):
        cold, warm = isolated(_first_step, shapes, device)
        detail = f"construction and first step: {cold:.2f} s cold, {warm:.2f} s compiled"
        limit = 0.5 if device == "cpu" else None
        report(f"{name}: tracing and compiling, cold", cold - warm, "s", detail, at_most=limit)
    if device == "cpu":
        report(
            "GPT-2: memory of a step, beyond the state", isolated(_step_memory), "MB", at_most=16
        )


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def resident(peak: bool = False) -> int:
    """This process's memory in bytes, from Linux."""
    key = "VmHWM" if peak else "VmRSS"
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _first_step(shapes: workloads.Shapes, device: str) -> tuple[float, float]:
    parameters, seconds = workloads.parameters(shapes, device), []
    # The cold run must not also pay for memory that the machine has never handed out.
    torch.ones(3 * workloads.count(shapes), device=device)
    for _ in range(2):
        start = time.perf_counter()
        optimizer = gw.Optimizer(parameters, recipe())
        optimizer.step()
        assert optimizer.report.updated
        seconds.append(time.perf_counter() - start)
        del optimizer
    return seconds[0], seconds[1]


def _step_memory() -> float:
    optimizer = gw.Optimizer(workloads.parameters(GPT2), recipe())
    optimizer.step()
    reset_peak()
    before = resident()
    for _ in range(3):
        optimizer.step()
    return (resident(peak=True) - before) / 1e6
