"""Running a stretch of `Scalars` and CPU `Sweep` commands in one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.compiler.lower import chunks
from gradweld.compiler.lower.llvm import driver, jit, threads
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program import tiles
from gradweld.runtime.program.commands import Op, Sweep


class Stretch:
    def __init__(self, work: Sequence[Op | Sweep], buffers: Buffers) -> None:
        self._values: int = buffers.host.ctypes.data
        self._pointers: int = buffers.pointers.ctypes.data
        # All that the instructions point to must live as long as they do.
        self._kept: list[Any] = [buffers]
        # The kernel and the job of each sweep that is worth several threads, by its instruction.
        self._threaded: dict[int, tuple[jit.Compiled, int]] = {}
        self._rows = np.zeros((len(work), driver.WIDTH), np.int64)
        for number, item in enumerate(work):
            row = self._op(item) if isinstance(item, Op) else self._sweep(item, number)
            self._rows[number, : len(row)] = row
        self._address: int = self._rows.ctypes.data
        self._count = len(work)
        self._run, code = driver.function(jit.host())
        self._kept.append(code)

    def __call__(self) -> None:
        if not self._threaded:
            self._run(self._address, self._count, 0, 1)
            return
        # OpenMP rebuilds its team whenever the size changes, so ask for torch's or for none.
        count, done = torch.get_num_threads(), 0
        parallel = ctypes.cast(threads.usable_openmp(), ctypes.c_void_p).value or 0
        while done < self._count:
            rows = self._address + 8 * driver.WIDTH * done
            done += self._run(rows, self._count - done, parallel, count)
            if done < self._count:
                # Without OpenMP, the driver leaves such a sweep to a pool of Python's threads.
                threads.run(*self._threaded[done], count)
                done += 1

    def _op(self, op: Op) -> list[int]:
        row = [driver.OPS.index(op.name), op.out.size, self._values + 8 * op.out.start]
        if op.sources is None:
            steps = ((self._values + 8 * arg.start, int(arg.size != 1)) for arg in op.args)
            return row + [word for pair in steps for word in pair]
        arrays = [
            np.ascontiguousarray(a, np.int64) for a in (op.sources, op.bounds) if a is not None
        ]
        self._kept += arrays
        return [*row, self._values, *(array.ctypes.data for array in arrays)]

    def _sweep(self, sweep: Sweep, number: int) -> list[int]:
        assert sweep.walk is not None
        assert sweep.table is not None
        kernel = jit.compile(sweep.walk, jit.host())
        table = chunks.located(sweep.table, sweep.walk, self._values)
        chunk = tiles.CUTS["llvm"].elements
        elements = int(table[:, chunks.LINES] @ table[:, chunks.LENGTH])
        # Small tensors are taken several at a time: neighbours in the table are so in memory.
        share = max(len(table) * chunk // max(elements, 1), 1)
        job = (ctypes.c_int64 * 5)(0, len(table), table.ctypes.data, self._pointers, share)
        self._kept += [kernel, table, job]
        if threaded := min(len(table), elements // chunk) > 1:
            self._threaded[number] = kernel, ctypes.addressof(job)
        return [driver.OPS.index("kernel"), threaded, kernel.address, ctypes.addressof(job)]
