"""Allocating state for one set of programs, and converting it to the form that kernels need."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.compiler.ir.node import ELEMENT, SCALAR
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.plan import codecs, formats
from gradweld.errors import RecipeError
from gradweld.interop.tensors import checks, dtensor, layout, sharing
from gradweld.interop.tensors.arena import Arena
from gradweld.interop.tensors.pairs import read_as_pairs
from gradweld.params import state_dtypes
from gradweld.params.param import ParamFormat, StateSpec, TrainedParam
from gradweld.params.settings import Settings
from gradweld.params.traces import Traces
from gradweld.recipe.chain import Signature

# Copies that are left for later: (target, tensor or number).
Writes = list[tuple[torch.Tensor, Any]]


class Allocator:
    """Counters such as `step` are 0-d views into one fp64 table on the host, with a row for each
    key, so that a step reads and advances thousands of them at once. A counter in shared memory
    stays there, and each step copies it to the table and back."""

    def __init__(
        self, traces: Traces, settings: Settings, count: int, further_rows: int = 0
    ) -> None:
        self._traces = traces
        self._settings = settings
        states = (state for each in traces.states.values() for state in each)
        keys = dict.fromkeys(state.key for state in states if state.extent == SCALAR)
        keys |= dict.fromkeys(f"row {row} of the run's state" for row in range(further_rows))
        self.rows = {key: row for row, key in enumerate(keys)}
        self.counters = np.zeros((len(keys), count))
        self._address: int = self.counters.ctypes.data
        # By key and parameter: each view with its address, and each counter in shared memory.
        self._views: dict[tuple[str, int], tuple[torch.Tensor, int]] = {}
        self.shared: dict[tuple[str, int], torch.Tensor] = {}
        self._last_view: tuple[torch.Tensor, int] | None = None
        sharing.watch()
        self._moves = sharing.moves
        self._formats: dict[tuple[Any, ...], ParamFormat] = {}
        # One for each key, so that a kernel walks through each kind of state in a straight line.
        self._arenas: defaultdict[str, Arena] = defaultdict(Arena)

    def counters_moved(self) -> bool:
        """Whether a view has left the table, by `.data =` or `share_memory_()`.

        Code that assigns `.data` loops over all state, so checking one counter is enough.
        """
        if self._moves != sharing.moves:
            if any(view.data_ptr() != address for view, address in self._views.values()):
                return True
            self._moves = sharing.moves
        return self._last_view is not None and self._last_view[0].data_ptr() != self._last_view[1]

    def format_of(
        self, param: TrainedParam, signature: Signature, extra: tuple[TracedState, ...] = ()
    ) -> ParamFormat:
        """Checks the weight, and describes it. `extra` is state beyond what the programs use."""
        weight, local = param.tensor, param.local
        checks.check_trainable(local, param.name)
        part = (local.shape, param.counted) if local is weight else (param.placement, param.mesh)
        key = id(signature), extra, part, local.dtype, local.device, local.stride(), local.is_neg()
        if (found := self._formats.get(key)) is None:
            placement, strides = param.placement, layout.dense(local)
            states = self._traces.states[signature] + extra
            specs = state_dtypes.specs(param, strides, states, self._settings)
            dense = layout.lies_as(local, strides)
            found = ParamFormat(
                signature,
                local.dtype,
                local.device,
                placement,
                strides,
                dense,
                param.is_split or dtensor.is_distributed(weight),
                weight.is_complex(),
                specs,
            )
            self._formats[key] = found
        return found

    def still_fits(self, param: TrainedParam, old: ParamFormat | None) -> bool:
        """Whether the state that was made for the format `old` is what the parameter needs now."""
        return old is not None and old.specs == self.format_of(param, param.signature).specs

    def conform(
        self, param: TrainedParam, initial: Callable[[TrainedParam, Signature], dict[str, Any]]
    ) -> None:
        """Allocates what is missing, and moves the rest to the weight's device, type and layout."""
        format, held = self.format_of(param, param.signature), param.state
        if not held or any(key not in held and not codecs.is_blocked(key) for key in format.specs):
            held = initial(param, param.signature) | held
        new: dict[str, Any] = {}
        for key, spec in format.specs.items():
            if spec.extent == SCALAR:
                self.shared.pop((key, param.number), None)
                if _is_shared_counter(held.get(key)):
                    self.counters[self.rows[key], param.number] = count_in(held, key, param)
                    self.shared[key, param.number] = held[key]
                elif key not in held or not self._is_counter(key, param.number, held[key]):
                    new[key] = self._counter(key, param.number, count_in(held, key, param))
            elif not (held or format.is_complex):
                new[key] = self._zeros(param, format, spec)
            elif key not in new:
                new |= self.fitted(param, format, key, held)
        # Not through the dict's own methods: this is no outside edit.
        if param.state:
            # A codec's own state has no meaning without the codec.
            for key in (*map(codecs.scale_key, new), *(key for key, _ in codecs.RESTS.values())):
                if key not in new:
                    dict.pop(param.state, key, None)
        dict.update(param.state, new)
        param.format = format

    def fitted(
        self,
        param: TrainedParam,
        format: ParamFormat,
        key: str,
        source: Mapping[str, Any],
        copy: bool = False,
        writes: Writes | None = None,
    ) -> dict[str, Any]:
        """The state tensor `key`, with its scales if it has any, from `source` or else zero.

        Unless `copy`, a tensor that fits already is used as it is. With `writes`, the parameter's
        present tensor takes the place of a new one, and filling it is added to that list.
        """
        spec, weight, scale_key = format.specs[key], param.distributed, codecs.scale_key(key)
        value, scales = source.get(key, 0.0), source.get(scale_key, 0.0)
        if format.is_complex:
            if isinstance(value, torch.Tensor) and not value.is_complex():
                raise RecipeError(f"{param.name} is complex, but its {key} is not")
            pairs = read_as_pairs(value)
            _check(pairs, spec.placement.shape, key, param)
            part = self._placed(param, format, spec, pairs, copy)
            is_kept = part is pairs and not value.is_conj()
            return {key: value if is_kept else torch.view_as_complex(part)}
        _check(value, spec.placement.shape, key, param)
        coded = getattr(value, "dtype", None) is torch.int8 and spec.extent is ELEMENT
        if coded:
            if not isinstance(scales, torch.Tensor):
                raise RecipeError(f"{key} of {param.name} is int8, but its {scale_key} is missing")
            _check(scales, formats.scales_shape(spec.placement.shape), scale_key, param)
        if coded and spec.dtype is not torch.int8:
            value = state_dtypes.dequantized(dtensor.whole(value), dtensor.whole(scales))
        elif spec.dtype is torch.int8 and not coded and (isinstance(value, torch.Tensor) or value):
            wide = self._placed(param, format, spec._replace(dtype=torch.float32), value)
            codes, blocks = state_dtypes.quantized(dtensor.local(wide))
            value = dtensor.like(weight, codes)
            scales = dtensor.like(weight, blocks, format.specs[scale_key].placement.shape)
        result = {key: self._placed(param, format, spec, value, copy, writes)}
        if scale_key in format.specs:
            spec = format.specs[scale_key]
            result[scale_key] = self._placed(param, format, spec, scales, copy, writes)
        return result

    def _placed(
        self,
        param: TrainedParam,
        format: ParamFormat,
        spec: StateSpec,
        value: Any,
        copy: bool = False,
        writes: Writes | None = None,
    ) -> torch.Tensor:
        """`value`, a tensor or a number, in the spec's type, layout and placement."""
        like, part = _model(param, spec), value
        if isinstance(value, torch.Tensor):
            part = dtensor.part_for(like, value, spec.placement.region)
            # A view would keep the whole tensor alive.
            copy = copy or part.numel() < dtensor.local(value).numel()
        if not copy and _fits(part, spec, format.device):
            alike = dtensor.is_distributed(value) == dtensor.is_distributed(like)
            return value if alike and part is dtensor.local(value) else _like(param, spec, part)
        present = param.state.get(spec.key)
        if writes is not None and _fits(dtensor.local(present), spec, format.device):
            if isinstance(part, torch.Tensor):
                # A copy that cannot be made must fail now, while nothing has changed.
                sample = part[(slice(1),) * part.ndim]
                torch.empty(sample.shape, dtype=spec.dtype, device=format.device).copy_(sample)
            writes.append((dtensor.local(present), part))
            return present  # type: ignore[return-value]
        fresh = self._zeros(param, format, spec)
        if isinstance(part, torch.Tensor) or part:
            fill([(dtensor.local(fresh), part)])
        return fresh

    def _zeros(self, param: TrainedParam, format: ParamFormat, spec: StateSpec) -> torch.Tensor:
        arena = self._arenas[spec.key]
        part = arena.zeros(spec.placement.sizes, spec.strides, spec.dtype, format.device)
        return _like(param, spec, part) if format.is_distributed else part

    def _counter(self, key: str, number: int, value: float) -> torch.Tensor:
        self.counters[self.rows[key], number] = value
        view = torch.from_numpy(self.counters[self.rows[key], number, ...])
        self._last_view = self._views[key, number] = view, view.data_ptr()
        return view

    def _is_counter(self, key: str, number: int, value: Any) -> bool:
        """Whether `value` is still the view of its own entry in the table."""
        address = self._address + 8 * (self.rows[key] * self.counters.shape[1] + number)
        plain = type(value) is torch.Tensor and value.layout is torch.strided
        return plain and value.data_ptr() == address and value.dtype is torch.float64


def _is_shared_counter(value: Any) -> bool:
    plain = type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu
    return bool(plain and value.is_shared() and value.is_floating_point() and not value.ndim)


def _model(param: TrainedParam, spec: StateSpec) -> torch.Tensor | None:
    """A tensor that is distributed as this state is."""
    if spec.extent is ELEMENT:
        return param.distributed
    if spec.placement.parts == 1:
        return None
    return dtensor.by_rows(param.mesh, torch.empty(0, device="meta"), (0,))


def _like(param: TrainedParam, spec: StateSpec, part: torch.Tensor) -> torch.Tensor:
    """This rank's part of a state tensor, as a DTensor if the state is distributed."""
    own = spec.extent is ELEMENT and spec.placement.shape == param.tensor.shape
    return dtensor.like(_model(param, spec), part, None if own else spec.placement.shape)


def fill(writes: Sequence[tuple[torch.Tensor, Any]]) -> None:
    for target, value in writes:
        if isinstance(value, torch.Tensor):
            target.copy_(value.detach().reshape(target.shape))
        else:
            target.fill_(value)


def count_in(source: Mapping[str, Any], key: str, param: TrainedParam) -> float:
    """The counter `key` of a state dict, checked. A missing one is 0."""
    if key not in source:
        return 0.0
    _check(value := source[key], (), key, param)
    counts = key.endswith(("step", "calls"))
    if not math.isfinite(value) or (counts and value < 0):
        wanted = "0 or more" if counts else "a finite number"
        raise RecipeError(f"{key} of {param.name} is {float(value)}, and not {wanted}")
    return float(value)


def _fits(value: Any, spec: StateSpec, device: torch.device) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype, value.device, value.shape) == (spec.dtype, device, spec.placement.sizes)
        and layout.lies_as(value, spec.strides)
        and checks.is_writable(value)
    )


def _check(value: Any, shape: tuple[int, ...], key: str, param: TrainedParam) -> None:
    if type(value) is float:
        return
    if dtensor.is_distributed(value) and (share := dtensor.foreign_share(value)):
        raise RecipeError(
            f"{key} of {param.name} holds {share}. Save sharded state from all ranks, with "
            "torch.distributed.checkpoint"
        )
    checks.check_state(dtensor.local(value), f"{key} of {param.name}")
    if isinstance(value, torch.Tensor) and value.shape != shape and (shape or value.numel() != 1):
        raise RecipeError(
            f"{key} of {param.name} has shape {tuple(value.shape)}, where the parameter, "
            f"of shape {tuple(param.tensor.shape)}, needs {shape}"
        )
