"""Which optimizer updates each parameter in the backward pass. Only the newest may."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

# By parameter, a weak reference to the `InBackward` that has hooked it.
updating: Any = WeakIdKeyDictionary()


def take_over(tensors: Iterable[torch.Tensor]) -> None:
    """Stops any earlier optimizer of these parameters from updating in the backward pass.

    It may live on in a scheduler. If it is still in use, its next `step()` resumes the updates.
    """
    if updating:
        for tensor in tensors:
            if (reference := updating.get(tensor)) and (earlier := reference()):
                earlier.pause()
