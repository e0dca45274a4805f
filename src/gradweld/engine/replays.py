"""Keeping the host's counts in step with the replays of CUDA graphs that have captured a step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.engine.culprit import Culprit
from gradweld.engine.report import Report
from gradweld.interop import cuda
from gradweld.params import varying
from gradweld.params.memory import Gradients
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.runtime import counting
from gradweld.runtime.execute.captured import CapturedExecutor, Carried, Varying
from gradweld.runtime.execute.executor import Sources
from gradweld.runtime.program.commands import StepProgram


class News(NamedTuple):
    """What the replays have done since the host last looked."""

    last: Report
    # What is to blame for the latest of them that was skipped.
    culprit: Culprit | None
    # A value that was changed on the host, where the replays could not see it.
    ignored: str | None


class Replays:
    """All the graphs that have captured a step over one set of weights and state tensors."""

    def __init__(self, store: StateStore, progress: Progress, program: StepProgram) -> None:
        assert program.device is not None
        self._table, self._store, self._progress = store.table, store, progress
        self._device = program.device
        self._measures_norm, self._has_weight = program.measures_norm, False
        self._captured = self._layout()
        self._carried = Carried(program, program.device)
        # The same, on the host.
        self._seen = Carried(program, "cpu")
        # A graph holds only addresses, so these keep its memory alive.
        self._executors: list[CapturedExecutor] = []
        self.kept: list[torch.Tensor] = []
        self._arguments: list[varying.Item] = []
        self._schedules: tuple[list[int], torch.Tensor] | None = None
        self.push()

    def prepare(
        self, program: StepProgram, sources: Sources, gradients: Gradients, has_weight: bool
    ) -> CapturedExecutor:
        """Call it outside the capture."""
        table, progress = self._table, self._progress
        if self._schedules is None:
            places, values = varying.scheduled(table)
            self._schedules = places, cuda.upload(values, self._device)
        places, rows = self._schedules
        found = Varying(rows, places, varying.tensors(table, self._device))
        executor = CapturedExecutor(
            program, table.params, sources, table.settings, found, self._carried
        )
        executor.start(gradients, progress.updates, progress.held_weight)
        self._executors.append(executor)
        self._has_weight |= has_weight
        self._arguments = list(varying.items(table))
        return executor

    def pull(self) -> News | None:
        """Waits for the device, and takes its counts. None if there has been no replay."""
        table, progress, seen = self._table, self._progress, self._seen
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
        if self._store.allocator.counters.size == len(counters):
            self._store.allocator.counters.flat[:] = seen.counters.numpy()
        for group, values in zip(table.groups, table.param_groups, strict=False):
            group.advance(values, max(progress.updates - 1, 0))

        squares, weight, *_ = summary = seen.summary.tolist()
        verdict = counting.judge(summary, table.settings.guarded, False, 0.0)
        updated, skipped, culprit = verdict.updated, verdict.skipped, None
        if has_skipped and (fired := seen.last_fired.item()):
            culprit = Culprit.of_skip(self._store, seen.skipped_squares.numpy(), fired)
        elif has_skipped:
            culprit = Culprit.of(self._store, seen.skipped_squares.numpy())
        last = Report(
            updated,
            skipped,
            culprit.name if culprit and skipped else None,
            math.sqrt(squares) if self._measures_norm else None,
            weight if self._has_weight and (weight or not updated) else None,
            progress.loss_scale,
            progress.updates,
            progress.skips,
            culprit.skip if culprit and skipped else None,
        )
        return News(last, culprit, edited)

    def push(self) -> bool:
        """Sends the host's counts. False if the graphs no longer fit, and are switched off."""
        progress, seen = self._progress, self._seen
        fits = self._captured == self._layout()
        seen.is_valid.fill_(fits)
        if fits:
            seen.updates.fill_(progress.updates)
            seen.skips.fill_(progress.skips)
            seen.skips_in_a_row.fill_(progress.skips_in_a_row)
            seen.counters.numpy()[:] = self._store.allocator.counters.ravel()
        with cuda.outside_capture():
            self._carried.everything.copy_(seen.everything)
        return fits

    def _edited(self, counters: np.ndarray) -> str | None:
        for old, new in zip(self._arguments, varying.items(self._table), strict=False):
            has_tensor = isinstance(old.value, torch.Tensor) or isinstance(new.value, torch.Tensor)
            if old.value is not new.value and (has_tensor or old.value != new.value):
                return str(old)
        same = np.array_equal(counters, self._store.allocator.counters.ravel(), equal_nan=True)
        return None if same else "a counter in opt.state"

    def _layout(self) -> tuple[Any, ...]:
        """What a captured step relies on."""
        table, store = self._table, self._store
        table.read_groups(self._progress.updates, advance=False)
        store.refresh()
        store.check_tensors(0, len(table.params))
        forms = [(group.form, group.places, group.ramp) for group in table.groups]
        return store.tensors.pointers.tobytes(), store.allocator.rows, forms
