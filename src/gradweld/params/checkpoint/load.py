"""Loading a state dict. All of it is checked, and all memory allocated, before anything changes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gradweld.errors import CheckpointError, RecipeError
from gradweld.interop.distributed import checkpoints
from gradweld.params.checkpoint import changes, first_preset
from gradweld.params.checkpoint.findings import Findings, Loaded, labels
from gradweld.params.checkpoint.format import Saved
from gradweld.params.checkpoint.groups import GroupsToLoad
from gradweld.params.checkpoint.states import StatesToLoad
from gradweld.params.progress import Progress
from gradweld.params.settings import DynamicScale
from gradweld.params.state import StateStore
from gradweld.params.table import ParamTable


def load(
    store: StateStore, progress: Progress, saved: Saved, strict: bool, hyperparameters: bool
) -> Loaded:
    table = store.table
    if (request := checkpoints.request()) is not None:
        # torch does not pass its own `strict` on.
        strict = strict and request.strict
    findings, (matched, left) = Findings(), saved.match(table, strict)
    matched = first_preset.migrated(store, saved, matched)
    frozen = {name for parameter in table.frozen for name in parameter.names}
    for entry in left:
        hint = " (it is frozen; see opt.unfreeze)" * (entry.name in frozen)
        findings.problems.append(f"{entry.name} is in the checkpoint but is not trained here{hint}")
        findings.result.dropped.extend(labels(entry.name, entry.state or ()))
    changes.find_unread(store, saved, matched, findings)
    takes_names = not table.named or (store.like_torch and not saved.goes_by_name(table, strict))
    try:
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            groups = GroupsToLoad(table, saved, matched, findings, hyperparameters, takes_names)
            states = StatesToLoad(store, saved, matched, findings, groups)
    except RecipeError as error:
        raise CheckpointError(f"the checkpoint does not fit: {error}") from error
    if strict and findings.problems:
        problems = list(dict.fromkeys(findings.problems))
        shown, more = problems[:5], len(problems) - 5
        raise CheckpointError(
            f"the checkpoint does not fit this optimizer: {'; '.join(shown)}"
            + f"; and {more} more" * (more > 0)
            + f". Load with {'StateDictOptions(strict=False)' if request else 'strict=False'} to "
            "keep what applies"
        )
    if findings.differences:
        warnings.warn(
            f"the checkpoint's values replace the recipe's: {'; '.join(findings.differences)}. "
            "Load with hyperparameters=False to keep the recipe's",
            stacklevel=4,
        )
    changed = changes.find_changed(states.describer, store, saved, matched)
    if changed and strict and hyperparameters:
        warnings.warn(
            f"the recipe is not that of the saved run: {'; '.join(changed[:5])}. It goes on with "
            "the recipe's. Load with strict=False if that is meant",
            stacklevel=4,
        )

    progress.take(vars(_progress(table, saved, states.states.values())))
    if table.settings.seed is None and saved.progress is not None:
        # Format 1 had the default 0.
        seed = saved.run.seed if saved.run else 0
        table.seed = table.seed if seed is None and not store.team.topology.alone else seed
    groups.commit()
    states.commit()
    return findings.result


def _progress(table: ParamTable, saved: Saved, states: Iterable[Mapping[str, Any]]) -> Progress:
    settings = table.settings
    progress = saved.progress or Progress.first(settings)
    # torch counts only for each parameter, and may have gone on from a checkpoint of ours.
    steps = [int(state.get("step", 0)) - saved.extra_steps for state in states]
    progress = replace(progress, updates=max(progress.updates, *steps, 0))
    if settings.dynamic is None or not _had_loss_scale(progress, settings.dynamic):
        progress = replace(progress, loss_scale=settings.first_scale)
    if table.recipe.holder is None:
        progress = replace(progress, held_calls=0, held_weight=0.0)
    progress.upgrade(settings)
    return progress


def _had_loss_scale(saved: Progress, dynamic: DynamicScale) -> bool:
    """A run without a loss scale saves a scale of 1. A dynamic one gets there only by skips."""
    if saved.loss_scale != 1 or saved.clean_steps:
        return bool(saved.loss_scale)
    fell = dynamic.init_scale * dynamic.backoff_factor**saved.skips
    # With no clean step counted, the last step was a skip or one at which the scale grew.
    return fell <= 1 if saved.skips_in_a_row else fell * dynamic.growth_factor <= 1
