"""The memory that a running program works on: its values, its tensors and their pointers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradweld.program.commands import StepProgram


class Buffers:
    """Commands hold this, and not their executor, so that no cycle keeps the state alive."""

    def __init__(self, program: StepProgram, places: int) -> None:
        # The values on the host. If the program's stay on a device, only some are here.
        self.host = program.values.copy()
        self.on_host = np.ones(len(self.host), bool)
        with torch.inference_mode(False):
            self.values = torch.from_numpy(self.host)
            if program.device is not None:
                self.values = self.values.to(program.device, copy=True)
        self._copies = {} if program.device is None else {program.device: self.values}
        self.pointers = np.zeros(places, np.int64)
        # For each device, the pointers as they were last sent to it, and that copy.
        self.uploaded: dict[torch.device, tuple[bytes, torch.Tensor]] = {}
        # Filled only during a run, and only if a command runs in torch.
        self.tensors: list[Any] = []
        # What `Export` commands gave: (the parameter's place, the output's name, this rank's part).
        self.exports: list[tuple[int, Any, torch.Tensor]] = []

    def values_on(self, device: torch.device) -> torch.Tensor:
        """The values if they stay on this device, or else room there for a copy of them."""
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = torch.zeros_like(self.values, device=device)
        return self._copies[device]

    def put(self, place: int, tensor: torch.Tensor) -> None:
        self.tensors[place] = tensor
        self.pointers[place] = tensor.data_ptr()

    def read(self, position: int) -> float:
        """One value. It waits for the device if only that has it."""
        return float((self.host if self.on_host[position] else self.values)[position])

    def may_hold(self, position: int) -> bool:
        """A condition, without waiting: one that only the device knows counts as true."""
        return not self.on_host[position] or bool(self.host[position])
