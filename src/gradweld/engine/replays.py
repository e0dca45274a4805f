"""Keeping the host's counts in step with the replays of CUDA graphs that have captured a step."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.compiler.trace.frame import Variant
from gradweld.engine.report import Report
from gradweld.errors import RecipeError
from gradweld.interop import cuda
from gradweld.params import varying
from gradweld.params.memory import Gradients
from gradweld.params.table import ParamTable
from gradweld.runtime.consensus import worst
from gradweld.runtime.execute import prepare
from gradweld.runtime.execute.captured import CapturedExecutor, Carried, Varying, refusal
from gradweld.runtime.program.commands import Call, StepProgram
from gradweld.runtime.scaling import GradientScale


class News(NamedTuple):
    """What the replays have done since the host last looked."""

    last: Report
    # The parameter whose gradient was not finite, in the latest of them that was skipped.
    culprit: str | None


def refuse_unfit(table: ParamTable, gradients: Gradients, has_monitor: bool) -> None:
    """Refuses whatever needs Python in each step."""
    recipe = table.recipe
    if not table.topology.alone or table.sharded:
        raise refusal("a step on several ranks, which agree on it through the host")
    if table.settings.dynamic is not None:
        advice = "Give loss_scale a number, or compute in bf16"
        raise refusal("a dynamic loss scale, which the host changes between steps", advice)
    if recipe.holder is not None:
        advice = "Capture one opt.backward for each micro-batch, and then one step()"
        raise refusal(f"{recipe.transforms[recipe.holder]!r}, whose steps differ", advice)
    for transform in recipe.periodic.values():
        raise refusal(f"{transform!r}, whose steps differ")
    if has_monitor:
        raise refusal("gw.monitor(), which records each step on the host")
    if table.store.shared:
        raise refusal("counters in shared memory, which other processes change")
    for param, gradient in zip(table.params, gradients, strict=True):
        if gradient is not None and (gradient.layout is not torch.strided or gradient.is_conj()):
            raise refusal(f"the sparse or lazily conjugated gradient of {param.name}")


def program_for(table: ParamTable, variant: Variant) -> StepProgram:
    traced = table.traces.of(variant)
    program = prepare.program(table, table.params, traced, table.settings.backend)
    if program.device is None:
        raise refusal("a step unless all parameters are on one CUDA device, and use Triton")
    return program


class Replays:
    """All the graphs that have captured a step over one set of weights and state tensors."""

    def __init__(self, table: ParamTable, program: StepProgram) -> None:
        assert program.device is not None
        self._table, self._device = table, program.device
        self._measures_norm = program.measures_norm
        self._layout = _layout(table)
        self._carried = Carried(program, program.device)
        # The same, on the host.
        self._seen = Carried(program, "cpu")
        # A graph holds only addresses, so these keep its memory alive.
        self._executors: list[CapturedExecutor] = []
        self.kept: list[torch.Tensor] = []
        self._arguments: list[varying.Item] = []
        self._schedules: tuple[list[int], torch.Tensor] | None = None
        self.push()

    def prepare(self, program: StepProgram, gradients: Gradients) -> CapturedExecutor:
        """Call it outside the capture."""
        table, progress = self._table, self._table.progress
        if self._schedules is None:
            places, values = varying.scheduled(table)
            self._schedules = places, cuda.upload(values, self._device)
        places, rows = self._schedules
        found = Varying(rows, places, varying.tensors(table, self._device))
        sources = prepare.sources(table, table.params)
        executor = CapturedExecutor(
            program, table.params, sources, table.settings, found, self._carried
        )
        executor.start(gradients, progress.updates, progress.held_weight)
        self._executors.append(executor)
        self._arguments = list(varying.items(table))
        return executor

    def pull(self) -> News | None:
        """Waits for the device, and takes its counts. None if there has been no replay."""
        table, progress, seen = self._table, self._table.progress, self._seen
        before, counters = seen.replays.item(), seen.counters.numpy().copy()
        cuda.wait_for(self._device)
        with cuda.outside_capture():
            seen.everything.copy_(self._carried.everything)
        if seen.replays.item() == before:
            return None
        edited = self._edited(counters)
        has_skipped = seen.skips.item() > progress.skips
        progress.updates, progress.skips = int(seen.updates), int(seen.skips)
        progress.skips_in_a_row = int(seen.skips_in_a_row)
        if table.store.counters.size == len(counters):
            table.store.counters.flat[:] = seen.counters.numpy()
        for group, values in zip(table.groups, table.param_groups, strict=False):
            group.advance(values, max(progress.updates - 1, 0))

        squares, weight, _, _, _, wrote = seen.summary.tolist()
        skipped = table.settings.guarded and not math.isfinite(squares)
        culprit = table.params[worst(seen.skipped_squares.numpy())].name if has_skipped else None
        last = Report(
            wrote > 0,
            skipped,
            culprit if skipped else None,
            math.sqrt(squares) if self._measures_norm else None,
            None if math.isnan(weight) else weight,
            progress.loss_scale,
            progress.updates,
            progress.skips,
        )
        if edited:
            warnings.warn(
                f"{edited} was changed after a CUDA graph captured the step, and the replays have "
                "ignored that. Capture the step again. A rate may also be a schedule, or a tensor "
                "on the device that is changed in place",
                RuntimeWarning,
                stacklevel=2,
            )
        return News(last, culprit)

    def push(self) -> bool:
        """Sends the host's counts. False if the graphs no longer fit, and are switched off."""
        table, progress, seen = self._table, self._table.progress, self._seen
        fits = self._layout == _layout(table)
        seen.is_valid.fill_(fits)
        if fits:
            seen.updates.fill_(progress.updates)
            seen.skips.fill_(progress.skips)
            seen.skips_in_a_row.fill_(progress.skips_in_a_row)
            seen.counters.numpy()[:] = table.store.counters.ravel()
        with cuda.outside_capture():
            self._carried.everything.copy_(seen.everything)
        return fits

    def _edited(self, counters: np.ndarray) -> str | None:
        for old, new in zip(self._arguments, varying.items(self._table), strict=False):
            has_tensor = isinstance(old.value, torch.Tensor) or isinstance(new.value, torch.Tensor)
            if old.value is not new.value and (has_tensor or old.value != new.value):
                return str(old)
        same = np.array_equal(counters, self._table.store.counters.ravel(), equal_nan=True)
        return None if same else "a counter in opt.state"


def record(executor: CapturedExecutor, scale: GradientScale) -> None:
    """Puts the step's commands into the graph that is being captured."""
    try:
        with cuda.waiting_raises():
            executor.measure(scale, 1, None)
            executor.write(None)
    except RecipeError:
        raise
    except RuntimeError as error:
        names = {c.call.name for c in executor.program.commands if isinstance(c, Call)}
        if not names or isinstance(error, torch.OutOfMemoryError):
            raise
        what = f"the call of {' or '.join(sorted(names))}, which may wait for the device"
        raise refusal(what) from error
    finally:
        executor.buffers.tensors = []


def _layout(table: ParamTable) -> tuple[Any, ...]:
    """What a captured step relies on."""
    table.refresh(advance=False)
    table.check_tensors(0, len(table.params))
    forms = [(group.form, group.places) for group in table.groups]
    return table.cache.tensors.pointers.tobytes(), table.store.rows, forms
