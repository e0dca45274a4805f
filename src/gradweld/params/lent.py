"""State tensors that a state dict took before their parameter's first update.

torch has no state until then, so such a dict stays as it is, and loading it starts the optimizer
over. A copy for the dict would double the memory of every resume that uses it as a template. The
dict therefore shares the memory, and gets a copy only if it is still alive at the next step.
"""

from __future__ import annotations

import weakref

import torch

from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.overlap import is_alias
from gradweld.params.param import TrainedParam


class Lent(list[tuple[TrainedParam, str, "weakref.ref[torch.Tensor]"]]):
    def lend(self, param: TrainedParam, key: str) -> torch.Tensor:
        """Another tensor on the memory of `param.state[key]`."""
        alias: torch.Tensor = param.state[key].detach()
        # Other processes may write to shared memory at any time, so no copy could be in time.
        if not (alias.is_cpu and dtensor.local(alias).is_shared()):  # type: ignore[no-untyped-call]
            self.append((param, key, weakref.ref(alias)))
        return alias

    def recall(self) -> None:
        """Moves the living dicts off the optimizer's memory. Call it before a write."""
        for param, key, reference in self:
            # A template that was filled and loaded is a later dict, which follows the run.
            if is_alias(alias := reference(), param.state.get(key)) and is_unused(param):
                with torch.inference_mode(False):
                    dtensor.local(alias).data = dtensor.local(alias).clone()
        self.clear()


def is_unused(param: TrainedParam) -> bool:
    """Whether the parameter has state, but has had no update."""
    return bool(param.state.get("step") == 0)
