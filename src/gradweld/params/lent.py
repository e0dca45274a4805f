"""State that a state dict took before the first update.

torch has no state until then, so such a dict stays as it is while training goes on, and loading it
starts the optimizer over. Copying the state for the dict would double the memory of every resume
that uses the dict as a template. It is shared instead, and copied only if the dict outlives a step.
"""

from __future__ import annotations

import weakref

import torch

from gradweld.interop.tensors import dtensor
from gradweld.params.like_torch import is_unused
from gradweld.params.param import TrainedParam


class Lent(list[tuple[TrainedParam, str, "weakref.ref[torch.Tensor]"]]):
    def lend(self, param: TrainedParam, key: str) -> torch.Tensor:
        """Another tensor on the memory of `param.state[key]`."""
        alias: torch.Tensor = param.state[key].detach()
        self.append((param, key, weakref.ref(alias)))
        return alias

    def leave(self) -> None:
        """Moves the optimizer off the memory that a state dict still holds."""
        for param, key, reference in self:
            own = param.state.get(key)
            if type(own) is torch.Tensor and own.is_cpu and own.untyped_storage().is_shared():
                # Other processes train on this very memory.
                continue
            if own is not None and is_alias(reference(), own) and is_unused(param.state):
                with torch.inference_mode(False):
                    param.state[key] = own.clone()
        self.clear()


def is_alias(a: object, b: object) -> bool:
    """Whether both are tensors with the very same elements in memory."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    if a is b or type(a) is not type(b):
        return a is b
    a, b = dtensor.local(a), dtensor.local(b)
    alike = (a.dtype, a.device, a.layout) == (b.dtype, b.device, torch.strided)
    return alike and type(a) is torch.Tensor and not a.is_meta and a.is_set_to(b)
