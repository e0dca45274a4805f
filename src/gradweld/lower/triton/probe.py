"""Trying a kernel against the torch back end on a small probe, before it meets real weights."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np
import torch

from gradweld.ir.node import BLOCK
from gradweld.lower import chunks, reference
from gradweld.lower.chunks import Walk
from gradweld.lower.triton import emit, jit

_LINES = 3
# A rule with a sign or a rounding in it jumps, so a last bit may turn a few elements far.
_OUTLIERS = 0.005


@functools.lru_cache(maxsize=1024)
def problem(walk: Walk, device: torch.device) -> str | None:
    """Why this kernel cannot be trusted on this device, or None."""
    try:
        with torch.inference_mode(False), np.errstate(all="ignore"):
            agrees = all(map(_agree, *_outcomes(walk, device)))
    except torch.OutOfMemoryError:
        # It says nothing of the kernel, and must not be remembered.
        raise
    except Exception as error:
        return f"its Triton kernel failed to compile or run ({type(error).__name__}: {error})"
    return None if agrees else "its Triton kernel disagrees with the torch back end on a probe"


def _outcomes(walk: Walk, device: torch.device) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """All streams and reductions, after each back end has run on the same matrix."""
    kernel, generator = walk.kernel, torch.Generator("cpu").manual_seed(0)
    # An odd length, so that the first line is aligned and has a tail, and the others are not.
    shape = (_LINES, emit.lanes(walk) + 3 * BLOCK + 5)
    blocks = -(-shape[1] // BLOCK)

    def draw(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float64, device="cpu") / 2 + 0.25

    streams = [
        _as_stream(draw(_LINES, blocks if n in kernel.blocked else shape[1]), dtype)
        for n, dtype in enumerate(kernel.streams)
    ]
    kept = [(1,) if along else (0,) for along in walk.along]
    sizes = [(1, shape[1]) if along else (_LINES, 1) for along in walk.along]
    count, scalars = len(kernel.units), draw(kernel.scalars + 1)
    smalls = [draw(*size) for size in sizes[:count]]
    for size, (op, _, _) in zip(sizes[count:], kernel.reductions, strict=True):
        smalls.append(draw(*size).fill_(-math.inf if op == "max" else 0.0))

    found = [tensor.to(device, copy=True) for tensor in streams + smalls]
    on_device = scalars.to(device)
    row = [0] * walk.columns
    row[chunks.LINES], row[chunks.LENGTH] = shape
    row[chunks.PITCH] = row[chunks.INDEX_PER_LINE] = shape[1]
    row[chunks.SCALARS], row[chunks.INDEX_PER_ELEMENT] = on_device.data_ptr(), 1
    row[chunks.BLOCKS_PER_LINE] = blocks
    row[walk.stream(0) : walk.small(0)] = range(len(streams))
    for n, along in enumerate(walk.along):
        row[walk.small(n) : walk.small(n + 1)] = found[len(streams) + n].data_ptr(), int(not along)
    pointers = torch.tensor([t.data_ptr() for t in found], device=device)
    jit.Launch.sweep(walk, torch.tensor([row], device=device), pointers)()

    reductions = zip(kernel.reductions, kept[count:], strict=True)
    on_matrix = replace(kernel, reductions=tuple((op, i, dims) for (op, i, _), dims in reductions))
    region = tuple(slice(0, size) for size in shape)
    operands = reference.Operands(streams, scalars, smalls[:count], shape, region, scalars.device)
    results, _ = reference.run(on_matrix, operands)
    found, wanted = [tensor.cpu() for tensor in found], streams + smalls[:count] + results
    for n, i in kernel.stores:
        # The low half of an exact weight is typed bf16, but its bits are no number.
        if kernel.code[i].op == "as_bits" and kernel.streams[n] is torch.bfloat16:
            found[n], wanted[n] = found[n].view(torch.int16), wanted[n].view(torch.int16)
    return found, wanted


def _as_stream(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return values > 0.4
    return (values if dtype.is_floating_point else values * 127).to(dtype)


def _agree(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    # The low half of an exact weight shows every last bit of the arithmetic.
    relative, absolute = (
        1e-4,
        {torch.int16: 1024, torch.int8: 0, torch.bool: 0}.get(wanted.dtype, 1e-5),
    )
    close = torch.isclose(found.double(), wanted.double(), relative, absolute, equal_nan=True)
    return float((~close).double().mean()) <= _OUTLIERS
