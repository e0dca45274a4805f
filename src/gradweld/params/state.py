"""An optimizer's state, kept in step with outside edits.

Trainers, wrappers and users all write into `state` and the tensors themselves. Nothing here trusts
that either is as the last step left it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from typing import Any, ClassVar

import torch

from gradweld.compiler import views
from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.plan import codecs
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.params import run_state
from gradweld.params.allocation import Allocator
from gradweld.params.lent import Lent
from gradweld.params.memory import TensorTable
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.signatures import trace
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.params.traces import Traces
from gradweld.params.tracked import Entries, Polled, States
from gradweld.recipe.chain import Signature


class StateStore:
    """Every parameter that requires a gradient has its state from the start."""

    # True for a drop-in, whose state means what torch's does.
    like_torch: ClassVar[bool] = False
    # A parameter has no entry in `state` until its first gradient.
    defers = False
    # The programs decide what state there is, so `rebuild` makes these together.
    traces: Traces
    allocator: Allocator
    # Where the state of each skip starts among the counters.
    run_cells: dict[run_state.Key, int]
    # The keys of a parameter's state that programs use. Any others are other code's.
    keys: set[str]

    def __init__(self, table: ParamTable, team: Team) -> None:
        self.table, self.team = table, team
        # The optimizer's public dict, which any code may edit.
        self.state: Any = States(Entries)
        # Other code has been given state tensors, so a load must not overwrite them.
        self.is_shared = False
        self.lent = Lent()
        # The `state` of the last state dict that had none, in which `dcp.load` can fill nothing.
        self.empty_template: dict[Any, Any] | None = None
        # By id, what `set_state_dict` has just read. It fills a checkpoint's gaps with them.
        self.offered: dict[int, Any] = {}
        self._on_edit = table.version.advance
        table.version.listen(self._let_go)
        self._let_go()

    def _let_go(self) -> None:
        # The `TensorTable`. It is None from an edit until the next `conform`.
        self.tensors: Any = None
        self._polled: Polled | None = None

    def hand_out(self) -> defaultdict[Any, Any]:
        """The state, for other code to keep."""
        self.is_shared = True
        return self.state  # type: ignore[no-any-return]

    def replace(self, state: Mapping[Any, Any], is_shared: bool = True) -> None:
        self.state = state if isinstance(state, defaultdict) else States(Entries, state)
        self.is_shared = is_shared
        self._on_edit()

    def refresh(self) -> None:
        """Catches up with edits of the table and of `state`."""
        stale = self.tensors is None or self.allocator.counters_moved()
        if stale or (self._polled is not None and self._polled.changed()):
            self.rebuild()

    def check_tensors(self, first: int, stop: int) -> None:
        """Follows changes in the memory of these parameters' weights and state."""
        if self.tensors is None or not self.tensors.unchanged(first, stop):
            self.conform(needed=())

    def require(self, params: Collection[TrainedParam]) -> None:
        """Raises unless these parameters can take part in a step."""
        fit = self.tensors is not None and self.tensors.unchanged(0, len(self.table.params))
        if not fit or any(param.format is None for param in params):
            self.conform(params)

    def require_trainable(self) -> list[TrainedParam]:
        """Makes sure that every parameter that may get a gradient has state, and lists them."""
        self.require(params := list(filter(is_trainable, self.table.params)))
        return params

    def publish(self, params: Collection[TrainedParam]) -> None:
        """Makes the state of these parameters show in `state`. A recipe's always does."""

    def share_memory(self) -> None:
        """Moves the state to shared memory, but not the counters, as torch's Adagrad does."""
        self.require_trainable()
        # Other processes will hold the tensors.
        self.is_shared = True
        for param in self.table.params:
            specs = param.format.specs if param.format else {}
            for key in (key for key, spec in specs.items() if spec.extent != SCALAR):
                dtensor.local(param.state[key]).share_memory_()  # type: ignore[no-untyped-call]

    def rebuild(self, traced: tuple[Traces, list[Signature]] | None = None) -> None:
        """Traces the programs, and gives each parameter the state that they need."""
        table = self.table
        self._on_edit()
        self.traces, signatures = traced or trace(table, self.team, table.groups)
        further_rows = run_state.rows(table.recipe, count := len(table.params))
        self.allocator = Allocator(self.traces, table.settings, count, further_rows)
        self.run_cells = run_state.attach(table, self.allocator.counters)
        table.lay_out(self.team.blocks)
        keys = {state.key for states in self.traces.states.values() for state in states}
        keys |= {*map(codecs.scale_key, keys), *(key for key, _ in codecs.RESTS.values())}
        self.keys = keys
        if isinstance(self.state, States):
            self._listen(self.state)
        for param, signature in zip(table.params, signatures, strict=True):
            param.signature = signature
            self._attach(param)
        self.conform(needed=list(filter(self._wants_state, table.params)))

    def conform(self, needed: Collection[TrainedParam]) -> TensorTable:
        """Fits all state to the weights as they are now.

        A parameter whose state does not fit is left out of steps. The error is raised only for a
        `needed` parameter, or for one that accumulates and so may be updated without a gradient.
        """
        self._on_edit()
        params, needed = self.table.params, set(needed)
        formats = {param: param.format for param in self._choose(needed)}
        for param in params:
            param.format = None
        # State that is made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            for param, old in formats.items():
                try:
                    self._fit(param, old)
                except RecipeError:
                    if param in needed or self.table.recipe.holder in param.chain:
                        raise
        self.tensors = tensors = TensorTable(params)
        self._poll_plain_dicts()
        return tensors

    def initial(
        self, param: TrainedParam, signature: Signature, only: Set[int] | None = None
    ) -> dict[str, Any]:
        """The values of the state that does not start at zero, or that `only` these links give."""
        starts: dict[str, Any] = {}
        if not (self.table.recipe.with_initial or self.traces.special_starts):
            return starts
        for position in self.table.recipe.with_initial.keys() & (only or param.chain):
            link = next(link for link in self.traces.links(signature) if link.position == position)
            values = self.table.others.get(position) or self.table.groups[param.group]
            arguments = {**values.declared, **values.at(0)}
            found = link.definition.initial(arguments, param.source, self.table.settings.seed or 0)
            starts |= {link.states[name].key: value for name, value in found.items()}
        for state in self.traces.special_starts.get(signature, ()) if only is None else ():
            starts.setdefault(state.key, self._start(param, state))
        return starts

    def read_weights_again(self) -> None:
        """Renews the counters that started from other weights. Call it before the first update."""
        pairs = self.table.recipe.with_initial.items()
        readers = {i for i, transform in pairs if transform.definition.reads_other_weights}
        for param in self.table.params if readers else ():
            if param.format is not None and not readers.isdisjoint(param.chain):
                for key, value in self.initial(param, param.signature, readers).items():
                    param.state[key].fill_(value)

    def _start(self, param: TrainedParam, state: TracedState) -> Any:
        if state.shared:
            # A parameter that joins later takes the value that the others have.
            rule = self.table.groups[param.group].position
            for group in (group for group in self.table.groups if group.position == rule):
                for other in (other for other in group.params if state.key in other.state):
                    return float(other.state[state.key])
        if state.shaped is not None and callable(state.start):
            return views.filled(state.shaped, tuple(param.tensor.shape), state.start)
        return float(state.start)

    def _choose(self, needed: set[TrainedParam]) -> list[TrainedParam]:
        """The parameters that are to have state."""
        return [param for param in self.table.params if param in needed or self._wants_state(param)]

    def _wants_state(self, param: TrainedParam) -> bool:
        """Whether a parameter gets its state now, without waiting for a gradient."""
        return param.tensor.requires_grad or not self.keys.isdisjoint(param.state)

    def _fit(self, param: TrainedParam, old: ParamFormat | None) -> None:
        self.allocator.conform(param, self.initial)

    def _attach(self, param: TrainedParam) -> None:
        """Gives a parameter its dict in `state`."""
        # Not through the dict's own method: this is no outside edit.
        dict.setdefault(self.state, param.tensor, Entries())
        param.state = self._watched_entries(param)

    def _watched_entries(self, param: TrainedParam) -> dict[str, Any]:
        """The parameter's dict in `state`, whose edits are noticed from now on."""
        entries: dict[str, Any] = self.state[param.tensor]
        if type(entries) not in (Entries, dict):
            if not isinstance(entries, Mapping):
                raise RecipeError(f"the state of {param.name} must be a dict; got {entries!r}")
            self.state[param.tensor] = entries = Entries(entries)
        if isinstance(entries, Entries):
            self._listen(entries)
        return entries

    def _listen(self, tracked: Any) -> None:
        # Another optimizer may have been the listener until now, and must look again.
        tracked.changed()
        tracked.changed, tracked.watched = self._on_edit, self.keys

    def _poll_plain_dicts(self) -> None:
        entries = map(self.state.get, self.table.tensors)
        dicts: list[Any] = [(each, self.keys) for each in entries if type(each) is dict]
        dicts += [] if isinstance(self.state, States) else [(self.state, self.table.tensors)]
        self._polled = Polled(dicts) if dicts else None


def is_trainable(param: TrainedParam) -> bool:
    return param.tensor.requires_grad and not torch.nn.parameter.is_lazy(param.tensor)
