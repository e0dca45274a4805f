"""Running a training step for a look, and then putting back all that it changed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradweld.engine import backward, changes
from gradweld.engine.gradients.window import Window
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.outcome import Outcomes
from gradweld.engine.step import Engine
from gradweld.interop.tensors import dtensor
from gradweld.params.checkpoint.save import save
from gradweld.tools.verification import generators


class _Silent(Outcomes):
    """Counts the trial's steps, without a warning or an error for a skipped one."""

    def announce(self) -> None:
        self.unannounced = ()
        # It still raises the ranks' refusal of a step.
        super().announce()


@contextmanager
def rewound(engine: Engine) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Starts without gradients. It yields this rank's part of each tensor as it was."""
    table = engine.table
    engine.team.topology.wrappers.reshard()
    tensors = [parameter.tensor for parameter in table.parameters]
    if table.model is not None:
        tensors += [*table.model.parameters(), *table.model.buffers()]
    values = {tensor: dtensor.local(tensor).detach().clone() for tensor in dict.fromkeys(tensors)}
    with _optimizer_kept(engine), _gradients_aside(engine, list(values)), generators.kept(tensors):
        try:
            yield values
        finally:
            engine.team.topology.wrappers.reshard()
            for tensor, value in values.items():
                dtensor.local(tensor).detach().copy_(value)
            torch.clear_autocast_cache()


@contextmanager
def _optimizer_kept(engine: Engine) -> Iterator[None]:
    engine.refresh(advance=False)
    state = copy.deepcopy(save(engine.store, engine.progress))
    groups = [dict(group) for group in engine.table.param_groups]
    own = dict(vars(engine))
    engine.observers = [each for each in engine.observers if not isinstance(each, Monitor)]
    engine.outcomes = _Silent(engine.store, engine.progress, engine.observers)
    engine.window = Window(engine.table, engine.team, engine.progress)
    engine.window.expects_weight = own["window"].expects_weight
    try:
        with own["window"].looking_away():
            yield
    finally:
        engine.outcomes.pending = None
        with warnings.catch_warnings(action="ignore"):
            changes.load_checkpoint(engine, state, strict=True, hyperparameters=True)
        for group, old in zip(engine.table.param_groups, groups, strict=True):
            group.update(old)
        vars(engine).update(own)
        engine.window.follow_table(engine.table.tensors)


@contextmanager
def _gradients_aside(engine: Engine, tensors: list[torch.Tensor]) -> Iterator[None]:
    gradients = {tensor: tensor.grad for tensor in tensors if tensor.requires_grad}
    # DDP writes into its buckets whether or not their views are still the gradients.
    bucketed = engine.team.topology.wrappers.uses_buckets
    copies = [(g, g.clone()) for g in gradients.values() if bucketed and g is not None]
    try:
        for tensor in gradients:
            tensor.grad = None
        backward.zero_grad(engine, set_to_none=True)
        yield
    finally:
        backward.zero_grad(engine, set_to_none=True)
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        for view, value in copies:
            view.data.copy_(value)
