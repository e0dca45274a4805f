"""AdamW in 16 and 8 bits on GPT-2's shapes, with the guard off: speed, and memory as measured."""

from __future__ import annotations

from typing import Any

import optimi
import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.footprint import isolated, reset_peak, resident
from benchmarks.harness import race, report, report_speedup
from benchmarks.workloads import GPT2, SMALL

BF16, INT8 = torch.bfloat16, torch.int8


def adamw(parameters: Any, **options: Any) -> gw.Optimizer:
    return gw.Optimizer(parameters, [gw.adamw(1e-4)], nonfinite="ignore", **options)


def run(device: str) -> None:
    def params(dtype: torch.dtype = BF16) -> list[torch.nn.Parameter]:
        return list(workloads.parameters(GPT2, device, dtype).values())

    def compare(work: str, ours: Any, peer: str, theirs: Any, rounds: int, target: float) -> None:
        result = race({"gradweld": ours.step, peer: theirs.step}, rounds, device)
        report_speedup(work, result, peer, target if device == "cpu" else None)

    work, ours = "bf16 weights and state", adamw(params(), state_dtype=BF16)
    compare(work, ours, "torch fused bf16", torch.optim.AdamW(params(), 1e-4, fused=True), 21, 1.1)
    compare(work, ours, "optimi Kahan", optimi.AdamW(params(), 1e-4, kahan_sum=True), 7, 3.5)

    work, ours = "bf16 weights, int8 state", adamw(params(), state_dtype=INT8)
    fused = torch.optim.AdamW(params(torch.float32), 1e-4, fused=True)
    compare(work, ours, "torch fused fp32", fused, 21, 0.7)
    del fused
    if device == "cpu":
        _memory()
    # Imported late, as it is noisy. Its first step compiles for minutes, outside the timing.
    from torchao.optim import AdamW8bit

    compare(work, ours, "torchao 8-bit", AdamW8bit(params(), 1e-4), 3, 20)


def _memory() -> None:
    cases: list[tuple[str, torch.dtype, dict[str, Any], float]] = [
        ("fp32", torch.float32, {}, 16),
        ("bf16 weights and state", BF16, {"state_dtype": BF16}, 8),
        ("bf16 weights, int8 state", BF16, {"state_dtype": INT8}, 6.2),
        (
            "the same in backward, less the largest gradient",
            BF16,
            {"state_dtype": INT8, "update_in_backward": True},
            4.2,
        ),
    ]
    for work, dtype, options, target in cases:
        held, peak = isolated(_bytes, dtype, options)
        detail = f"{held:.3f} a parameter; the process peaked at {peak:.3f}"
        # The targets are stated to one decimal.
        report(f"{work}: tensors", round(held, 1), "B", detail, at_most=target)


def _bytes(dtype: torch.dtype, options: dict[str, Any]) -> tuple[float, float]:
    """For each parameter: the storage that is held at `step()`, and the peak resident memory."""

    def train(shapes: workloads.Shapes) -> int:
        parameters = [torch.nn.Parameter(torch.full(s, 0.02, dtype=dtype)) for s in shapes.values()]
        optimizer = adamw(parameters, **options)
        for _ in range(2):
            optimizer.zero_grad()
            # A loss with no activations, whose gradients come one at a time.
            sum(parameter.sum() for parameter in parameters).backward()
            optimizer.step()
        held = [t for p in parameters for t in (p, p.grad, *optimizer.state[p].values())]
        return sum(tensor.untyped_storage().nbytes() for tensor in held if tensor is not None)

    # The libraries' own memory is not the model's.
    train(SMALL | {"vector": (8192,), "whole blocks": (64, 64)})
    reset_peak()
    before = resident()
    held = train(GPT2)
    largest = workloads.count({"wte": GPT2["wte"]}) * dtype.itemsize
    kept = resident(peak=True) - before - largest * options.get("update_in_backward", False)
    return held / workloads.count(GPT2), kept / workloads.count(GPT2)
