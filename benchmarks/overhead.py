"""Work in which the arithmetic is the smaller part: tiny tensors, changing gradients, starting."""

from __future__ import annotations

import random
from collections.abc import Callable

import torch

import gradweld as gw
from benchmarks import workloads
from benchmarks.core import recipe, torch_stack
from benchmarks.harness import Step, race, report, report_speedup
from benchmarks.workloads import EXPERTS, MANY, NARROW, TINY


def run(device: str) -> None:
    def target(figure: float) -> float | None:
        return figure if device == "cpu" else None

    _drop_in("SGD", [{}, {"fused": True}], device, target(1))
    _drop_in("Adam", [{"fused": True}], device, target(2))
    _weighted_window(device, target(1))
    _missing_gradients(device, target(3))
    _construction(device, target(0.7))
    _torch_back_end(device, target(0.5))


def _drop_in(name: str, peers: list[dict[str, bool]], device: str, target: float | None) -> None:
    def build(module: object, **options: bool) -> Step:
        return getattr(module, name)(workloads.parameters(TINY, device).values(), **options).step

    theirs = {" ".join(["torch", *options]): build(torch.optim, **options) for options in peers}
    result = race({"gradweld": build(gw.optim)} | theirs, 5000, device)
    fastest = min(theirs, key=lambda peer: result.ratio(peer, "gradweld"))
    report_speedup(f"6 tiny tensors, drop-in {name}", result, fastest, target)


def _missing_gradients(device: str, target: float | None) -> None:
    """Taking the gradients away is the backward pass's doing, and so is not timed."""
    ours, theirs = (
        torch.nn.ParameterList(workloads.parameters(EXPERTS, device).values()) for _ in "ab"
    )
    everyone = [[(p, p.grad) for p in model] for model in (ours, theirs)]
    draws = random.Random(0)

    def draw() -> None:
        missing = set(draws.sample(range(len(EXPERTS)), len(EXPERTS) // 20))
        for pairs in everyone:
            for number, (parameter, gradient) in enumerate(pairs):
                parameter.grad = None if number in missing else gradient

    contenders = {
        "gradweld": gw.Optimizer(ours, [gw.adamw(1e-4)]).step,
        "torch": torch.optim.AdamW(theirs, 1e-4, fused=True).step,
    }
    result = race(contenders, 200, device, before=draw)
    report_speedup("1,000 tensors, another 5% idle each step", result, "torch", target)


def _construction(device: str, target: float | None) -> None:
    parameters, built = workloads.parameters(MANY, device), []

    def starting(build: Callable[[], Step]) -> Step:
        def start() -> None:
            built.append(build())
            built[-1]()

        return start

    contenders = {
        "gradweld": starting(lambda: gw.Optimizer(parameters, recipe()).step),
        "torch": starting(lambda: torch_stack(parameters.values())),
    }
    # The race's first rounds are not timed, and compile the kernels.
    result = race(contenders, 20, device, before=built.clear)
    report_speedup("2,000 tensors, building and first step", result, "torch", target)


def _torch_back_end(device: str, target: float | None) -> None:
    ours = gw.Optimizer(workloads.parameters(NARROW, device), recipe(), backend="torch")
    theirs = torch_stack(workloads.parameters(NARROW, device).values(), foreach=True)
    result = race({"gradweld": ours.step, "foreach": theirs}, 200, device)
    work, detail = (
        '148 small tensors, backend="torch": speed / foreach',
        result.times(*result.seconds),
    )
    report(work, result.ratio("foreach", "gradweld"), "x", detail, at_least=target)


def _weighted_window(device: str, target: float | None) -> None:
    """The forward pass is not timed. torch's loop divides by a total that it knows in advance."""
    ours, theirs = (list(workloads.parameters(TINY, device).values()) for _ in "ab")
    opt, peer = gw.optim.AdamW(ours), torch.optim.AdamW(theirs, fused=True)
    losses: list[torch.Tensor] = []
    opt.zero_grad()
    peer.zero_grad()

    def forward() -> None:
        losses[:] = (torch.stack([p.sum() for p in model]).sum() for model in (ours, theirs))

    def our_window() -> None:
        opt.backward(losses[0], weight=12)
        opt.step()
        opt.zero_grad()

    def their_window() -> None:
        (losses[1] * (12 / 12)).backward()
        peer.step()
        peer.zero_grad()

    result = race({"gradweld": our_window, "torch": their_window}, 3000, device, before=forward)
    report_speedup("6 tiny tensors, weighted backward, step and zero_grad", result, "torch", target)
