"""Running a step program whose values stay on a device, so that the host never waits for a norm.

Values that follow from the inputs alone, such as bias corrections, are computed on the host and
sent in one copy. The rest, the gates and the new counters among them, are computed on the device.
The outputs come back in one copy, which is waited for only when the outcome is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gradweld.execute import eager, triton
from gradweld.execute.buffers import Buffers
from gradweld.execute.eager import Step
from gradweld.execute.executor import Executor
from gradweld.program.commands import Collective, Command, Copy, Op, Scalars, Slot, Sweep
from gradweld.scaling import GradientScale


class DeviceExecutor(Executor):
    asynchronous = True
    _arrival: Callable[[], torch.Tensor] | None = None

    def outcome(self) -> list[float]:
        if self._arrival is not None:
            arrival, self._arrival = self._arrival, None
            self.buffers.host[self.program.outputs.everything.range] = arrival().numpy()
            super()._finish()
        return super().outcome()

    def _set_scale(self, scale: GradientScale, replicas: int) -> None:
        """Also computes the host's values, and sends them."""
        buffers, device = self.buffers, self.buffers.values.device
        triton.refuse_capture(device)
        factors = scale.factors(self._average, replicas)
        step = self.program.inputs.step.start
        on_device = isinstance(scale.weight, torch.Tensor)
        buffers.host[step : step + 3] = 0 if on_device else factors
        for compute in self._early:
            compute()
        buffers.values.index_copy_(
            0, self._targets, triton.upload(buffers.host[self._sent], device)
        )
        for position, factor in enumerate(factors if on_device else (), step):
            buffers.values[position] = factor

    def _finish(self) -> None:
        self._arrival = download(self.buffers.values[self.program.outputs.everything.range])

    def _prepare(self) -> tuple[list[Step | Collective], list[Step | Collective]]:
        program, buffers = self.program, self.buffers
        known, step = buffers.on_host, program.inputs.step.start
        # The window's weight may be a tensor on the device, and the scale follows from it.
        known[step : step + 3] = known[program.outputs.everything.range] = False
        for command in program.commands:
            for slot in _written_by(command):
                known[slot.range] = False
        early: list[Op] = []

        def steps(commands: Sequence[Command]) -> list[Step | Collective]:
            result: list[Step | Collective] = []
            for command in commands:
                if not isinstance(command, Scalars):
                    result += self._steps([command])
                    continue
                for op in command.ops:
                    if _is_known(op, buffers):
                        early.append(op)
                    else:
                        known[op.out.range] = False
                        result.append(eager.op(op, buffers.values))
            return result

        cut = program.first_write
        with torch.inference_mode(False):
            measure, write = steps(program.commands[:cut]), steps(program.commands[cut:])
            self._early = self._on_host([Scalars(early)])
            self._sent = np.union1d(np.flatnonzero(known), range(step, step + 3))
            self._targets = triton.upload(self._sent, buffers.values.device)
        return measure, write


def download(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Starts a copy to the host, and gives a function that waits for it."""
    copy = values.to("cpu", non_blocking=True, copy=True)
    event = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None
    return partial(_wait, event, copy)


def _wait(event: Any, copy: torch.Tensor) -> torch.Tensor:
    if event is not None:
        event.synchronize()
    return copy


def _written_by(command: Command) -> Sequence[Slot]:
    if isinstance(command, Copy) and isinstance(command.targets, Slot):
        return [command.targets]
    return command.writes if isinstance(command, Sweep) else ()


def _is_known(op: Op, buffers: Buffers) -> bool:
    """Whether the host has all of an op's arguments, and no kernel writes to its result."""
    if op.sources is not None and not buffers.on_host[op.sources].all():
        return False
    return all(buffers.on_host[slot.range].all() for slot in (op.out, *op.args))
