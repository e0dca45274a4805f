"""Telling when `torch.distributed.checkpoint` is the code that reads an optimizer."""

from __future__ import annotations

import inspect


def is_caller() -> bool:
    """Whether a function of `torch.distributed.checkpoint` is on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
            return True
        frame = frame.f_back
    return False
