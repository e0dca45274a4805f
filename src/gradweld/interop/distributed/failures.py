"""What a rank does when it fails, and cannot tell which collective the others are in.

A message of the wrong size would abort their processes, so it asks through the process group's
store whether they have all come to the same point. If not, it closes its connections, which makes
their collective raise.
"""

from __future__ import annotations

import datetime
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from gradweld.interop import torch_private

# How many seconds a rank that has failed waits for the others.
PATIENCE = 5.0
_POLL = 0.005
_CLOSED = "gradweld/closed"
# Nobody sends with this tag.
_UNUSED_TAG = 2**31 - 2

# For each process group, how often this rank has passed each point.
_passed: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


def arrive(groups: Iterable[Any], point: str) -> None:
    """Notes that this rank has come to `point` once more. It waits for nobody."""
    for group in groups:
        if (counts := _passed.get(group)) is None:
            counts = _passed[group] = Counter()
        counts[point] += 1
        group.get_group_store().set(f"gradweld/{point}/{group.rank()}", str(counts[point]))


def meet(groups: Sequence[Any], point: str) -> bool:
    """Arrives at `point`, and says whether all other ranks of these groups do so in time."""
    deadline = time.monotonic() + PATIENCE
    # The store is gone if the rank that serves it has exited.
    with suppress(RuntimeError):
        arrive(groups, point)
        for group in groups:
            store, count = group.get_group_store(), str(_passed[group][point]).encode()
            for key in (f"gradweld/{point}/{rank}" for rank in range(group.size())):
                while not (store.check([key]) and store.get(key) == count):
                    if time.monotonic() > deadline or _reason(groups):
                        return False
                    time.sleep(_POLL)
        return _reason(groups) is None
    return False


def close(groups: Sequence[Any], error: BaseException) -> None:
    """Makes the other ranks' collectives on these groups raise, now and from now on."""
    reason = f"rank {dist.get_rank()} failed inside step() with {error!r}"
    with suppress(RuntimeError):
        reason = _reason(groups) or reason
        for group in groups:
            group.get_group_store().set(_CLOSED, reason)
    error.add_note(f"gradweld closed the process group, so that no rank is left waiting: {reason}")
    for group in groups:
        if "cpu" in torch_private.device_types(group):
            # gloo ignores `abort`, but closes its connections when a receive times out.
            for peer in (rank for rank in range(group.size()) if rank != group.rank()):
                with suppress(RuntimeError):
                    work = group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(datetime.timedelta(milliseconds=1))
        with suppress(RuntimeError):
            group.abort()


def _reason(groups: Sequence[Any]) -> str | None:
    """Why another rank has closed one of the groups, if one has."""
    stores = (group.get_group_store() for group in groups)
    return next((s.get(_CLOSED).decode() for s in stores if s.check([_CLOSED])), None)
