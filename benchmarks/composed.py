"""Updates around a rule against pytorch_optimizer's, and PoLoRA against a step for each pair."""

from __future__ import annotations

from unittest import mock

import pytorch_optimizer

import gradweld as gw
from benchmarks import workloads
from benchmarks.harness import race, report_speedup

EVERY, PAIRS, RANK, WIDTH = 5, 200, 16, 768


def run(device: str) -> None:
    _cautious_lookahead(device)
    _polora(device)


def _cautious_lookahead(device: str) -> None:
    recipe = [gw.adamw(1e-4), gw.cautious(), gw.lookahead(EVERY)]
    ours = gw.Optimizer(workloads.parameters(workloads.GPT2, device), recipe)
    params = list(workloads.parameters(workloads.GPT2, device).values())
    # Its AdamW has no cautious form, but its AdamP is AdamW once the projection is taken out.
    adamw = pytorch_optimizer.AdamP(params, 1e-4, weight_decay=0.01, cautious=True, foreach=False)
    theirs = pytorch_optimizer.Lookahead(adamw, k=EVERY)
    # A round is one whole period, since the restart costs more than the other steps.
    rounds = {
        "gradweld": lambda: [ours.step() for _ in range(EVERY)],
        "pytorch_optimizer": lambda: [theirs.step() for _ in range(EVERY)],
    }
    with mock.patch("pytorch_optimizer.optimizer.adamp.projection", lambda p, g, u, *_: (u, 1.0)):
        result = race(rounds, 3, device)
    report_speedup("AdamW + cautious + lookahead, 5 steps", result, "pytorch_optimizer", 2)


def _polora(device: str) -> None:
    pairs = [{f"{i}.lora_A": (RANK, WIDTH), f"{i}.lora_B": (WIDTH, RANK)} for i in range(PAIRS)]
    shapes = {name: shape for pair in pairs for name, shape in pair.items()}
    batched = gw.Optimizer(workloads.parameters(shapes, device), [gw.polora()])
    alone = [gw.Optimizer(workloads.parameters(pair, device), [gw.polora()]) for pair in pairs]
    rounds = {"gradweld": batched.step, "pair by pair": lambda: [opt.step() for opt in alone]}
    report_speedup(f"polora, {PAIRS} pairs of rank {RANK}", race(rounds, 7, device), "pair by pair")
