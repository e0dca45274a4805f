"""An optimizer's parameters, groups and state, kept in step with outside edits.

Schedulers, trainers and users all write into `param_groups`, `state` and the tensors themselves.
Nothing here trusts that any of them is as the last step left it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.distributed.topology import Topology
from gradweld.errors import RecipeError
from gradweld.lower import backends
from gradweld.params import agreement
from gradweld.params.groups import Group, TransformValues
from gradweld.params.memory import Gradients, TensorTable
from gradweld.params.param import TrainedParam
from gradweld.params.progress import FORMAT, Progress
from gradweld.params.state import StateStore
from gradweld.params.traces import Traces
from gradweld.params.tracked import Cache, Entries, States
from gradweld.recipe import chain, parameters
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.resolve import Assignment, Recipe
from gradweld.settings import Settings
from gradweld.tensors import checks, dtensor, overlap

# The keys of a group that belong to gradweld.
PROGRESS, RULE = "gradweld", "gradweld_rule"


class ParamTable:
    traces: Traces
    store: StateStore
    # The numbers of all transforms and groups. `TransformValues.places` says where each is.
    arguments: np.ndarray

    def __init__(
        self, recipe: Recipe, settings: Settings, model: torch.nn.Module | None, topology: Topology
    ) -> None:
        self.recipe = recipe
        self.settings = settings
        self.model = model
        self.topology = topology
        self.pipeline = agreement.Pipeline()
        self.progress = Progress(FORMAT, settings.first_scale)
        self.param_groups: list[dict[str, Any]] = []
        self.state: Any = States(dict)
        # Other code has been given state tensors, so a load must not overwrite them.
        self.state_is_shared = False
        # In the order of `param_groups`.
        self.groups: list[Group] = []
        self.params: list[TrainedParam] = []
        self.tensors: list[torch.Tensor] = []
        self.sharded = False
        # All that were given, in that order, and those of them that are not trained.
        self.parameters: list[Parameter] = []
        self.frozen: list[Parameter] = []
        self.idle: list[Parameter] = []
        # The transforms other than rules, whose values are the same for all groups.
        self.others = {
            position: TransformValues(position, transform.definition, transform.arguments)
            for position, transform in recipe.transforms.items()
            if position not in recipe.rules
        }
        self.cache = Cache()
        self._varying = [other for other in self.others.values() if other.varies]
        self._forms: list[Form] = []

    @property
    def named(self) -> bool:
        return bool(self.parameters and self.parameters[0].names)

    def all_tensors(self) -> list[torch.Tensor]:
        """Those that are in `param_groups` now."""
        return [tensor for group in self.param_groups for tensor in group["params"]]

    def lists_its_groups(self) -> bool:
        """False once other code has changed which tensors are in `param_groups`."""
        groups, live = self.groups, self.param_groups
        return len(groups) == len(live) and all(map(Group.has_its_tensors, groups, live))

    def refresh(self, advance: bool) -> None:
        """Catches up with edits of `param_groups` and `state`, and updates `arguments`.

        With `advance`, schedules move to the coming update. Without, nothing visible changes.
        """
        groups, live = self.groups, self.param_groups
        updates = self.progress.updates if advance else max(self.progress.updates - 1, 0)
        for other in self._varying:
            other.take({**other.declared, **other.at(updates)})
        stale = self.cache.tensors is None or self.store.counters_moved()
        for group, values, form in zip(groups, live, self._forms, strict=True):
            if advance and (group.scheduled or group.borrowed):
                group.advance(values, updates)
            group.read(values)
            stale = stale or group.form is not form
        if stale:
            self.rebuild()

    def check_tensors(self, first: int, stop: int) -> None:
        """Follows changes in the memory of these parameters' weights and state."""
        if self.cache.tensors is None or not self.cache.tensors.unchanged(first, stop):
            self._conform(needed=())

    def bind(self, gradients: Gradients, first: int = 0) -> Gradients:
        """Checks the gradients of the parameters from number `first` on, after `check_tensors`.

        It gives them as kernels read them, and leaves their pointers in `cache.tensors`.
        """
        stop, tensors = first + len(gradients), self.cache.tensors or self._conform(needed=())
        if not tensors.gradients.compare(gradients, first, first, stop):
            return gradients
        numbers = (first + np.flatnonzero(tensors.gradients.changed[first:stop])).tolist()
        # They count as checked only once all checks have passed.
        tensors.gradients.forget(numbers)
        if unready := [self.params[n] for n in numbers if self.params[n].format is None]:
            self._conform(unready)
            return self.bind(gradients, first)
        gradients = list(gradients)
        if tensors.admit(gradients, first, numbers):
            self.cache.executors.clear()
        return gradients

    def require(self, params: Collection[TrainedParam]) -> None:
        """Raises unless these parameters can take part in a step."""
        tensors = self.cache.tensors
        fit = tensors is not None and tensors.unchanged(0, len(self.params))
        if not fit or any(param.format is None for param in params):
            self._conform(params)

    def add(self, sources: list[Source], ties: Sequence[tuple[str, ...]] = ()) -> None:
        """Takes on more parameters. If it raises, it has changed nothing."""
        new = [parameter for source in sources for parameter in source.parameters]
        agreement.add_aliases(new, ties)
        assignment, groups, traced = self.topology.together(lambda: self._resolve(sources, new))
        if not self.parameters:
            self.pipeline = agreement.agree(
                self.topology,
                self.recipe,
                self.settings,
                assignment.coverage,
                groups,
                traced[1],
                ties,
            )
        self.extend(groups, new, assignment.frozen, assignment.idle)
        for group, resolved in zip(groups, assignment.groups, strict=True):
            live: dict[str, Any] = {"params": list(group.tensors)}
            if self.named:
                live["param_names"] = [param.name for param in group.params]
            live |= group.initial() | resolved.extras
            self.param_groups.append(live | {PROGRESS: vars(self.progress), RULE: group.record()})
            if any("betas" in rule.arguments for rule in self.recipe.rules.values()):
                group.borrow_betas(self.param_groups[-1])
        # A pipeline's stages trace each other's programs too, which they have only just heard of.
        self.rebuild(None if self.topology.pipelined else traced)
        with torch.no_grad():
            for param in (param for group in groups for param in group.params if param.state):
                for position in param.chain:
                    self.recipe.transforms[position].definition.begin(param.tensor, param.state)
        for parameter in assignment.stopped:
            parameter.tensor.requires_grad_(False)

    def extend(
        self,
        groups: list[Group],
        given: list[Parameter],
        frozen: list[Parameter],
        idle: list[Parameter],
    ) -> None:
        """Lists parameters that are already resolved. `refresh` or `rebuild` must follow."""
        self.groups += groups
        for group in groups:
            group.tensors = [param.tensor for param in group.params]
            self.params += group.params
            self.tensors += group.tensors
        self._forms += [group.form for group in groups]
        self.parameters += given
        self.frozen += frozen
        self.idle += idle

    def join(self, wrapped: torch.nn.Module) -> None:
        """Finds the ranks anew, from wrappers that a trainer put around the model."""
        self.refresh(advance=False)
        self.topology = Topology.find(wrapped, self.tensors, *self.topology.given)
        self.rebuild()

    def trace(
        self, groups: Sequence[Group], forms: Sequence[Form]
    ) -> tuple[Traces, list[Signature]]:
        """The programs, and each parameter's signature, if the groups had these forms."""
        signatures: list[Signature] = []
        # Equal signatures are one object, so that they can be told apart by identity.
        examples: dict[Signature, tuple[Signature, str]] = {}
        for group, form in zip(groups, forms, strict=True):
            known: dict[tuple[Any, ...], Signature] = {}
            by_position = {i: other.form for i, other in self.others.items()} | {
                group.position: form
            }
            for param in group.params:
                ndim, owners, partnered = (
                    param.tensor.ndim,
                    param.source.owners,
                    bool(param.partner),
                )
                if (key := (param.chain, ndim, partnered, *owners)) not in known:
                    links = tuple((position, by_position[position]) for position in param.chain)
                    signature = Signature(links, ndim, chain.traits_of(owners, partnered))
                    known[key] = examples.setdefault(signature, (signature, param.name))[0]
                signatures.append(known[key])
        names = self.pipeline.signatures | dict(examples.values())
        return Traces(self.recipe, self.settings, names, self.topology.alone), signatures

    def rebuild(self, traced: tuple[Traces, list[Signature]] | None = None) -> None:
        """Traces the programs, and gives each parameter the state that they need."""
        self.cache.clear()
        self._forms = [group.form for group in self.groups]
        self.traces, signatures = traced or self.trace(self.groups, self._forms)
        self.store = StateStore(self.traces, self.settings, len(self.params))
        self.sharded = any(map(dtensor.is_distributed, self.tensors))
        if not isinstance(self.state, States):
            self.state = States(dict, self.state)
        self.state.changed = on_edit = functools.partial(_clear, weakref.ref(self.cache))
        for param, signature in zip(self.params, signatures, strict=True):
            entries = self.state.get(param.tensor, {})
            if not isinstance(entries, Entries):
                if not isinstance(entries, Mapping):
                    raise RecipeError(f"the state of {param.name} must be a dict; got {entries!r}")
                self.state[param.tensor] = entries = Entries(entries)
            entries.changed = on_edit
            param.signature, param.state = signature, entries
        self._publish_arguments()
        self._conform(needed=[p for p in self.params if p.tensor.requires_grad or p.state])

    def initial(self, param: TrainedParam, signature: Signature) -> dict[str, Any]:
        """The values of the state that does not start at zero."""
        starts: dict[str, Any] = {}
        for position in self.recipe.with_initial.keys() & param.chain:
            link = next(link for link in self.traces.links(signature) if link.position == position)
            values = self.others.get(position) or self.groups[param.group]
            arguments = {**values.declared, **values.at(0)}
            found = link.definition.initial(arguments, param.source, self.settings.seed)
            starts |= {link.states[name].key: value for name, value in found.items()}
        return starts

    def _publish_arguments(self) -> None:
        everyone = [*self.others.values(), *self.groups]
        self.arguments, start = np.zeros(sum(len(values.numbers) for values in everyone)), 0
        for values in everyone:
            values.publish(self.arguments, start)
            start += len(values.numbers)

    def _conform(self, needed: Collection[TrainedParam]) -> TensorTable:
        """Fits all state to the weights as they are now.

        A parameter that fails is left out of steps. It raises only if it is `needed`, or if it has
        an accumulator, and so may be updated without a gradient.
        """
        self.cache.clear()
        needed = set(needed)
        for param in self.params:
            param.format = None
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            for param in self.params:
                if not (param in needed or param.state or param.tensor.requires_grad):
                    continue
                try:
                    for each in param.partner, param:
                        if each is not None and each.format is None:
                            self.store.conform(each, self.initial)
                except RecipeError:
                    if param in needed or self.recipe.holder in param.chain:
                        raise
        self.cache.tensors = tensors = TensorTable(self.params)
        return tensors

    def _resolve(
        self, sources: list[Source], new: list[Parameter]
    ) -> tuple[Assignment, list[Group], tuple[Traces, list[Signature]]]:
        if not new and not self.parameters and not self.topology.pipelined:
            raise RecipeError("the optimizer got no parameters")
        known = {id(parameter.tensor): parameter.name for parameter in self.parameters}
        for parameter in (p for p in new if id(p.tensor) in known):
            raise RecipeError(f"{known[id(parameter.tensor)]} is already in the optimizer")
        parameters.check_names(self.parameters + new)
        assignment = self.recipe.assign(sources)
        if assignment.stopped and self.topology.wrappers.ddp:
            raise RecipeError(
                "freeze(stop_gradient=True) under DDP would leave it waiting for gradients that "
                "never come. Turn requires_grad off before wrapping, or drop stop_gradient"
            )
        groups = self._new_groups(assignment)
        everyone = self.groups + groups
        self._check([p for group in everyone for p in group.params if p.tensor.requires_grad])
        return assignment, groups, self.trace(everyone, [group.form for group in everyone])

    def _new_groups(self, assignment: Assignment) -> list[Group]:
        groups: list[Group] = []
        params: dict[Parameter, TrainedParam] = {}
        for number, resolved in enumerate(assignment.groups, len(self.groups)):
            group = Group(
                resolved.rule, self.recipe.rules[resolved.rule].definition, resolved.values
            )
            for member in resolved.members:
                count = len(self.params) + len(params)
                params[member.parameter] = TrainedParam(
                    count, member.parameter, member.chain, number
                )
                group.params.append(params[member.parameter])
            groups.append(group)
        for member in (m for resolved in assignment.groups for m in resolved.members if m.partner):
            if member.partner not in params:
                assert member.partner is not None
                names = member.parameter.name, member.partner.name
                raise RecipeError(f"{names[0]} is paired with {names[1]}, which is frozen")
            params[member.parameter].partner = params[member.partner]
        return groups

    def _check(self, params: Sequence[TrainedParam]) -> None:
        weights = dtensor.locals_of([param.tensor for param in params])
        for param, weight in zip(params, weights, strict=True):
            checks.check_trainable(weight, param.name)
            if weight is not param.tensor:
                dtensor.shard_of(param.tensor, param.name)
            if not param.tensor.is_leaf:
                raise RecipeError(f"{param.name} is not a leaf tensor, so it gets no gradient")
        for device, param in {
            w.device: p for w, p in zip(weights[::-1], params[::-1], strict=True)
        }.items():
            backends.choose(self.settings.backend, device, param.name)
        overlap.Written(weights, lambda i: params[i].name).check()


def _clear(cache: weakref.ref[Cache]) -> None:
    # A weak reference, as the cache holds the state: a cycle would keep it until a collection.
    if (alive := cache()) is not None:
        alive.clear()
