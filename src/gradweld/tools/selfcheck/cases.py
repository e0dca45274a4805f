"""Recipes, each beside the same update in plain torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gradweld as gw
from gradweld.interop import torch_private
from gradweld.tools.selfcheck import machine

Weights = list[torch.Tensor]
# A step, and a function that gives the tensors to compare.
Contender = tuple[Callable[[], Any], Callable[[], Weights]]


class Case(NamedTuple):
    name: str
    ours: Callable[[Weights], gw.Optimizer]
    theirs: Callable[[Weights], Contender]
    # The largest relative error of the weights' change that rounding explains.
    limit: float
    dtype: torch.dtype = torch.float32
    in_graph: bool = False


def _full(weights: Weights) -> gw.Optimizer:
    return gw.Optimizer(weights, [gw.clip_norm(1.0), gw.adamw(lr=0.01), gw.ema(0.9, "weights")])


def _full_in_torch(weights: Weights) -> Contender:
    adamw = torch.optim.AdamW(weights, lr=0.01, fused=True)
    live = [weight.detach() for weight in weights]
    averages = [weight.clone() for weight in live]

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()
        torch_private.foreach("lerp_")(averages, live, 0.1)

    return step, lambda: averages


def _with_master_weights(weights: Weights) -> Contender:
    masters = [weight.detach().float() for weight in weights]
    adamw = torch.optim.AdamW(masters, lr=0.01, fused=True)

    def step() -> None:
        for master, weight in zip(masters, weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        adamw.step()
        torch_private.foreach("copy_")([weight.detach() for weight in weights], masters)

    return step, lambda: weights


def _plain(kind: Callable[..., torch.optim.Optimizer], **values: Any) -> Any:
    return lambda weights: (kind(weights, **values).step, lambda: weights)


CASES = [
    Case("clip + AdamW + EMA", _full, _full_in_torch, 1e-4),
    Case("the same, in a CUDA graph", _full, _full_in_torch, 1e-4, in_graph=True),
    Case(
        "SGD with momentum",
        lambda weights: gw.Optimizer(weights, [gw.sgd(lr=0.01, momentum=0.9)], nonfinite="ignore"),
        _plain(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True),
        1e-4,
    ),
    # A last bit of the fp32 result decides how a few weights round to bf16.
    Case(
        "AdamW on bf16, exact rounding",
        lambda weights: gw.Optimizer(weights, [gw.adamw(lr=0.01)], rounding="exact"),
        _with_master_weights,
        5e-3,
        torch.bfloat16,
    ),
    Case(
        "Adafactor",
        lambda weights: gw.optim.Adafactor(weights, lr=0.1),
        _plain(torch.optim.Adafactor, lr=0.1),
        1e-4,
    ),
    # torch takes Muon's products in bf16.
    Case(
        "Muon",
        lambda weights: gw.optim.Muon(weights, lr=0.1),
        _plain(torch.optim.Muon, lr=0.1),
        5e-2,
    ),
]


def cases_for(device: torch.device) -> list[Case]:
    # Without Triton a capture is refused, by design.
    return [case for case in CASES if machine.backend(device) == "triton" or not case.in_graph]
