"""Running a step on several ranks with its values on a device, so that the host never waits.

The step's first message is reduced where it lies, and `program/status.py` judges it there. Later
messages follow without waiting for that: see `runtime/sequences.py`.
"""

from __future__ import annotations

from functools import cached_property

import torch

from gradweld.errors import RecipeError
from gradweld.runtime.consensus import RankStatus
from gradweld.runtime.execute import failures
from gradweld.runtime.execute.device import FACTORS, DeviceExecutor
from gradweld.runtime.program.commands import (
    Collective,
    Index,
    StatusInputs,
    StatusRow,
)
from gradweld.runtime.program.values import joined
from gradweld.runtime.scaling import GradientScale

# The entries of this rank's row that may be tensors on the device.
_ON_DEVICE = [StatusRow._fields.index(name) for name in ("weight", "checksum")]


class RanksExecutor(DeviceExecutor):
    # The last step's status, until its outcome is read.
    _status: RankStatus | None = None

    def measure(self, scale: GradientScale, replicas: int, status: RankStatus | None) -> None:
        assert status is not None
        self.refusal, sample = None, status.sample
        own = [0.0 if scale.weight is None else scale.weight, sample() if sample else 0.0]
        weight, checksum = (0.0 if isinstance(x, torch.Tensor) else x for x in own)
        row = status.own_row(weight)._replace(checksum=checksum)
        given = StatusInputs(status.topology.group.rank, replicas, scale.factor, bool(sample))
        inputs = self.buffers.host[self.program.inputs.status.range]
        inputs[:] = (*row, *given)
        self._compute()
        # A loop that is wrong from the start gets its error at once, and keeps its gradients.
        key = self._sequence(status)
        waits = status.must_wait or key not in self._agreed or not status.foresees(key)
        inputs[StatusRow._fields.index("sequence")] = 0 if waits else key
        self._send((0.0,) * FACTORS)
        for place, value in enumerate(own, FACTORS):
            if isinstance(value, torch.Tensor):
                self._inbox[place].copy_(value)
        self._status = status
        for step in self._measure:
            if not isinstance(step, Collective):
                step()
            elif not step.first:
                self._reduce(step, status)
            else:
                status.send_to_group(self.buffers.values[step.message.range], len(self.params))
                if waits:
                    self._hear_at_once(step)
                status.agree()
        self._agreed.add(key)

    def outcome(self) -> list[float]:
        summary, outputs = super().outcome(), self.program.outputs
        if self._status is not None:
            try:
                self._hear(self.buffers.host[outputs.status.range].reshape(2, -1).tolist())
            except RecipeError as error:
                # The traceback's frames would keep this executor in a cycle.
                self.refusal = error.with_traceback(None)
        if self.refusal is None and (failure := self.buffers.host[outputs.failure.range].sum()):
            self.refusal = RecipeError(failures.message(failure, self._blocks.group))
        return summary

    @cached_property
    def _agreed(self) -> set[int]:
        """The keys of the sequences that all ranks have been heard to send with this program."""
        return set()

    def _hear_at_once(self, first: Collective) -> None:
        rows = self.buffers.values[first.message.range][len(self.params) :]
        self._hear(rows.view(self._blocks.group.size, -1).tolist())

    def _hear(self, rows: list[list[float]]) -> None:
        status, self._status = self._status, None
        assert status is not None
        status.hear_group(rows)
        status.scale.check()

    def _unknown(self) -> Index:
        return joined([super()._unknown(), self.program.inputs.status.positions()[_ON_DEVICE]])
