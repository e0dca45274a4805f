"""Launches: running one kernel over the tensors of several jobs, on each back end."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.launch import tiles
from gradweld.launch.job import Job
from gradweld.launch.memory import Memory
from gradweld.launch.spaces import Device
from gradweld.lower import chunks, reference
from gradweld.lower.chunks import Walk


class Launch:
    jobs: Sequence[Job]

    def __call__(self, memory: Memory) -> None:
        """Runs the kernel, and hands each job its reductions."""
        raise NotImplementedError


class TorchLaunch(Launch):
    def __init__(self, job: Job) -> None:
        self.jobs = [job]

    def __call__(self, memory: Memory) -> None:
        (job,) = self.jobs
        batch, kernel = job.batch, job.sweep.kernel
        found = []
        for index in range(len(batch.items)):
            operands = job.operands(index, memory.tensors)
            if kernel.gated and operands.scalars.is_cpu and not operands.scalars[0]:
                return job.receive([np.float64(0.0)] * len(kernel.reductions))
            reductions, _ = reference.run(kernel, operands)
            found.append([r.reshape(()) if batch.strides is None else r for r in reductions])
        job.receive([batch.space.adopt(torch.stack(each)) for each in zip(*found, strict=True)])


class TableLaunch(Launch):
    """A compiled kernel that walks a table of chunks."""

    cut: tiles.Cut

    def __init__(self, walk: Walk, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self._space = jobs[0].batch.space
        self._tilings = [tiles.tile(job, walk, self.cut) for job in jobs]
        self.table = np.concatenate([tiling.table for tiling in self._tilings])
        starts = [-math.inf if op == "max" else 0.0 for op, _, _ in walk.kernel.reductions]
        self._resets = [
            pair for t in self._tilings for pair in zip(t.partials, starts, strict=True)
        ]

    def __call__(self, memory: Memory) -> None:
        for partial, start in self._resets:
            self._space.fill(partial, start)
        self.start(memory)
        if self._resets:
            for tiling in self._tilings:
                tiling.job.receive(tiling.fold())

    def start(self, memory: Memory) -> None:
        raise NotImplementedError


class LlvmLaunch(TableLaunch):
    # Many short lines keep the cells of a reduction few, and in the first-level cache.
    cut = tiles.Cut(32768, across_length=4096, across_lines=256)

    def __init__(self, walk: Walk, jobs: Sequence[Job]) -> None:
        # Imported here, so that the torch back end works where llvmlite does not.
        from gradweld.lower.llvm import jit, threads

        super().__init__(walk, jobs)
        self._run = threads.run
        self._compiled = jit.compile(walk, jit.host())
        count = len(self.table)
        elements = int(self.table[:, chunks.LINES] @ self.table[:, chunks.LENGTH])
        # Small tensors are taken several at a time: neighbours in the table are so in memory.
        share = max(count * self.cut.elements // max(elements, 1), 1)
        self._header = (ctypes.c_int64 * 5)(0, count, self.table.ctypes.data, 0, share)
        self._address = ctypes.addressof(self._header)
        self._most_threads = min(count, elements // self.cut.elements)

    def start(self, memory: Memory) -> None:
        self._header[0], self._header[3] = 0, memory.address
        # OpenMP rebuilds its team whenever the size changes, so ask for torch's or for none.
        threads = torch.get_num_threads() if self._most_threads > 1 else 1
        self._run(self._compiled, self._address, threads)


class TritonLaunch(TableLaunch):
    # A warp or two walk a chunk's lines in turn, and it takes thousands of warps to fill a GPU.
    cut = tiles.Cut(8192, across_length=256, across_lines=64)

    def __init__(self, walk: Walk, jobs: Sequence[Job]) -> None:
        # Imported here, as Triton is never needed on a CPU.
        from gradweld.lower.triton import jit

        super().__init__(walk, jobs)
        assert isinstance(self._space, Device)
        self._device = self._space
        self._launch = functools.partial(
            jit.launch, jit.function(walk), walk, self._device.lift(self.table)
        )

    def start(self, memory: Memory) -> None:
        if self._device.is_capturing():
            raise RecipeError(
                "a CUDA graph cannot capture a step: each replay would reuse this step's rates, "
                "counters and noise. Capture the forward and backward passes, and step outside"
            )
        self._launch(memory.pointers_on(self._device))


_COMPILED = {"llvm": LlvmLaunch, "triton": TritonLaunch}


def launches(jobs: Sequence[Job]) -> list[Launch]:
    """One launch for each kernel and device, whatever batches share it."""
    result: list[Launch] = []
    shared: dict[tuple[Walk, str, torch.device], list[Job]] = {}
    for job in jobs:
        if job.batch.backend == "torch":
            result.append(TorchLaunch(job))
        else:
            key = (
                tiles.walk_of(job.sweep.kernel, job.batch.items[0], job.batch.strides),
                job.batch.backend,
                job.batch.device,
            )
            shared.setdefault(key, []).append(job)
    return [_COMPILED[backend](walk, jobs) for (walk, backend, _), jobs in shared.items()] + result
