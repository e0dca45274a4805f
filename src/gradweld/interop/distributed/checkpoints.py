"""Telling when `torch.distributed.checkpoint` is the code that reads or loads an optimizer.

It calls the same methods as a user does, but keeps only what the new optimizer has asked for.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from gradweld.interop import torch_private


class Request(NamedTuple):
    """A running call of `get_state_dict`, `set_state_dict` or their kin."""

    is_loading: bool
    # These are from its `StateDictOptions`.
    strict: bool
    is_whole: bool
    # For each tensor, its names in the model that the call was given.
    names: Mapping[Any, Collection[str]]


def is_caller() -> bool:
    """Whether a function of `torch.distributed.checkpoint` is on this thread's stack."""
    return next(_frames(), None) is not None


def request() -> Request | None:
    calls = [frame for frame in _frames() if frame.f_code.co_name in torch_private.DCP_CALLS]
    if not calls:
        return None
    options = calls[-1].f_locals.get("info")
    return Request(
        "load" in calls[-1].f_code.co_name,
        getattr(options, "strict", True),
        getattr(options, "full_state_dict", False),
        getattr(options, "fqn_param_mapping", {}),
    )


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
            yield frame
        frame = frame.f_back
