"""An optimizer's parameters, groups and state, kept in step with outside edits.

Schedulers, trainers and users all write into `param_groups`, `state` and the tensors themselves.
Nothing here trusts that any of them is as the last step left it.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.compiler import views
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.plan import codecs
from gradweld.errors import RecipeError
from gradweld.interop.distributed.topology import Topology
from gradweld.interop.tensors import dtensor, sparse
from gradweld.interop.tensors.pairs import read_as_pairs
from gradweld.params import agreement, like_torch, lr_scale
from gradweld.params.blocks import Blocks
from gradweld.params.groups import Group, TransformValues
from gradweld.params.lent import Lent
from gradweld.params.memory import Gradients, TensorTable
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.rows import ListedRows
from gradweld.params.settings import Settings
from gradweld.params.sparse import RowProofs, lists_rows
from gradweld.params.state import StateStore
from gradweld.params.traces import Traces
from gradweld.params.tracked import Cache, Entries, Polled, States
from gradweld.recipe import chain
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import Arguments

# The keys of a group that belong to gradweld.
PROGRESS, RULE = "gradweld", "gradweld_rule"


class ParamTable:
    traces: Traces
    store: StateStore
    # The numbers of all transforms and groups. `TransformValues.places` says where each is.
    arguments: np.ndarray
    # The keys of a parameter's state that programs use. Any others are other code's.
    state_keys: set[str]

    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        model: torch.nn.Module | None,
        topology: Topology,
        like_torch: bool,
    ) -> None:
        """`like_torch` is true for a drop-in, whose groups and state mean what torch's do."""
        self.like_torch = like_torch
        # As in torch, a parameter has no entry in `state` until its first gradient.
        self.defers_state = like_torch and not any(
            rule.definition.torch_allocates_at_once for rule in recipe.rules.values()
        )
        self.recipe = recipe
        self.settings = settings
        self.model = model
        self.topology = topology
        self._blocks = Blocks(topology.group)
        self.pipeline = agreement.Pipeline()
        self.progress = Progress.first(settings)
        self.param_groups: list[dict[str, Any]] = []
        self.state: Any = States(Entries)
        # Other code has been given state tensors, so a load must not overwrite them.
        self.state_is_shared = False
        self.lent = Lent()
        # In the order of `param_groups`.
        self.groups: list[Group] = []
        self.params: list[TrainedParam] = []
        self.tensors: list[torch.Tensor] = []
        self.sharded = self.has_split = self._has_complex = False
        # Every parameter in the order given. `frozen` and `idle` list the untrained ones.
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
        self._on_edit = functools.partial(_clear, weakref.ref(self.cache))
        # A group has changed since the last step; the warning about `lr_scale` was given.
        self._edited = self._warned = False

    @property
    def named(self) -> bool:
        return bool(self.parameters and self.parameters[0].names)

    @property
    def blocks(self) -> Blocks:
        if self._blocks.group is not self.topology.group:
            self._blocks = Blocks(self.topology.group)
        return self._blocks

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
        if advance and self.lent:
            self.lent.recall()
        stale = self.cache.tensors is None or self.store.counters_moved()
        stale = stale or (self.cache.polled is not None and self.cache.polled.changed())
        for group, values, form in zip(groups, live, self._forms, strict=True):
            if advance and (group.scheduled or group.borrowed):
                group.advance(values, updates)
            if group.read(values):
                self._edited = True
            stale = stale or group.form is not form
        if stale:
            self.rebuild()
        if advance and self._edited and not (self._warned or self.like_torch):
            self._edited = False
            if lr_scale.is_applied_twice(groups, live):
                self._warned = True
                warnings.warn(lr_scale.TWICE, stacklevel=2)

    def check_tensors(self, first: int, stop: int) -> None:
        """Follows changes in the memory of these parameters' weights and state."""
        if self.cache.tensors is None or not self.cache.tensors.unchanged(first, stop):
            self._conform(needed=())

    def bind(self, gradients: Gradients, first: int = 0, whole: bool = False) -> Gradients:
        """Checks the gradients of the parameters from number `first` on, after `check_tensors`.

        Returns the gradients as kernels read them, and stores their pointers in `cache.tensors`.
        With `whole`, a sparse gradient is not reduced to its listed rows.
        """
        if self._has_complex:
            gradients = list(map(read_as_pairs, gradients))
        stop, tensors = first + len(gradients), self.cache.tensors or self._conform(needed=())
        if not tensors.gradients.compare(gradients, first, first, stop):
            return gradients
        numbers = (first + np.flatnonzero(tensors.gradients.changed[first:stop])).tolist()
        # If a check below raises, the next step must check these gradients again.
        tensors.gradients.forget(numbers)
        if unready := [self.params[n] for n in numbers if self.params[n].format is None]:
            self._conform(unready)
            return self.bind(gradients, first, whole)
        gradients, replaced = list(gradients), []
        for n in numbers:
            given = gradients[n - first]
            gradients[n - first] = self._without_gaps(self.params[n], given, whole)
            replaced += [n] * (gradients[n - first] is not given)
        if tensors.admit(gradients, first, numbers):
            self.cache.executors.clear()
        # Otherwise a dense gradient in the next step would pass as already checked.
        tensors.gradients.forget(replaced)
        if self.defers_state:
            self.publish_state([self.params[n] for n in numbers])
        return gradients

    def _without_gaps(self, param: TrainedParam, gradient: Any, whole: bool) -> torch.Tensor:
        """A sparse gradient as its listed rows if they suffice, and marked if its rule asks."""
        marks = not self.recipe.needs_sparse.isdisjoint(param.chain)
        param.had_sparse_gradient = gradient.layout is not torch.strided
        # With partners, one parameter's update reads the whole weight of another.
        if lists_rows(gradient, param) and not (whole or self.recipe.has_partners):
            group = self.groups[param.group]
            owners = self.others | {group.position: group}
            if self._proofs.rows_suffice(param, owners, self.arguments):
                param.rows = param.rows or ListedRows()
                return param.rows.take(gradient, marks)
        found = sparse.marked(gradient, param.name) if marks else gradient
        param.rows = None
        return found

    def require(self, params: Collection[TrainedParam]) -> None:
        """Raises unless these parameters can take part in a step."""
        tensors = self.cache.tensors
        fit = tensors is not None and tensors.unchanged(0, len(self.params))
        if not fit or any(param.format is None for param in params):
            self._conform(params)

    def require_trainable(self) -> list[TrainedParam]:
        """Makes sure that every parameter that may get a gradient has state, and lists them."""
        self.require(params := list(filter(_is_trainable, self.params)))
        return params

    def publish_state(self, params: Collection[TrainedParam]) -> None:
        """Moves the reserved state of these parameters to `state`, where other code sees it.

        A drop-in's first gradient reserves state for all its parameters. Later gradients then need
        no new program, which would take time for every parameter and switch CUDA graphs off.
        """
        if reserved := [param for param in params if param.is_reserved]:
            for param in reserved:
                self._publish(param)
            self._poll_plain_dicts()

    def _publish(self, param: TrainedParam) -> None:
        # Not through the dicts' own methods: this is no outside edit.
        entries = dict.setdefault(self.state, param.tensor, param.state)
        dict.update(entries, param.state)
        param.state, param.is_reserved = entries, False

    def new_group(self, rule: int, declared: Arguments) -> Group:
        kind = like_torch.TorchGroup if self.like_torch else Group
        return kind(rule, self.recipe.rules[rule].definition, declared)

    def list_groups(self, groups: list[Group]) -> None:
        """Numbers the parameters of these groups, which are those of `param_groups`.

        `refresh` or `rebuild` must follow.
        """
        self.groups, self.params = groups, []
        for number, (group, live) in enumerate(zip(groups, self.param_groups, strict=True)):
            group.tensors = list(live["params"])
            for param in group.params:
                param.number, param.group = len(self.params), number
                self.params.append(param)
        self.tensors[:] = [param.tensor for param in self.params]
        self._forms = [group.form for group in groups]
        self.cache.clear()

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
                    param.ndim,
                    param.source.owners,
                    bool(param.partner),
                )
                if (key := (param.chain, ndim, partnered, *owners)) not in known:
                    links = tuple((position, by_position[position]) for position in param.chain)
                    signature = Signature(links, ndim, chain.traits_of(owners, partnered))
                    known[key] = examples.setdefault(signature, (signature, param.name))[0]
                signatures.append(known[key])
        names = self.pipeline.signatures | dict(examples.values())
        traces = Traces(self.recipe, self.settings, names, self.topology.alone)
        if traces.special_starts:
            self._check_shared_arguments(traces, groups)
        params = (param for group in groups for param in group.params)
        for param, signature in zip(params, signatures, strict=True):
            if param.tensor.dtype.is_complex and param.tensor.requires_grad:
                traces.check_complex(signature, param.name)
        return traces, signatures

    def _check_shared_arguments(self, traces: Traces, groups: Sequence[Group]) -> None:
        for position, argument, index in traces.shared_arguments():
            alike = (group for group in groups if group.position == position)
            if len({group.numbers.get((argument, index)) for group in alike}) > 1:
                raise RecipeError(
                    f"{self.recipe.transforms[position].definition.__name__} computes one number "
                    f"for all its parameters from {argument}, which an override has made differ"
                )

    def rebuild(self, traced: tuple[Traces, list[Signature]] | None = None) -> None:
        """Traces the programs, and gives each parameter the state that they need."""
        self.cache.clear()
        self._forms = [group.form for group in self.groups]
        self.traces, signatures = traced or self.trace(self.groups, self._forms)
        self._proofs = RowProofs(self.traces)
        self.store = StateStore(self.traces, self.settings, len(self.params))
        self.sharded = any(map(dtensor.is_distributed, self.tensors))
        if self.sharded or self.settings.shard_state:
            for group in self.groups:
                # gradweld cannot divide state whose structure it does not know.
                splits = self.settings.shard_state and not group.definition.opaque_state
                for param in group.params:
                    self.blocks.divide(param, splits)
        self.has_split = any(param.is_split for param in self.params)
        self._has_complex = any(tensor.dtype.is_complex for tensor in self.tensors)
        keys = {state.key for states in self.traces.states.values() for state in states}
        keys |= {*map(codecs.scale_key, keys), *(key for key, _ in codecs.RESTS.values())}
        self.state_keys = keys
        self._watch_state(signatures)
        self._publish_arguments()
        self._conform(needed=list(filter(self._wants_state, self.params)))

    def initial(self, param: TrainedParam, signature: Signature) -> dict[str, Any]:
        """The values of the state that does not start at zero."""
        starts: dict[str, Any] = {}
        if not (self.recipe.with_initial or self.traces.special_starts):
            return starts
        for position in self.recipe.with_initial.keys() & param.chain:
            link = next(link for link in self.traces.links(signature) if link.position == position)
            values = self.others.get(position) or self.groups[param.group]
            arguments = {**values.declared, **values.at(0)}
            found = link.definition.initial(arguments, param.source, self.settings.seed)
            starts |= {link.states[name].key: value for name, value in found.items()}
        for state in self.traces.special_starts.get(signature, ()):
            starts[state.key] = self._start(param, state)
        return starts

    def _start(self, param: TrainedParam, state: TracedState) -> Any:
        if state.shared:
            # A parameter that joins later takes the value that the others have.
            rule = self.groups[param.group].position
            for group in (group for group in self.groups if group.position == rule):
                for other in (other for other in group.params if state.key in other.state):
                    return float(other.state[state.key])
        if state.shaped is not None and callable(state.start):
            return views.filled(state.shaped, tuple(param.tensor.shape), state.start)
        return float(state.start)

    def _publish_arguments(self) -> None:
        everyone = [*self.others.values(), *self.groups]
        self.arguments, start = np.zeros(sum(len(values.numbers) for values in everyone)), 0
        for values in everyone:
            values.publish(self.arguments, start)
            start += len(values.numbers)

    def _conform(self, needed: Collection[TrainedParam]) -> TensorTable:
        """Fits all state to the weights as they are now.

        A parameter whose state does not fit is left out of steps. The error is raised only for a
        `needed` parameter, or for one that accumulates and so may be updated without a gradient.
        """
        if self.like_torch and any(p.ndim != p.signature.ndim for p in self.params):
            self.rebuild()
        self.cache.clear()
        needed = set(needed)
        reserves = self.defers_state and bool(needed or any(map(self._wants_state, self.params)))
        formats = [param.format for param in self.params]
        for param in self.params:
            param.format = None
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            for param, old in zip(self.params, formats, strict=True):
                if not (param in needed or self._wants_state(param, reserves)):
                    if param.is_reserved:
                        dict.clear(param.state)
                    continue
                if param.is_reserved and not self.defers_state:
                    self._publish(param)
                try:
                    if param.is_reserved and not self.store.still_fits(param, old):
                        dict.clear(param.state)
                    for each in param.partner, param:
                        if each is not None and each.format is None:
                            self.store.conform(each, self.initial)
                except RecipeError:
                    if param in needed or self.recipe.holder in param.chain:
                        raise
        self.cache.tensors = tensors = TensorTable(self.params)
        self._poll_plain_dicts()
        return tensors

    def _wants_state(self, param: TrainedParam, reserves: bool = False) -> bool:
        """Whether a parameter gets its state now, without waiting for a gradient."""
        if self.like_torch and torch.nn.parameter.is_lazy(param.tensor):
            return False
        if param.tensor.requires_grad and (reserves or not self.defers_state):
            return True
        return not (param.is_reserved or self.state_keys.isdisjoint(param.state))

    def _watch_state(self, signatures: Sequence[Signature]) -> None:
        """Gives each parameter its dict in `state`, and arranges to hear of edits."""
        state = self.state
        if isinstance(state, States):
            self._listen(state)
        for param, signature in zip(self.params, signatures, strict=True):
            entries = state.get(param.tensor)
            if param.tensor not in state:
                entries = Entries()
                if not self.like_torch:
                    dict.__setitem__(state, param.tensor, entries)
            elif type(entries) not in (Entries, dict):
                if not isinstance(entries, Mapping):
                    raise RecipeError(f"the state of {param.name} must be a dict; got {entries!r}")
                state[param.tensor] = entries = Entries(entries)
            if isinstance(entries, Entries):
                self._listen(entries)
            if self.like_torch and entries:
                like_torch.count_by_buffer(entries, [s.key for s in self.traces.states[signature]])
            is_reserved = self.like_torch and self.state_keys.isdisjoint(entries)
            if is_reserved:
                # Reserved memory is kept, since a CUDA graph may hold its address.
                self._listen(entries := param.state if param.is_reserved else Entries())
            param.signature, param.state, param.is_reserved = signature, entries, is_reserved

    def _listen(self, tracked: Any) -> None:
        # Another optimizer may have been the listener until now, and must look again.
        tracked.changed()
        tracked.changed, tracked.watched = self._on_edit, self.state_keys

    def _poll_plain_dicts(self) -> None:
        entries = map(self.state.get, self.tensors)
        dicts: list[Any] = [(each, self.state_keys) for each in entries if type(each) is dict]
        dicts += [] if isinstance(self.state, States) else [(self.state, self.tensors)]
        self.cache.polled = Polled(dicts) if dicts else None


def _is_trainable(param: TrainedParam) -> bool:
    return param.tensor.requires_grad and not torch.nn.parameter.is_lazy(param.tensor)


def _clear(cache: weakref.ref[Cache]) -> None:
    # A weak reference, as the cache holds the state: a cycle would keep it until a collection.
    if (alive := cache()) is not None:
        alive.clear()
