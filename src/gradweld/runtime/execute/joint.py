"""Running a call whose function takes all the parameters at once, as a torch optimizer does."""

from __future__ import annotations

from functools import cached_property

from gradweld.compiler.ir.call import Task
from gradweld.runtime.execute import stacked
from gradweld.runtime.execute.calls import Calls, Gathering


class JointCall(Calls):
    def __call__(self) -> None:
        buffers = self._buffers
        active = [e for e in self._each if buffers.may_hold(e.stack.first.operands.active)]
        # The function keeps state of its own, so it must not run in a step that writes nothing.
        has_failed = self._failure is not None and buffers.read(self._failure)
        given = {}
        for each in () if has_failed else active:
            if buffers.read((member := each.stack.first).gate):
                (values,) = self._given(each.stack, self._wholes(each))
                arguments = stacked.filled(member.arguments, stacked.rows(values, 0))
                given[member.operands.number] = arguments
        numbers = dict.fromkeys(member.operands.number for member in self._members)
        tasks = [Task(self._params[number], given.get(number)) for number in numbers]
        results = self._call.function(tasks) if given else {}
        for stack, _ in active:
            param = self._params[stack.first.operands.number]
            result = results.get(param, param.local.new_zeros(()))
            self._put_wholes(stack, self._outputs(stack, [[result[None]]]))

    @cached_property
    def _each(self) -> list[Gathering]:
        return [self._gathering([member]) for member in self._members]
