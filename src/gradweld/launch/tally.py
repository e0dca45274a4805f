"""The tally of a window over all ranks, where weights, loss scale and replicas meet."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.ir.program import CALL_WEIGHT, SCALE
from gradweld.launch.item import Key
from gradweld.launch.spaces import Array, Host
from gradweld.ranks.peers import Peers

# Replicas' gradients may differ this much, since some of torch's GPU kernels are not repeatable.
_SAME_GRADIENTS = 1e-4


class Fault(IntEnum):
    NONE = 0
    OUT_OF_STEP = 1
    PARTLY_WEIGHTED = 2
    UNSYNCHRONISED = 3
    ELSEWHERE = 4


_MESSAGES = {
    Fault.OUT_OF_STEP: "the ranks are out of step: they differ in which parameters have a "
    "gradient, in a hyperparameter, or in their count of updates. Every rank must load the same "
    "checkpoint, and run a synchronised backward pass, if need be on a filler of weight 0",
    Fault.PARTLY_WEIGHTED: "some ranks declared a weight for this window and others did not. "
    "A rank with nothing to count declares 0",
    Fault.UNSYNCHRONISED: "the gradients are not synchronised across the ranks. The last "
    "micro-batch before each step() must run outside no_sync(), forward pass included, and a "
    "parameter that no wrapper covers must have its gradient averaged by you",
    Fault.ELSEWHERE: "another rank refused this step. Its own error says why",
}


@dataclass
class Tally:
    """Starts with what this rank knows, and ends with what all know."""

    peers: Peers
    average: bool
    loss_scale: float
    # Declared by this rank, and later the mean over the group's ranks. None if there is none.
    weight: Any
    # Some parameter has a gradient; one that `accumulate` does not cover has; one that it does
    # cover has a gradient, new or held.
    arrived: bool
    direct: bool
    holding: bool
    # The backward passes went through the loss scale, or there is none.
    scaled: bool
    needs_weight: bool
    # For several ranks: this rank's objection, a number that all of a group must share and one
    # that all stages must, a sum over replicated gradients for when the run takes none, and the
    # stage's culprit, if any.
    error: RecipeError | None = None
    fault: Fault = Fault.NONE
    fingerprint: float = 0.0
    position: float = 0.0
    checksum: Callable[[], float] = float
    culprit: tuple[int, int] | None = None
    # The weight of this call over all replicas, or 1 if none was declared, or 0 without gradients.
    call_weight: Any = 0.0

    @classmethod
    def of_refusal(cls, peers: Peers) -> Tally:
        return cls(peers, True, 1.0, None, False, False, False, True, False, fault=Fault.ELSEWHERE)

    @property
    def refused(self) -> bool:
        return self.fault is not Fault.NONE

    def for_group(self, checksum: float | None) -> list[float]:
        checksum = self.checksum() if checksum is None else checksum
        return [*self._row(), self.fingerprint, checksum, self.peers.wrappers.forward_was_local()]

    def hear_group(self, rows: Array) -> None:
        weights, declared, arrived, _, _, scaled, needy, faults, *own = rows.T
        fingerprints, checksums, local = own
        # A local forward pass may only have been an evaluation. If so, DDP left equal bits.
        slack = 0.0 if local.any() else _SAME_GRADIENTS
        self.weight = float(weights.mean()) if declared.any() else None
        self.scaled, self.needs_weight = bool(scaled.all()), bool(needy.any())
        if faults.any():
            self.fault = Fault(int(faults.max()))
        elif np.ptp(fingerprints):
            self.fault = Fault.OUT_OF_STEP
        elif arrived.any() and declared.any() and not declared.all():
            self.fault = Fault.PARTLY_WEIGHTED
        elif np.isfinite(checksums).all() and np.ptp(checksums) > slack * checksums.max():
            self.fault = Fault.UNSYNCHRONISED

    def for_stages(self) -> list[float]:
        return [*self._row(), self.position, 0 if self.culprit is None else self.culprit[1] + 1]

    def hear_stages(self, rows: Array) -> None:
        weights, declared, arrived, direct, holding, scaled, _, faults, positions, culprits = rows.T
        self.weight = float(weights.max()) if declared.any() else None
        self.arrived, self.direct, self.holding = (
            bool(c.any()) for c in (arrived, direct, holding)
        )
        # Only the stage with the loss applies the scale.
        self.scaled = bool(scaled[declared > 0].any() if declared.any() else scaled.any())
        self.fault = Fault(int(faults.max()))
        if np.ptp(positions) and not self.refused:
            self.fault = Fault.OUT_OF_STEP
        self.culprit = next(((s, int(n) - 1) for s, n in enumerate(culprits) if n), None)
        if not all(math.isclose(weight, weights.max()) for weight in weights[weights > 0]):
            self.error = self.error or RecipeError(
                f"the stages declared different weights, {weights.tolist()}. Call add_weight only "
                "on the stage that computes the loss"
            )

    def conclude(self, shared: dict[Key, Any], space: Host) -> None:
        """Raises, on every rank alike, or gives the programs their scale and weight."""
        self._check()
        if isinstance(self.weight, torch.Tensor) and not space.deferred:
            self.weight = self.weight.item()
        mean = 1.0 if self.weight is None else self.weight
        replicas = self.peers.replicas or self.peers.group.size
        if self.weight is not None:
            self.weight = self.weight * replicas
        self.call_weight = self.arrived * (1.0 if self.weight is None else self.weight)
        # The wrapper has averaged over the replicas, so the mean weight is the right divisor.
        divisor = self.loss_scale * (mean if self.average else 1 / replicas)
        if isinstance(self.call_weight, torch.Tensor):
            shared[SCALE.attr] = (self.call_weight > 0).double() / divisor
            shared[SCALE.attr].nan_to_num_(0.0)
            shared[CALL_WEIGHT.attr] = self.call_weight
        else:
            shared[SCALE.attr] = np.float64(1 / divisor if self.call_weight else 0.0)
            shared[CALL_WEIGHT.attr] = np.float64(self.call_weight)

    def _check(self) -> None:
        if self.error is not None:
            raise self.error
        if self.refused:
            raise RecipeError(_MESSAGES[self.fault])
        if self.arrived and self.weight is None and self.needs_weight:
            raise RecipeError(
                "this window has gradients but no weight, as it must in a pipeline or once "
                "add_weight has been used. Call opt.add_weight(n) after the backward pass"
            )
        if self.arrived and not self.scaled:
            raise RecipeError(
                "loss_scale is set, but a backward pass did not go through it. Write "
                "opt.backward(loss) or opt.scale(loss).backward()"
            )

    def _row(self) -> list[float]:
        weight = 0.0 if self.weight is None else float(self.weight)
        flags = self.weight is not None, self.arrived, self.direct, self.holding
        fault = self.fault if self.error is None else Fault.ELSEWHERE
        return [weight, *flags, self.scaled, self.needs_weight, fault]
