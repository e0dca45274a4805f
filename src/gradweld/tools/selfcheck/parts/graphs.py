"""A whole training step in a CUDA graph, beside the same steps outside one."""

from functools import partial
from typing import Any

import torch

import gradweld as gw
from gradweld.tools.selfcheck import machine, model
from gradweld.tools.selfcheck.parts import Checks, Figures, skipped

_STEPS = 8


def checks(device: torch.device) -> Checks:
    if machine.backend(device) != "triton":
        return {"CUDA graphs": skipped("they need a CUDA device and Triton")}
    rate = gw.schedules.warmup_cosine(1e-2, 2, _STEPS)
    return {
        "clip + AdamW + EMA": partial(
            _check, device, [gw.clip_norm(1.0), gw.adamw(rate, eps=1e-5), gw.ema(0.9)], 1e-3
        ),
        "Muon": partial(_check, device, [gw.muon(rate), gw.adamw(rate, eps=1e-5)], 5e-2),
    }


def _check(device: torch.device, recipe: Any, limit: float) -> Figures:
    start = model.weights(model.make(device))
    replayed, plain = (_trained(device, recipe, captures) for captures in (True, False))
    return {"error": model.error(replayed, plain, start), "limit": limit}


def _trained(device: torch.device, recipe: Any, captures: bool) -> torch.Tensor:
    net, tokens = model.make(device), model.batch(0, device)
    opt, graph = gw.Optimizer(net, recipe), torch.cuda.CUDAGraph()

    def step() -> None:
        opt.zero_grad()
        opt.backward(net(tokens), weight=len(tokens))
        opt.step()

    # cuBLAS cannot start up inside a capture, so the first step is a plain one.
    with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    if captures:
        with torch.cuda.graph(graph, stream=stream):
            step()
    for number in range(1, _STEPS):
        tokens.copy_(model.batch(number, device))
        graph.replay() if captures else step()
    if opt.report.updates != _STEPS:
        raise AssertionError(f"it counted {opt.report.updates} updates, and not {_STEPS}")
    return model.weights(net)
