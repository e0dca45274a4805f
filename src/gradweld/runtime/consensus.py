"""The first message of a step, in which the ranks make sure that they are making the same step.

Its layout is the same whatever gradients a rank has, and even if the rank has already failed, so
ranks that disagree get an error and never a hang. It goes first to the group and then to the
pipeline's stages. Beside each rank's status it carries sums: to the group each gradient's sum of
squares, and to the stages the first totals. Those are all that the guard and a global clip need.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.interop import cuda
from gradweld.interop.distributed import joins
from gradweld.interop.distributed.collectives import Ranks, Vector
from gradweld.interop.distributed.topology import Topology
from gradweld.runtime.program.commands import STAGE_SUMS, StatusRow
from gradweld.runtime.program.status import Fault, faults
from gradweld.runtime.scaling import GradientScale
from gradweld.runtime.sequences import Sequences

_MESSAGES = {
    Fault.OUT_OF_STEP: "the ranks are out of step: they differ in their parameters, in which "
    "have a gradient, in a hyperparameter, in their count of updates, or in the call that they are "
    "making. Every rank must load the same checkpoint, and run equally many backward passes "
    "outside no_sync(), if need be on fillers of weight 0",
    Fault.PARTLY_WEIGHTED: "some ranks declared a weight for this window and others did not. "
    "A rank with nothing to count declares 0",
    Fault.UNSYNCHRONISED: "the gradients are not synchronised across the ranks. The last "
    "micro-batch before each step() must run outside no_sync(), forward pass included, and a "
    "parameter that no wrapper covers must have its gradient averaged by you, after "
    "opt.unscale() if the window is weighted",
    Fault.MEAN_OF_MEANS: "the ranks' weights differ, and no wrapper averages their gradients, so "
    ".grad was the mean over each rank's own items. Call opt.unscale() before your code "
    "all-reduces it",
    Fault.ELSEWHERE: "another rank refused this step, or failed in it. Its own error says why",
}


class Damage(NamedTuple):
    """How far the gradients that are not finite reach."""

    # The parameter to blame, and its depth in the model.
    number: int = -1
    depth: float = 0.0
    # How many gradients are not finite, and how many are finite and not zero.
    spoiled: int = 0
    sound: int = 0


@dataclass
class MessageSize:
    """The number of parameters in the group's last message, which all its ranks expect again."""

    agreed: int | None


class RankStatus:
    """One rank's side of one step. `scale` starts as this rank's, and ends as that of all."""

    def __init__(
        self,
        topology: Topology,
        size: MessageSize,
        names: Sequence[Sequence[str]],
        sequences: Sequences,
    ) -> None:
        """`names` has, for each stage, the names of its parameters by number."""
        self.topology = topology
        self.scale = GradientScale(None, 1.0, 1.0, scaled=True, needs_weight=False)
        self.fault = Fault.NONE
        # In a pipeline, the last parameter of any stage whose gradient is not finite.
        self.culprit: tuple[str, Damage] | None = None
        # How deep in the model each parameter lies.
        self.depths: Callable[[], Vector] = lambda: np.zeros(len(self._squares))
        # From the gradients' sums of squares, a number that synchronised replicas share.
        self.checksum: Callable[[Vector], float] = lambda squares: 0.0
        # In its place, such a number from the gradients themselves. It may be a tensor.
        self.sample: Callable[[], Any] | None = None
        # The kind of step, and which parameters have a gradient.
        self.kind = self.gradients = b""
        self._sequences = sequences
        # The key of the collectives that other ranks have gone on to send, and this one has not.
        self._owed = 0
        self._names = names
        self._size = size
        self._squares = np.zeros(size.agreed or 0)
        self._in_group = self._in_stages = 0
        self._told_group = self._told_stages = self._heard_all = False
        # Collectives are still to come after the first message.
        self.sends_more = False
        # Some of them are no part of the program, so a rank that drops out could not send them.
        self.must_wait = False

    @property
    def has_begun(self) -> bool:
        """Whether some rank has been told that this one is making the step."""
        return (self._told_group and self.topology.group.size > 1) or self._told_stages

    @property
    def is_awaited(self) -> bool:
        """Whether other ranks may be waiting for this one in a collective of the step."""
        return self.sends_more or not self._heard_all

    def must_match(self, in_group: bytes, in_stages: bytes) -> None:
        """Sets what all ranks of the group must have alike, and what all stages must."""
        self._in_group, self._in_stages = zlib.crc32(in_group), zlib.crc32(in_stages)

    def tell_group(self, squares: Vector) -> Vector:
        """Sums the squares over the group, and raises if its ranks disagree."""
        self._squares = squares
        if self.topology.group.size > 1:
            checksum = float(self.sample()) if self.sample else self.checksum(squares)
            row = self.own_row(self._weight())._replace(checksum=checksum)
            self._announce(len(squares))
            self._squares, columns = _exchange(self.topology.group, squares, row)
            self._hear_group(columns)
        self._told_group, self._heard_all = True, self.topology.stages.size == 1
        self._raise_fault()
        return self._squares

    def own_row(self, weight: float) -> StatusRow[float]:
        """All but the checksum of the gradients."""
        was_local = self.topology.wrappers.forward_was_local()
        return StatusRow(weight, *self._flags(), self._in_group, 0.0, was_local, 0)

    def send_to_group(self, message: torch.Tensor, parameters: int) -> None:
        """Reduces a whole message where it lies, without waiting. There must be no stages."""
        self._announce(parameters)
        self.topology.group.reduce_in_place(message)
        self._told_stages = self._heard_all = True

    def tell_group_from(self, device: torch.device, parameters: int) -> torch.Tensor:
        """A message without squares, which does not wait for the device. It gives all the rows."""
        group, weight = self.topology.group, self.scale.weight
        rows = np.zeros((group.size, len(StatusRow._fields)))
        rows[group.rank] = self.own_row(0.0 if isinstance(weight, torch.Tensor) else self._weight())
        message = cuda.upload(np.concatenate([np.zeros(parameters), rows.ravel()]), device)
        there = message[parameters:].view(rows.shape)
        if isinstance(weight, torch.Tensor):
            there[group.rank, 0].copy_(weight)
        self.send_to_group(message, parameters)
        return there

    def hear_group(self, rows: Sequence[Sequence[float]]) -> None:
        """Raises if the ranks disagreed. The rows of the least and greatest entries are enough."""
        self._hear_group(np.transpose(rows))
        self._raise_fault()

    def tell_stages(self, sums: Vector) -> Vector:
        """Adds up the sums over the stages, and raises if the stages disagree."""
        self._told_stages = True
        if self.topology.stages.size > 1:
            damage = Damage(sound=int(np.count_nonzero(self._squares)))
            if not math.isfinite(self._squares.sum()):
                damage = worst(self._squares, self.depths())
            row = [self._weight(), *self._flags(), self._in_stages, *damage]
            sums, columns = _exchange(self.topology.stages, sums, row)
            self._heard_all = True
            self._hear_stages(*columns)
        self._raise_fault()
        return sums

    def foresees(self, key: int) -> bool:
        """Whether this rank may send the collectives with this key before it hears the others."""
        return self._sequences.foresee(key, self.gradients)

    def agree(self) -> None:
        """This rank goes on with its step, whose further collectives are noted."""
        self._owed, self.topology.group.sent = 0, []

    def end(self, key: int) -> None:
        group = self.topology.group
        self._sequences.add(key, self.gradients, group.sent or [])
        group.sent = None

    def withdraw(self) -> None:
        """Sends the messages that a failed step still owes, so that all ranks raise."""
        self.fault = self.fault or Fault.ELSEWHERE
        self.sample, self.topology.group.sent = float, None
        owed: list[tuple[Callable[[Vector], Vector], int]] = []
        owed += [(self.tell_group, self._size.agreed or 0)] * (not self._told_group)
        owed += [(self.tell_stages, STAGE_SUMS)] * (not self._told_stages)
        for tell, size in owed:
            try:
                tell(np.zeros(size))
            except RecipeError:
                # The caller is about to raise its own error, which says more.
                continue
        if key := self._owed:
            self._owed = 0
            self._sequences.send_zeros(key, self.topology.group)

    def _announce(self, parameters: int) -> None:
        """All that may have to come before the group's message."""
        self._told_group = True
        if joins.entered:
            joins.announce_step(self.topology.group)
        if parameters != (self._size.agreed or 0):
            self._agree_on_size(parameters)

    def _agree_on_size(self, size: int) -> None:
        """The parameters may have changed on this rank only, so it asks at the old size."""
        row = [self._weight(), *self._flags(), -size, 0.0, False, 0]
        _, columns = _exchange(self.topology.group, np.zeros(self._size.agreed or 0), row)
        self._hear_group(columns)
        self._raise_fault()
        self._size.agreed = size

    def _weight(self) -> float:
        return 0.0 if self.scale.weight is None else float(self.scale.weight)

    def _flags(self) -> tuple[float, float, float, float, float, float, float]:
        scale = self.scale
        units = scale.scaled, scale.needs_weight, scale.is_local, scale.overflowed
        return scale.weight is not None, scale.arrived, *units, self.fault

    def _hear_group(self, columns: Vector) -> None:
        """`columns` has a line for each field of `StatusRow`, with an entry for each rank."""
        scale, weights = self.scale, columns[0]
        low, high = StatusRow(*columns.min(1).tolist()), StatusRow(*columns.max(1).tolist())
        scale.weight = float(weights.mean()) if high.declared else None
        scale.scaled, scale.needs_weight = bool(low.scaled), bool(high.needs_weight)
        scale.overflowed, self._owed = bool(high.overflowed), int(high.sequence)
        found = (fault for fault, holds in faults(low, high).items() if holds)
        self.fault = Fault(int(high.fault)) or next(found, Fault.NONE)

    def _hear_stages(self, *columns: Vector) -> None:
        weights, declared, arrived, scaled, _, _, overflowed, failed, matches, *damage = columns
        scale = self.scale
        scale.weight = float(weights[declared > 0].max()) if declared.any() else None
        scale.arrived, scale.overflowed = bool(arrived.any()), bool(overflowed.any())
        scale.scaled = bool(scaled[arrived > 0].all())
        self.fault = Fault(int(failed.max())) or Fault(Fault.OUT_OF_STEP * bool(np.ptp(matches)))
        numbers, depths, spoiled, sound = damage
        if numbers.max() >= 0:
            stage = int(np.where(numbers >= 0, depths, -np.inf).argmax())
            number, counts = int(numbers[stage]), (int(spoiled.sum()), int(sound.sum()))
            self.culprit = self._names[stage][number], Damage(number, depths[stage], *counts)

    def _raise_fault(self) -> None:
        if self.fault:
            raise RecipeError(_MESSAGES[self.fault])


def worst(squares: Vector, depths: Vector) -> Damage:
    """Blames the deepest gradient that is not finite or, if only their sum is not, the largest."""
    if not len(squares):
        return Damage()
    spoiled = ~np.isfinite(squares)
    number = int((np.where(spoiled, depths, -np.inf) if spoiled.any() else squares).argmax())
    return Damage(number, depths[number], int(spoiled.sum()), int((squares[~spoiled] > 0).sum()))


def _exchange(ranks: Ranks, sums: Vector, row: Sequence[float]) -> tuple[Vector, Any]:
    """The sums over the ranks, and each entry of `row` by rank, all in one all-reduce."""
    rows = np.zeros((ranks.size, len(row)))
    rows[ranks.rank] = row
    message = ranks.reduce(np.concatenate([sums, rows.ravel()]))
    return message[: len(sums)], message[len(sums) :].reshape(rows.shape).T
