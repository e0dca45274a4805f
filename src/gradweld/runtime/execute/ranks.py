"""Running a step on several ranks with its values on a device, so that the host never waits.

The step's one message is reduced where it lies, and `program/status.py` judges it there.
"""

from __future__ import annotations

import torch

from gradweld.errors import RecipeError
from gradweld.runtime.consensus import RankStatus
from gradweld.runtime.execute.device import FACTORS, DeviceExecutor
from gradweld.runtime.program.commands import (
    Collective,
    Index,
    StatusInputs,
    StatusRow,
)
from gradweld.runtime.program.values import joined
from gradweld.runtime.scaling import GradientScale


class RanksExecutor(DeviceExecutor):
    # The last step's status, until its outcome is read.
    _status: RankStatus | None = None
    _is_first = True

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
        for step in self._measure:
            if isinstance(step, Collective):
                status.send_to_group(self.buffers.values[step.message.range], len(self.params))
            else:
                step()
        self._status = status
        # A loop that is wrong from the start gets its error at once, and keeps its gradients.
        if self._is_first:
            self._hear_at_once()

    def outcome(self) -> list[float]:
        summary = super().outcome()
        if self._status is not None:
            try:
                self._hear(self.buffers.host[self.program.outputs.status.range].tolist())
            except RecipeError as error:
                # The traceback's frames would keep this executor in a cycle.
                self.refusal = error.with_traceback(None)
        return summary

    def _hear_at_once(self) -> None:
        self._hear(self.buffers.values.cpu()[self.program.outputs.heard].tolist())
        self._is_first = False

    def _hear(self, bounds: list[float]) -> None:
        status, self._status, width = self._status, None, len(StatusRow._fields)
        assert status is not None
        status.hear_group([bounds[:width], bounds[width:]])
        status.scale.check()

    def _unknown(self) -> Index:
        """This rank's weight may be a tensor on the device too."""
        return joined([super()._unknown(), self.program.inputs.status.positions()[:1]])
