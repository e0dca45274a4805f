"""The roster: an optimizer's parameters, groups and state, kept in step with outside edits.

Schedulers, trainers and users all write into `param_groups` and `state`. Nothing here trusts
that either is as the last step left it.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.launch import backends, layout
from gradweld.launch.item import Key
from gradweld.ranks import shards
from gradweld.ranks.peers import Peers
from gradweld.recipe import parameters
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.resolve import Assignment, Recipe, uncovered
from gradweld.step import agreement, storage
from gradweld.step.agreement import Pipeline
from gradweld.step.fitness import check_trainable
from gradweld.step.groups import GroupValues, Values
from gradweld.step.programs import Programs
from gradweld.step.progress import FORMAT, Progress
from gradweld.step.settings import Settings
from gradweld.step.state import Slot, Store
from gradweld.step.tracked import Cache, Entries, States

# The keys of a group that belong to gradweld.
PROGRESS, RULE = "gradweld", "gradweld_rule"


class Roster:
    def __init__(
        self, recipe: Recipe, settings: Settings, model: torch.nn.Module | None, peers: Peers
    ) -> None:
        self.peers = peers
        self.pipeline = Pipeline()
        self.recipe = recipe
        self.settings = settings
        self.model = model
        self.progress = Progress(FORMAT, settings.first_scale)
        self.param_groups: list[dict[str, Any]] = []
        self.state: Any = States(dict)
        # In the order of `param_groups`.
        self.slots: list[Slot] = []
        self.groups: list[tuple[GroupValues, list[Slot]]] = []
        # In the order in which they were given, trained or not.
        self.parameters: list[Parameter] = []
        self.frozen: list[Parameter] = []
        self.idle: list[Parameter] = []
        self.others = {
            position: Values(position, transform.definition, transform.arguments)
            for position, transform in recipe.transforms.items()
            if position not in recipe.rules
        }
        self.store = Store(0)
        self.runs = Cache()
        self.tensors: list[torch.Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("programs", "store", "runs")}

    def restore(self) -> None:
        """Rebuilds what a copy or a pickle leaves out."""
        self.runs = Cache()
        for group in self.param_groups:
            group[PROGRESS] = vars(self.progress)
        self.rebuild()

    def add(self, sources: list[Source], ties: Sequence[tuple[str, ...]] = ()) -> None:
        """Takes on more parameters. If it raises, it has changed nothing."""
        new = [parameter for source in sources for parameter in source.parameters]
        agreement.add_aliases(new, ties)
        assignment, groups, signatures = self.peers.together(lambda: self._resolve(sources, new))
        slots = [slot for _, members in groups for slot in members]
        if not self.parameters:
            firsts = [values.initial() for values, members in groups for _ in members]
            treatments = list(zip(signatures, firsts, strict=True))
            self.pipeline = agreement.agree(
                self.peers, self.recipe, self.settings, assignment.coverage, slots, treatments, ties
            )

        self.groups += groups
        self.slots += slots
        self.parameters += new
        self.frozen += assignment.frozen
        self.idle += assignment.idle
        for (values, members), resolved in zip(groups, assignment.groups, strict=True):
            group: dict[str, Any] = {"params": [slot.tensor for slot in members]}
            if self.named:
                group["param_names"] = [slot.name for slot in members]
            group |= values.initial() | resolved.extras
            self.param_groups.append(group | {PROGRESS: vars(self.progress), RULE: values.record()})
            if any("betas" in rule.arguments for rule in self.recipe.rules.values()):
                values.borrow_betas(self.param_groups[-1])
        self.rebuild()
        with torch.no_grad():
            for slot in (slot for slot in slots if slot.state):
                for transform in (self.recipe.transforms[i] for i in slot.member.chain):
                    transform.definition.begin(slot.tensor, slot.state)
        for parameter in assignment.stopped:
            parameter.tensor.requires_grad_(False)

    def _resolve(
        self, sources: list[Source], new: list[Parameter]
    ) -> tuple[Assignment, list[tuple[GroupValues, list[Slot]]], list[Signature]]:
        if not new and not self.parameters and not self.peers.pipelined:
            raise RecipeError("the optimizer got no parameters")
        known = {id(parameter.tensor): parameter.name for parameter in self.parameters}
        for parameter in (p for p in new if id(p.tensor) in known):
            raise RecipeError(f"{known[id(parameter.tensor)]} is already in the optimizer")
        parameters.check_names(self.parameters + new)
        assignment = self.recipe.assign(sources)
        if assignment.stopped and self.peers.wrappers.ddp:
            raise RecipeError(
                "freeze(stop_gradient=True) under DDP would leave it waiting for gradients that "
                "never come. Turn requires_grad off before wrapping, or drop stop_gradient"
            )
        groups = self._new_groups(assignment)
        everyone = self.groups + groups
        self._check([slot for _, members in everyone for slot in members])
        _, signatures = self.programs_for(everyone, [values.form for values, _ in everyone])
        return assignment, groups, signatures

    @property
    def named(self) -> bool:
        return bool(self.parameters and self.parameters[0].names)

    def signatures(self, members: Sequence[Slot], values: Values, form: Form) -> list[Signature]:
        forms = {position: other.form for position, other in self.others.items()}
        forms[values.position] = form
        return [
            Signature(
                tuple((position, forms[position]) for position in slot.member.chain),
                slot.tensor.ndim,
                slot.member.traits,
            )
            for slot in members
        ]

    def programs_for(
        self, groups: Sequence[tuple[GroupValues, list[Slot]]], forms: Sequence[Form]
    ) -> tuple[Programs, list[Signature]]:
        """The programs, and each slot's signature, if the groups had these forms."""
        signatures: list[Signature] = []
        names: dict[Signature, str] = {}
        for (values, members), form in zip(groups, forms, strict=True):
            signatures += self.signatures(members, values, form)
        for slot, signature in zip((s for _, ss in groups for s in ss), signatures, strict=True):
            names.setdefault(signature, slot.name)
        if self.peers.pipelined:
            names = self.pipeline.signatures | names
        return Programs(self.recipe, self.settings, names, self.peers.alone), signatures

    def rebuild(self) -> None:
        """Traces the programs, and gives each parameter the state that they need."""
        self.runs.expire()
        forms = [values.form for values, _ in self.groups]
        self.programs, signatures = self.programs_for(self.groups, forms)
        self.store = Store(len(self.slots))
        self.tensors[:] = [slot.tensor for slot in self.slots]
        # The shardings of the last gradients, if each was its parameter's.
        self.fitting_specs: list[Any] = []
        self.sharded = any(map(shards.is_distributed, self.tensors))
        if not isinstance(self.state, States):
            self.state = States(dict, self.state)
        for slot, signature in zip(self.slots, signatures, strict=True):
            entries = self.state[slot.tensor]
            if not isinstance(entries, Mapping):
                raise RecipeError(f"the state of {slot.name} must be a dict; got {entries!r}")
            if not isinstance(entries, Entries):
                self.state[slot.tensor] = Entries(entries)
            slot.signature, slot.state = signature, self.state[slot.tensor]
            if slot.tensor.requires_grad or slot.state:
                self.conform(slot)
        runs = weakref.ref(self.runs)
        for tracked in (self.state, *map(self.state.__getitem__, self.tensors)):
            tracked.changed = functools.partial(_expire, runs)
        self._forms, self.runs.stale = forms, False

    def conform(self, slot: Slot) -> None:
        check_trainable(slot.local, slot.name)
        slot.locate()
        wanted = storage.stored(slot, self.programs.states[slot.signature], self.settings)
        self.store.conform(slot, wanted, lambda: self.initial(slot))

    def initial(self, slot: Slot, signature: Signature | None = None) -> dict[str, Any]:
        """The values of the state that does not start at zero."""
        starts: dict[str, Any] = {}
        for link in self.programs.links(signature or slot.signature):
            values = self.others.get(link.position) or self.groups[slot.group][0]
            arguments = {**values.declared, **values.at(0)}
            found = link.definition.initial(arguments, slot.member.parameter, self.settings.seed)
            starts |= {link.states[name].key: value for name, value in found.items()}
        return starts

    def numbers(self, advance: bool) -> tuple[dict[Key, Any], list[dict[Key, float]]]:
        """Catches up with outside edits, and gives the transforms' numbers, shared and by group.

        With `advance`, schedules move to the coming update. Without, nothing visible changes.
        """
        swapped = self._follow_swaps()
        updates = self.progress.updates if advance else max(self.progress.updates - 1, 0)
        shared: dict[Key, Any] = {}
        for other in self.others.values():
            shared |= other.numbers({**other.declared, **other.at(updates)})
        by_group = []
        for (values, _), group in zip(self.groups, self.param_groups, strict=True):
            if advance:
                values.advance(group, updates)
            by_group.append(values.read(group))
        moved = swapped or self.store.counters_moved()
        if moved or self.runs.stale or self._forms != [v.form for v, _ in self.groups]:
            self.rebuild()
        return shared, by_group

    def join(self, wrapped: torch.nn.Module) -> None:
        """Finds the ranks anew, from wrappers that a trainer put around the model."""
        self.numbers(advance=False)
        self.peers = Peers(wrapped, self.tensors, *self.peers.given)
        self.rebuild()

    def check_untrained(self) -> None:
        for parameter in self.idle:
            if parameter.tensor.grad is not None:
                raise uncovered(parameter)

    def check_not_replaced(self, slots: Sequence[Slot]) -> None:
        """Refuses to go on if the model no longer uses these parameters, which have no gradient."""
        if self.model is None or not slots:
            return
        (source,) = parameters.collect(self.model)
        current = {name: p.tensor for p in source.parameters for name in p.names}
        for slot in slots:
            tensor = current.get(slot.name, slot.tensor)
            if tensor is not slot.tensor and tensor.grad is not None:
                raise RecipeError(
                    f"the model's {slot.name} is no longer the tensor that the optimizer holds, as "
                    "after load_state_dict(assign=True). Build the optimizer after that"
                )

    def _follow_swaps(self) -> bool:
        """Accelerate replaces the tensors in the groups when it shards a model."""
        lists = [group["params"] for group in self.param_groups]
        if list(map(len, lists)) != [len(members) for _, members in self.groups]:
            raise RecipeError(
                "parameters were added to or taken from param_groups. Use add_param_group"
            )
        if all(map(operator.is_, itertools.chain(*lists), self.tensors)):
            return False
        tensors = list(itertools.chain(*lists))
        places = {id(slot.tensor): slot for slot in self.slots}
        for slot, tensor in zip(self.slots, tensors, strict=True):
            # State follows a replacement by its place, which would mix up that of two parameters.
            if places.setdefault(id(tensor), slot) is not slot:
                raise RecipeError(
                    f"{places[id(tensor)].name} has taken the place of {slot.name} in "
                    "param_groups. Keep their order, or build a new optimizer"
                )
            if getattr(tensor, "shape", None) != slot.tensor.shape:
                raise RecipeError(
                    f"{slot.name} was replaced in param_groups by one of another shape"
                )
        states = [self.state.pop(slot.tensor, {}) for slot in self.slots]
        for slot, tensor, state in zip(self.slots, tensors, states, strict=True):
            slot.tensor = slot.member.parameter.tensor = tensor
            self.state[tensor] = self.state.get(tensor) or state
        self.peers = Peers(self.model, tensors, *self.peers.given)
        return True

    def _new_groups(self, assignment: Assignment) -> list[tuple[GroupValues, list[Slot]]]:
        groups: list[tuple[GroupValues, list[Slot]]] = []
        slots: dict[Parameter, Slot] = {}
        for group in assignment.groups:
            values = GroupValues(group.rule, self.recipe.rules[group.rule].definition, group.values)
            groups.append((values, []))
            for member in group.members:
                parameter = member.parameter
                slots[parameter] = slot = Slot(
                    number=len(self.slots) + len(slots),
                    name=parameter.name,
                    tensor=parameter.tensor,
                    state={},
                    group=len(self.groups) + len(groups) - 1,
                    identity=parameter.identity(self.settings.seed),
                    member=member,
                )
                groups[-1][1].append(slot)
        for slot in slots.values():
            if (partner := slot.member.partner) is not None:
                if partner not in slots:
                    raise RecipeError(f"{slot.name} is paired with {partner.name}, which is frozen")
                slot.partner = slots[partner]
        return groups

    def _check(self, slots: Sequence[Slot]) -> None:
        trained = [slot for slot in slots if slot.tensor.requires_grad]
        for slot in trained:
            check_trainable(slot.local, slot.name)
            slot.locate()
            if not slot.tensor.is_leaf:
                raise RecipeError(f"{slot.name} is not a leaf tensor, so it gets no gradient")
            backends.choose(self.settings.backend, slot)
        layout.refuse_overlap([slot.local for slot in trained], lambda i: trained[i].name)


def _expire(runs: weakref.ref[Cache]) -> None:
    # A weak reference, as the runs hold the state: a cycle would keep it all until a collection.
    if (cache := runs()) is not None:
        cache.expire()
