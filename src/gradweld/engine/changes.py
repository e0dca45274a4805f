"""Changing an optimizer between steps: more parameters, a checkpoint, an end, or other ranks."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop.signals import uninterrupted
from gradweld.params import seeds
from gradweld.params.checkpoint.findings import Loaded
from gradweld.params.checkpoint.format import Saved
from gradweld.params.checkpoint.load import load
from gradweld.params.ramps import Ramp
from gradweld.params.roster import Roster


@contextmanager
def adding(engine: Engine, action: str) -> Iterator[Roster]:
    """Surrounds the call named `action`, which gives every rank more parameters to train."""
    if (topology := engine.team.topology).pipelined:
        raise RecipeError("a pipeline's stages agree on their parameters once, at the start")
    with topology.all_or_none():
        engine.refuse_if_swapped(action)
        engine.refresh(advance=False)
        with engine.relisting():
            yield engine.roster


def load_checkpoint(
    engine: Engine, checkpoint: Mapping[str, Any], strict: bool, hyperparameters: bool
) -> Loaded:
    """Afterwards no step is under way."""
    engine.refresh(advance=False)
    with uninterrupted():
        with ExitStack() as stack:
            saved = Saved(checkpoint, engine.store)
            if released := saved.released(engine.table):
                stack.enter_context(engine.relisting())
                stack.enter_context(engine.roster.releasing(released))
            loaded = load(engine.store, engine.progress, saved, strict, hyperparameters)
        engine.restart()
    engine.outcomes.tell_graphs()
    return loaded


def cool_down(engine: Engine, steps: int) -> None:
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or steps < 1:
        raise RecipeError(f"cool_down takes a whole number of updates above 0; got {steps!r}")
    engine.refresh(advance=False)
    groups, start = engine.table.groups, engine.progress.updates + (engine.begun is not None)
    for group in (group for group in groups if "lr" not in group.scheduled):
        raise RecipeError(
            f"cool_down ends the recipe's schedules, but the lr of {group.definition.__name__} "
            "has none. Give it one of gw.schedules, or use a torch scheduler"
        )
    for group in groups:
        group.follow(Ramp(group.at(start)["lr"], start, int(steps), cools=True))
    engine.waste.restart()
    engine.outcomes.tell_graphs()


def join(engine: Engine, wrapped: torch.nn.Module) -> None:
    """Finds the ranks anew, from wrappers that a trainer put around the model. Refresh first."""
    engine.team.find_anew(wrapped, engine.table.tensors)
    engine.store.rebuild()
    seeds.agree(engine.store)
    for observer in engine.observers:
        observer.relisted()
