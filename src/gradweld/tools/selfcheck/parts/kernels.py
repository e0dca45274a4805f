"""Each kernel's bandwidth beside that of a plain copy, and the time that a step takes the host."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gradweld as gw
from gradweld.compiler.lower import chunks
from gradweld.runtime.execute import arguments
from gradweld.runtime.program.commands import Sweep
from gradweld.tools.selfcheck import trial
from gradweld.tools.selfcheck.parts import Checks, Figures

_ROUNDS = 9


def checks(device: torch.device) -> Checks:
    full, adamw, bf16 = [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.999)], [gw.adamw()], torch.bfloat16
    return {
        "clip + AdamW + EMA": partial(_check, device, full, torch.float32),
        "AdamW in bf16": partial(_check, device, adamw, bf16, state_dtype=bf16),
        "AdamW with int8 state": partial(_check, device, adamw, bf16, state_dtype=torch.int8),
        "Muon": partial(_check, device, [gw.muon()], torch.float32),
    }


def _check(device: torch.device, recipe: Any, dtype: torch.dtype, **options: Any) -> Figures:
    # GPT-2's blocks, which no cache holds. A CPU gets narrower ones, to be done in time.
    width = 192 if device.type == "cpu" else 768
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 12
    weights = [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    opt, elements = gw.Optimizer(weights, recipe, **options), sum(map(torch.numel, weights))
    source, target = torch.zeros(2, elements, device=device)
    copy = partial(trial.seconds, partial(target.copy_, source), device)
    figures = {
        "step ms": 1e3 * _median(partial(trial.seconds, opt.step, device)),
        "host ms": 1e3 * _median(partial(_on_host, opt.step, device)),
        "copy GB/s": 8e-9 * elements / _median(copy),
    }
    (executor,) = opt._engine.executors.kept.values()
    # After a call a kernel reads temporaries, which are gone.
    commands = executor.program.commands if not executor.program.temporaries else ()
    sweeps = (c for c in commands if isinstance(c, Sweep) and c.table is not None)
    for number, sweep in enumerate(sweeps, 1):
        assert sweep.table is not None
        count = int(sweep.table[:, chunks.LINES] @ sweep.table[:, chunks.LENGTH])
        run = partial(trial.seconds, arguments.launch_of(sweep, executor.buffers), device)
        figures[f"kernel {number} GB/s"] = 1e-9 * sum(sweep.kernel.traffic) * count / _median(run)
    return figures


def _median(measure: Callable[[], float]) -> float:
    return statistics.median([measure() for _ in range(1 + _ROUNDS)][1:])


def _on_host(step: Callable[[], object], device: torch.device) -> float:
    trial.wait_for(device)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
