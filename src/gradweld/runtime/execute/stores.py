"""Running a `Store`: writing the state that the step's calls have left."""

from __future__ import annotations

import numpy as np
import torch

from gradweld.compiler.plan.formats import floor_of
from gradweld.interop import cuda
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import Store


class Stores:
    def __init__(self, command: Store, buffers: Buffers) -> None:
        self._buffers, self._gates = buffers, command.gates
        # The positions of a stack's gates on the device.
        self._there: dict[tuple[int, ...], torch.Tensor] = {}

    def __call__(self) -> None:
        buffers = self._buffers
        while buffers.new_states:
            places, calls, new = buffers.new_states.pop()
            gates = [self._gates[place] for place in calls]
            targets = [buffers.tensors[place] for place in places]
            if not buffers.on_host[gates].all():
                is_open = buffers.values.index_select(0, self._on_device(gates)) != 0
                new = torch.where(
                    is_open.view(-1, *[1] * (new.ndim - 1)), new, torch.stack(targets)
                )
            elif not (is_open := buffers.host[gates] != 0).all():
                for row in is_open.nonzero()[0].tolist():
                    targets[row].copy_(_floored(new[row]))
                continue
            eager.copy_all(targets, _floored(new).unbind())

    def _on_device(self, gates: list[int]) -> torch.Tensor:
        if (key := tuple(gates)) not in self._there:
            with cuda.outside_capture():
                self._there[key] = cuda.upload(np.array(gates), self._buffers.values.device)
        return self._there[key]


def _floored(state: torch.Tensor) -> torch.Tensor:
    """Keeps decaying state off the subnormal numbers, which slow a CPU's products severalfold.

    To add the floor takes fewer passes than to clamp, and changes no number above 2^25 times it.
    """
    if not state.is_cpu:
        return state
    signs = state.sign()
    return torch.add(state, signs, alpha=floor_of(state.dtype), out=signs)
