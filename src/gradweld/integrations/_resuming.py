"""Passing `strict=` and `hyperparameters=` to a load that the trainer makes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradweld.errors import CheckpointError
from gradweld.integrations._adapter import changed
from gradweld.optimizer import Optimizer
from gradweld.params.checkpoint.findings import Loaded
from gradweld.params.table import PROGRESS

_KEYWORDS = "strict=False", "hyperparameters=False"


@contextmanager
def loading(
    optimizers: Iterable[torch.optim.Optimizer],
    how: str,
    strict: bool = True,
    hyperparameters: bool = True,
    joined: bool = False,
) -> Iterator[None]:
    """Inside, gradweld's optimizers load with these keywords. `how` shows the user where they go.

    `joined` says that transforms were added to the trainer's own rule, whose checkpoints lack them.
    """

    def loader(optimizer: Optimizer) -> Any:
        own = optimizer.load_state_dict

        def load(state_dict: Mapping[str, Any]) -> Loaded:
            is_trainers = joined and _is_from_torchs_rule(optimizer, state_dict["param_groups"])
            loaded = own(state_dict, strict and not is_trainers, hyperparameters=hyperparameters)
            if strict and is_trainers and loaded.dropped:
                # This raises, and names what does not fit.
                return own(state_dict, hyperparameters=hyperparameters)
            if loaded.dropped:
                warnings.warn(
                    f"strict=False has left out {len(loaded.dropped)} entries of the optimizer's "
                    f"checkpoint, such as {loaded.dropped[0]}",
                    stacklevel=2,
                )
            return loaded

        return load

    with ExitStack() as stack:
        for each in optimizers:
            if isinstance(each, Optimizer):
                stack.enter_context(changed(each, "load_state_dict", loader(each)))
        try:
            yield
        except CheckpointError as error:
            if keyword := next((k for k in _KEYWORDS if k in str(error)), None):
                raise CheckpointError(f"{error}. Write {how.format(keyword)}") from error
            raise


def _is_from_torchs_rule(optimizer: Optimizer, groups: list[dict[str, Any]]) -> bool:
    (rule,) = (each.definition for each in optimizer._engine.table.recipe.rules.values())
    # Arguments that all rules have say nothing of which one saved a group.
    own = rule.arguments.keys() - {"lr", "weight_decay", "maximize"}
    return all(
        PROGRESS not in group and own & group.keys() and rule.saver_in_torch(group) == rule.__name__
        for group in groups
    )


def follow_groups(
    scheduler: dict[str, Any], optimizer: torch.optim.Optimizer, hyperparameters: bool
) -> None:
    """Gives a scheduler's saved state the rates of the groups, which it would otherwise replace."""
    groups, old = optimizer.param_groups, scheduler.get("base_lrs")
    if not old or (hyperparameters and len(old) == len(groups)):
        return
    # How far the schedule has got.
    factors = [lr / base for lr, base in zip(scheduler["_last_lr"], old, strict=True) if base]
    if len(factors) != len(groups):
        factors = [next(iter(factors), 1.0)] * len(groups)
    scheduler["base_lrs"] = [group["initial_lr"] for group in groups]
    for group, factor in zip(groups, factors, strict=True):
        group["lr"] = group["initial_lr"] * factor
    scheduler["_last_lr"] = [group["lr"] for group in groups]
