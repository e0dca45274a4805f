"""Keeps other threads from moving a tensor to shared memory while kernels have its address.

A `torch.multiprocessing.Queue` does that to all that it sends, in a thread of its own, and frees
the old memory. Kernels run without the GIL, so such a move and a step take turns.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradweld.interop import torch_private

_POLL = 1e-4

# The threads that are using addresses, and those that are moving a storage or waiting to. Each
# side lists itself before it looks at the other, so a usual step needs no lock.
holders: list[int] = []
movers: list[int] = []
# Counts the moves, for those who keep views of memory that is not torch's.
moves = 0


def hold() -> None:
    """No other thread moves a storage until `release`. Calls may be nested."""
    holders.append(threading.get_ident())
    try:
        wait_for_movers()
    except BaseException:
        release()
        raise


def wait_for_movers() -> None:
    """For a thread that has just listed itself in `holders`."""
    thread = threading.get_ident()
    while movers and thread not in movers and holders.count(thread) == 1:
        holders.remove(thread)
        try:
            time.sleep(_POLL)
        finally:
            holders.append(thread)


def release() -> None:
    holders.remove(threading.get_ident())


class held:
    """`hold` and `release`, as a context."""

    def __enter__(self) -> None:
        hold()

    def __exit__(self, *_: object) -> None:
        release()


@contextmanager
def released() -> Iterator[None]:
    """For the user's code after a write, which may wait for a queue to send the tensors."""
    depth = holders.count(threading.get_ident())
    for _ in range(depth):
        release()
    try:
        yield
    finally:
        for _ in range(depth):
            hold()


@functools.cache
def watch() -> None:
    """From now on, moves wait for `release`."""
    torch_private.wrap_moves_to_shared_memory(_in_turn)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_other_threads)


def _in_turn(share: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(share)
    def move(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        global moves
        thread, address = threading.get_ident(), storage.data_ptr()
        movers.append(thread)
        try:
            # A thread must not wait for itself.
            while holders and thread not in holders:
                time.sleep(_POLL)
            return share(storage, *args, **kwargs)
        finally:
            moves += storage.data_ptr() != address
            movers.remove(thread)

    return move


def _forget_other_threads() -> None:
    for threads in (holders, movers):
        threads[:] = [thread for thread in threads if thread == threading.get_ident()]
