"""The buffers' averages and the teachers of one optimizer, which follow each update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradweld.compiler.ir.program import UPDATES
from gradweld.engine.averages import statistics
from gradweld.engine.averages.buffers import BufferAverage
from gradweld.engine.averages.teacher import Teacher
from gradweld.engine.observer import Observer, StepCall
from gradweld.params.checkpoint.format import is_buffer_key
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Average
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.program.inputs import STEP


class Followers(Observer):
    def __init__(self, table: ParamTable, team: Team, has_statistics: bool) -> None:
        self._table = table
        averages = table.recipe.averages
        choices = {position: each.arguments["buffers"] for position, each in averages.items()}
        self.buffers = [
            BufferAverage(table, position)
            for position, choice in choices.items()
            if (has_statistics if choice is None else choice)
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
        if not table.recipe.averages:
            return None
        if table.params:
            # The optimizer is being unpickled, and its model may not be complete yet.
            has_statistics = any(any(map(is_buffer_key, param.state)) for param in table.params)
        else:
            has_statistics = table.model is not None and statistics.exist(table.model)
        made = cls(table, team, has_statistics)
        return made if made.buffers or made._teachers else None

    def check_parameters(self, parameters: Sequence[Parameter]) -> None:
        for teacher in self._teachers:
            teacher.check(parameters)

    def refreshed(self, advance: bool) -> None:
        for each in self.buffers:
            each.refresh(search=not self._has_stepped, may_save=not advance)
        for teacher in self._teachers:
            teacher.refresh(search=not self._has_stepped)
        if not self._has_stepped:
            self.prepare(is_stepping=advance)

    def prepare(self, is_stepping: bool) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for teacher in self._teachers:
                teacher.prepare(is_stepping)

    def restarted(self) -> None:
        for each in self.buffers:
            each.refresh(search=True)
        for teacher in self._teachers:
            teacher.refresh(search=True)
        with torch.inference_mode(False), torch.no_grad():
            for teacher in self._teachers:
                teacher.restart()
        self._has_stepped = False

    def write_teachers(self) -> None:
        """Afterwards their memory is the state's wherever it can be, as a graph needs."""
        with torch.inference_mode(False), torch.no_grad():
            for teacher in self._teachers:
                teacher.write()

    def gathers(self, call: StepCall) -> bool:
        return any(teacher.gathers() for teacher in self._teachers)

    def written(self, call: StepCall, applied: bool | torch.Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if applied is not False:
                for each in self.buffers:
                    each.move(self._rate(each.position, call.executors[0]), applied)
            for teacher in self._teachers:
                teacher.follow_step()
        self._has_stepped = True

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
