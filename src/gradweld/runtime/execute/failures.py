"""Telling all ranks that a call has failed on its owner, by one number among the step's values.

The ranks take its maximum, which closes all gates. So nobody has to wait to hear of a failure.
"""

from __future__ import annotations

from gradweld.errors import RecipeError
from gradweld.interop.distributed.collectives import Ranks
from gradweld.runtime.execute.buffers import Buffers


def note(error: BaseException, buffers: Buffers, position: int, group: Ranks) -> None:
    buffers.error = error
    is_refusal = isinstance(error, RecipeError)
    buffers.values[position].fill_(group.size * (2 - is_refusal) - group.rank)


def elsewhere(number: float, group: Ranks) -> Exception:
    """The error for the other ranks, which is a refusal if the owner's was."""
    return (RecipeError if number <= group.size else RuntimeError)(message(number, group))


def message(number: float, group: Ranks) -> str:
    return (
        f"a call on matrices failed on rank {-int(number) % group.size} of the group, whose own "
        "error says why. Nothing was written"
    )
