"""A run: everything that one kind of step does to one set of tensors, ready to repeat."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.ir.node import ELEMENT, Node
from gradweld.ir.program import SCALE, WEIGHT, Total
from gradweld.launch import layout
from gradweld.launch.batch import Batch
from gradweld.launch.item import Inputs, Item
from gradweld.launch.job import Job
from gradweld.launch.launches import launches
from gradweld.launch.memory import Gradients, Memory
from gradweld.launch.spaces import HOST, Array
from gradweld.lower import reference
from gradweld.plan import guard
from gradweld.plan.timeline import Timeline


class Run:
    """Use: `memory.bind`, `measure`, `write`, `memory.release`. Only `write` changes anything."""

    def __init__(self, batches: Sequence[Batch], gradients: Gradients, timeline: Timeline) -> None:
        self.batches = batches
        self.memory = memory = Memory(batches, gradients)
        # Whole tensors that transforms asked for: (item, output's name, tensor).
        self.exports: list[tuple[Item, Any, torch.Tensor]] = []
        self._timeline = timeline
        self._totals: dict[Hashable, Array] = {}
        self._calls: list[list[tuple[Node, Job]]] = []
        self._jobs: list[list[Job]] = []
        for r in range(timeline.rounds):
            rounds = [(batch, batch.plan.rounds[r], memory.starts[batch]) for batch in batches]
            self._jobs.append([Job(b, this.sweep, at) for b, this, at in rounds if this.sweep])
            self._calls.append(
                [
                    (n, Job(b, sweep, at))
                    for b, this, at in rounds
                    for n, sweep in this.calls.items()
                ]
            )
        self._terms = [
            [(total, _terms(batches, r, total)) for total in totals]
            for r, totals in enumerate(timeline.totals)
        ]
        self._launches = [launches(jobs) for jobs in self._jobs]
        self._exporters = [
            Job(b, b.plan.exports, memory.starts[b]) for b in batches if b.plan.exports
        ]
        self._written = {
            batch: [item.tensor for item in batch.items]
            for batch in batches
            if WEIGHT in dict(batch.plan.program.stores)
        }

    @property
    def squared_norm(self) -> Array | None:
        return self._totals.get(guard.NORM.key)

    def measure(self, inputs: Inputs, guarded: bool) -> bool:
        """Does all that comes before the first write. False if the guard says no."""
        self._inputs, self._totals, self.exports = inputs, {}, []
        for batch in self.batches:
            batch.begin(inputs, self._totals)
        write = self._timeline.write
        for r in range(write):
            self._prepare(r)
            self._launch(r)
            if r == 0 and guarded and not math.isfinite(self._totals[guard.NORM.key]):
                return False
        self._prepare(write)
        for job in self._exporters:
            if job.batch.value(job.batch.plan.program.gate):
                names = [k for k, node in job.batch.plan.program.outputs if node.extent is ELEMENT]
                for _, item, tensors in self._tensors(job):
                    self.exports += [(item, k, t) for k, t in zip(names, tensors, strict=True)]
        return True

    def write(self) -> bool:
        """Writes weights and state. True if any weight was written."""
        for r in range(self._timeline.write, self._timeline.rounds):
            if r > self._timeline.write:
                self.memory.copy_back()
                self.memory.refresh_partners()
                self._prepare(r)
            self._launch(r)
        self.memory.copy_back()
        for batch in self.batches:
            batch.commit()
        written = [ts for b, ts in self._written.items() if b.value(b.plan.program.gate)]
        # A write through a pointer is invisible to a pending backward pass and to autocast.
        for tensors in written:
            torch.autograd.graph.increment_version(tensors)
        torch.clear_autocast_cache()
        return bool(written)

    def culprit(self) -> str | None:
        """The first parameter whose gradient is not finite, or else the one with the largest."""
        found: list[tuple[float, Item]] = []
        for batch in self.batches:
            squares = batch.each(dict(batch.plan.program.outputs)["squares"])
            found += zip(np.where(np.isnan(squares), np.inf, squares), batch.items, strict=True)
        return max(found, key=lambda pair: (pair[0], -pair[1].number))[1].name if found else None

    def _prepare(self, r: int) -> None:
        for node, job in self._calls[r]:
            self._call(node, job)
        for job in self._jobs[r]:
            job.fill()

    def _launch(self, r: int) -> None:
        for launch in self._launches[r]:
            launch(self.memory)
        for total, terms in self._terms[r]:
            value = HOST.total(total.op, [batch.each(term) for batch, term in terms])
            if total.unscaled:
                value = value * self._inputs.shared[SCALE.attr] ** 2
            # Programs may bring their terms of one sum with the scale or without.
            self._totals[total.key] = self._totals.get(total.key, 0.0) + value

    def _tensors(self, job: Job) -> Iterator[tuple[int, Item, list[torch.Tensor]]]:
        """The results of a job, one tensor at a time to keep the temporaries few."""
        job.fill()
        for index, item in enumerate(job.batch.items):
            operands = job.operands(index, self.memory.tensors)
            yield index, item, reference.run(job.sweep.kernel, operands)[1]

    @torch.no_grad()
    def _call(self, node: Node, job: Job) -> None:
        batch, call = job.batch, node.attr
        for index, item, tensors in self._tensors(job):
            wide = iter(tensors)
            args = [
                next(wide) if a.extent is ELEMENT else float(batch.each(a)[index])
                for a in node.args
            ]
            with torch.autocast(batch.device.type, enabled=False):
                result = call.function(*args, *call.options)
            assert result.shape == item.tensor.shape
            result = layout.copy_as(result, layout.dense(item.tensor), call.dtype)
            self.memory.put(self.memory.starts[batch][node] + index, result)


def _terms(batches: Sequence[Batch], r: int, total: Total) -> list[tuple[Batch, Node]]:
    return [(b, n.args[0]) for b in batches for n in b.plan.rounds[r].totals if n.attr == total]
