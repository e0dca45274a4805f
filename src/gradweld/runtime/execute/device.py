"""Running a step program whose values stay on a device, so that the host never waits for a norm.

The tensors' addresses and all the values that the host knows go to the device in one copy. The
outputs come back in one copy, which is waited for only when the outcome is read.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gradweld.compiler.lower import backends
from gradweld.interop import cuda
from gradweld.runtime.execute import tasks
from gradweld.runtime.execute.buffers import DevicePointers
from gradweld.runtime.execute.eager import Step
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.program.commands import Collective, Command, Index, Scalars
from gradweld.runtime.program.split import split
from gradweld.runtime.scaling import GradientScale

# `GradientScale.factors` gives the first three of `Inputs.step`.
FACTORS = 3


class DeviceExecutor(Executor):
    asynchronous = True
    # A step's outputs are on their way to the host.
    _is_unread = False

    def outcome(self) -> list[float]:
        if self._is_unread:
            self.buffers.host[self.program.outputs.everything.range] = self._download.wait()
            self._is_unread = False
            # Several programs of one step may span a parameter, of which only one updates it.
            old, new, table = self._counters
            np.copyto(new, table, where=new == old)
            super()._finish()
        return super().outcome()

    def _set_scale(self, scale: GradientScale, replicas: int) -> None:
        """Also computes the host's values, and sends them."""
        factors = scale.factors(replicas)
        on_device = isinstance(scale.weight, torch.Tensor)
        self._compute()
        self._send((0.0,) * FACTORS if on_device else factors)
        if on_device:
            torch.stack(factors, out=self._inbox[:FACTORS])

    def _compute(self) -> None:
        """The values that the host can know."""
        for compute in self._early:
            compute()

    def _send(self, factors: Sequence[float]) -> None:
        buffers = self.buffers
        if self._is_unread:
            # The last step's copy may not have read the message yet.
            self._download.wait()
        buffers.host[self._received[:FACTORS]] = factors
        buffers.host.take(self._received, out=self._numbers, mode="clip")
        self._addresses[:] = buffers.pointers
        self._pointers.held = buffers.pointers.tobytes()
        self._message_there.copy_(self._message, non_blocking=True)

    def _finish(self) -> None:
        self._download.start()
        self._is_unread = True

    def _unknown(self) -> Index:
        """The inputs that the host may not have. The inbox starts with them, in this order.

        The window's weight may be a tensor on the device, and the factors follow from it.
        """
        return self.program.inputs.step.positions()[:FACTORS]

    def _prepare(self) -> tuple[list[Step | Collective], list[Step | Collective]]:
        buffers, values, unknown = self.buffers, self.buffers.values, self._unknown()
        early, measure, write, buffers.on_host, sent = split(self.program, unknown)
        self._received = np.concatenate([unknown, sent])
        # Triton compiles anew for an argument that is not aligned to 16 bytes.
        count = len(buffers.pointers)
        start = count + count % 2
        with torch.inference_mode(False):
            message = torch.zeros(start + len(self._received), dtype=torch.int64, device="cpu")
            self._message = cuda.pinned(message, values.device)
            self._addresses = self._message[:count].numpy()
            self._numbers = self._message[start:].numpy().view(np.float64)
            self._message_there = torch.empty_like(message, device=values.device)
            self._inbox = self._message_there[start:].view(torch.float64)
            self._pointers = DevicePointers(self._message_there[:count])
            buffers.device_pointers[values.device] = self._pointers
            self._download = cuda.Download(values[self.program.outputs.everything.range])
            self._early = self._on_host([Scalars(early)])
            return self._on_device(measure, self._received), self._on_device(write, sent[:0])

    def _on_device(self, commands: Sequence[Command], received: Index) -> list[Step | Collective]:
        values, steps = self.buffers.values, list[Step | Collective]()
        if problem := tasks.problem(values.device):
            backends.fall_back(self._backend, self.params[0].name, problem)
        run = tasks.in_torch if problem else tasks.launches
        # Ops with a few entries for each tensor must not add launches, however many tensors.
        serial = max(2**14, 64 * len(self.params))
        for command in commands:
            if isinstance(command, Scalars):
                steps += run(command.ops, values, self._inbox, received, serial)
                received = received[:0]
            else:
                steps += self._steps([command])
        return steps
