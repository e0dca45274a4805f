"""Warnings for steps that cannot train the model.

A step only counts down to the next look, and a look reads only what the host has already.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradweld import schedules
from gradweld.engine import rates
from gradweld.engine.outcome import Outcomes
from gradweld.engine.text.names import few, is_expert
from gradweld.engine.text.tables import counted
from gradweld.interop import cuda, torch_private
from gradweld.interop.tensors import dtensor
from gradweld.params.groups import Group
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore, is_trainable
from gradweld.params.table import ParamTable

# The steps between two looks, while nothing is suspect.
_STRIDE = 16
# A rate may be 0 for this many updates, or for the second number once its schedule is over.
_AT_ZERO, _PAST_THE_END = 50, 10
# Steps may have no gradient at all this often in a row: from the start, and after some had one.
_EMPTY_AT_FIRST, _EMPTY_LATER = 20, 100
# The updates between two surveys of all parameters, which grow rarer as the run goes on.
_SHORTEST_GAP, _LONGEST_GAP = 100, 1000


class _Strangers(NamedTuple):
    """The model's parameters that have a gradient, and that the optimizer does not hold."""

    versions: dict[str, int]
    # Of a few of them, since torch's fused optimizers leave the versions as they are.
    norms: cuda.Download

    @classmethod
    def of(cls, table: ParamTable) -> _Strangers | None:
        if not (found := _not_held(table)):
            return None
        some = [dtensor.local(p.detach()) for p in itertools.islice(found.values(), 8)]
        norms = torch.stack([torch.linalg.vector_norm(p).float().to(some[0].device) for p in some])
        download = cuda.Download(norms)
        download.start()
        return cls({name: torch_private.version(p) for name, p in found.items()}, download)


class Waste:
    def __init__(self, store: StateStore, progress: Progress) -> None:
        self._table, self._store, self._progress = store.table, store, progress
        # Some parameter required a gradient when the optimizer took it on.
        self._had_trainable = False
        self.restart()

    def restart(self) -> None:
        """Call it when the counts or the parameters have changed."""
        self.countdown = 1
        self._had_trainable |= any(map(is_trainable, self._table.params))
        self._start = self._next_survey = self._progress.updates
        self._empty_steps, self._had_gradient = 0, False
        # The count of updates at which all rates were first seen to be 0.
        self._zero_since: int | None = None
        # What the last survey found, for the next to confirm.
        self._unreached: set[int] = set()
        self._strangers: _Strangers | None = None
        # What the survey before that found, and the last found unchanged but for the norms.
        self._earlier: _Strangers | None = None

    def look(self, has_gradient: bool, outcomes: Outcomes) -> None:
        """Call it after the step that has brought `countdown` to 0."""
        self.countdown, warned = _STRIDE, outcomes.warned
        if not has_gradient:
            if "no gradient" not in warned and (message := self._without_gradients()):
                outcomes.warn_once("no gradient", message)
            return
        self._empty_steps, self._had_gradient = 0, True
        if "rate" not in warned and (message := self._at_rate_zero()):
            outcomes.warn_once("rate", message)
        if self._earlier is not None and (message := self._left_out()):
            outcomes.warn_once("left out", message)
        if (updates := self._progress.updates) >= self._next_survey:
            gap = min(max(updates - self._start, _SHORTEST_GAP), _LONGEST_GAP)
            self._next_survey = updates + gap
            if "left out" not in warned:
                self._survey_model()
            if "unreached" not in warned and (message := self._never_reached()):
                outcomes.warn_once("unreached", message)

    def _without_gradients(self) -> str | None:
        table = self._table
        trainable, strangers = list(filter(is_trainable, table.params)), _not_held(table)
        # Whoever freezes all that an optimizer has been training means to.
        if not (trainable or strangers or (self._had_trainable and not self._had_gradient)):
            return None
        self._empty_steps += 1
        if self._empty_steps < (_EMPTY_LATER if self._had_gradient else _EMPTY_AT_FIRST):
            self.countdown = 1
            return None
        problem = (
            f"{self._empty_steps} steps in a row have changed nothing, since none of the "
            f"optimizer's parameters had a gradient: {_named(trainable or table.params)}"
        )
        if strangers:
            return f"{problem}. {_build_later(list(strangers))}"
        return (
            f"{problem}. If the model was copied, converted or given adapters, build the optimizer "
            "after that. Otherwise, see that no zero_grad() comes between backward() and step()"
        )

    def _at_rate_zero(self) -> str | None:
        updates, groups = self._progress.updates, self._table.groups
        if all(map(rates.given, groups)):
            self._zero_since = None
            return None
        stopped = [g for g in groups if rates.given(g) == 0 and any(map(is_trainable, g.params))]
        ends = {g: end for g in stopped if (end := _end(g)) is not None}
        if over := [group for group, end in ends.items() if updates >= end + _PAST_THE_END]:
            return (
                f"the rate of {_describe(over)} has been 0 since its schedule ended at update "
                f"{ends[over[0]]:,}, and this is update {updates:,}. Give the schedule's total, or "
                "the preset's steps, the length of the whole run"
            )
        # A group at 0 beside one that moves is frozen on purpose.
        moving = (p for group in groups if rates.given(group) != 0 for p in group.params)
        if (
            not stopped
            or any(map(is_trainable, moving))
            or any(_rises(g, updates) for g in stopped)
        ):
            self._zero_since = None
            return None
        if self._zero_since is None:
            self._zero_since = updates
        if updates - self._zero_since < _AT_ZERO:
            # Every step from here on, since a cyclic rate may be 0 at each look.
            self.countdown = 1
            return None
        return (
            f"the rate of {_describe(stopped)} has been 0 for at least {_AT_ZERO} updates, so "
            f"nothing is being trained. {self._why_zero(stopped[0])}"
        )

    def _why_zero(self, group: Group) -> str:
        if group.numbers["lr_scale", 0] == 0:
            return "Its lr_scale is 0"
        if "lr" in group.scheduled:
            return "Its schedule gives 0"
        if "initial_lr" in self._table.param_groups[group.params[0].group]:
            return "Its scheduler has run out, or is not stepped after each update"
        return "Its lr is 0"

    def _never_reached(self) -> str | None:
        params, allocator = self._table.params, self._store.allocator
        if not params:
            return None
        # Each parameter's count of updates, which a resumed run has too.
        steps = allocator.counters[allocator.rows["step"]]
        never = [params[number] for number in (steps == 0).nonzero()[0]]
        never = [p for p in never if is_trainable(p) and p.tensor.grad is None and p.tensor.numel()]
        earlier, self._unreached = self._unreached, {param.number for param in never}
        if not (never := [param for param in never if param.number in earlier]):
            return None
        # An expert waits for its turn. It is known by its name, or by others of its shape that
        # have had a gradient in some updates only.
        routed = {
            params[n].tensor.shape for n in ((steps > 0) & (steps < steps.max())).nonzero()[0]
        }
        has_experts = any(is_expert(params[number].name) for number in steps.nonzero()[0])
        never = [p for p in never if not (has_experts and is_expert(p.name))]
        if not (never := [param for param in never if param.tensor.shape not in routed]):
            return None
        return (
            f"{counted(len(never), 'trainable parameter')} never had a gradient in "
            f"{self._progress.updates:,} updates: {_named(never)}. Look for an unused or replaced "
            "layer, a detach() or a no_grad(). If that is meant, use requires_grad_(False)"
        )

    def _survey_model(self) -> None:
        earlier, self._strangers = self._strangers, _Strangers.of(self._table)
        if earlier and self._strangers and earlier.versions == self._strangers.versions:
            # The next look compares the norms, which a device has sent by then.
            self._earlier = earlier

    def _left_out(self) -> str | None:
        earlier, later, self._earlier = self._earlier, self._strangers, None
        if not (earlier and later and (earlier.norms.wait() == later.norms.wait()).all()):
            return None
        return f"a part of the model is not being trained. {_build_later(list(later.versions))}"


def _not_held(table: ParamTable) -> dict[str, torch.Tensor]:
    if table.model is None:
        return {}
    held = {id(parameter.tensor) for parameter in table.parameters}
    pairs = table.model.named_parameters()
    return {n: p for n, p in pairs if id(p) not in held and p.requires_grad and p.grad is not None}


def _build_later(names: Sequence[str]) -> str:
    return (
        f"The gradients go to {few(names)}, which the optimizer does not hold. Build it after the "
        "model is complete, adapters included, or use add_param_group"
    )


def _factors(group: Group) -> list[schedules.Schedule]:
    """The built-in schedules in the rate. A user's function may not bear being asked ahead."""
    values = group.declared["lr"], group.declared["lr_scale"]
    return [value for value in values if isinstance(value, schedules.Schedule)]


def _end(group: Group) -> int | None:
    """The count of updates at which its rate has run down to 0 for good."""
    ends = ((schedule, schedules.total_of(schedule)) for schedule in _factors(group))
    return next((end for schedule, end in ends if end is not None and schedule(end) == 0), None)


def _rises(group: Group, updates: int) -> bool:
    """Whether a schedule that is 0 now is known to give more later, as in a warm-up by epochs."""
    for schedule in (
        schedule for schedule in _factors(group) if schedule(max(updates - 1, 0)) == 0
    ):
        last = schedules.last_change(schedule) or 0
        if any(map(schedule, range(last, updates - 1, -1 - last // 64))):
            return True
    return False


def _describe(groups: Sequence[Group]) -> str:
    rules = " and ".join(dict.fromkeys(group.definition.__name__ for group in groups))
    return f"{rules} on {_named([param for group in groups for param in group.params])}"


def _named(params: Sequence[TrainedParam]) -> str:
    text = few([param.name for param in params])
    if not params or params[0].source.names or torch.nn.parameter.is_lazy(params[0].tensor):
        return text
    return f"{text} (by position; {params[0].name} has the shape {tuple(params[0].tensor.shape)})"
