"""One optimizer's dealings with the other ranks: finding them late, and failing with them.

Each `step()`, `flush()` and `unscale()` owes them a first message, whatever happens on this rank.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gradweld.engine.gradients import collect
from gradweld.errors import RecipeError
from gradweld.interop.distributed import failures
from gradweld.params.table import ParamTable
from gradweld.runtime.consensus import MessageSize, RankStatus

T = TypeVar("T")


class Peers:
    def __init__(self, table: ParamTable) -> None:
        self._table = table
        self.size = MessageSize(len(table.params) if table.parameters else None)
        # `step()` has been called, and its hooks or its closure are still running.
        self._before_step = False
        self._has_closure = False
        self._warned = False

    def find(self) -> None:
        """Takes on the ranks of a DDP module that the optimizer was not built with."""
        table = self._table
        if not table.topology.may_lack_ddp() or table.sharded:
            return
        if (found := table.topology.with_ddp_around(table.tensors)) is not None:
            if table.settings.update_in_backward:
                raise RecipeError(
                    "update_in_backward=True cannot wait for all the gradients, but DDP has "
                    "wrapped the model, and finishes a gradient only later. Turn it off"
                )
            table.topology, self.size.agreed = found, len(table.params)
            table.rebuild()
        elif table.topology.known and table.topology.alone and not self._warned:
            self._warned = True
            warnings.warn(
                "this optimizer is older than the process group, and no DDP wraps its parameters, "
                "so it takes this process to train alone. If other code averages the gradients, "
                'build it later and pass group=; group="local" says that none does',
                RuntimeWarning,
                stacklevel=4,
            )

    def require(self, what: str) -> None:
        """Raises unless the ranks that average gradients with this one are known."""
        self.find()
        self._table.topology.check_known(what)

    def new_status(self) -> RankStatus:
        table = self._table
        return RankStatus(table.topology, self.size, table.pipeline.names)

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
                    self.withdraw(error, sums_owed=True)
            raise
        finally:
            self._before_step = self._has_closure = False

    def begin_step(self) -> None:
        """The hooks and the closure are over."""
        self._before_step = False
        # The process group may have been destroyed, and made anew.
        self.find()
        if self._has_closure:
            self._has_closure = False
            failures.arrive(self._table.topology.axes, "closure")

    def withdraw(
        self, error: BaseException, status: RankStatus | None = None, sums_owed: bool = False
    ) -> None:
        """Makes the other ranks raise too. `sums_owed` says that they begin with `local_sums`."""
        table = self._table
        if table.topology.alone:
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
                    collect.local_sums(table, [tensor.grad for tensor in table.tensors])
            status.withdraw()
        except Exception:
            self._close(error)

    def _meet(self, point: str, error: BaseException) -> bool:
        if failures.meet(self._table.topology.axes, point):
            return True
        self._close(error)
        return False

    def _close(self, error: BaseException) -> None:
        self._before_step = False
        failures.close(self._table.topology.all_groups(self._table.tensors), error)
