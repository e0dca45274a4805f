"""One optimizer's dealings with the other ranks: finding them late, and failing with them.

Each `step()`, `flush()`, `unscale()` and synchronised pass owes them a first message, whatever
happens on this rank. All those messages have one layout, so ranks in different calls get an error.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from gradweld.engine import culprit
from gradweld.engine.gradients import collect
from gradweld.engine.gradients.window import Window
from gradweld.engine.observer import StepCall
from gradweld.errors import RecipeError
from gradweld.interop.distributed import failures, joins, wrappers
from gradweld.interop.distributed.collectives import Vector
from gradweld.interop.distributed.topology import Topology
from gradweld.params.memory import Gradients
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.runtime.consensus import MessageSize, RankStatus
from gradweld.runtime.program.commands import STAGE_SUMS
from gradweld.runtime.program.status import Fault, checksum_weights
from gradweld.runtime.sequences import Sequences

T = TypeVar("T")


class Peers:
    def __init__(self, store: StateStore, progress: Progress) -> None:
        self._table, self._team = store.table, store.team
        self._store, self._progress = store, progress
        self.size, self.sequences = MessageSize(None), Sequences()
        # `step()` has been called, and its hooks or its closure are still running.
        self._before_step = False
        self._has_closure = False
        # A step has begun, whose other ranks will sum gradients before its first message.
        self._owes_sums = False
        # The kinds of message that the ranks have been seen to agree on.
        self._heard: set[bytes] = set()

    @property
    def is_wrapped(self) -> bool:
        """Whether a wrapper averages the gradients of several replicas in a backward pass."""
        topology = self._team.topology
        return topology.group.size > 1 and topology.averaged_over > 1 and topology.wrappers.exist

    def follow_table(self) -> None:
        if self.size.agreed is None:
            # This is the constructor, in which the ranks have compared their parameters.
            self.size.agreed = len(self._table.params)

    def find(self) -> None:
        """Takes on the ranks of a DDP module that the optimizer was not built with."""
        table, topology = self._table, self._team.topology
        if topology.group.size > 1 and not topology.wrappers.exist:
            # The user has named the ranks, but a DDP decides when their gradients are averaged.
            topology.wrappers.ddp = wrappers.ddp_around(table.tensors)
        if not topology.may_lack_ddp() or table.sharded:
            return
        if (found := topology.with_ddp_around(table.tensors)) is not None:
            if table.settings.always_in_backward:
                raise RecipeError(
                    "update_in_backward=True cannot wait for all the gradients, but DDP has "
                    "wrapped the model, and finishes a gradient only later. Turn it off"
                )
            self._team.adopt(found)
            self.size.agreed = len(table.params)
            self._store.rebuild()

    def require(self, what: str) -> Topology:
        """Raises unless the ranks that average gradients with this one are known."""
        self.find()
        topology = self._team.topology
        topology.check_known(what)
        if topology.wrappers.units and topology.wrappers.sums():
            raise RecipeError(
                "FSDP2's gradient divide factor is set, but weights and average=False rely on "
                "its default, the mean over its ranks. Leave the factor alone"
            )
        return topology

    def find_for_shard_state(self, fresh: bool) -> None:
        """In a world of one process, that process's share is all the state."""
        self.find()
        topology = self._team.topology
        if not topology.alone:
            self.begin_step(fresh)
        elif topology.given[0] == "local" or topology.may_lack_ddp():
            raise RecipeError(
                "shard_state=True has found no ranks to share the state with. Give the optimizer "
                "the DDP module itself or group=, or leave shard_state out"
            )

    def new_status(self) -> RankStatus:
        return RankStatus(self._team.topology, self.size, self._team.pipeline.names, self.sequences)

    # Messages between steps.

    def mean(self, topic: bytes, weight: Any) -> Any:
        """The replicas' mean weight. On a device it is a tensor, and only a first call waits."""
        table, status = self._table, self._status_for(topic, weight)
        device, count = self._team.topology.group.device, len(table.params)
        is_on_device = bool(table.tensors) and not table.tensors[0].is_cpu and device.type != "mps"
        if not is_on_device or self._team.topology.pipelined or joins.entered:
            self._tell(status, np.zeros(STAGE_SUMS))
            return status.scale.weight
        rows = status.tell_group_from(device, count)
        if topic not in self._heard:
            self._hear_at_once(status, rows)
            self._heard.add(topic)
        return rows[:, 0].mean()

    def anywhere(self, flag: bool) -> bool:
        """Whether it is set on any rank of the group. It must follow a message that all heard."""
        return bool(self._team.topology.group.reduce(np.array([float(flag)]))[0])

    def tell_stages(self, so_far: float | None, weight: float | None) -> tuple[float, float]:
        """From the last stage's two weights, the replicas' mean of the first, and the second."""
        status, sums = self._status_for(b"schedule", so_far), np.zeros(STAGE_SUMS)
        sums[0] = weight or 0.0
        heard = self._tell(status, sums)
        return status.scale.weight, float(heard[0])

    def _status_for(self, topic: bytes, weight: Any) -> RankStatus:
        status = self.new_status()
        status.must_match(topic, topic)
        status.scale.weight, status.scale.arrived = weight, weight is not None
        return status

    def _tell(self, status: RankStatus, sums: Vector) -> Vector:
        try:
            status.tell_group(np.zeros(len(self._table.params)))
            return status.tell_stages(sums)
        except BaseException as error:
            self.withdraw(error, status)
            raise

    @staticmethod
    def _hear_at_once(status: RankStatus, rows: torch.Tensor) -> None:
        """It waits, so that a loop which is wrong from the start fails at once."""
        status.hear_group(rows.tolist())

    # The step.

    def around_step(self, step: Callable[..., T], optimizer: Any, args: Any, kwargs: Any) -> T:
        """Runs `step()` with its hooks and its closure, whose errors the engine does not see."""
        self._before_step = True
        self._has_closure |= any(map(callable, (*args, *kwargs.values())))
        try:
            return step(optimizer, *args, **kwargs)
        except BaseException as error:
            if self._before_step:
                # A closure may have left out collectives of DDP or FSDP2 that the others are in.
                if not self._has_closure or self._meet("closure", error):
                    self._owes_sums = True
                    self.withdraw(error)
            raise
        finally:
            self._before_step = self._has_closure = False

    def begin_step(self, fresh: bool) -> None:
        """The hooks and the closure are over."""
        table = self._table
        self._before_step = False
        self._owes_sums = fresh and bool(
            table.sharded or table.has_split or self._team.pipeline.ties
        )
        # The process group may have been destroyed, and made anew.
        self.find()
        if fresh and self._has_closure:
            self._has_closure = False
            failures.arrive(self._team.topology.axes, "closure")

    def local_sums(self, gradients: Gradients, shared: bool) -> Gradients:
        self._owes_sums = False
        return collect.local_sums(self._table, self._team, gradients, shared)

    def describe(self, call: StepCall, window: Window) -> RankStatus:
        """Gives the other ranks what they need to tell whether they are making the same step."""
        table, progress, status = self._table, self._progress, self.new_status()
        scale, executor, gradients = call.scale, call.executors[0], call.gradients
        program = executor.program
        position = np.array([progress.updates, progress.held_calls, progress.loss_scale]).tobytes()
        numbers = np.array([progress.held_weight, call.variant.hold, scale.factor])
        own = numbers, table.arguments, executor.has_gradient
        status.must_match(b"".join([position, *map(bytes, own), program.messages]), position)
        status.scale, status.sends_more = scale, executor.sends_more
        status.kind, status.gradients = repr(call.variant).encode(), bytes(executor.has_gradient)
        status.depths = lambda: culprit.depths(self._store)
        if table.has_split:
            # The sums of squares are those of each rank's own rows, and say nothing of the others.
            split = [param.number for param in table.params if param.is_split]
            status.sample = partial(collect.checksum, window.gradients(), split)
        elif program.measures_norm:
            weights = checksum_weights(len(program.replicated))
            status.checksum = lambda squares: float(squares[program.replicated] @ weights)
        else:
            status.sample = partial(collect.checksum, gradients, program.replicated)
        is_unreduced = window.is_unreduced and window.weight is not None
        if call.variant.fresh and (is_unreduced or self._team.topology.wrappers.holds_unreduced()):
            status.fault = Fault.UNSYNCHRONISED
        return status

    def withdraw(self, error: BaseException, status: RankStatus | None = None) -> None:
        """Makes the other ranks raise too."""
        table, sums_owed, self._owes_sums = self._table, self._owes_sums, False
        if self._team.topology.alone:
            return
        # An `unscale()` inside a hook or a closure has then ended the step on all ranks.
        self._before_step = False
        status = status or self.new_status()
        # Once the first message is out, all ranks come to any refusal alike.
        if status.has_begun and not isinstance(error, RecipeError):
            if status.is_awaited:
                self._meet("failure", error)
            return
        try:
            if sums_owed:
                with suppress(RecipeError):
                    collect.local_sums(table, self._team, [tensor.grad for tensor in table.tensors])
            status.withdraw()
        except Exception:
            self._close(error)

    def _meet(self, point: str, error: BaseException) -> bool:
        if failures.meet(self._team.topology.axes, point):
            return True
        self._close(error)
        return False

    def _close(self, error: BaseException) -> None:
        self._before_step = False
        failures.close(self._team.topology.all_groups(self._table.tensors), error)
