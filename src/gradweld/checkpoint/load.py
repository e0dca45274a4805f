"""Loading a state dict. All of it is checked, and all memory allocated, before anything changes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradweld.checkpoint.format import Entry, Saved
from gradweld.checkpoint.save import plain
from gradweld.errors import CheckpointError, RecipeError
from gradweld.ir.node import SCALAR
from gradweld.params import like_torch
from gradweld.params.groups import SCHEDULER_TRACES, Group, plainly
from gradweld.params.lent import is_alias
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.progress import FORMAT, Progress
from gradweld.params.state import StateStore, Writes, count_in, fill
from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.params.tracked import Entries
from gradweld.plan import codecs
from gradweld.recipe.arguments import is_sequence
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.transform import Stage, show
from gradweld.settings import DynamicScale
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


def load(table: ParamTable, saved: Saved, strict: bool, hyperparameters: bool) -> Loaded:
    try:
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            plan = _Load(table, saved, strict, hyperparameters)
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
    # A distributed checkpoint gives only the state that was asked for, but all the saved names.
    lists = filter(is_sequence, (group.get("param_names", ()) for group in saved.groups))
    names = {name for each in lists for name in each}
    unseen = names - {entry.name for entry in saved.entries}
    if frozen := [parameter.name for parameter in table.frozen if parameter.name in unseen]:
        warnings.warn(
            f"the saved run trained {frozen[0]}, which is frozen here and stays so. To go on "
            "training it, call opt.unfreeze before loading a distributed checkpoint",
            stacklevel=3,
        )
    plan.commit()
    return plan.result


class _Load:
    def __init__(
        self, table: ParamTable, saved: Saved, strict: bool, hyperparameters: bool
    ) -> None:
        self.table = table
        self.saved = saved
        self.foreign = saved.progress is None
        self.result = Loaded([], [])
        self.problems: list[str] = []
        self.differences: dict[str, None] = {}
        matched, left = saved.match(table, strict)
        frozen = {name for parameter in table.frozen for name in parameter.names}
        for entry in left:
            hint = " (it is frozen; see opt.unfreeze)" * (entry.name in frozen)
            self.problems.append(f"{entry.name} is in the checkpoint but is not trained here{hint}")
            self.result.dropped.extend(_labels(entry.name, entry.state or ()))

        self.updates: list[dict[str, Any]] = []
        self.names: list[list[str] | None] = []
        takes_names = not table.named or (
            table.like_torch and not saved.goes_by_name(table, strict)
        )
        forms: list[Form] = []
        for values, group in zip(table.groups, table.param_groups, strict=True):
            sources = {
                id(matched[p].group): matched[p].group for p in values.params if p in matched
            }
            if not values.params and len(saved.groups) == len(table.groups):
                sources = {0: saved.groups[len(forms)]}
            usable = [source for source in sources.values() if self._same_rule(values, source)]
            self.updates.append(self._values(values, usable) if hyperparameters and usable else {})
            self.names.append(_saved_names(values, group, matched) if takes_names else None)
            merged = {**values.declared, **group, **self.updates[-1]}
            forms.append(values.form_for(values.checked(merged, values.definition.__name__)))
        self.starts_late = table.like_torch and like_torch.starts_late(table.recipe, forms)
        self.traces, self.signatures = table.trace(table.groups, forms)
        self.store = StateStore(self.traces, table.settings, 0)
        # While nobody else has the present state tensors, they take the saved values. Until
        # `commit` that is only noted here, by parameter and key.
        self.writes: dict[tuple[TrainedParam, str], Writes] = {}
        self.states = {
            param: self._state(param, signature, matched.get(param))
            for param, signature in zip(table.params, self.signatures, strict=True)
        }
        self.others = copy.deepcopy(saved.others, {id(t): t for t in table.tensors})
        self.progress = self._progress(saved.progress)

    def commit(self) -> None:
        table = self.table
        vars(table.progress).update(vars(self.progress))
        for values, group, update, names in zip(
            table.groups, table.param_groups, self.updates, self.names, strict=True
        ):
            if table.like_torch and update:
                # In torch the saved group replaces this one, and with it a scheduler's keys.
                for key in group.keys() - update.keys() - _STRUCTURE - values.declared.keys():
                    if key not in like_torch.FLAGS:
                        del group[key]
            group.update(update)
            group |= {} if names is None else {"param_names": names}
            values.written = {name: update.get(name, old) for name, old in values.written.items()}
            values.read(group)
        for (param, key), writes in self.writes.items():
            if key in self.states[param]:
                fill(writes)
        for param, state in self.states.items():
            table.state.pop(param.tensor, None)
            if state:
                table.state[param.tensor] = Entries(state)
        if table.like_torch:
            for key in [key for key in table.state if not isinstance(key, torch.Tensor)]:
                del table.state[key]
        table.state.update(self.others)
        table.rebuild((self.traces, self.signatures))

    def _same_rule(self, values: Group, source: Mapping[str, Any]) -> bool:
        name, own = values.definition.__name__, values.initial().keys() - _COMMON
        if RULE in source:
            theirs = source[RULE]["name"]
        else:
            theirs = name if not own or own & source.keys() else "another rule"
            coupled = source.get("decoupled_weight_decay") is False and source.get("weight_decay")
            theirs = "adam" if theirs == "adamw" and coupled else theirs
        if self.table.like_torch and {theirs, name} == {"adam", "adamw"}:
            # In torch the two are one class, with a switch in the group.
            return True
        problem = f"it was saved by {theirs}, where this recipe has {name}"
        if theirs != name and problem not in self.problems:
            self.problems.append(problem)
        return bool(theirs == name)

    def _values(self, values: Group, sources: list[Mapping[str, Any]]) -> dict[str, Any]:
        """What a group takes from the saved groups that its parameters were in."""
        name, ours, first = values.definition.__name__, values.record()["declared"], sources[0]
        update = {key: plain(value) for key, value in first.items() if key not in _STRUCTURE}
        switch = {}
        if self.table.like_torch and "adamw" in (name, first.get(RULE, {}).get("name")):
            switch = {"decoupled_weight_decay": True}
        update |= switch
        for source in sources:
            values.checked({**values.declared, **values.written, **source, **switch}, name)
        for key in values.scheduled:
            update.pop(SCHEDULER_TRACES.get(key, ""), None)
        ignored = [*values.scheduled, *["lr_scale"] * self.table.like_torch]
        for key in (key for key in ours if key in first and key not in ignored):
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
        saved = dict((entry and entry.state) or {})
        own = {state.key for state in self.traces.states[signature]}
        others = {
            key: _moved(saved.pop(key), param.tensor)
            for key in list(saved)
            if key not in own and self._is_other_codes(key, param)
        }
        if self.table.like_torch and saved and "step" in own:
            like_torch.count_by_buffer(saved, own)
        saved = {key: value for key, value in saved.items() if value is not None}
        if torch.nn.parameter.is_lazy(param.tensor):
            # Its state can be checked only once it has a shape.
            return others | {key: _moved(value, param.tensor) for key, value in saved.items()}
        if self.table.like_torch:
            others = {key: _cast(value, param.tensor) for key, value in others.items()}
        return self._own_state(param, signature, entry, saved) | others

    def _is_other_codes(self, key: Any, param: TrainedParam) -> bool:
        """Whether it is state that no program uses, but that must be kept, such as a wrapper's."""
        if not self.table.like_torch:
            return key in self.saved.other_keys
        rule = self.table.groups[param.group].definition
        taken = {state.key for state in rule.states(param.tensor.ndim)} if not self.foreign else ()
        rests = (rest for rest, _ in codecs.RESTS.values())
        return not (key in taken or key in rests or codecs.is_blocked(key))

    def _own_state(
        self, param: TrainedParam, signature: Signature, entry: Entry | None, saved: dict[str, Any]
    ) -> dict[str, Any]:
        if entry is None and param.source.is_constant:
            return {}
        if entry is None:
            self.problems.append(f"{param.name} is not in the checkpoint")
            if not param.tensor.requires_grad:
                keys = [state.key for state in self.traces.states[signature]]
                self.result.new.extend(_labels(param.name, keys))
                return {}
        elif not saved and (
            self.foreign
            or self.table.like_torch
            or entry.state is not None
            or not param.tensor.requires_grad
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
        waits = self.starts_late or torch.nn.parameter.is_lazy(param.tensor)
        if not loaded and (waits or not param.tensor.requires_grad):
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
            if all(is_alias(value, param.state.get(name)) for name, value in source.items()):
                own = {name: param.state[name] for name in source}
                return self._fitted(param, format, key, own, copy=False)
            return self._fitted(param, format, key, source, copy=True)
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
        steps = [
            int(state.get("step", 0)) - self.saved.extra_steps for state in self.states.values()
        ]
        progress = replace(progress, updates=max(progress.updates, *steps, 0))
        if settings.dynamic is None or not _had_loss_scale(progress, settings.dynamic):
            progress = replace(progress, loss_scale=settings.first_scale)
        if self.table.recipe.holder is None:
            progress = replace(progress, held_calls=0, held_weight=0.0)
        return progress


def _saved_names(
    values: Group, group: Mapping[str, Any], matched: Mapping[TrainedParam, Entry]
) -> list[str] | None:
    """The saved names of a group that was matched by position. torch keeps them."""
    if not values.params or values.params[0] not in matched:
        return None
    names = matched[values.params[0]].group.get("param_names", ())
    return list(names) if is_sequence(names) and len(names) == len(group["params"]) else None


def _had_loss_scale(saved: Progress, dynamic: DynamicScale) -> bool:
    """A run without a loss scale saves a scale of 1. A dynamic one gets there only by skips."""
    if saved.loss_scale != 1 or saved.clean_steps:
        return bool(saved.loss_scale)
    fell = dynamic.init_scale * dynamic.backoff_factor**saved.skips
    # With no clean step counted, the last step was a skip or one at which the scale grew.
    return fell <= 1 if saved.skips_in_a_row else fell * dynamic.growth_factor <= 1


def _cast(value: Any, weight: torch.Tensor) -> Any:
    """torch gives the tensors in a parameter's state that parameter's type."""
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim
    return value.to(weight.dtype) if is_real and weight.is_floating_point() else value


def _moved(value: Any, weight: torch.Tensor) -> Any:
    """A copy of other code's state, with its tensors on the weight's device."""
    if isinstance(value, torch.Tensor):
        # torch keeps its counts of steps on the host.
        return value.detach().to(weight.device if value.ndim else value.device, copy=True)
    if type(value) is dict:
        return {key: _moved(item, weight) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, weight) for item in value)
    return copy.deepcopy(value)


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
