"""What a run came to, read back without waiting until it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradweld.ir.node import SCALAR
from gradweld.launch.batch import Batch
from gradweld.launch.spaces import Array, Host
from gradweld.launch.tally import Tally


class Result(NamedTuple):
    wrote: bool
    squared_norm: float | None
    weight: float | None
    call_weight: float
    # If the guard said no: the parameter's stage, unless there is only one, and its number.
    culprit: tuple[int | None, int] | None
    # The outputs that are one number per tensor: (the tensors' numbers, name, values).
    outputs: list[tuple[Array, Any, Array]]


def worst(batches: Sequence[Batch], squares: Sequence[Array]) -> int | None:
    """The first parameter whose gradient is not finite, or else the one with the largest."""
    found = [
        (math.inf if math.isnan(value) else value, -number)
        for batch, values in zip(batches, squares, strict=True)
        for number, value in zip(batch.numbers.tolist(), values.tolist(), strict=True)
    ]
    return -max(found)[1] if found else None


def squares_of(batches: Sequence[Batch]) -> list[Array]:
    return [batch.each(dict(batch.plan.program.outputs)["squares"]) for batch in batches]


def collect(
    batches: Sequence[Batch],
    space: Host,
    tally: Tally,
    norm: Array | None,
    guarded: bool,
    written: bool,
) -> Callable[[], Result]:
    """Starts reading the result. Calling it also advances the parameters' counters."""
    counts = [(batch, batch.counts()) for batch in batches] if written else []
    named = [
        (batch, name, node)
        for batch in batches
        for name, node in batch.plan.reports
        if node.extent == SCALAR and batch.knows(node)
    ]
    # On the host it is already known whether anyone will ask for a culprit.
    suspects = squares_of(batches) if guarded and (space.deferred or not written) else []
    wanted = [
        [norm, tally.weight, tally.call_weight],
        [batch.value(batch.plan.program.gate) for batch, _ in counts],
        [batch.each(node) for batch, _, node in named],
        suspects,
    ]
    fetch = space.fetch(wanted)

    def read() -> Result:
        (squared, weight, call_weight), gates, outputs, squares = fetch()
        for (batch, new), gate in zip(counts, gates, strict=True):
            if gate:
                batch.advance(new)
        culprit: tuple[int | None, int] | None = None
        if guarded and squared is not None and not math.isfinite(squared):
            across = tally.culprit if tally.peers.stages.size > 1 else None
            culprit = across or (None, worst(batches, squares) or 0)
        return Result(
            wrote=any(gates),
            squared_norm=None if squared is None else float(squared),
            weight=None if weight is None else float(weight),
            call_weight=float(call_weight),
            culprit=culprit,
            outputs=[
                (b.numbers, n, np.array(v)) for (b, n, _), v in zip(named, outputs, strict=True)
            ],
        )

    return read
