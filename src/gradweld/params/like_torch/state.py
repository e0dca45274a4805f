"""A drop-in's state, which shows in `optimizer.state` from a parameter's first gradient on.

The optimizer's first gradient reserves state for all its parameters. Later gradients then need no
new program, which would take time for every parameter and switch CUDA graphs off.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from gradweld.interop.tensors import dtensor
from gradweld.params.groups import plainly
from gradweld.params.memory import TensorTable
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.state import StateStore, is_trainable
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.params.tracked import Entries

_BUFFER = "momentum_buffer"


class DropInStore(StateStore):
    like_torch = True

    def __init__(self, table: ParamTable, team: Team) -> None:
        super().__init__(table, team)
        rules = table.recipe.rules.values()
        self.defers = not any(rule.definition.torch_allocates_at_once for rule in rules)

    def publish(self, params: Collection[TrainedParam]) -> None:
        """Moves the reserved state of these parameters to `state`, where other code sees it."""
        if reserved := [param for param in params if param.is_reserved]:
            for param in reserved:
                self._publish(param)
            self._poll_plain_dicts()

    def _publish(self, param: TrainedParam) -> None:
        # Not through the dicts' own methods: this is no outside edit.
        entries = dict.setdefault(self.state, param.tensor, param.state)
        dict.update(entries, param.state)
        param.state, param.is_reserved = entries, False

    def conform(self, needed: Collection[TrainedParam]) -> TensorTable:
        # As in torch, a parameter may change its number of dimensions, as a lazy one does.
        if any(param.ndim != param.signature.ndim for param in self.table.params):
            self.rebuild()
        return super().conform(needed)

    def _choose(self, needed: set[TrainedParam]) -> list[TrainedParam]:
        params, chosen = self.table.params, set(super()._choose(needed))
        if chosen:
            chosen.update(filter(is_trainable, params))
        for param in (param for param in params if param.is_reserved):
            if param not in chosen:
                dict.clear(param.state)
            elif not self.defers:
                self._publish(param)
        return [param for param in params if param in chosen]

    def _wants_state(self, param: TrainedParam) -> bool:
        if torch.nn.parameter.is_lazy(param.tensor):
            return False
        if param.tensor.requires_grad and not self.defers:
            return True
        return not (param.is_reserved or self.keys.isdisjoint(param.state))

    def _fit(self, param: TrainedParam, old: ParamFormat | None) -> None:
        if param.is_reserved and not self.allocator.still_fits(param, old):
            dict.clear(param.state)
        super()._fit(param, old)

    def _attach(self, param: TrainedParam) -> None:
        entries = self._watched_entries(param) if param.tensor in self.state else {}
        if entries:
            count_by_buffer(entries, [state.key for state in self.traces.states[param.signature]])
        is_reserved = self.keys.isdisjoint(entries)
        if is_reserved:
            # Reserved memory is kept, since a CUDA graph may hold its address.
            self._listen(entries := param.state if param.is_reserved else Entries())
        param.state, param.is_reserved = entries, is_reserved


def count_by_buffer(state: dict[str, Any], keys: Collection[str]) -> None:
    """torch's SGD and Muon count no steps, and tell the first one by a missing momentum buffer.

    This makes `step` in a parameter's state agree. `keys` is the state that programs use.
    """
    if {*keys} != {"step", _BUFFER}:
        return
    if (buffer := state.get(_BUFFER)) is None:
        state.pop(_BUFFER, None)
        state.pop("step", None)
    elif "step" not in state or (plainly(state["step"]) == 0 and _any_nonzero(buffer)):
        state["step"] = 1.0


def _any_nonzero(buffer: Any) -> bool:
    return isinstance(buffer, torch.Tensor) and bool(dtensor.local(buffer).any())
