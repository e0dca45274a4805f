"""The matrix rules on the twelve matrices of two transformer blocks of width 384."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import pytorch_optimizer
import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.harness import Step, race, report_speedup
from benchmarks.peers import MuonInFp32
from gradweld.compiler.products import has_native_bf16

WIDTH = 384
# Q, K, V and the output, and the two of the MLP.
_BLOCK = [(WIDTH, WIDTH)] * 4 + [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
SHAPES = {f"matrix.{number}": shape for number, shape in enumerate(2 * _BLOCK)}
# The steps from one decomposition to the next, for gradweld and its peers alike.
PERIOD = 10


def run(device: str) -> None:
    target = (1.2 if has_native_bf16() else 4) if device == "cpu" else None
    contenders = {"gradweld": _ours(gw.muon(), device), "torch": _theirs(torch.optim.Muon, device)}
    # Without AVX-512, torch emulates bf16 so slowly that one of its steps takes many seconds.
    is_slow = target == 4 and torch.backends.cpu.get_cpu_capability() != "AVX512"
    report_speedup("muon", race(contenders, 1 if is_slow else 40, device), "torch", target)
    if target == 4:
        contenders = {"gradweld": contenders["gradweld"], "fp32": _theirs(MuonInFp32, device)}
        report_speedup("muon, torch's in fp32", race(contenders, 20, device), "fp32")

    peers: dict[str, Any] = {
        "soap": (
            gw.soap(every=PERIOD),
            lambda params: pytorch_optimizer.SOAP(params, precondition_frequency=PERIOD),
        ),
        "shampoo": (
            gw.shampoo(every=PERIOD),
            lambda params: pytorch_optimizer.ScalableShampoo(
                params,
                block_size=1024,
                start_preconditioning_step=5,
                preconditioning_compute_steps=PERIOD,
                shape_interpretation=False,
                use_svd=True,
            ),
        ),
    }
    for name, (rule, build) in peers.items():
        steps = {"gradweld": _ours(rule, device), "pytorch_optimizer": _theirs(build, device)}
        result = race({key: _period(step) for key, step in steps.items()}, 3, device)
        report_speedup(f"{name}, {PERIOD} steps", result, "pytorch_optimizer")


def _ours(rule: Any, device: str) -> Step:
    parameters = workloads.parameters(SHAPES, device)
    return _on_new_gradients(gw.Optimizer(parameters, [rule]))


def _theirs(build: Callable[[Any], torch.optim.Optimizer], device: str) -> Step:
    return _on_new_gradients(build(list(workloads.parameters(SHAPES, device).values())))


def _on_new_gradients(optimizer: torch.optim.Optimizer) -> Step:
    """With one gradient, the factors would have low rank and decompose unusually fast."""
    params = optimizer.param_groups[0]["params"]
    gradients = itertools.cycle([[torch.randn_like(p) for p in params] for _ in range(5)])

    def step() -> None:
        for p, gradient in zip(params, next(gradients), strict=True):
            p.grad = gradient
        optimizer.step()

    return step


def _period(step: Step) -> Step:
    return lambda: [step() for _ in range(PERIOD)]
