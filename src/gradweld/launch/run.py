"""A run: everything that one kind of step does to one set of tensors, ready to repeat."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from gradweld.ir.node import ELEMENT, Node
from gradweld.ir.program import SCALE, WEIGHT
from gradweld.launch import layout, result
from gradweld.launch.batch import Batch
from gradweld.launch.exchange import Exchange
from gradweld.launch.item import Inputs, Item
from gradweld.launch.job import Job
from gradweld.launch.launches import launches
from gradweld.launch.memory import Gradients, Memory
from gradweld.launch.result import Result
from gradweld.launch.spaces import HOST, Array
from gradweld.launch.tally import Tally
from gradweld.lower import reference
from gradweld.plan import guard
from gradweld.plan.timeline import Timeline
from gradweld.ranks import shards
from gradweld.ranks.peers import Peers


class Run:
    """Use: `memory.bind`, `measure`, `write`, `memory.release`. Only `write` changes anything."""

    def __init__(
        self,
        batches: Sequence[Batch],
        gradients: Gradients,
        timeline: Timeline,
        peers: Peers | None = None,
    ) -> None:
        self.batches = batches
        self.memory = memory = Memory(batches, gradients)
        # Tensors that transforms asked for: (item, the output's name, this rank's part).
        self.exports: list[tuple[Item, Any, torch.Tensor]] = []
        self._timeline = timeline
        self._totals: dict[Hashable, Array] = {}
        self._exchange = None
        if peers is not None and not peers.alone:
            self._exchange = Exchange(peers, batches, len(gradients), timeline.rounds)
        # Ranks, and tensors on the host, need the totals there, whatever the wait.
        stays = self._exchange is None and all(batch.space.deferred for batch in batches)
        self.space = batches[0].space if stays and batches else HOST
        self._rounds = [_Round(batches, r, timeline, memory) for r in range(timeline.rounds)]
        self._exporters = [
            Job(b, b.plan.exports, memory.starts[b]) for b in batches if b.plan.exports
        ]
        self._written = [
            item.tensor
            for b in batches
            if WEIGHT in dict(b.plan.program.stores)
            for item in b.items
        ]
        self._written += [shards.local(t) for t in self._written if shards.is_distributed(t)]

    def measure(self, inputs: Inputs, tally: Tally | None = None, guarded: bool = False) -> bool:
        """Does all that comes before the first write. False if the guard says no."""
        self._inputs, self._tally, self._totals, self.exports = inputs, tally, {}, []
        self._guarded, self._wrote = guarded, False
        for batch in self.batches:
            batch.begin(inputs, self._totals)
        if tally is not None and self._exchange is None:
            tally.conclude(inputs.shared, self.space)
        write = self._timeline.write
        for r in range(write):
            self._prepare(r)
            self._launch(r)
            # On a device, the kernels' own gate decides.
            if r == 0 and guarded and not self.space.deferred:
                if not math.isfinite(self._totals.get(guard.NORM.key, 0.0)):
                    return False
        self._prepare(write)
        for job in self._exporters:
            if job.batch.value(job.batch.plan.program.gate):
                names = [k for k, node in job.batch.plan.program.outputs if node.extent is ELEMENT]
                job.fill()
                for index, item in enumerate(job.batch.items):
                    pairs = zip(names, self._results(job, index), strict=True)
                    self.exports += [(item, name, tensor) for name, tensor in pairs]
        return True

    def write(self) -> None:
        for r in range(self._timeline.write, self._timeline.rounds):
            if r > self._timeline.write:
                self.memory.copy_back()
                self.memory.refresh_partners()
                self._prepare(r)
            self._launch(r)
        self.memory.copy_back()
        for batch in self.batches:
            batch.commit()
        # A write through a pointer is invisible to a pending backward pass and to autocast.
        torch.autograd.graph.increment_version(self._written)
        torch.clear_autocast_cache()
        self._wrote = True

    def result(self) -> Callable[[], Result]:
        """Call what this returns exactly once, and before the next `measure`."""
        assert self._tally is not None
        norm = self._totals.get(guard.NORM.key)
        return result.collect(
            self.batches, self.space, self._tally, norm, self._guarded, self._wrote
        )

    def _prepare(self, r: int) -> None:
        this = self._rounds[r]
        for node, job, index in this.calls:
            self._call(node, job, index)
        for job in this.jobs:
            job.fill()

    def _launch(self, r: int) -> None:
        this, exchange, tally = self._rounds[r], self._exchange, self._tally
        for launch in this.launches:
            launch(self.memory)
        if exchange is not None and tally is not None:
            exchange.within_stage(r, tally)
        values = [
            self.space.total(total.op, [batch.each(term) for batch, term in terms])
            for total, terms in this.totals.items()
        ]
        if exchange is not None and tally is not None:
            own = dict(zip(this.totals, values, strict=True))
            if not math.isfinite(own.get(guard.NORM, 0.0)):
                squares = list(map(HOST.on_host, result.squares_of(self.batches)))
                tally.culprit = (0, result.worst(self.batches, squares) or 0)
            values = exchange.across_stages(r, list(this.totals), values, tally)
            if r == 0:
                tally.conclude(self._inputs.shared, HOST)
        for total, value in zip(this.totals, values, strict=True):
            if total.unscaled:
                scale, times = self._inputs.shared[SCALE.attr], self.space.function("mul")
                value = times(value, times(scale, scale))
            # Programs may bring their terms of one sum with the scale or without.
            if total.key in self._totals:
                value = self.space.function("add")(self._totals[total.key], value)
            self._totals[total.key] = value

    def _results(self, job: Job, index: int) -> list[torch.Tensor]:
        return reference.run(job.sweep.kernel, job.operands(index, self.memory.tensors))[1]

    @torch.no_grad()
    def _call(self, node: Node, job: Job, index: int) -> None:
        batch, call, item = job.batch, node.attr, job.batch.items[index]
        if index == 0:
            job.fill()
        parts = (part.contiguous() for part in self._results(job, index))
        wide = (shards.whole(shards.like(item.tensor, part)) for part in parts)
        args = [
            next(wide) if a.extent is ELEMENT else float(batch.each(a)[index]) for a in node.args
        ]
        with torch.autocast(batch.device.type, enabled=False):
            result = call.function(*args, *call.options)
        assert result.shape == item.tensor.shape
        result = layout.copy_as(result[item.region], layout.dense(item.local), call.dtype)
        self.memory.put(self.memory.starts[batch][node] + index, result)


class _Round:
    def __init__(
        self, batches: Sequence[Batch], r: int, timeline: Timeline, memory: Memory
    ) -> None:
        parts = [(batch, batch.plan.rounds[r], memory.starts[batch]) for batch in batches]
        self.jobs = [Job(batch, part.sweep, starts) for batch, part, starts in parts if part.sweep]
        self.launches = launches(self.jobs)
        callers = [
            (n, Job(b, sweep, at)) for b, part, at in parts for n, sweep in part.calls.items()
        ]
        # One tensor at a time, to keep temporaries few, and in an order that all ranks share.
        self.calls = sorted(
            ((node, job, i) for node, job in callers for i in range(len(job.batch.items))),
            key=lambda call: call[1].batch.items[call[2]].number,
        )
        self.totals = {
            total: [
                (batch, node.args[0])
                for batch, part, _ in parts
                for node in part.totals
                if node.attr == total and batch.counted
            ]
            for total in timeline.totals[r]
        }
