"""The collectives that follow a step's first message, kept so that no rank has to wait for that.

A rank on a GPU sends them at once, if it has sent the same before and nothing has changed since the
last step. It names that sequence in its first message. A rank that fails, or whose step is another,
does read the message. It then sends the same sequence with zeros, so nobody is left waiting.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradweld.interop.distributed.collectives import Ranks, Sent

# Sequences differ with the set of parameters that have a gradient, so not all are kept.
_KEPT = 256


class Sequences:
    def __init__(self) -> None:
        self._known: dict[int, Sequence[Sent]] = {}
        # Which parameters had a gradient in the last step that the ranks made together.
        self._gradients: bytes | None = None

    def foresee(self, key: int, gradients: bytes) -> bool:
        """Whether all ranks that find the same here are sure to send one sequence. 0 is none."""
        if not self._known:
            return not key
        return gradients == self._gradients and (not key or key in self._known)

    def add(self, key: int, gradients: bytes, sequence: Sequence[Sent]) -> None:
        self._gradients = gradients
        if key:
            self._known[key] = sequence
            if len(self._known) > _KEPT:
                del self._known[next(iter(self._known))]

    def distrust(self) -> None:
        """This rank's counts may no longer be those of the others."""
        self._gradients = None

    def send_zeros(self, key: int, ranks: Ranks) -> None:
        for send, size, dtype, device in self._known[key]:
            send(ranks, torch.zeros(size, dtype=dtype, device=device))()
