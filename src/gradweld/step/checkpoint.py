"""Saving and loading. A load builds everything aside, and only then changes the optimizer."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradweld.errors import CheckpointError, RecipeError
from gradweld.ir.node import SCALAR
from gradweld.ir.program import State
from gradweld.plan import codecs
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.transform import Stage, show
from gradweld.step import storage
from gradweld.step.fitness import check_trainable
from gradweld.step.groups import SCHEDULER_TRACES, GroupValues, plainly
from gradweld.step.progress import FORMAT, Progress
from gradweld.step.roster import PROGRESS, RULE, Roster
from gradweld.step.saved import Entry, Saved
from gradweld.step.state import Slot
from gradweld.step.storage import Stored
from gradweld.trace.frame import STEP

_STRUCTURE = {"params", "param_names", PROGRESS, RULE}
# Arguments that most rules have, and that so say nothing about which rule saved a group.
_COMMON = {"lr", "lr_scale", "weight_decay", "maximize"}


class Loaded(NamedTuple):
    """What `load_state_dict(strict=False)` could not carry over, each as "parameter: key"."""

    #: State that starts afresh: what the checkpoint lacks, and the rest of that transform's.
    new: list[str]
    #: State in the checkpoint that has no place in this optimizer.
    dropped: list[str]


def save(roster: Roster) -> dict[str, Any]:
    counters = roster.store.counters
    return {
        # Tensors are shared with the optimizer, as in torch. Counters are views, so are copied.
        "state": {
            slot.number: {k: v.clone() if k in counters else v for k, v in slot.state.items()}
            for slot in roster.slots
        },
        "param_groups": [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            | {"params": [slot.number for slot in members], PROGRESS: dict(vars(roster.progress))}
            | {RULE: values.record() | {"int8": [s.name for s in members if _has_codes(s)]}}
            for group, (values, members) in zip(roster.param_groups, roster.groups, strict=True)
        ],
    }


def _has_codes(slot: Slot) -> bool:
    return any(map(codecs.is_blocked, slot.state))


def load(roster: Roster, checkpoint: Any, strict: bool, hyperparameters: bool) -> Loaded:
    try:
        plan = _Load(roster, Saved(checkpoint), hyperparameters)
    except RecipeError as error:
        raise CheckpointError(f"the checkpoint does not fit: {error}") from error
    if strict and plan.problems:
        shown, more = plan.problems[:5], len(plan.problems) - 5
        raise CheckpointError(
            f"the checkpoint does not fit this optimizer: {'; '.join(shown)}"
            + f"; and {more} more" * (more > 0)
            + ". Load with strict=False to keep what applies"
        )
    if plan.differences:
        warnings.warn(
            f"the checkpoint's values replace the recipe's: {'; '.join(plan.differences)}. "
            "Load with hyperparameters=False to keep the recipe's",
            stacklevel=4,
        )
    plan.commit()
    return plan.result


class _Load:
    def __init__(self, roster: Roster, saved: Saved, hyperparameters: bool) -> None:
        self.roster = roster
        self.foreign = saved.progress is None
        self.result = Loaded([], [])
        self.problems: list[str] = []
        self.differences: dict[str, None] = {}
        matched, left = saved.match(roster)
        for entry in left:
            self.problems.append(f"{entry.name} is in the checkpoint but is not trained here")
            self.result.dropped.extend(_labels(entry.name, entry.state or ()))

        self.updates: list[dict[str, Any]] = []
        forms: list[Form] = []
        for (values, members), group in zip(roster.groups, roster.param_groups, strict=True):
            sources = {id(matched[s].group): matched[s].group for s in members if s in matched}
            if not members and len(saved.groups) == len(roster.groups):
                sources = {0: saved.groups[len(forms)]}
            usable = [source for source in sources.values() if self._same_rule(values, source)]
            self.updates.append(self._values(values, usable) if hyperparameters and usable else {})
            merged = {**values.declared, **group, **self.updates[-1]}
            forms.append(values.form_for(values.checked(merged, values.definition.__name__)))
        programs, signatures = roster.programs_for(roster.groups, forms)
        self.states = {
            slot: self._state(slot, signature, programs.states[signature], matched.get(slot))
            for slot, signature in zip(roster.slots, signatures, strict=True)
        }
        self.progress = self._progress(saved.progress)

    def commit(self) -> None:
        roster = self.roster
        vars(roster.progress).update(vars(self.progress))
        for (values, _), group, update in zip(
            roster.groups, roster.param_groups, self.updates, strict=True
        ):
            group.update(update)
            values.written = {name: update.get(name, old) for name, old in values.written.items()}
            values.read(group)
        for slot, state in self.states.items():
            roster.state[slot.tensor] = state
        roster.rebuild()

    def _same_rule(self, values: GroupValues, source: Mapping[str, Any]) -> bool:
        name, own = values.definition.__name__, values.initial().keys() - _COMMON
        if RULE in source:
            theirs = source[RULE]["name"]
        else:
            theirs = name if not own or own & source.keys() else "another rule"
            coupled = source.get("decoupled_weight_decay") is False and source.get("weight_decay")
            theirs = "adam" if theirs == "adamw" and coupled else theirs
        problem = f"it was saved by {theirs}, where this recipe has {name}"
        if theirs != name and problem not in self.problems:
            self.problems.append(problem)
        return bool(theirs == name)

    def _values(self, values: GroupValues, sources: list[Mapping[str, Any]]) -> dict[str, Any]:
        """What a group takes from the saved groups that its parameters were in."""
        name, ours, first = values.definition.__name__, values.record()["declared"], sources[0]
        for source in sources:
            values.checked({**values.declared, **values.written, **source}, name)
        update = {
            key: copy.deepcopy(value) for key, value in first.items() if key not in _STRUCTURE
        }
        for key in values.scheduled:
            update.pop(SCHEDULER_TRACES.get(key, ""), None)
        for key in (key for key in ours if key in first and key not in values.scheduled):
            value = plainly(first[key])
            if any(plainly(source.get(key, value)) != value for source in sources):
                self.problems.append(
                    f"parameters that share {name}'s {key} here had different ones"
                )
                del update[key]
            elif value != ours[key] and not _was_driven(first, key):
                self.differences[f"{name}'s {key} is {show(value)}, not {show(ours[key])}"] = None
        return update

    def _state(
        self, slot: Slot, signature: Signature, states: tuple[State, ...], entry: Entry | None
    ) -> dict[str, Any]:
        saved = {k: v for k, v in ((entry and entry.state) or {}).items() if v is not None}
        if entry is None:
            self.problems.append(f"{slot.name} is not in the checkpoint")
        elif not saved and (
            self.foreign or entry.state is not None or not slot.tensor.requires_grad
        ):
            # It had no gradient yet, and so no state.
            return self._completed(slot, signature, states, {})
        if self.foreign and saved.keys() == {"momentum_buffer"}:
            # torch's SGD and Muon count no steps. That the first has been made is what matters.
            saved["step"] = 1

        slot.locate()
        settings, (values, _) = self.roster.settings, self.roster.groups[slot.group]
        wanted = storage.stored(slot, states, settings)
        if entry is not None and not self.foreign:
            _refuse_cast_codes(slot, entry, saved)
            # A momentum that was set to 0 leaves its buffer behind, as in torch.
            declared = values.definition.states(signature.ndim)
            idle = [s for s in declared if s.key in saved and s not in states]
            wanted = storage.stored(slot, [*states, *idle], settings)

        sources: dict[str, dict[str, Any]] = {}
        found: dict[str, dict[str, Any]] = {}
        for stored in wanted:
            key = stored.state.key
            sources[key] = {k: saved.pop(k) for k in (key, codecs.scale_key(key)) if k in saved}
            if key in sources[key] and (fitted := self._fitted(slot, stored, sources[key])):
                found[key] = fitted
            elif entry is not None and key not in sources[key] and stored.state in states:
                self.problems.append(f"{key} of {slot.name} is missing")
        # A weight that was never rounded exactly has no rest, which is a rest of zero.
        lacking = {state.key for state in states} - found.keys()
        if entry is not None and lacking:
            extended = self._same_rule(values, entry.group) and not any(map(sources.get, lacking))
            lacking |= self._bound_to(lacking, signature, {*found}, extended)
        for key in (key for key in sources if key in lacking):
            self.result.new.extend(_labels(slot.name, [key]))
            self.result.dropped.extend(_labels(slot.name, sources[key]))
        self.problems += [f"{key} of {slot.name} has no place here" for key in saved]
        self.result.dropped.extend(_labels(slot.name, saved))
        loaded = {k: v for key in found if key not in lacking for k, v in found[key].items()}
        return self._completed(slot, signature, states, loaded)

    def _bound_to(
        self, lacking: set[str], signature: Signature, found: set[str], extended: bool
    ) -> set[str]:
        """What must start afresh with the lacking state, as a transform's state is one whole.

        Fresh moments under an old count, or beside old moments, would make far too large a step.
        `extended` says that the rule is the saved one, with an option such as amsgrad turned on.
        """
        bound: set[str] = set()
        for link in self.roster.programs.links(signature):
            keys = {state.key for state in link.states.values()}
            if link.definition.stage is Stage.RULE:
                if extended and keys & found and STEP.key in found:
                    continue
                keys.add(STEP.key)
            if keys & lacking:
                bound |= keys & found
        return bound

    def _completed(
        self, slot: Slot, signature: Signature, states: tuple[State, ...], loaded: dict[str, Any]
    ) -> dict[str, Any]:
        """Allocates the rest now, so that `commit` has nothing left that could fail."""
        if not (loaded or slot.tensor.requires_grad):
            return loaded
        check_trainable(slot.local, slot.name)
        slot.locate()
        wanted = storage.stored(slot, states, self.roster.settings)
        if missing := [stored for stored in wanted if stored.state.key not in loaded]:
            starts = self.roster.initial(slot, signature)
            for stored in missing:
                loaded |= self.roster.store.fitted(slot, stored, starts)
        return loaded

    def _fitted(self, slot: Slot, stored: Stored, source: dict[str, Any]) -> dict[str, Any]:
        key = stored.state.key
        kinds = (torch.Tensor, int, float) if stored.state.extent == SCALAR else torch.Tensor
        try:
            if not isinstance(source[key], kinds):
                raise RecipeError(f"{key} of {slot.name} is not a tensor with values")
            # Trainers load what they have just saved; that needs no copy.
            fresh = any(value is not slot.state.get(name) for name, value in source.items())
            return self.roster.store.fitted(slot, stored, source, copy=fresh)
        except RecipeError as error:
            self.problems.append(str(error))
            return {}

    def _progress(self, saved: Progress | None) -> Progress:
        settings = self.roster.settings
        progress = saved or Progress(FORMAT, settings.first_scale)
        # torch counts only for each parameter, and may have gone on from a checkpoint of ours.
        steps = [int(state.get("step", 0)) for state in self.states.values()]
        progress = replace(progress, updates=max(progress.updates, *steps, 0))
        if settings.dynamic is None or not progress.loss_scale:
            progress = replace(progress, loss_scale=settings.first_scale)
        if self.roster.recipe.holder is None:
            progress = replace(progress, held_calls=0, held_weight=0.0)
        return progress


def _refuse_cast_codes(slot: Slot, entry: Entry, saved: Mapping[str, Any]) -> None:
    """torch casts saved int8 codes to the dtype that it has to fill, as if they were values."""
    if entry.name in entry.group[RULE].get("int8", ()) if RULE in entry.group else False:
        if not any(getattr(value, "dtype", None) is torch.int8 for value in saved.values()):
            raise CheckpointError(
                f"the state of {slot.name} was saved as int8 and has been cast on the way, by "
                "torch.distributed.checkpoint or torch.optim. Load it with state_dtype=torch.int8"
            )


def _was_driven(group: Mapping[str, Any], key: str) -> bool:
    """Whether a scheduler, and not the recipe of that time, wrote this value."""
    declared = group[RULE].get("declared", {}).get(key) if RULE in group else None
    if declared is not None:
        return bool(plainly(group[key]) != plainly(declared))
    return SCHEDULER_TRACES.get(key) in group


def _labels(name: str, keys: Any) -> list[str]:
    return [f"{name}: {key}" for key in keys]
