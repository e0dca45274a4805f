"""What each group takes from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradweld.params import run_state
from gradweld.params.checkpoint.findings import Findings
from gradweld.params.checkpoint.format import Entry, Saved
from gradweld.params.checkpoint.save import plain
from gradweld.params.groups import SCHEDULER_TRACES, Group, added_arguments, plainly
from gradweld.params.like_torch.groups import FLAGS
from gradweld.params.param import TrainedParam
from gradweld.params.ramps import Ramp
from gradweld.params.table import PROGRESS, RULE, SKIPS, ParamTable
from gradweld.recipe.arguments import is_sequence
from gradweld.recipe.chain import Form
from gradweld.recipe.transform import show

_STRUCTURE = {"params", "param_names", PROGRESS, RULE, SKIPS}
# Arguments that most rules have, and that so say nothing about which rule saved a group.
_COMMON = {"lr", "lr_scale", "weight_decay", "maximize"}
# torch does not save a class's name, but these keys of a group give it away.
_ONLY_IN = {"amsgrad": "adam", "momentum_decay": "nadam", "dampening": "sgd", "ns_steps": "muon"}


class GroupsToLoad:
    """Nothing changes until `commit`."""

    def __init__(
        self,
        table: ParamTable,
        saved: Saved,
        matched: Mapping[TrainedParam, Entry],
        findings: Findings,
        hyperparameters: bool,
        takes_names: bool,
    ) -> None:
        self.table, self._saved, self._like_torch = table, saved, saved.like_torch
        self._findings = findings
        self.updates: list[dict[str, Any]] = []
        self.names: list[list[str] | None] = []
        # What tracing will know of each group's values.
        self.forms: list[Form] = []
        self._ramps: list[Ramp | None] = []
        for values, group in zip(table.groups, table.param_groups, strict=True):
            sources = {
                id(matched[p].group): matched[p].group for p in values.params if p in matched
            }
            if not values.params and len(saved.groups) == len(table.groups):
                sources = {0: saved.groups[len(self.forms)]}
            usable = [source for source in sources.values() if self.same_rule(values, source)]
            self._ramps.append(self._ramp(values, usable, hyperparameters))
            usable = [self._completed(values, source) for source in usable]
            self.updates.append(self._values(values, usable) if hyperparameters and usable else {})
            self.names.append(_saved_names(values, group, matched) if takes_names else None)
            merged = {**values.declared, **group, **self.updates[-1]}
            self.forms.append(values.form_for(values.checked(merged, values.definition.__name__)))
        self._skips = self._skips_to_load()

    def commit(self) -> None:
        table = self.table
        for values, ramp in zip(table.groups, self._ramps, strict=True):
            values.follow(ramp)
        for values, group, update, names in zip(
            table.groups, table.param_groups, self.updates, self.names, strict=True
        ):
            if self._like_torch and update:
                # torch replaces the whole group, which drops keys that a scheduler has added.
                for key in group.keys() - update.keys() - _STRUCTURE - values.declared.keys():
                    if key not in FLAGS:
                        del group[key]
            group.update(update)
            group |= {SKIPS: self._skips} if SKIPS in group else {}
            group |= {} if names is None else {"param_names": names}
            values.written = {name: update.get(name, old) for name, old in values.written.items()}
            if values.borrowed is not None and "betas" in group:
                # A scheduler that cycles the momentum has just set that of the next update.
                is_cycled = SCHEDULER_TRACES["betas"] in group
                values.borrowed = (None,) if is_cycled else tuple(group["betas"])
            values.read(group)

    def saver(self, values: Group, source: Mapping[str, Any]) -> str:
        """The name of the rule that saved this group."""
        if RULE in source:
            return str(source[RULE]["name"])
        rule, own = values.definition, values.initial().keys() - _COMMON
        if not (self._like_torch or rule.opaque_state):
            for key in (key for key in _ONLY_IN if key in source and key not in rule.arguments):
                return _ONLY_IN[key]
        return rule.saver_in_torch(source) if not own or own & source.keys() else "another rule"

    def same_rule(self, values: Group, source: Mapping[str, Any]) -> bool:
        name, theirs = values.definition.__name__, self.saver(values, source)
        if self._like_torch and values.definition.switches_in_torch(theirs) is not None:
            return True
        problem = f"it was saved by {theirs}, where this recipe has {name}"
        if theirs != name:
            self._findings.problems.append(problem)
        return bool(theirs == name)

    def _skips_to_load(self) -> dict[str, Any]:
        """The saved state of the recipe's skips. What is left out starts afresh."""
        saved = dict(next((group[SKIPS] for group in self._saved.groups if SKIPS in group), {}))
        found, problems, result = {}, self._findings.problems, self._findings.result
        declared = run_state.declared(self.table.recipe)
        for (position, _), (label, length, _) in declared.items():
            if run_state.fits(value := saved.pop(label, None), length):
                found[position, label] = value.clone()
            else:
                problems.append(f"{label} {'is missing' if value is None else 'has another size'}")
        # A skip's state is one whole.
        broken = {at for (at, _), (label, *_) in declared.items() if (at, label) not in found}
        result.new.extend(label for (at, _), (label, *_) in declared.items() if at in broken)
        problems += [f"{label} has no place here" for label in saved]
        result.dropped.extend(saved)
        return {label: value for (at, label), value in found.items() if at not in broken}

    def _is_same_preset(self, values: Group, source: Mapping[str, Any]) -> bool:
        preset = self.table.recipe.presets.get(values.position)
        return preset is not None and preset.name == self._saved.origin_of(source).preset

    def _ramp(
        self, values: Group, sources: list[Mapping[str, Any]], hyperparameters: bool
    ) -> Ramp | None:
        """The saved run's, or one from its rate if the preset now has another schedule."""
        source = next((source for source in sources if "lr" in source), None)
        if source is None or "lr" not in values.scheduled or self._saved.progress is None:
            return None
        saved, updates = self._saved.origin_of(source), self._saved.progress.updates
        if not self._is_same_preset(values, source):
            return saved.ramp if hyperparameters and saved.ramp and saved.ramp.cools else None
        if saved.schedule == show(values.own_rate) and (hyperparameters or saved.ramp is None):
            return saved.ramp
        rate = values.argument("lr").checked(plainly(source["lr"]), values.definition.__name__)
        return Ramp.onto(values.own_rate, rate, updates) if updates else None

    def _completed(self, values: Group, source: Mapping[str, Any]) -> Mapping[str, Any]:
        """The saved group, as this optimizer must read it to make the same update."""
        if RULE not in source:
            return source
        if self._is_same_preset(values, source):
            return _with_own_numbers(values, source)
        if self._like_torch:
            return self._without_lr_scale(source)
        # These are left out at their default, and a distributed checkpoint drops them unasked.
        known, saved = values.definition.arguments, self._saved.origin_of(source).values
        added = {k: saved.get(k, known[k].default) for k in added_arguments(values.definition)}
        live = self.table.param_groups[len(self.forms)]
        wanted = (key for key in added if key in saved or key in live)
        found = {key: plainly(added[key]) for key in wanted}
        is_recorded = self._saved.run and self._saved.is_distributed
        return {**source, **found} if is_recorded else found | dict(source)

    def _without_lr_scale(self, source: Mapping[str, Any]) -> Mapping[str, Any]:
        """A drop-in ignores `lr_scale`, so it takes a recipe's into its rates."""
        run, scale = self._saved.run, source.get("lr_scale", 1)
        declared = source[RULE].get("declared", {}).get("lr_scale", 1)
        is_applied = run.applies_lr_scale if run else declared != 1
        if not is_applied or not isinstance(scale, int | float) or scale == 1:
            return source
        rates = {key: source[key] * scale for key in ("lr", "initial_lr") if key in source}
        return {**source, **rates, "lr_scale": 1.0}

    def _values(self, values: Group, sources: list[Mapping[str, Any]]) -> dict[str, Any]:
        """What a group takes from the saved groups that its parameters were in."""
        name, ours, first = values.definition.__name__, values.record()["declared"], sources[0]
        update = {key: plain(value) for key, value in first.items() if key not in _STRUCTURE}
        saver = first.get(RULE, {}).get("name", name)
        switch = (self._like_torch and values.definition.switches_in_torch(saver)) or {}
        update |= switch
        for source in sources:
            values.checked({**values.declared, **values.written, **source, **switch}, name)
        for key in values.scheduled:
            update.pop(SCHEDULER_TRACES.get(key, ""), None)
        ignored = [*values.scheduled, *["lr_scale"] * self._like_torch]
        added = [] if self._like_torch else added_arguments(values.definition)
        ours |= {key: plainly(values.declared[key]) for key in added}
        for key in (key for key in ours if key in first and key not in ignored):
            value = plainly(first[key])
            if any(plainly(source.get(key, value)) != value for source in sources):
                self._findings.problems.append(
                    f"parameters that share {name}'s {key} here had different ones"
                )
                del update[key]
            elif value != ours[key] and (key in added or not _was_driven(first, key)):
                difference = f"{name}'s {key} is {show(value)}, not {show(ours[key])}"
                self._findings.differences[difference] = None
        return update


def _with_own_numbers(values: Group, source: Mapping[str, Any]) -> Mapping[str, Any]:
    """A preset's numbers follow the run's length, so only those that were edited in it go on."""
    own, found = values.record()["declared"], dict(source)
    for key in (key for key in values.declared if key not in values.scheduled):
        if key not in own:
            found.pop(key, None)
        elif not (key in source and _was_driven(source, key)):
            found[key] = own[key]
    return found


def _saved_names(
    values: Group, group: Mapping[str, Any], matched: Mapping[TrainedParam, Entry]
) -> list[str] | None:
    """The saved names of a group that was matched by position. torch keeps them."""
    if not values.params or values.params[0] not in matched:
        return None
    names = matched[values.params[0]].group.get("param_names", ())
    return list(names) if is_sequence(names) and len(names) == len(group["params"]) else None


def _was_driven(group: Mapping[str, Any], key: str) -> bool:
    """Whether a scheduler, and not the recipe of that time, wrote this value."""
    declared = group[RULE].get("declared", {}).get(key) if RULE in group else None
    if declared is not None:
        return bool(plainly(group[key]) != plainly(declared))
    return SCHEDULER_TRACES.get(key) in group
