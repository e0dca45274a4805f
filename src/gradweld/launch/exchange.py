"""What ranks tell each other during a run.

The first message of a step has the same layout whatever gradients a rank has, so ranks that
disagree get an error and never a hang. It carries the window's facts and each gradient's sum of
squares, which is all that the guard and a global clip need.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradweld.ir.node import Node
from gradweld.ir.program import Total
from gradweld.launch.batch import Batch
from gradweld.launch.job import kept_region
from gradweld.launch.spaces import Array
from gradweld.launch.tally import Tally
from gradweld.plan import guard
from gradweld.ranks.peers import Peers, Team

# The sums that fit into the first message between stages. Any more follow in a second.
_ROOM = 8


class _Piece(NamedTuple):
    """Where one reduction of one batch lies in a message: this rank's part, and all of it."""

    batch: Batch
    node: Node
    part: Array
    whole: Array


class Exchange:
    def __init__(
        self, peers: Peers, batches: Sequence[Batch], parameters: int, rounds: int
    ) -> None:
        self._peers = peers
        self._parameters = parameters
        self._squared = [b for b in batches if guard.SQUARES in _reductions(b, 0)]
        self._messages = [
            {op: _lay_out(batches, r, op) for op in ("sum", "max")} for r in range(rounds)
        ]

    def within_stage(self, r: int, tally: Tally) -> None:
        """Completes the reductions over sharded tensors."""
        group = self._peers.group
        if group.size == 1:
            return
        if r == 0:
            self._open(tally)
        for op, (size, pieces) in self._messages[r].items():
            if not size:
                continue
            message = np.full(size, 0.0 if op == "sum" else -np.inf)
            for batch, node, part, _ in pieces:
                copies = group.size // batch.parts if op == "sum" else 1
                message[part] = batch.space.on_host(batch.values[node]) / copies
            if not tally.refused:
                message = group.reduce(message, op)
            for batch, node, _, whole in pieces:
                batch.values[node] = message[whole]

    def across_stages(
        self, r: int, totals: Sequence[Total], values: list[Array], tally: Tally
    ) -> list[Array]:
        stages = self._peers.stages
        if stages.size == 1:
            return values
        found = np.array([float(value) for value in values])
        left = {op: [i for i, t in enumerate(totals) if t.op == op] for op in ("sum", "max")}
        if r == 0:
            first, left["sum"] = left["sum"][:_ROOM], left["sum"][_ROOM:]
            sums = np.zeros(_ROOM)
            sums[: len(first)] = found[first]
            sums, rows = _first_message(stages, sums, tally.for_stages())
            found[first] = sums[: len(first)]
            tally.hear_stages(rows)
        for op, places in left.items():
            if places and not tally.refused:
                found[places] = stages.reduce(found[places], op)
        return list(found)

    def _open(self, tally: Tally) -> None:
        group, squares, replicated = self._peers.group, np.zeros(self._parameters), 0.0
        for batch in self._squared:
            own = batch.space.on_host(batch.values[guard.SQUARES]).reshape(-1)
            # Whole tensors go along too, so that a NaN on one replica stops all.
            squares[batch.numbers] = own / (group.size // batch.parts)
            replicated += own.sum() if batch.parts == 1 else 0.0
        row = tally.for_group(replicated if self._squared else None)
        squares, rows = _first_message(group, squares, row)
        tally.hear_group(rows)
        for batch in self._squared:
            batch.values[guard.SQUARES] = squares[batch.numbers].reshape(batch.column)


def withdraw(peers: Peers, parameters: int) -> None:
    """Sends the first messages of a step that this rank cannot make, so that all raise."""
    tally = Tally.of_refusal(peers)
    _first_message(peers.group, np.zeros(parameters), tally.for_group(None))
    _first_message(peers.stages, np.zeros(_ROOM), tally.for_stages())


def _first_message(team: Team, sums: Array, row: Sequence[float]) -> tuple[Array, Array]:
    """The sums over the ranks, and each rank's row: a gather within the same all-reduce."""
    rows = np.zeros((team.size, len(row)))
    rows[team.rank] = row
    message = team.reduce(np.concatenate([sums, rows.ravel()]))
    return message[: len(sums)], message[len(sums) :].reshape(rows.shape)


def _reductions(batch: Batch, r: int) -> tuple[Node, ...]:
    sweep = batch.plan.rounds[r].sweep
    return sweep.reductions if sweep else ()


def _lay_out(batches: Sequence[Batch], r: int, op: str) -> tuple[int, list[_Piece]]:
    """In the order of the parameters, as ranks with uneven shards form different batches."""
    wanted = {
        batch: [
            node
            for node in _reductions(batch, r)
            if (node.op == "max") == (op == "max") and (r, node) != (0, guard.SQUARES)
        ]
        for batch in batches
        if batch.parts > 1
    }
    size, starts = 0, {}
    for item, batch in sorted(((i, b) for b in wanted for i in b.items), key=lambda x: x[0].number):
        for node in wanted[batch]:
            starts[item, node] = size
            size += math.prod(item.tensor.shape[dim] for dim in node.extent or ())

    pieces = []
    for batch, nodes in wanted.items():
        first = batch.items[0]
        for node in nodes:
            whole = part = np.array([starts[item, node] for item in batch.items]).reshape(
                batch.column
            )
            if node.extent:
                shape = [n if d in node.extent else 1 for d, n in enumerate(first.tensor.shape)]
                whole = whole + np.arange(math.prod(shape)).reshape(shape)
                part = whole[(..., *kept_region(first.region, node.extent))]
            pieces.append(_Piece(batch, node, part, whole))
    return size, pieces
