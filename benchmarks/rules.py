"""Each rule on GPT-2's shapes with the guard off: against the memory limit, and against peers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optimi
import pytorch_optimizer
import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.harness import race, report, report_overhead, report_speedup
from benchmarks.mover import mover
from benchmarks.workloads import GPT2

# For each pass of the plan, the fp32 arrays that it reads, and of those, also writes.
RULES: dict[str, tuple[Any, list[tuple[int, int]]]] = {
    "sgd": (gw.sgd(1e-4, momentum=0.9), [(3, 2)]),
    "adam": (gw.adam(1e-4), [(4, 3)]),
    "adamw": (gw.adamw(1e-4), [(4, 3)]),
    "rmsprop": (gw.rmsprop(1e-4), [(3, 2)]),
    "adagrad": (gw.adagrad(1e-4), [(3, 2)]),
    "adadelta": (gw.adadelta(1e-4), [(4, 3)]),
    "adamax": (gw.adamax(1e-4), [(4, 3)]),
    "nadam": (gw.nadam(1e-4), [(4, 3)]),
    "radam": (gw.radam(1e-4), [(4, 3)]),
    "asgd": (gw.asgd(1e-4), [(3, 2)]),
    "rprop": (gw.rprop(1e-4), [(4, 3)]),
    "adafactor": (gw.adafactor(1e-4), [(1, 0), (2, 0), (2, 1)]),
    "lion": (gw.lion(1e-4), [(3, 2)]),
    "lamb": (gw.lamb(1e-4), [(4, 0), (4, 3)]),
    "lars": (gw.lars(1e-4), [(2, 0), (3, 2)]),
    "ademamix": (gw.ademamix(1e-4), [(5, 4)]),
    "prodigy": (gw.prodigy(1.0), [(4, 0), (6, 5)]),
    "schedule_free_adamw": (gw.schedule_free_adamw(1e-4), [(4, 3)]),
}
PEERS: dict[str, tuple[str, Callable[[Any], torch.optim.Optimizer], float]] = {
    "lion": ("optimi", lambda params: optimi.Lion(params, 1e-4), 3),
    "rmsprop": ("torch foreach", lambda params: torch.optim.RMSprop(params, 1e-4, foreach=True), 6),
    "lamb": ("pytorch_optimizer", lambda params: pytorch_optimizer.Lamb(params, 1e-4), 4),
}


@gw.rule(state=["exp_avg"])
def own_lion(g: gw.Value, p: gw.Value, s: Any, *, betas: Any = (0.9, 0.99)) -> gw.Value:
    direction = gw.ops.sign(gw.ops.lerp(g, s.exp_avg, betas[0]))
    s.exp_avg = gw.ops.lerp(g, s.exp_avg, betas[1])
    return direction


def unguarded(shapes: workloads.Shapes, device: str, *recipe: Any) -> gw.Optimizer:
    return gw.Optimizer(workloads.parameters(shapes, device), recipe, nonfinite="ignore")


def run(device: str) -> None:
    for name, (rule, passes) in RULES.items():
        optimizer = unguarded(GPT2, device, rule)
        planned = f"{4 * sum(map(sum, passes))} bytes moved"
        assert planned in optimizer.explain(), f"the plan of {name} is no longer {planned}"
        contenders = {"gradweld": optimizer.step}
        if device == "cpu":
            contenders["bytes"] = mover(workloads.count(GPT2), passes)
            report_overhead(name, race(contenders, 15), 1.15)
        if name in PEERS:
            peer, build, target = PEERS[name]
            theirs = build(list(workloads.parameters(GPT2, device).values()))
            result = race({"gradweld": optimizer.step, peer: theirs.step}, 7, device)
            report_speedup(name, result, peer, target if device == "cpu" else None)
            del theirs
    _fast_weights(device)
    _own_rule(device)


def _fast_weights(device: str) -> None:
    if device == "cpu":
        half = workloads.transformer(768, 6, 25000, 1024)
        shapes = half | {f"fast.{name}": shape for name, shape in half.items()}
        rule = gw.fast_weights(1e-4, pairs={f"fast.{name}": name for name in half}, momentum=0.9)
        slow, fast = (mover(workloads.count(half), [each]) for each in ((3, 2), (3, 2)))
        contenders = {"gradweld": unguarded(shapes, device, rule).step}
        report_overhead(
            "fast_weights", race(contenders | {"bytes": lambda: (slow(), fast())}, 15), 1.15
        )


def _own_rule(device: str) -> None:
    ours, twin = (unguarded(GPT2, device, rule(1e-4)).step for rule in (own_lion, gw.lion))
    result = race({"own": ours, "built-in": twin}, 21, device)
    detail = result.times("own", "built-in")
    report("A user's Lion: speed / built-in", result.ratio("built-in", "own"), "x", detail)
