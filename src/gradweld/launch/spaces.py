"""Where the small values of a step live: the norms, rates and factors between its passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.ir import meaning

# A numpy array or scalar, or in a `Device` also a tensor. The first axis, if there is one, runs
# over the tensors of a batch.
Array = Any

_NUMPY_TYPES = {torch.float64: np.float64, torch.float32: np.float32}
# A step has a few dozen constants. The rest are rates that never come again.
_NUMBERS_KEPT = 256


class Host:
    """Small values in numpy, which takes a third of torch's time for each op."""

    # Whether reading a value would have to wait for a device.
    deferred = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        return np.zeros(shape, _NUMPY_TYPES[dtype])

    def address(self, array: Array) -> int:
        address: int = array.ctypes.data
        return address

    def fill(self, target: Array, number: float) -> None:
        target.fill(number)

    def assign(self, target: Array, value: Array) -> None:
        target[...] = value

    def assign_columns(self, target: Array, values: list[Array]) -> None:
        """Fills column i of a matrix with `values[i]`: one number, or one for each row."""
        target[...] = [0.0 if value.ndim else float(value) for value in values]
        for column, value in enumerate(values):
            if value.ndim:
                target[:, column] = value.reshape(-1)

    def adopt(self, tensor: torch.Tensor) -> Array:
        return tensor.detach().cpu().double().numpy()

    def on_host(self, array: Array) -> Array:
        return array.cpu().numpy() if isinstance(array, torch.Tensor) else array

    def fetch(self, lists: list[list[Array]]) -> Callable[[], list[list[Array]]]:
        """Starts bringing values to the host, and gives a function that waits for them."""
        found = [list(map(self.on_host, each)) for each in lists]
        return lambda: found

    def function(self, op: str) -> Callable[..., Array]:
        return meaning.NUMPY[op]

    def spread(self, value: Array, count: int) -> Array:
        """A value of scalar extent, as a vector of one number for each of `count` tensors."""
        return value.reshape(-1) if value.ndim else np.full(count, value)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def reduce(self, op: str, x: Array, axes: tuple[int, ...]) -> Array:
        if op == "max":
            return x.max(axes, keepdims=True, initial=-np.inf)
        return x.sum(axes, keepdims=True)

    def total(self, op: str, terms: list[Array]) -> Array:
        """Reduces several vectors to one number."""
        terms = list(map(self.on_host, terms))
        if op == "max":
            return np.concatenate([*terms, [-np.inf]]).max()
        return np.float64(sum([sum(term.tolist()) for term in terms]))

    def segmenter(self, counts: Array) -> Callable[[str, Array], Array]:
        """A function that reduces consecutive runs of a vector, of these lengths."""
        starts = np.cumsum(counts) - counts
        return lambda op, x: (np.maximum if op == "max" else np.add).reduceat(x, starts)


HOST = Host()


class Device(Host):
    """Values that follow from a gradient stay on its device, so that nothing waits for them.

    Those that follow from the host's numbers alone stay in numpy until a kernel needs them.
    """

    deferred = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._numbers: dict[tuple[np.dtype[Any], bytes], torch.Tensor] = {}

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def lift(self, value: Array) -> torch.Tensor:
        """The value on the device. It may be shared, and must not be written."""
        if isinstance(value, torch.Tensor):
            return value.to(self.device, non_blocking=True)
        array = np.array(value)
        if array.ndim:
            return self._pinned(array).to(self.device, non_blocking=True)
        # Making a number takes a launch, as long as the op that wants it.
        key = array.dtype, array.tobytes()
        if key not in self._numbers:
            if len(self._numbers) >= _NUMBERS_KEPT:
                self._numbers.clear()
            dtype = torch.from_numpy(array).dtype
            self._numbers[key] = torch.full((), array.item(), dtype=dtype, device=self.device)
        return self._numbers[key]

    def _pinned(self, array: Array) -> torch.Tensor:
        # A copy from pageable memory may wait for the stream. torch keeps pinned memory from reuse
        # until the copy is done.
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        with torch.inference_mode(False):
            return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def fill(self, target: Array, number: float) -> None:
        target.fill_(number)

    def assign(self, target: Array, value: Array) -> None:
        target.copy_(self.lift(value))

    def assign_columns(self, target: Array, values: list[Array]) -> None:
        known = np.empty(target.shape)
        super().assign_columns(known, [np.float64(0) if _is_tensor(v) else v for v in values])
        target.copy_(self._pinned(known), non_blocking=True)
        for column, value in enumerate(values):
            if _is_tensor(value):
                target[:, column] = self.lift(value).reshape(-1)

    def adopt(self, tensor: torch.Tensor) -> Array:
        return tensor.detach().double()

    def fetch(self, lists: list[list[Array]]) -> Callable[[], list[list[Array]]]:
        tensors = [self.lift(v) for each in lists for v in each if _is_tensor(v)]
        if not tensors:
            return lambda: lists
        copy = torch.cat([t.reshape(-1).double() for t in tensors]).to("cpu", non_blocking=True)
        done = (
            torch.cuda.current_stream(self.device).record_event()
            if self.device.type == "cuda"
            else None
        )

        def wait() -> list[list[Array]]:
            if done is not None:
                done.synchronize()
            parts = iter(torch.split(copy, [tensor.numel() for tensor in tensors]))
            return [
                [next(parts).numpy().reshape(v.shape) if _is_tensor(v) else v for v in each]
                for each in lists
            ]

        return wait

    def function(self, op: str) -> Callable[..., Array]:
        def compute(*args: Array) -> Array:
            if not any(map(_is_tensor, args)):
                return meaning.NUMPY[op](*args)
            return meaning.on_tensors(op, list(map(self.lift, args)), torch.float64)

        return compute

    def spread(self, value: Array, count: int) -> Array:
        return (
            value.reshape(-1).expand(count) if _is_tensor(value) else super().spread(value, count)
        )

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.permute(*order)

    def reduce(self, op: str, x: Array, axes: tuple[int, ...]) -> Array:
        if not _is_tensor(x):
            return super().reduce(op, x, axes)
        if not x.numel():
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
            return x.new_full(shape, -math.inf if op == "max" else 0.0)
        return (
            x
            if not axes
            else x.amax(axes, keepdim=True)
            if op == "max"
            else x.sum(axes, keepdim=True)
        )

    def total(self, op: str, terms: list[Array]) -> Array:
        if not any(map(_is_tensor, terms)):
            return super().total(op, terms)
        joined = torch.cat(list(map(self.lift, terms))) if len(terms) > 1 else self.lift(terms[0])
        return joined.amax() if op == "max" else joined.sum()

    def segmenter(self, counts: Array) -> Callable[[str, Array], Array]:
        # From lengths, CUDA would add up the offsets anew on each call.
        offsets = self.lift(np.concatenate([[0], np.cumsum(counts)]))
        # Checking them would wait for the device.
        return lambda op, x: torch.segment_reduce(x, op, offsets=offsets, unsafe=True)


def _is_tensor(value: Array) -> bool:
    return isinstance(value, torch.Tensor)
