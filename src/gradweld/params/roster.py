"""Changing which parameters a table trains. Whatever raises here has changed nothing."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gradweld.compiler.lower import backends
from gradweld.errors import RecipeError
from gradweld.interop.tensors import checks, dtensor, overlap
from gradweld.params import agreement, edits
from gradweld.params.groups import Group, plainly
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.signatures import find_tuples, trace
from gradweld.params.state import StateStore
from gradweld.params.table import PROGRESS, RULE
from gradweld.recipe import parameters
from gradweld.recipe.arguments import nearest
from gradweld.recipe.directives import Freeze, Override
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.resolve import Assignment, Recipe
from gradweld.recipe.selectors import Selector
from gradweld.recipe.transform import Arguments


class Release(NamedTuple):
    """Frozen parameters to train from now on."""

    parameters: Sequence[Parameter]
    # With options they get groups of their own. With None they join the groups that they would
    # have been in, so that schedulers reach them.
    options: dict[str, Any] | None
    # The place among the groups for a new one. None is the end.
    place: int | None = None


class Roster:
    group_type = Group

    def __init__(self, store: StateStore, progress: Progress) -> None:
        self._table, self._team = store.table, store.team
        self._store, self._progress = store, progress

    def add(self, sources: list[Source], ties: Sequence[tuple[str, ...]] = ()) -> None:
        """Takes on parameters that the table does not know yet."""
        table, team = self._table, self._team
        new = [parameter for source in sources for parameter in source.parameters]
        first = not (table.parameters or table.groups)
        agreement.add_aliases(new, ties)

        def resolved() -> Any:
            self._check_new(sources, new)
            assignment = self._assign(sources)
            if assignment.stopped and team.topology.wrappers.ddp:
                raise RecipeError(
                    "freeze(stop_gradient=True) under DDP would leave it waiting for gradients "
                    "that never come. Turn requires_grad off before wrapping, or drop stop_gradient"
                )
            groups = self._groups_of(assignment)
            everyone = table.groups + groups
            self._check(everyone)
            find_tuples(table.recipe, everyone, table.parameters + new)
            return assignment, groups, trace(table, team, everyone)

        assignment, groups, traced = team.topology.together(resolved)
        if first:
            recipe, settings, coverage = table.recipe, table.settings, assignment.coverage
            team.adopt_pipeline(
                agreement.agree(team.topology, recipe, settings, coverage, groups, traced[1], ties)
            )
        table.list_parameters(
            table.parameters + new, table.frozen + assignment.frozen, table.idle + assignment.idle
        )
        live = self._new_entries(sources, groups, assignment)
        table.list_groups(table.groups + groups, table.param_groups + live)
        # A pipeline's stages trace each other's programs too, which they have only just heard of.
        self._store.rebuild(None if team.topology.pipelined else traced)
        self._begin([param for group in groups for param in group.params])
        frozen = set(assignment.frozen)
        for source in (source for source in sources if frozen and source.options):
            for parameter in frozen.intersection(source.parameters):
                parameter.options = source.options
        for parameter in assignment.stopped:
            parameter.tensor.requires_grad_(False)

    def add_group(self, source: Source) -> None:
        """Adds new parameters, or unfreezes ones that the recipe has frozen."""
        frozen = {parameter.tensor: parameter for parameter in self._table.frozen}
        if source.parameters and all(parameter.tensor in frozen for parameter in source.parameters):
            batch = [frozen[parameter.tensor] for parameter in source.parameters]
            with self.releasing([Release(batch, source.options)]) as params:
                self._begin(params)
        else:
            self.add([source])

    def unfreeze(self, on: Selector, values: dict[str, Any]) -> None:
        batch = [parameter for parameter in self._table.frozen if on.matches(parameter)]
        if not batch:
            hint = nearest(repr(on), [parameter.name for parameter in self._table.frozen])
            raise RecipeError(
                f"unfreeze: {on!r} selects no parameter that gw.freeze has frozen"
                + (hint and f". The nearest are {hint}")
            )
        known = {name for rule in self._table.recipe.rules.values() for name in rule.arguments}
        for key in values.keys() - known:
            raise RecipeError(
                f"unfreeze: no rule has {key!r}. The nearest are {nearest(key, known)}"
            )
        with self.releasing([Release(batch, values or None)]) as params:
            self._begin(params)

    @contextmanager
    def releasing(self, batches: Sequence[Release]) -> Iterator[list[TrainedParam]]:
        """Trains frozen parameters from now on. If the block raises, they are frozen again."""
        table = self._table
        members = [(group, list(group.params)) for group in table.groups]
        listed = [(live, live["params"][:], live.get("param_names")) for live in table.param_groups]
        frozen, idle = table.frozen, table.idle
        chosen = {
            parameter: parameter.options for batch in batches for parameter in batch.parameters
        }
        stopped = [p.tensor for p in chosen if not p.tensor.requires_grad]
        stopped = [
            tensor for tensor in stopped if tensor.is_floating_point() or tensor.is_complex()
        ]

        def release() -> None:
            if stopped and self._team.topology.wrappers.ddp:
                raise RecipeError(
                    "DDP never averages the gradient of a parameter that needed none when it was "
                    "wrapped. Leave requires_grad on, and use gw.freeze alone"
                )
            for tensor in stopped:
                tensor.requires_grad_(True)
            for batch in batches:
                self._release(*batch)
            self._check(table.groups)
            self._store.rebuild()

        try:
            self._team.topology.together(release)
            yield [param for param in table.params if param.source in chosen]
        except BaseException:
            for tensor in stopped:
                tensor.requires_grad_(False)
            for group, params in members:
                group.params = params
            for live, tensors, names in listed:
                live["params"][:] = tensors
                live |= {} if names is None else {"param_names": names}
            for parameter, options in chosen.items():
                parameter.released, parameter.options = False, options
                self._store.state.pop(parameter.tensor, None)
            table.list_parameters(table.parameters, frozen, idle)
            table.list_groups([group for group, _ in members], [live for live, _, _ in listed])
            self._store.rebuild()
            raise

    def follow(self) -> None:
        """Takes on the tensors that other code has put in `param_groups`."""
        self._take_groups()
        self._team.find_anew(self._table.model, self._table.tensors)

    def new_group(self, rule: int, declared: Arguments) -> Group:
        group = self.group_type(rule, self._table.recipe.rules[rule].definition, declared)
        ramps = (other.ramp for other in self._table.groups if other.ramp and other.ramp.cools)
        if "lr" in group.scheduled and (ramp := next(ramps, None)):
            group.follow(ramp._replace(rate=group.at(ramp.start)["lr"]))
        return group

    def _take_groups(self) -> None:
        table = self._table
        edits.follow_swaps(table.groups, table.param_groups, self._store.state)
        table.list_groups(table.groups, table.param_groups)

    def _begin(self, params: Sequence[TrainedParam]) -> None:
        """Lets transforms change the weights of parameters that they have just taken on."""
        with torch.no_grad():
            for position, transform in self._table.recipe.with_begin.items():
                for param in (p for p in params if p.format is not None and position in p.chain):
                    transform.definition.begin(param.tensor, param.state)

    def _assign(self, sources: Sequence[Source]) -> Assignment:
        return self._table.recipe.assign(sources)

    def _groups_of(self, assignment: Assignment) -> list[Group]:
        groups: list[Group] = []
        params: dict[Parameter, TrainedParam] = {}
        for resolved in assignment.groups:
            groups.append(group := self.new_group(resolved.rule, resolved.values))
            for member in resolved.members:
                number = len(self._table.params) + len(params)
                param = TrainedParam(number, member.parameter, member.chain, len(groups) - 1)
                params[member.parameter] = param
                group.params.append(param)
        return groups

    def _check(self, groups: Sequence[Group]) -> None:
        """Refuses weights that cannot be trained."""
        params = [p for group in groups for p in group.params if self._is_checked(p.tensor)]
        weights = [param.local for param in params]
        for param, weight in zip(params, weights, strict=True):
            checks.check_trainable(weight, param.name)
            if weight is not param.tensor and dtensor.is_distributed(param.tensor):
                dtensor.shard_of(param.tensor, param.name)
            if not (param.tensor.is_leaf or param.tensor.retains_grad):
                raise RecipeError(f"{param.name} is not a leaf tensor, so it gets no gradient")
        devices = {w.device: p for w, p in zip(weights[::-1], params[::-1], strict=True)}
        for device, param in devices.items():
            backends.choose(self._table.settings.backend, device, param.name)
        overlap.Written(weights, lambda i: params[i].name).check()

    def _is_checked(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def _check_new(self, sources: Sequence[Source], new: Sequence[Parameter]) -> None:
        if not (new or self._table.parameters or self._team.topology.pipelined):
            raise RecipeError("the optimizer got no parameters")
        self._refuse_known(new)
        if any(RULE in source.options for source in sources):
            warnings.warn(
                "these groups have been those of another optimizer, whose values in them replace "
                "the recipe's. Pass new dicts, with only the values that you mean",
                stacklevel=2,
            )
        parameters.check_names([*self._table.parameters, *new])

    def _refuse_known(self, new: Sequence[Parameter]) -> None:
        known = {id(parameter.tensor): parameter.name for parameter in self._table.parameters}
        for parameter in (p for p in new if id(p.tensor) in known):
            raise RecipeError(f"{known[id(parameter.tensor)]} is already in the optimizer")

    def _new_entries(
        self, sources: Sequence[Source], groups: Sequence[Group], assignment: Assignment
    ) -> list[dict[str, Any]]:
        """What `param_groups` gains with these groups."""
        return [self._live(g, r.extras) for g, r in zip(groups, assignment.groups, strict=True)]

    def _live(self, group: Group, extras: dict[str, Any]) -> dict[str, Any]:
        """The group's entry in `param_groups`."""
        live = self._members(group) | group.initial() | extras
        live |= {PROGRESS: vars(self._progress), RULE: group.record()}
        if any("betas" in rule.arguments for rule in self._table.recipe.rules.values()):
            group.borrow_betas(live)
        return live

    def _members(self, group: Group) -> dict[str, Any]:
        names = {"param_names": [param.name for param in group.params]} if self._table.named else {}
        return {"params": [param.tensor for param in group.params], **names}

    def _release(
        self, batch: Sequence[Parameter], options: dict[str, Any] | None, place: int | None
    ) -> None:
        table = self._table
        # Entries that do nothing stand in for the freezes, so that the others keep their positions.
        entries = [Override(e.on, {}) if isinstance(e, Freeze) else e for e in table.recipe.entries]
        sources: dict[int, Source] = {}
        for parameter in batch:
            given = (parameter.options or {}) | (options or {})
            sources.setdefault(id(parameter.options), Source([], given)).parameters.append(
                parameter
            )
        assignment = Recipe(entries).assign(list(sources.values()))
        order = {parameter: place for place, parameter in enumerate(table.parameters)}
        groups, live = list(table.groups), list(table.param_groups)
        for new, resolved in zip(self._groups_of(assignment), assignment.groups, strict=True):
            alike = (
                i for i, old in enumerate(groups) if options is None and _declared_alike(old, new)
            )
            if (number := next(alike, None)) is None:
                number = len(groups) if place is None else place
                groups.insert(number, new)
                live.insert(number, self._live(new, resolved.extras))
            else:
                group = groups[number]
                group.params = sorted(group.params + new.params, key=lambda p: order[p.source])
                live[number].update(self._members(group))
        # A checkpoint holds no schedule, so a load cannot repeat an `unfreeze` that was given one.
        repeatable = not any(map(_has_schedule, (options or {}).values()))
        for parameter in batch:
            parameter.released, parameter.options = repeatable, options
        released = set(batch)
        frozen = [parameter for parameter in table.frozen if parameter not in released]
        table.list_parameters(table.parameters, frozen, table.idle + assignment.idle)
        table.list_groups(groups, live)
        find_tuples(table.recipe, groups, table.parameters)


def _has_schedule(value: Any) -> bool:
    return any(map(callable, value if isinstance(value, tuple | list) else [value]))


def _declared_alike(a: Group, b: Group) -> bool:
    return a.position == b.position and all(
        plainly(value) == plainly(b.declared[name]) for name, value in a.declared.items()
    )
