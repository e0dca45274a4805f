"""Whether this process is a forked child, which lacks the threads that OpenMP would wait for."""

from __future__ import annotations

import multiprocessing
import os
from pathlib import Path

# Linux's flag for a process that was forked and has not started another program since.
_FORKED_WITHOUT_EXEC = 0x40


def _was_forked() -> bool:
    """For a fork that came before gradweld was imported."""
    try:
        # The process's name comes first, in brackets, and may hold anything.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        flags = 0
    if flags:
        return bool(flags & _FORKED_WITHOUT_EXEC)
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) != "spawn"


is_child = _was_forked()


def _after_fork() -> None:
    global is_child
    is_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
