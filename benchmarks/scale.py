"""Ten times the usual size, and state that has decayed: the cost must stay in proportion."""

from __future__ import annotations

import statistics
import time

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.core import recipe
from benchmarks.footprint import isolated, reset_peak, resident
from benchmarks.harness import race, report

BF16, INT8 = torch.bfloat16, torch.int8
COSTS = {"construction": "ms", "first step": "ms", "step": "ms", "memory": "MB"}


def run(device: str) -> None:
    _subnormals(device)
    if device == "cpu":
        many = [{f"t.{i}": (32, 32) for i in range(count)} for count in (2_000, 20_000)]
        _growth("20,000 tensors / 2,000", many, torch.float32, None)
        large = [{f"t.{i}": (2500, 4000) for i in range(count)} for count in (10, 100)]
        _growth("1e9 in bf16 / 1e8", large, BF16, BF16)


def _subnormals(device: str) -> None:
    """Without gradients moments decay for ever, and many CPUs are slow on subnormal numbers."""
    shapes = workloads.transformer(768, 2, 8192, 1024)

    def idle(level: float, dtype: torch.dtype, state_dtype: torch.dtype | None) -> gw.Optimizer:
        parameters = workloads.parameters(shapes, device, dtype)
        optimizer = gw.Optimizer(parameters, recipe(), state_dtype=state_dtype)
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            for key, state in optimizer.state[parameter].items():
                if key.startswith("exp_avg"):
                    state.fill_(127 if state.dtype is INT8 else level)
        return optimizer

    kinds = {"fp32": (torch.float32, None), "bf16": (BF16, BF16), "int8": (BF16, INT8)}
    for name, kind in kinds.items():
        contenders = {"subnormal": idle(5e-39, *kind).step, "normal": idle(1e-3, *kind).step}
        result = race(contenders, 20, device)
        work, detail = f"Subnormal {name} state: time / normal", result.times(*contenders)
        report(work, result.ratio("subnormal", "normal"), "x", detail, at_most=1.2)


def _growth(work: str, sizes: list[workloads.Shapes], *types: torch.dtype | None) -> None:
    small, large = (isolated(_costs, shapes, *types) for shapes in sizes)
    for (cost, unit), a, b in zip(COSTS.items(), large, small, strict=True):
        report(f"{work}: {cost}", a / b, "x", f"{a:.4g} / {b:.4g} {unit}")


def _costs(
    shapes: workloads.Shapes, dtype: torch.dtype, state_dtype: torch.dtype | None
) -> tuple[float, ...]:
    # Compiling is a constant, which would flatter the ratio.
    tiny = workloads.parameters({"t": (32, 32)}, dtype=dtype)
    gw.Optimizer(tiny, recipe(), state_dtype=state_dtype).step()
    parameters = workloads.parameters(shapes, dtype=dtype)
    reset_peak()
    before, start = resident(), time.perf_counter()
    optimizer = gw.Optimizer(parameters, recipe(), state_dtype=state_dtype)
    built = time.perf_counter()
    optimizer.step()
    first = time.perf_counter() - built
    step = statistics.median(race({"step": optimizer.step}, 9).seconds["step"])
    return (built - start) * 1e3, first * 1e3, step * 1e3, (resident(peak=True) - before) / 1e6
