"""One run of the user's loop, and what was seen of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradweld.engine.observer import Observer, StepCall
from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.tools.verification import generators
from gradweld.tools.verification.rewind import rewound

# This rank's part of a tensor for each parameter, by its number, in fp64 on the host.
Parts = dict[int, torch.Tensor]


@dataclass
class Trial(Observer):
    needs_whole_gradients = True

    average: bool
    # The true gradients of the calls of step(), summed by weight.
    sums: Parts = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)
    declared: bool = False
    change: Parts = field(default_factory=dict)
    updates: int = 0
    # It drew from one of torch's generators.
    drew: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)

    def measured(self, call: StepCall) -> None:
        if not call.variant.fresh:
            return
        scale, weight = call.executors[0].factors
        self.weights.append(weight)
        self.declared |= call.scale.weight is not None
        factor = scale * (weight if self.average else 1)
        for number, gradient in enumerate(call.gradients):
            if gradient is not None:
                term = gradient.detach().cpu().double() * factor
                self.sums[number] = self.sums[number] + term if number in self.sums else term

    def gradient(self) -> Parts:
        total = (sum(self.weights) if self.average else 1) or 1
        return {number: value / total for number, value in self.sums.items()}


def run(optimizer: Optimizer, loop: Callable[[Any], object], batches: list[Any]) -> Trial:
    engine = optimizer._engine
    table, progress = engine.table, engine.progress
    trial = Trial(table.settings.average)
    with rewound(engine) as before, _noting_dtypes(table.model, trial.dtypes):
        devices = generators.devices(before)
        drawn, updates, skips = generators.states(devices), progress.updates, progress.skips
        engine.observers.insert(0, trial)
        loop(batches)
        if not trial.weights:
            engine.step()
        if skip := optimizer.report.skipped_by:
            raise RecipeError(f"verify(): {skip} leaves this batch out. Give it another")
        if optimizer.report.skipped or optimizer.report.skips > skips:
            culprit = optimizer.report.culprit or "a parameter"
            raise RecipeError(f"verify(): the gradient of {culprit} is not finite")
        engine.flush()
        if not trial.sums:
            raise RecipeError("verify(): the loop left no gradient. It must run the backward pass")
        if not any(trial.weights):
            raise RecipeError("verify(): the batch has weight 0, so there is nothing to compare")
        trial.updates = optimizer.report.updates - updates
        trial.drew = not all(map(torch.equal, drawn, generators.states(devices)))
        for param in table.params:
            after = param.local.detach().cpu().double()
            own = param.placement.region if param.is_split else ...
            trial.change[param.number] = after - before[param.tensor][own].cpu()
            trial.dtypes.add(param.tensor.dtype)
    return trial


@contextmanager
def _noting_dtypes(model: torch.nn.Module | None, dtypes: set[torch.dtype]) -> Iterator[None]:
    """Under autocast or FSDP2's mixed precision, fp32 gradients are only as exact as 16 bits."""

    def note(module: torch.nn.Module, _: Any) -> None:
        own = list(module.parameters(recurse=False))
        dtypes.update(p.dtype for p in own if p.is_floating_point())
        for kind in filter(torch.amp.is_autocast_available, {"cpu", *(p.device.type for p in own)}):
            if torch.is_autocast_enabled(kind):
                dtypes.add(torch.get_autocast_dtype(kind))

    handles = [] if model is None else [m.register_forward_pre_hook(note) for m in model.modules()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
