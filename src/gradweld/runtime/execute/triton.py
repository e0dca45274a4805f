"""Launching a Triton kernel over its table of chunks."""

from __future__ import annotations

from gradweld.compiler.lower import chunks
from gradweld.interop import cuda
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import Sweep


class TritonSweep:
    def __init__(self, sweep: Sweep, buffers: Buffers) -> None:
        # Imported here, as Triton is never needed on a CPU.
        from gradweld.compiler.lower.triton import jit

        assert sweep.walk is not None
        assert sweep.table is not None
        self._sweep = sweep
        self._buffers = buffers
        self._values = buffers.values_on(sweep.device)
        self._pointers = buffers.pointers_on(sweep.device)
        table = chunks.located(sweep.table, sweep.walk, self._values.data_ptr())
        table_there = cuda.upload(table, sweep.device)
        self._launch = jit.Launch.sweep(sweep.walk, table_there, self._pointers.tensor)

    def __call__(self) -> None:
        sweep, buffers = self._sweep, self._buffers
        self._pointers.update(buffers.pointers)
        if self._values is buffers.values:
            self._launch()
            return
        # The program's values are on the host, so the kernel works on a copy of its own.
        for slot in sweep.reads:
            self._values[slot.range] = cuda.upload(buffers.host[slot.range], sweep.device)
        self._launch()
        for slot in sweep.writes:
            buffers.values[slot.range] = self._values[slot.range]
