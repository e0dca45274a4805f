"""Running a `Scalars` command on a device, as tasks for the kernel in `lower/triton/scalars.py`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gradweld.compiler.lower.triton.scalars import (
    HEADER,
    KINDS,
    LANES,
    SEGMENTS,
    SHORT,
    WARPS,
    WIDTH,
)
from gradweld.interop import cuda
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.eager import Step
from gradweld.runtime.program.commands import Index, Op, Slot
from gradweld.runtime.program.split import reads_any

# The entries that one program takes, where several share an op.
_SHARE = 2 * LANES


def launches(
    ops: Sequence[Op], values: torch.Tensor, inbox: torch.Tensor, received: Index, serial: int
) -> list[Step]:
    """First copies the inbox to the positions `received`, and then runs the ops.

    An op that needs another's result is run by a single program if it has at most `serial`
    entries. A larger one starts a new launch.
    """
    tables, written = [_Table()], np.zeros(len(values), bool)
    if len(received):
        tables[0].receive(received)
        written[received] = True
    for op in ops:
        waits = reads_any(op, written)
        if waits and max(op.out.size, 0 if op.sources is None else len(op.sources)) > serial:
            tables.append(_Table())
            written[:] = waits = False
        tables[-1].add(op, waits)
        written[op.out.range] = True
    return [table.launch(values, inbox) for table in tables if table.parallel]


def in_torch(
    ops: Sequence[Op], values: torch.Tensor, inbox: torch.Tensor, received: Index, serial: int
) -> list[Step]:
    """As `launches`, with one or two of torch's kernels for each op."""
    targets = cuda.upload(received, values.device)
    receive = [functools.partial(values.index_copy_, 0, targets, inbox)] if len(received) else []
    return [*receive, *(eager.op(op, values) for op in ops)]


@functools.cache
def problem(device: torch.device) -> str | None:
    """Why the kernel cannot be trusted on this device, or None. It is tried beside torch."""
    size, count = 3 * _SHARE, 2 * SEGMENTS
    bounds = np.append(np.arange(count) ** 2 // 8, size)
    given, terms, sums = Slot(0, size), Slot(size, size), Slot(2 * size, count)
    ops = [
        Op("sqrt", terms, (given,)),
        Op("sum", sums, sources=terms.positions()[::-1].copy(), bounds=bounds),
        Op("pow", Slot(sums.range.stop, count), (Slot(0, 1), sums)),
    ]
    try:
        with torch.inference_mode(False):
            inbox = torch.linspace(0.99, 2, size, dtype=torch.float64, device=device)
            found, wanted = (inbox.new_zeros(2 * size + 2 * count) for _ in range(2))
            for run, values in (launches, found), (in_torch, wanted):
                for step in run(ops, values, inbox, given.positions(), size):
                    step()
    except torch.OutOfMemoryError:
        # A lack of memory is not the kernel's fault, and must not be cached as one.
        raise
    except Exception as error:
        return f"Triton's kernel for small values failed ({type(error).__name__}: {error})"
    agrees = torch.allclose(found, wanted, rtol=1e-12, atol=0)
    return None if agrees else "Triton's kernel for small values disagrees with torch on a probe"


class _Table:
    def __init__(self) -> None:
        # Each task is its integers, and the columns that count from the start of the arrays.
        self.parallel: list[tuple[list[int], tuple[int, ...]]] = []
        self._serial: list[tuple[list[int], tuple[int, ...]]] = []
        self._arrays: list[Index] = []
        self._size = 0

    def receive(self, targets: Index) -> None:
        at = self._array(targets)
        for start, count in _shares(len(targets), _SHARE):
            self.parallel.append(([KINDS.index("receive"), count, start, at + start], (3,)))

    def add(self, op: Op, waits: bool) -> None:
        tasks = self._serial if waits else self.parallel
        if op.bounds is not None:
            tasks += self._reductions(op)
            return
        at = None if op.sources is None else self._array(op.sources)
        for start, count in _shares(op.out.size, op.out.size if waits else _SHARE):
            task = [KINDS.index(op.name), count, op.out.start + start]
            if at is not None:
                tasks.append(([*task, at + start], (3,)))
                continue
            # The kernel always loads three arguments.
            for arg in (*op.args, op.args[0], op.args[0])[:3]:
                task += [arg.start, 0] if arg.size == 1 else [arg.start + start, 1]
            tasks.append((task, ()))

    def launch(self, values: torch.Tensor, inbox: torch.Tensor) -> Step:
        # Imported here, as Triton is never needed on a CPU.
        from gradweld.compiler.lower.triton import jit

        tasks = self.parallel + self._serial
        rows = np.zeros((len(tasks), WIDTH), np.int64)
        for row, (task, columns) in zip(rows, tasks, strict=True):
            row[: len(task)] = task
            row[list(columns)] += HEADER + rows.size
        table = np.concatenate([[len(tasks), 0], rows.ravel(), *self._arrays], dtype=np.int64)
        arguments = cuda.upload(table, values.device), values, inbox
        return jit.Launch(jit.scalars_kernel(), len(self.parallel), WARPS, *arguments)

    def _reductions(self, op: Op) -> Iterator[tuple[list[int], tuple[int, ...]]]:
        assert op.sources is not None
        assert op.bounds is not None
        sources, bounds, sizes = self._array(op.sources), self._array(op.bounds), np.diff(op.bounds)
        for i in np.flatnonzero(sizes > SHORT).tolist():
            yield [KINDS.index(op.name), sizes[i], op.out.start + i, sources + op.bounds[i]], (3,)
        kind = KINDS.index("maxima" if op.name == "max" else "sums")
        for start, count in _shares(len(sizes), SEGMENTS):
            own = sizes[start : start + count]
            if len(short := own[own <= SHORT]):
                task = [kind, count, op.out.start + start, sources, bounds + start, short.max()]
                yield task, (3, 4)

    def _array(self, positions: Index) -> int:
        self._arrays.append(positions)
        self._size += len(positions)
        return self._size - len(positions)


def _shares(size: int, share: int) -> list[tuple[int, int]]:
    """The start and the size of each."""
    return [(start, min(share, size - start)) for start in range(0, size, share)]
