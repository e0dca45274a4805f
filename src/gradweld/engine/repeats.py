"""Which parameters get several gradients in one backward pass, and so must not be updated in it.

A reentrant checkpoint runs a pass of its own. A weight that is also used elsewhere then gets its
gradient in parts, and autograd does not say which part is the last.
"""

from __future__ import annotations

import gc
from collections import Counter

import torch

from gradweld.interop import torch_private


class Repeats:
    """If the first pass has such checkpoints, it updates nothing, and only counts the gradients."""

    def __init__(self) -> None:
        self._is_trial: bool | None = None
        self._repeated: set[torch.Tensor] = set()
        # The gradients of this step that were left to `step()`.
        self._left: Counter[torch.Tensor] = Counter()

    def must_wait(self, tensor: torch.Tensor) -> bool:
        if self._is_trial is None:
            # From inside a pass, torch shows no way to its other nodes.
            kind = torch_private.reentrant_checkpoint_node()
            self._is_trial = any(type(found) is kind for found in gc.get_referrers(kind))
        if self._is_trial or tensor in self._repeated:
            self._left[tensor] += 1
            return True
        return False

    def end_step(self) -> list[torch.Tensor]:
        """Gives the parameters whose gradients were left to the step."""
        left, self._left = self._left, Counter()
        self._repeated.update(tensor for tensor, count in left.items() if count > 1)
        if left:
            self._is_trial = False
        return list(left)
