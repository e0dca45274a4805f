"""Loading a state dict. All of it is checked, and all memory allocated, before anything changes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradweld.checkpoint.format import Entry, Saved
from gradweld.errors import CheckpointError, RecipeError
from gradweld.ir.node import SCALAR
from gradweld.params.groups import SCHEDULER_TRACES, Group, plainly
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.progress import FORMAT, Progress
from gradweld.params.state import StateStore, Writes, count_in, fill
from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.plan import codecs
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.transform import Stage, show
from gradweld.trace.frame import STEP

_STRUCTURE = {"params", "param_names", PROGRESS, RULE}
# Arguments that most rules have, and that so say nothing about which rule saved a group.
_COMMON = {"lr", "lr_scale", "weight_decay", "maximize"}


class Loaded(NamedTuple):
    """What `load_state_dict(strict=False)` could not carry over, each as "parameter: key"."""

    new: list[str]
    """State that starts afresh: what the checkpoint lacks, and the rest of that transform's."""
    dropped: list[str]
    """State in the checkpoint that has no place in this optimizer."""


def load(table: ParamTable, checkpoint: Any, strict: bool, hyperparameters: bool) -> Loaded:
    try:
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            plan = _Load(table, Saved(checkpoint), hyperparameters)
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
            stacklevel=3,
        )
    plan.commit()
    return plan.result


class _Load:
    def __init__(self, table: ParamTable, saved: Saved, hyperparameters: bool) -> None:
        self.table = table
        self.foreign = saved.progress is None
        self.result = Loaded([], [])
        self.problems: list[str] = []
        self.differences: dict[str, None] = {}
        matched, left = saved.match(table)
        for entry in left:
            self.problems.append(f"{entry.name} is in the checkpoint but is not trained here")
            self.result.dropped.extend(_labels(entry.name, entry.state or ()))

        self.updates: list[dict[str, Any]] = []
        forms: list[Form] = []
        for values, group in zip(table.groups, table.param_groups, strict=True):
            sources = {
                id(matched[p].group): matched[p].group for p in values.params if p in matched
            }
            if not values.params and len(saved.groups) == len(table.groups):
                sources = {0: saved.groups[len(forms)]}
            usable = [source for source in sources.values() if self._same_rule(values, source)]
            self.updates.append(self._values(values, usable) if hyperparameters and usable else {})
            merged = {**values.declared, **group, **self.updates[-1]}
            forms.append(values.form_for(values.checked(merged, values.definition.__name__)))
        self.traces, self.signatures = table.trace(table.groups, forms)
        self.store = StateStore(self.traces, table.settings, 0)
        # While nobody else has the present state tensors, they take the saved values. Until
        # `commit` that is only noted here, by parameter and key.
        self.writes: dict[tuple[TrainedParam, str], Writes] = {}
        self.states = {
            param: self._state(param, signature, matched.get(param))
            for param, signature in zip(table.params, self.signatures, strict=True)
        }
        self.progress = self._progress(saved.progress)

    def commit(self) -> None:
        table = self.table
        vars(table.progress).update(vars(self.progress))
        for values, group, update in zip(
            table.groups, table.param_groups, self.updates, strict=True
        ):
            group.update(update)
            values.written = {name: update.get(name, old) for name, old in values.written.items()}
            values.read(group)
        for (param, key), writes in self.writes.items():
            if key in self.states[param]:
                fill(writes)
        for param, state in self.states.items():
            table.state[param.tensor] = state
        table.rebuild((self.traces, self.signatures))

    def _same_rule(self, values: Group, source: Mapping[str, Any]) -> bool:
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

    def _values(self, values: Group, sources: list[Mapping[str, Any]]) -> dict[str, Any]:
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
        self, param: TrainedParam, signature: Signature, entry: Entry | None
    ) -> dict[str, Any]:
        saved = {k: v for k, v in ((entry and entry.state) or {}).items() if v is not None}
        if entry is None:
            self.problems.append(f"{param.name} is not in the checkpoint")
            if not param.tensor.requires_grad:
                keys = [state.key for state in self.traces.states[signature]]
                self.result.new.extend(_labels(param.name, keys))
                return {}
        elif not saved and (
            self.foreign or entry.state is not None or not param.tensor.requires_grad
        ):
            # It had no gradient yet, and so no state.
            return self._completed(param, signature, {})
        if self.foreign and saved.keys() == {"momentum_buffer"}:
            # torch's SGD and Muon count no steps. That the first has been made is what matters.
            saved["step"] = 1

        values, states = self.table.groups[param.group], self.traces.states[signature]
        needed, idle = {state.key for state in states}, []
        if entry is not None and not self.foreign:
            _refuse_cast_codes(param, entry, saved)
            # A momentum that was set to 0 leaves its buffer behind, as in torch.
            declared = values.definition.states(signature.ndim)
            idle = [s for s in declared if s.key in saved and s.key not in needed]
        format = self.store.format_of(param, signature, tuple(idle))

        sources: dict[str, dict[str, Any]] = {}
        found: dict[str, dict[str, Any]] = {}
        for key in (key for key in format.specs if not codecs.is_blocked(key)):
            sources[key] = {k: saved.pop(k) for k in (key, codecs.scale_key(key)) if k in saved}
            if key in sources[key] and (fitted := self._saved(param, format, key, sources[key])):
                found[key] = fitted
            elif entry is not None and key not in sources[key] and key in needed:
                self.problems.append(f"{key} of {param.name} is missing")
        # A weight that was never rounded exactly has no rest, which is a rest of zero.
        lacking = needed - found.keys()
        if entry is not None and lacking:
            extended = self._same_rule(values, entry.group) and not any(map(sources.get, lacking))
            lacking |= self._bound_to(lacking, signature, {*found}, extended)
        for key in (key for key in sources if key in lacking):
            self.result.new.extend(_labels(param.name, [key]))
            self.result.dropped.extend(_labels(param.name, sources[key]))
        self.problems += [f"{key} of {param.name} has no place here" for key in saved]
        self.result.dropped.extend(_labels(param.name, saved))
        loaded = {k: v for key in found if key not in lacking for k, v in found[key].items()}
        return self._completed(param, signature, loaded)

    def _bound_to(
        self, lacking: set[str], signature: Signature, found: set[str], extended: bool
    ) -> set[str]:
        """What must start afresh with the lacking state, as a transform's state is one whole.

        Fresh moments under an old count, or beside old moments, would make far too large a step.
        `extended` says that the rule is the saved one, with an option such as amsgrad turned on.
        """
        bound: set[str] = set()
        for link in self.traces.links(signature):
            keys = {state.key for state in link.states.values()}
            if link.definition.stage is Stage.RULE:
                if extended and keys & found and STEP.key in found:
                    continue
                keys.add(STEP.key)
            if keys & lacking:
                bound |= keys & found
        return bound

    def _completed(
        self, param: TrainedParam, signature: Signature, loaded: dict[str, Any]
    ) -> dict[str, Any]:
        """Allocates the rest now, so that `commit` has nothing left that could fail."""
        if not (loaded or param.tensor.requires_grad):
            return loaded
        format = self.store.format_of(param, signature)
        if missing := [k for k in format.specs if k not in loaded and not codecs.is_blocked(k)]:
            starts = self.table.initial(param, signature)
            for key in missing:
                loaded |= self._fitted(param, format, key, starts, copy=False)
        return loaded

    def _saved(
        self, param: TrainedParam, format: ParamFormat, key: str, source: dict[str, Any]
    ) -> dict[str, Any]:
        kinds = (torch.Tensor, int, float) if format.specs[key].extent == SCALAR else torch.Tensor
        try:
            if not isinstance(source[key], kinds):
                raise RecipeError(f"{key} of {param.name} is not a tensor with values")
            # Trainers load what they have just saved; that needs no copy.
            fresh = any(value is not param.state.get(name) for name, value in source.items())
            return self._fitted(param, format, key, source, copy=fresh)
        except RecipeError as error:
            self.problems.append(str(error))
            return {}

    def _fitted(
        self, param: TrainedParam, format: ParamFormat, key: str, source: dict[str, Any], copy: bool
    ) -> dict[str, Any]:
        if format.specs[key].extent == SCALAR:
            return {key: count_in(source, key, param)}
        writes = self.writes[param, key] = []
        reuse = None if self.table.state_is_shared else writes
        return self.store.fitted(param, format, key, source, copy, reuse)

    def _progress(self, saved: Progress | None) -> Progress:
        settings = self.table.settings
        progress = saved or Progress(FORMAT, settings.first_scale)
        # torch counts only for each parameter, and may have gone on from a checkpoint of ours.
        steps = [int(state.get("step", 0)) for state in self.states.values()]
        progress = replace(progress, updates=max(progress.updates, *steps, 0))
        if settings.dynamic is None or not progress.loss_scale:
            progress = replace(progress, loss_scale=settings.first_scale)
        if self.table.recipe.holder is None:
            progress = replace(progress, held_calls=0, held_weight=0.0)
        return progress


def _refuse_cast_codes(param: TrainedParam, entry: Entry, saved: Mapping[str, Any]) -> None:
    """torch casts saved int8 codes to the dtype that it has to fill, as if they were values."""
    if entry.name in entry.group[RULE].get("int8", ()) if RULE in entry.group else False:
        if not any(getattr(value, "dtype", None) is torch.int8 for value in saved.values()):
            raise CheckpointError(
                f"the state of {param.name} was saved as int8 and has been cast on the way, by "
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
