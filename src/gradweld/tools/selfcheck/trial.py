"""Running one case on one device: gradweld and torch, in turn, on the same gradients."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradweld.interop import torch_private
from gradweld.optimizer import Optimizer
from gradweld.runtime.program.commands import Sweep
from gradweld.tools.selfcheck.cases import Case, Weights

# Some sizes are odd, so that kernels meet tails and rows that are not aligned.
_SHAPES = [(128, 128), (384, 128), (129, 517), (3, 5)] * 4
_STEPS = 5


class Result(NamedTuple):
    backend: str
    error: float
    speedup: float


def compare(case: Case, device: torch.device) -> Result:
    generator = torch.Generator().manual_seed(0)

    def drawn() -> Weights:
        return [torch.randn(s, generator=generator).to(device, case.dtype) for s in _SHAPES]

    start = drawn()
    ours, theirs = ([each.clone().requires_grad_() for each in start] for _ in range(2))
    for weight in ours + theirs:
        weight.grad = torch.zeros_like(weight)
    opt, (torch_step, wanted) = case.ours(ours), case.theirs(theirs)
    step = _captured(opt, device) if case.in_graph else opt.step
    ratios = []
    for _ in range(_STEPS):
        gradients: list[Any] = [weight.grad for weight in ours + theirs]
        torch_private.foreach("copy_")(gradients, 2 * drawn())
        ratios.append(seconds(torch_step, device) / seconds(step, device))
    has_average = any(t.definition.view for t in opt._engine.table.recipe.transforms.values())
    with opt.averaged() if has_average else torch.no_grad():
        found, expected = _joined(ours), _joined(wanted())
    error = (found - expected).norm() / (expected - _joined(start)).norm()
    # One plain step, so that there is a program to look at after replays too.
    opt.step()
    return Result(_backends(opt), float(error), statistics.median(ratios))


def _captured(opt: Optimizer, device: torch.device) -> Callable[[], None]:
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            opt.step()
    return graph.replay


def seconds(step: Callable[[], Any], device: torch.device) -> float:
    wait_for(device)
    start = time.perf_counter()
    step()
    wait_for(device)
    return time.perf_counter() - start


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _joined(tensors: Weights) -> torch.Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _backends(opt: Optimizer) -> str:
    programs = (executor.program for executor in opt._engine.executors.kept.values())
    used = {c.backend for program in programs for c in program.commands if isinstance(c, Sweep)}
    return "+".join(sorted(used))
