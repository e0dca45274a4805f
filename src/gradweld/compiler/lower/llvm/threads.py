"""Running a compiled kernel on several threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from gradweld.compiler.lower import forks
from gradweld.compiler.lower.llvm.jit import Compiled
from gradweld.interop import torch_private

_POOL_SIZE = 256
_pool: ThreadPoolExecutor | None = None
_pool_lock = threading.Lock()


def run(kernel: Compiled, job: int, threads: int) -> None:
    """Calls the kernel on `threads` threads, this one among them, and waits for all."""
    if threads <= 1:
        kernel.function(job)
    elif (parallel := usable_openmp()) is not None:
        parallel(kernel.address, job, threads, 0)
    else:
        # Futures of our own: a `submit` that fails may still have queued its task.
        helpers: list[Future[None]] = [Future() for _ in range(threads - 1)]
        try:
            # At exit, or out of threads, this one does the work alone rather than stop halfway.
            with suppress(RuntimeError):
                for helper in helpers:
                    _thread_pool().submit(_help, helper, kernel, job)
            kernel.function(job)
        finally:
            wait([helper for helper in helpers if not helper.cancel()])


def _help(helper: Future[None], kernel: Compiled, job: int) -> None:
    if helper.set_running_or_notify_cancel():
        kernel.function(job)
        helper.set_result(None)


def usable_openmp() -> Any:
    """`openmp()`, or None in a forked child, which lacks the threads that OpenMP waits for."""
    return None if forks.is_child else openmp()


@functools.cache
def openmp() -> Any:
    """`GOMP_parallel` of the runtime that torch uses, or None if that runtime has no such entry.

    Its threads spin for a while after each torch op, so a second pool would compete with them.
    """
    try:
        # Looking a symbol up in a library also searches the libraries that it depends on.
        parallel = ctypes.CDLL(torch_private.extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _thread_pool() -> ThreadPoolExecutor:
    global _pool
    with _pool_lock:
        if _pool is None:
            _pool = ThreadPoolExecutor(_POOL_SIZE, thread_name_prefix="gradweld")
        return _pool


def _after_fork() -> None:
    # A child inherits the record of its parent's threads but not the threads, and would hang.
    global _pool, _pool_lock
    _pool, _pool_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
