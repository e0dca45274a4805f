"""Recording a step into a CUDA graph, whose replays run no Python.

All that changes from replay to replay is therefore read on the device: the counters, the rows of a
table of scheduled values, arguments that are tensors, and the keys of the noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gradweld.compiler.ir import noise
from gradweld.compiler.ir.program import UPDATES
from gradweld.errors import RecipeError
from gradweld.interop import cuda
from gradweld.params.param import TrainedParam
from gradweld.params.settings import Settings
from gradweld.runtime import counting
from gradweld.runtime.execute.device import FACTORS, DeviceExecutor
from gradweld.runtime.execute.executor import Sources
from gradweld.runtime.program.commands import Call, Export, Index, StepProgram
from gradweld.runtime.program.inputs import STEP
from gradweld.runtime.program.values import joined
from gradweld.runtime.scaling import GradientScale


class Varying(NamedTuple):
    """The arguments that may differ between replays, by their places among all arguments."""

    # A column for each scheduled place, and a row for each update. The last row holds from then on.
    table: torch.Tensor
    scheduled: Sequence[int]
    tensors: dict[int, torch.Tensor]


class Carried:
    """What each replay leaves for the next, and for the host. An optimizer's graphs share it."""

    def __init__(self, program: StepProgram, device: torch.device | str) -> None:
        outputs = program.outputs
        sizes = [1] * 6 + [outputs.summary.size, outputs.counters.size, *[outputs.squares.size] * 2]
        with torch.inference_mode(False):
            self.everything = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        (
            # 1, or 0 once replays must change nothing.
            self.is_valid,
            self.replays,
            self.updates,
            self.skips,
            self.skips_in_a_row,
            # `Verdict.fired` of the last replay that was skipped.
            self.last_fired,
            # The last replay's outputs.
            self.summary,
            self.counters,
            self.squares,
            # The gradients' sums of squares in the last replay that was skipped.
            self.skipped_squares,
        ) = torch.split(self.everything, sizes)
        self.outputs = self.everything[6 : -outputs.squares.size]


class CapturedExecutor(DeviceExecutor):
    """Build it and call `start` outside the capture, and then `measure` and `write` inside."""

    def __init__(
        self,
        program: StepProgram,
        params: Sequence[TrainedParam],
        sources: Sources,
        settings: Settings,
        varying: Varying,
        carried: Carried,
    ) -> None:
        self._varying, self._carried, self._guarded = varying, carried, settings.guarded
        super().__init__(program, params, sources, settings)
        self._refuse_host_work()
        self._seeds_there = cuda.upload(self._seeds, self.buffers.values.device)

    def _unknown(self) -> Index:
        inputs, varying = self.program.inputs, self._varying
        places = np.array([*varying.scheduled, *varying.tensors], np.int64)
        return joined(
            [
                super()._unknown(),
                inputs.step.positions()[[STEP.index(UPDATES)]],
                inputs.counters.positions(),
                inputs.arguments.start + places,
                self._keys,
            ]
        )

    def _set_scale(self, scale: GradientScale, replicas: int) -> None:
        """Sends the host's values once, and records how the device finds the others."""
        carried, varying = self._carried, self._varying
        factors: Sequence[torch.Tensor] = scale.factors(replicas)
        with cuda.outside_capture():
            self._compute()
            self._send((0.0,) * FACTORS)
            if not isinstance(scale.weight, torch.Tensor):
                self._factors = cuda.upload(np.array(factors, np.float64), self._inbox.device)
                factors = self._factors.unbind()
        factor, call_weight, weight = (each.reshape(1) for each in factors)
        # A call without weight makes no update.
        parts = [factor, call_weight * carried.is_valid, weight, carried.updates, carried.counters]
        if varying.scheduled:
            row = carried.updates.long().clamp_(max=len(varying.table) - 1)
            parts.append(varying.table.index_select(0, row)[0])
        parts += [tensor.detach().reshape(1).double() for tensor in varying.tensors.values()]
        if len(self._seeds):
            keys = noise.keys(self._seeds_there, carried.updates.long())
            parts.append(keys.view(torch.int32).double())
        torch.cat(parts, out=self._inbox[: sum(map(len, parts))])

    def _finish(self) -> None:
        """Records the counting that the host does after a step outside a graph."""
        carried, start = self._carried, self.program.outputs.everything.start
        carried.outputs.copy_(self.buffers.values[start : start + len(carried.outputs)])
        result = counting.judge(carried.summary.unbind(), self._guarded, False, 0.0)
        carried.replays.add_(1)
        counts = carried.updates, carried.skips, carried.skips_in_a_row
        for count, new in zip(counts, counting.counted(result, *counts), strict=True):
            count.copy_(new)
        kept = carried.skipped_squares
        torch.where(result.skipped, carried.squares, kept, out=kept)
        carried.last_fired.copy_(torch.where(result.skipped, result.fired, carried.last_fired))

    def _refuse_host_work(self) -> None:
        for command in self.program.commands:
            if isinstance(command, Export):
                raise refusal("a transform that hands tensors to Python in each step")
            if not isinstance(command, Call):
                continue
            name = command.call.name
            if command.call.joint or command.call.otherwise:
                raise refusal(f"the call of {name}, which looks at its tensors from Python")
            numbers = (s.at for m in command.members for s in m.sources if s.kind == "number")
            if not self.buffers.on_host[list(numbers)].all():
                raise refusal(f"the call of {name}, which takes a number that changes")


def refusal(what: str, advice: str = "") -> RecipeError:
    advice = advice or "Capture the forward and backward passes, and call step() outside the graph"
    return RecipeError(f"a CUDA graph cannot capture {what}. {advice}")
