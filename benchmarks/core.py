"""Clip + AdamW + EMA against torch's best: `clip_grad_norm_`, fused AdamW and `_foreach_lerp_`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.harness import Step, race, report, report_overhead, report_speedup
from benchmarks.mover import mover
from benchmarks.workloads import GPT2, MANY, SMALL


def recipe() -> list[Any]:
    return [gw.clip_norm(1.0), gw.adamw(lr=1e-4), gw.ema(0.999)]


def torch_stack(parameters: Iterable[torch.Tensor], foreach: bool = False, **flags: Any) -> Step:
    params = list(parameters)
    adamw = torch.optim.AdamW(params, lr=1e-4, foreach=foreach, fused=not foreach, **flags)
    weights = [p.detach() for p in params]
    averages = [w.clone() for w in weights]

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        adamw.step()
        torch._foreach_lerp_(averages, weights, 0.001)

    return step


def _full(shapes: workloads.Shapes, device: str) -> dict[str, Step]:
    return {
        "gradweld": gw.Optimizer(workloads.parameters(shapes, device), recipe()).step,
        "torch": torch_stack(workloads.parameters(shapes, device).values()),
    }


def run(device: str) -> None:
    _gpt2(device)
    _adamw_alone(device)
    on_cpu = device == "cpu"
    for work, shapes, target in (("1M in 52 tensors", SMALL, 3), ("2,000 of 32x32", MANY, 10)):
        result = race(_full(shapes, device), 200, device)
        report_speedup(f"{work}, full recipe", result, "torch", target if on_cpu else None)
    _monitor(device)
    _training_step(device)


def _gpt2(device: str) -> None:
    work, elements, contenders = (
        "GPT-2, clip + AdamW + EMA",
        workloads.count(GPT2),
        _full(GPT2, device),
    )
    if device == "cpu":
        result = race(contenders | {"bytes": mover(elements, [(1, 0), (5, 4)])}, 30)
        report_speedup(work, result, "torch", 1.35)
        report_overhead(work, result, 1.1)
    else:
        report_speedup(work, race(contenders, 30, device), "torch")


def _adamw_alone(device: str) -> None:
    ours = gw.Optimizer(workloads.parameters(GPT2, device), [gw.adamw(1e-4)], nonfinite="ignore")
    theirs = torch.optim.AdamW(workloads.parameters(GPT2, device).values(), 1e-4, fused=True)
    result = race({"gradweld": ours.step, "torch": theirs.step}, 30, device)
    report_speedup("GPT-2, AdamW alone, guard off", result, "torch", 1)


def _monitor(device: str) -> None:
    plain, watched = (
        gw.Optimizer(workloads.parameters(GPT2, device), [extra, recipe()]).step
        for extra in ([], gw.monitor())
    )
    result = race({"with": watched, "without": plain}, 30, device)
    work, detail = (
        "GPT-2, full recipe: time with monitor / without",
        result.times("with", "without"),
    )
    report(work, result.ratio("with", "without"), "x", detail, at_most=1.1)


def _training_step(device: str) -> None:
    """Forward and backward take most of a step, and gradweld does not speed them up."""
    width, tokens = 768, torch.randint(50257, (2, 257), device=device)

    def trainer(update: Any) -> Step:
        layer = torch.nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True)
        embed = torch.nn.Embedding(50257, width)
        torch.nn.init.normal_(embed.weight, std=0.02)
        model = torch.nn.Sequential(embed, torch.nn.TransformerEncoder(layer, 12)).to(device)
        apply = update(model)

        def step() -> None:
            logits = model(tokens[:, :-1]) @ embed.weight.T
            torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), tokens[:, 1:].flatten()
            ).backward()
            apply()
            model.zero_grad()

        return step

    contenders = {
        "gradweld": trainer(lambda model: gw.Optimizer(model, recipe()).step),
        "torch": trainer(lambda model: torch_stack(model.parameters())),
    }
    result = race(contenders, 30, device)
    low, high = result.interval("torch", "gradweld")
    work = "Whole training step, 124M, 512 tokens: speed / torch"
    detail = f"{result.times('gradweld', 'torch')}, 95% interval {low:.3f} to {high:.3f}"
    report(work, result.ratio("torch", "gradweld"), "x", detail)
