"""The update on a CUDA device beside torch's fused stack. It needs nothing but torch and Triton."""

from __future__ import annotations

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.core import recipe, torch_stack
from benchmarks.harness import Step, race, report_speedup
from benchmarks.workloads import GPT2, MANY, SMALL, Shapes

BILLION = workloads.transformer(2048, 18, 50257, 1024)
ROUNDS = 30


def run(device: str) -> None:
    if not device.startswith("cuda"):
        print("This suite needs --device cuda.")
        return
    sizes = {"GPT-2": GPT2}
    # The largest race holds 48 bytes for each parameter.
    if torch.cuda.mem_get_info(device)[0] > 50 * workloads.count(BILLION):
        sizes["1B"] = BILLION
    for name, shapes in sizes.items():
        for measure in _full, _drop_in, _bf16, _muon:
            measure(name, shapes, device)
            torch.cuda.empty_cache()
    for name, shapes, target in ("1M in 52 tensors", SMALL, None), ("2,000 of 32x32", MANY, 5):
        contenders = {
            "gradweld": gw.Optimizer(workloads.parameters(shapes, device), recipe()).step,
            "torch": torch_stack(workloads.parameters(shapes, device).values()),
        }
        work = f"{name}, clip + AdamW + EMA"
        report_speedup(work, race(contenders, ROUNDS, device), "torch", target)
        _in_graphs(work, shapes, device)


def _full(name: str, shapes: Shapes, device: str) -> None:
    # Five copies of a float for each parameter move the plan's 40 bytes.
    source, target = torch.randn(2, workloads.count(shapes), device=device)
    contenders = {
        "gradweld": gw.Optimizer(workloads.parameters(shapes, device), recipe()).step,
        "torch": torch_stack(workloads.parameters(shapes, device).values()),
        "copy": lambda: [target.copy_(source) for _ in range(5)],
    }
    result, work = race(contenders, ROUNDS, device), f"{name}, clip + AdamW + EMA"
    report_speedup(work, result, "torch", 1.3)
    report_speedup(work, result, "copy", 0.9)


def _drop_in(name: str, shapes: Shapes, device: str) -> None:
    """The guard reads the gradients once more, which torch's AdamW does not."""
    ours, theirs = (workloads.parameters(shapes, device).values() for _ in range(2))
    contenders = {
        "gradweld": gw.optim.AdamW(ours, 1e-4).step,
        "torch": torch.optim.AdamW(theirs, 1e-4, fused=True).step,
    }
    report_speedup(f"{name}, drop-in AdamW", race(contenders, ROUNDS, device), "torch", 0.85)


def _bf16(name: str, shapes: Shapes, device: str) -> None:
    """torch's AdamW has no guard, and rounds to the nearest value."""
    ours, theirs = (workloads.parameters(shapes, device, torch.bfloat16) for _ in range(2))
    opt = gw.Optimizer(ours, [gw.adamw(1e-4)], nonfinite="ignore", state_dtype=torch.bfloat16)
    fused = torch.optim.AdamW(theirs.values(), 1e-4, fused=True)
    result = race({"gradweld": opt.step, "torch": fused.step}, ROUNDS, device)
    report_speedup(f"{name}, bf16 AdamW, stochastic rounding", result, "torch", 1)


def _muon(name: str, shapes: Shapes, device: str) -> None:
    hidden = {key: s for key, s in shapes.items() if key.startswith("h.") and len(s) == 2}
    ours, theirs = (workloads.parameters(hidden, device) for _ in range(2))
    contenders = {
        "gradweld": gw.Optimizer(ours, [gw.muon()]).step,
        "torch": torch.optim.Muon(theirs.values()).step,
    }
    report_speedup(f"{name}, Muon", race(contenders, ROUNDS // 3, device), "torch", 1.5)


def _in_graphs(work: str, shapes: Shapes, device: str) -> None:
    steps = {
        "gradweld": gw.Optimizer(workloads.parameters(shapes, device), recipe()).step,
        "torch": torch_stack(workloads.parameters(shapes, device).values(), capturable=True),
    }
    replays = {name: _captured(step) for name, step in steps.items()}
    report_speedup(f"{work}, in a graph", race(replays, ROUNDS, device), "torch")


def _captured(step: Step) -> Step:
    # torch's optimizer makes its state in the first step.
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
