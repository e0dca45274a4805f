"""Running a step on several ranks with its values on a device, so that the host never waits.

The step's one message is reduced where it lies, and `program/status.py` judges it there.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.runtime.consensus import RankStatus
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.device import FACTORS, DeviceExecutor
from gradweld.runtime.execute.eager import Step
from gradweld.runtime.program.commands import (
    Collective,
    Command,
    Index,
    Scalars,
    StatusInputs,
    StatusRow,
    Sweep,
)
from gradweld.runtime.program.split import reads_any
from gradweld.runtime.program.values import joined
from gradweld.runtime.scaling import GradientScale


class RanksExecutor(DeviceExecutor):
    # That of the last step, until its outcome is read.
    _status: RankStatus | None = None
    _is_first = True
    # Clear the first sweeps' partial results. Needed only after a run that stopped halfway.
    _fills: Sequence[Step] = ()
    _is_halfway = True

    def measure(self, scale: GradientScale, replicas: int, status: RankStatus | None) -> None:
        assert status is not None
        weight, self.refusal = scale.weight, None
        on_device = isinstance(weight, torch.Tensor)
        row = status.own_row(0.0 if on_device or weight is None else weight)
        given = StatusInputs(status.topology.group.rank, replicas, scale.factor)
        self.buffers.host[self.program.inputs.status.range] = (*row, *given)
        self._send((0.0,) * FACTORS)
        if on_device:
            self._inbox[FACTORS].copy_(weight)
        for fill in self._fills if self._is_halfway else ():
            fill()
        self._is_halfway = True
        for step in self._measure:
            if isinstance(step, Collective):
                status.send_to_group(self.buffers.values[step.message.range], len(self.params))
            else:
                step()
        self._status, self._is_halfway = status, False
        # A loop that is wrong from the start gets its error at once, and keeps its gradients.
        if self._is_first:
            self._hear_at_once()

    def outcome(self) -> list[float]:
        summary = super().outcome()
        if self._status is not None:
            try:
                self._hear(self.buffers.host[self.program.outputs.status.range].tolist())
            except RecipeError as error:
                # Its frames would keep this executor in a cycle.
                self.refusal = error.with_traceback(None)
        return summary

    def _hear_at_once(self) -> None:
        self._hear(self.buffers.values.cpu()[self.program.outputs.heard].tolist())
        self._is_first = False

    def _hear(self, bounds: list[float]) -> None:
        status, self._status, width = self._status, None, len(StatusRow._fields)
        assert status is not None
        status.hear_group([bounds[:width], bounds[width:]])
        # It raises if the gradients' units are unknown.
        status.scale.check()

    def _unknown(self) -> Index:
        """This rank's weight may be a tensor on the device too."""
        return joined([super()._unknown(), self.program.inputs.status.positions()[:1]])

    def _on_device(self, commands: Sequence[Command], received: Index) -> list[Step | Collective]:
        """The message needs a launch of its own, for which this saves the step's first.

        That one only brings the inbox to the values and clears the partial results. Instead, the
        first sweeps read the inbox itself, and each step clears for the next.
        """
        if not len(received):
            return super()._on_device(commands, received)
        first, *rest = commands
        assert isinstance(first, Scalars)
        sweeps = [*itertools.takewhile(lambda command: isinstance(command, Sweep), rest)]
        moved = [self._reading_inbox(sweep, received) for sweep in sweeps]
        is_sent = np.isin(np.arange(len(self.buffers.host)), received)
        only_fills = all(op.name == "copy" and not reads_any(op, is_sent) for op in first.ops)
        match rest[len(sweeps) :] if only_fills and all(moved) else ():
            case [Scalars() as fold, Collective() as message, Scalars(ops)]:
                self._fills = [eager.op(op, self.buffers.values) for op in first.ops]
                later: list[Command] = [fold, message, Scalars([*ops, *first.ops])]
                return self._steps([*filter(None, moved)]) + super()._on_device(later, received)
        return super()._on_device(commands, received)

    def _reading_inbox(self, sweep: Command, received: Index) -> Sweep | None:
        """None if the sweep needs something else of the step's first launch."""
        if not isinstance(sweep, Sweep) or sweep.table is None or sweep.walk is None:
            return None
        # A position counts from the start of the values, also if it lies in other memory.
        positions = np.arange(len(self.buffers.host))
        start = (self._inbox.data_ptr() - self.buffers.values.data_ptr()) // 8
        positions[received] = start + np.arange(len(received))
        if any((np.diff(positions[slot.range]) != 1).any() for slot in sweep.reads):
            return None
        table = sweep.table.copy()
        table[:, sweep.walk.addresses] = positions[table[:, sweep.walk.addresses]]
        return sweep._replace(table=table)
