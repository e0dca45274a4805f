"""Steps inside DDP's `join()`, where a rank that has run out of data no longer calls `step()`.

That rank waits in an all-reduce that counts the forward passes of the others. A step sends -1 to
the same all-reduce first, so both sides learn of each other before the step's own message.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed.collectives import Ranks

_UNEVEN = (
    "under join(), a rank has run out of data while others still call step(), which needs every "
    "rank. Give all ranks equally many steps, with filler micro-batches of weight 0"
)

# The `Join` contexts that this process is inside.
entered: list[Any] = []


@functools.cache
def watch() -> None:
    """From now on, hears of each `Join` context."""
    from torch.distributed.algorithms.join import Join

    base: Any = Join
    enter, leave = base.__enter__, base.__exit__

    @functools.wraps(enter)
    def on_enter(self: Any) -> Any:
        entered.append(self)
        return enter(self)

    @functools.wraps(leave)
    def on_exit(self: Any, *error: Any) -> Any:
        if self in entered:
            entered.remove(self)
        return leave(self, *error)

    base.__enter__, base.__exit__ = on_enter, on_exit
    torch_private.wrap_join_count(Join, _refusing_steps)


def _refusing_steps(count: Callable[[Any], int]) -> Callable[[Any], int]:
    @functools.wraps(count)
    def on_count(self: Any) -> int:
        if (running := count(self)) < 0:
            raise RecipeError(_UNEVEN)
        return running

    return on_count


def announce_step(ranks: Ranks) -> None:
    """Raises, here and on those ranks, if some of `ranks` are waiting at the end of a `Join`."""
    for group, device in filter(None, map(torch_private.join_channel, entered)):
        if ranks.contain(group):
            calls = torch.full((1,), -1.0, device=device)
            dist.all_reduce(calls, group=group)
            if calls.item() != -group.size():
                raise RecipeError(_UNEVEN)
