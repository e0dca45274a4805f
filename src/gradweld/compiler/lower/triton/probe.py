"""Trying a kernel against the torch back end on a small probe, before it meets real weights."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np
import torch

from gradweld.compiler.ir.node import BLOCK
from gradweld.compiler.lower import chunks, reference
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.lower.triton import emit, jit

# The lines of each chunk. The third chunk's gate is closed, and no chunk has the last line.
_CHUNKS = (slice(0, 2), slice(2, 4), slice(4, 5))
_LINES = 6
# A rule with a sign or a rounding in it jumps, so a last bit may turn a few elements far.
_OUTLIERS = 0.005


@functools.lru_cache(maxsize=1024)
def problem(walk: Walk, device: torch.device) -> str | None:
    """Why this kernel cannot be trusted on this device, or None."""
    try:
        with torch.inference_mode(False), np.errstate(all="ignore"):
            agrees = _agrees(walk, device)
    except torch.OutOfMemoryError:
        # It says nothing of the kernel, and must not be remembered.
        raise
    except Exception as error:
        return f"its Triton kernel failed to compile or run ({type(error).__name__}: {error})"
    return None if agrees else "its Triton kernel disagrees with the torch back end on a probe"


def _agrees(walk: Walk, device: torch.device) -> bool:
    """Runs each back end on the same chunks of a matrix, and compares all of it."""
    kernel, probe = walk.kernel, _Probe(walk)
    streams = probe.streams()
    opened = range(len(_CHUNKS) - 1)
    # An ungated kernel cannot leave a chunk out.
    launched = range(len(_CHUNKS)) if kernel.gated else opened
    found = [stream.to(device, copy=True) for stream in streams]
    smalls = [[small.to(device, copy=True) for small in probe.smalls[c]] for c in launched]
    table = [probe.row(c, smalls[c]) for c in launched]
    pointers = torch.tensor([stream.data_ptr() for stream in found], device=device)
    jit.Launch.sweep(walk, torch.tensor(table, device=device), pointers)()

    # A chunk's first small array is its scalars.
    first, wanted = 1 + len(kernel.units), [list(each) for each in probe.smalls]
    for c in opened:
        wanted[c][first:] = reference.run(probe.kernel, probe.operands(c, streams))[0]
    pairs = (pair for c in launched for pair in zip(smalls[c], wanted[c], strict=True))
    if not all(_are_few(~_close(small.cpu(), other)) for small, other in pairs):
        return False
    return all(probe.is_same(n, stream.cpu(), streams[n]) for n, stream in enumerate(found))


class _Probe:
    def __init__(self, walk: Walk) -> None:
        self._walk, kernel = walk, walk.kernel
        self._generator = torch.Generator("cpu").manual_seed(0)
        # The first line is aligned and has a tail. With an odd pitch the others are not aligned.
        self._length = emit.lanes(walk) + 3 * BLOCK + 5
        self._pitch = self._length + 2
        self._blocks = -(-self._length // BLOCK)
        kept = [(1,) if along else (0,) for along in walk.along[len(kernel.units) :]]
        pairs = zip(kernel.reductions, kept, strict=True)
        self.kernel = replace(kernel, reductions=tuple((op, i, dims) for (op, i, _), dims in pairs))
        # For each chunk: its scalars, its unit operands, and the cells of its reductions.
        self.smalls = [self._smalls(lines.stop - lines.start) for lines in _CHUNKS]
        self.smalls[-1][0][0] = 0

    def streams(self) -> list[torch.Tensor]:
        """With both signs wherever that gives no NaN, whose bits may differ between devices."""
        kernel = self.kernel
        widths = [self._blocks + 1 if n in kernel.blocked else self._pitch for n in self._numbers]
        drawn = [self._draw(_LINES, width) for width in widths]
        streams = list(map(_as_stream, drawn, kernel.streams))
        faults = self._count_not_finite(streams)
        for n in (n for n in self._numbers if n not in kernel.blocked):
            signs = (self._draw(_LINES, widths[n]) - 0.5).sign()
            signed = [*streams[:n], _as_stream(drawn[n] * signs, kernel.streams[n])]
            if self._count_not_finite(signed + streams[n + 1 :]) <= faults:
                streams[n] = signed[n]
        return streams

    def row(self, chunk: int, smalls: list[torch.Tensor]) -> list[int]:
        walk, lines, row = self._walk, _CHUNKS[chunk], [0] * self._walk.columns
        row[chunks.LINES], row[chunks.LENGTH] = lines.stop - lines.start, self._length
        row[chunks.OFFSET] = row[chunks.INDEX] = lines.start * self._pitch
        row[chunks.PITCH] = row[chunks.INDEX_PER_LINE] = self._pitch
        row[chunks.SCALARS], row[chunks.INDEX_PER_ELEMENT] = smalls[0].data_ptr(), 1
        row[chunks.BLOCK] = lines.start * (self._blocks + 1)
        row[chunks.BLOCKS_PER_LINE] = self._blocks + 1
        row[walk.stream(0) : walk.small(0)] = self._numbers
        for n, along in enumerate(walk.along):
            row[walk.small(n) : walk.small(n + 1)] = smalls[1 + n].data_ptr(), int(not along)
        return row

    def operands(self, chunk: int, streams: list[torch.Tensor]) -> reference.Operands:
        lines, (scalars, *smalls) = _CHUNKS[chunk], self.smalls[chunk]
        parts = [stream[lines, : self._width(n)] for n, stream in enumerate(streams)]
        region, units = (lines, slice(0, self._length)), smalls[: len(self.kernel.units)]
        shape = _LINES, self._pitch
        return reference.Operands(parts, scalars, units, shape, region, scalars.device)

    def is_same(self, n: int, found: torch.Tensor, wanted: torch.Tensor) -> bool:
        """Whether stream `n` is nearly the same where it was written, and untouched elsewhere."""
        stored = dict(self.kernel.stores).get(n)
        # The low half of an exact weight is typed bf16, but its bits are no number.
        if stored is not None and self.kernel.code[stored].op == "as_bits":
            if wanted.dtype is torch.bfloat16:
                found, wanted = found.view(torch.int16), wanted.view(torch.int16)
        written = slice(0 if stored is None else _CHUNKS[-1].start), slice(self._width(n))
        touched, wrong = found != wanted, ~_close(found[written], wanted[written])
        touched[written] = False
        # A fault in one lane, or in the tail, is rare among the elements but is in every line.
        is_regular = stored is not None and bool(wrong.all(0).any())
        return _are_few(wrong) and not (touched.any() or is_regular)

    @property
    def _numbers(self) -> range:
        return range(len(self.kernel.streams))

    def _width(self, n: int) -> int:
        return self._blocks if n in self.kernel.blocked else self._length

    def _draw(self, *size: int) -> torch.Tensor:
        uniform = torch.rand(size, generator=self._generator, dtype=torch.float64, device="cpu")
        return uniform / 2 + 0.25

    def _smalls(self, lines: int) -> list[torch.Tensor]:
        kernel = self.kernel
        sizes = [(1, self._length) if along else (lines, 1) for along in self._walk.along]
        smalls = [self._draw(kernel.scalars + 1), *(self._draw(*size) for size in sizes)]
        for cells, (op, _, _) in zip(
            smalls[1 + len(kernel.units) :], kernel.reductions, strict=True
        ):
            cells.fill_(-math.inf if op == "max" else 0.0)
        return smalls

    def _count_not_finite(self, streams: list[torch.Tensor]) -> int:
        """Among the results of the ops that a negative argument can spoil."""
        code = self.kernel.code
        risky = tuple(i for i, each in enumerate(code) if each.op in ("sqrt", "log", "pow"))
        trial = replace(self.kernel, stores=(), reductions=(), results=risky)
        _, results = reference.run(trial, self.operands(0, streams))
        return sum(int((~result.isfinite()).sum()) for result in results)


def _as_stream(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return values > 0.4
    return (values if dtype.is_floating_point else values * 127).to(dtype)


def _are_few(wrong: torch.Tensor) -> bool:
    return int(wrong.sum()) <= _OUTLIERS * wrong.numel()


def _close(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    # The low half of an exact weight shows every last bit of the arithmetic.
    relative, absolute = (
        1e-4,
        {torch.int16: 1024, torch.int8: 0, torch.bool: 0}.get(wanted.dtype, 1e-5),
    )
    return torch.isclose(found.double(), wanted.double(), relative, absolute, equal_nan=True)
