"""The time to the first step, and the memory of a step. Each is measured in a new process."""

from __future__ import annotations

import multiprocessing
import re
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.core import recipe
from benchmarks.harness import report
from benchmarks.workloads import GPT2, MANY, SMALL
from gradweld.compiler.lower import backends
from gradweld.compiler.plan.passes import Planner
from gradweld.params.traces import Traces


def run(device: str) -> None:
    for name, shapes in (("1M", SMALL), ("2,000 tensors", MANY), ("GPT-2", GPT2)):
        compiling, whole = isolated(_first_step, shapes, device)
        detail = f"of {whole:.2f} s for construction and the first step"
        limit = 0.5 if device == "cpu" else None
        report(f"{name}: tracing and compiling, cold", compiling, "s", detail, at_most=limit)
    if device == "cpu":
        report(
            "GPT-2: memory of a step, beyond the state", isolated(_step_memory), "MB", at_most=16
        )
        work = "GPT-2: building and loading, memory / the state's"
        report(work, isolated(_load_memory), "x", at_most=1.05)
        few, many = (_checkpoint_seconds(count) for count in (2_000, 20_000))
        detail = f"{few:.2f} / {many:.2f} s"
        report("Saving and loading, 20,000 / 2,000 tensors", many / few, "x", detail, at_most=13)


def _checkpoint_seconds(count: int) -> float:
    """The least of three rounds, with int8 state and state of a shape of its own."""
    weights = {f"layers.{i}.weight": torch.zeros(2, 16, requires_grad=True) for i in range(count)}
    opt = gw.Optimizer(weights, [gw.muon(normuon=0.95), gw.ema(0.99)], state_dtype=torch.int8)
    return min(timeit.repeat(lambda: opt.load_state_dict(opt.state_dict()), number=1, repeat=3))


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
    """The seconds in the compiler, its import included, and the seconds in all."""
    parameters, spent = workloads.parameters(shapes, device), []

    def clock(owner: Any, name: str) -> None:
        function = getattr(owner, name)

        def clocked(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        setattr(owner, name, clocked)

    start = time.perf_counter()
    from gradweld.compiler.lower.llvm import driver, jit, layouts

    spent.append(time.perf_counter() - start)
    stages = [(Traces, "__init__"), (Planner, "plan"), (jit, "compile")]
    stages += [(driver, "function"), (layouts, "function")]
    for owner, name in [*stages, (backends, "choose"), (backends, "vet")]:
        clock(owner, name)
    optimizer = gw.Optimizer(parameters, recipe())
    optimizer.step()
    assert optimizer.report.updated
    return sum(spent), time.perf_counter() - start


def _step_memory() -> float:
    optimizer = gw.Optimizer(workloads.parameters(GPT2), recipe())
    optimizer.step()
    reset_peak()
    before = resident()
    for _ in range(3):
        optimizer.step()
    return (resident(peak=True) - before) / 1e6


def _load_memory() -> float:
    parameters = workloads.parameters(GPT2)
    saved = gw.Optimizer(parameters, recipe()).state_dict()
    size = sum(value.nbytes for state in saved["state"].values() for value in state.values())
    reset_peak()
    before = resident()
    gw.Optimizer(parameters, recipe()).load_state_dict(saved)
    return (resident(peak=True) - before) / size
