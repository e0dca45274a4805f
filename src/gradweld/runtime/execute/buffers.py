"""The memory that a running program works on: its values, its tensors and their pointers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.interop import cuda
from gradweld.runtime.program.commands import Index, StepProgram


class DevicePointers:
    """A device's copy of the pointers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        # The bytes that were last sent.
        self.held = b""

    def update(self, pointers: np.ndarray) -> None:
        if (wanted := pointers.tobytes()) != self.held:
            # A graph's temporaries never move, so its replays need not repeat this copy.
            with cuda.outside_capture():
                source = cuda.pinned(torch.from_numpy(pointers), self.tensor.device)
                self.tensor.copy_(source, non_blocking=True)
            self.held = wanted


class NewState(NamedTuple):
    """State with a shape of its own, which a call has computed and `Store` is to write."""

    # For each parameter: the place of its state, and that of its call.
    targets: list[int]
    calls: list[int]
    values: torch.Tensor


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
        self.device_pointers: dict[torch.device, DevicePointers] = {}
        # Filled only during a run, and only if a command runs in torch.
        self.tensors: list[Any] = []
        self.new_states: list[NewState] = []
        # What a call has raised on this rank, while the step goes on for the others' sake.
        self.error: BaseException | None = None
        # What `Export` commands gave: (the parameter's place, the output's name, this rank's part).
        self.exports: list[tuple[int, Any, torch.Tensor]] = []

    def values_on(self, device: torch.device) -> torch.Tensor:
        """The values if they live on this device, or else a buffer there to copy them to."""
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = torch.zeros_like(self.values, device=device)
        return self._copies[device]

    def pointers_on(self, device: torch.device) -> DevicePointers:
        if device not in self.device_pointers:
            with torch.inference_mode(False):
                room = torch.empty(len(self.pointers), dtype=torch.int64, device=device)
            self.device_pointers[device] = DevicePointers(room)
        return self.device_pointers[device]

    def put(self, place: int, tensor: torch.Tensor) -> None:
        self.tensors[place] = tensor
        self.pointers[place] = tensor.data_ptr()

    def put_all(self, places: list[int], stack: torch.Tensor) -> None:
        """One entry of the stack at each place."""
        for place, tensor in zip(places, stack.unbind(), strict=True):
            self.tensors[place] = tensor
        self.point(places, stack)

    def point(self, places: list[int], stack: torch.Tensor) -> None:
        """For compiled kernels alone. The caller keeps the stack alive."""
        first, step = stack.data_ptr(), max(stack.stride(0), 1) * stack.element_size()
        self.pointers.put(places, np.arange(first, first + step * len(places), step))

    def release(self) -> None:
        """Lets go of the gradients and the temporaries."""
        self.tensors, self.new_states, self.error = [], [], None

    def read_all(self, positions: Index) -> np.ndarray:
        if self.on_host[positions].all():
            return self.host[positions]
        return np.array([self.read(int(each)) for each in positions.flat]).reshape(positions.shape)

    def read(self, position: int) -> float:
        """One value. Waits for the device if the host does not have the value."""
        return float((self.host if self.on_host[position] else self.values)[position])

    def may_hold(self, position: int) -> bool:
        """A condition, without waiting: one that only the device knows counts as true."""
        return not self.on_host[position] or bool(self.host[position])

    def may_all_hold(self, positions: Index) -> np.ndarray:
        return np.asarray(~self.on_host[positions] | (self.host[positions] != 0))
