"""The buffers' averages and the teachers of one optimizer, which follow each update."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradweld.compiler.ir.program import UPDATES
from gradweld.engine.averages.buffers import BufferAverage
from gradweld.engine.averages.teacher import Teacher
from gradweld.engine.observer import Observer, StepCall
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.recipe import parameters
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Average
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.program.inputs import STEP


class Followers(Observer):
    def __init__(self, table: ParamTable, team: Team) -> None:
        self._table = table
        averages = table.recipe.averages
        self.buffers = [
            BufferAverage(table, i) for i in averages if averages[i].arguments["buffers"]
        ]
        positions: dict[nn.Module, list[int]] = {}
        for position, transform in averages.items():
            if (module := transform.arguments["into"]) is not None:
                positions.setdefault(module, []).append(position)
        self._teachers = [
            Teacher(table, team, module, own, [b for b in self.buffers if b.position in own])
            for module, own in positions.items()
        ]
        # Until the first step, modules may still be loaded, converted or wrapped.
        self._has_stepped = False

    @classmethod
    def of(cls, table: ParamTable, team: Team) -> Followers | None:
        """None for a recipe without any, whose steps then pay nothing."""
        made = cls(table, team)
        return made if made.buffers or made._teachers else None

    def check_parameters(self, parameters: Sequence[Parameter]) -> None:
        for teacher in self._teachers:
            teacher.check(parameters)

    def refreshed(self, advance: bool) -> None:
        for each in self.buffers:
            each.refresh(search=not self._has_stepped)
        for teacher in self._teachers:
            teacher.refresh(search=not self._has_stepped)

    def restarted(self) -> None:
        self.refreshed(advance=False)
        with torch.inference_mode(False), torch.no_grad():
            for teacher in self._teachers:
                teacher.start()

    def written(self, call: StepCall, applied: bool | torch.Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if applied is not False:
                for each in self.buffers:
                    each.move(self._rate(each.position, call.executors[0]), applied)
            for teacher in self._teachers:
                teacher.write()
        self._has_stepped = True

    def checked(self, call: StepCall) -> None:
        """Warns before the first step. A teacher in training mode keeps statistics of its own."""
        if self._has_stepped:
            return
        for teacher in self._teachers:
            averaged = {buffer.name for each in teacher.buffers for buffer in each.buffers}
            for buffer in statistics(teacher.module):
                if not (buffer.owner.training or buffer.name in averaged):
                    warnings.warn(
                        f"the teacher is in eval mode, and nothing updates its {buffer.name}. "
                        "Give the average buffers=True",
                        stacklevel=2,
                    )
                    break

    def tensors(self) -> list[torch.Tensor]:
        """All that `written` reads or writes. A CUDA graph must keep them alive."""
        modules = (teacher.module for teacher in self._teachers)
        found = [t for module in modules for t in (*module.parameters(), *module.buffers())]
        found += [t for each in self.buffers for t in (*each.live, *each.averages, each.mass)]
        return [tensor.detach() for tensor in found]

    def _rate(self, position: int, executor: Executor) -> Any:
        """From the step's own numbers, which in a CUDA graph change from replay to replay."""
        values, inputs = self._table.others[position], executor.program.inputs

        def number(at: int) -> float | torch.Tensor:
            buffers = executor.buffers
            return float(buffers.host[at]) if buffers.on_host[at] else buffers.values[at]

        start = inputs.arguments.start
        arguments = {name: number(start + place) for (name, _), place in values.places.items()}
        assert isinstance(values.definition, Average)
        return values.definition.rate(arguments, number(inputs.step.start + STEP.index(UPDATES)))


def statistics(model: nn.Module) -> list[parameters.Buffer]:
    """The running means of batch norm and its kin, which are right only for certain weights."""
    return [buffer for buffer in parameters.buffers(model) if buffer.key == "running_mean"]
