"""Noticing weights that were loaded or edited after the last update, which no average may hide."""

from __future__ import annotations

import torch
from torch import Tensor

from gradweld.engine.observer import Observer, StepCall
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.params.table import ParamTable

_CHUNK = 2**20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Edits(Observer):
    """Inside a run it goes by torch's version counters, which cost no sweep.

    They miss a write through `.data`, so at the end of the run it takes checksums too.
    """

    def __init__(self, table: ParamTable) -> None:
        self._table = table
        self.clear()

    def clear(self) -> None:
        """From now on a run is under way, and the weights are the optimizer's own."""
        self.in_run: set[Tensor] = set()
        self._after_run = False
        self._checksums: dict[Tensor, tuple[torch.dtype, Tensor]] | None = None
        self.accept()

    def accept(self) -> None:
        """The writes since the last `look()` were no edits."""
        self._tensors = list(self._table.tensors)
        self._versions = _versions(self._tensors)

    def look(self) -> None:
        if (versions := _versions(self._tensors)) == self._versions:
            return
        if self._checksums is None:
            triples = zip(self._tensors, versions, self._versions, strict=True)
            self.in_run.update(tensor for tensor, new, old in triples if new != old)
        else:
            self._after_run = True
        self._versions = versions

    def end_run(self) -> None:
        if self._checksums is None:
            self.look()
            self._checksums = {t: (t.dtype, _checksum(t)) for t in self._table.tensors}

    def is_other_model(self) -> bool:
        """Whether the average no longer stands for this rank's weights.

        It still does after a hook of the run has edited some of them, such as a clamped scale.
        """
        self.look()
        trained = [tensor for tensor in self._tensors if tensor.requires_grad]
        if self._after_run or (self.in_run and self.in_run.issuperset(trained)):
            return True
        # A cast changes every bit, and leaves the model what it was.
        sums = ((t, old) for t, (dtype, old) in (self._checksums or {}).items() if t.dtype is dtype)
        return any(int(_checksum(tensor)) != int(old) for tensor, old in sums)

    def written(self, call: StepCall, applied: bool | Tensor) -> None:
        self.clear()

    def restarted(self) -> None:
        has_ended = self._checksums is not None
        self.clear()
        if has_ended:
            self.end_run()

    def refreshed(self, advance: bool) -> None:
        # `averaged()` refreshes just before it swaps.
        if not advance:
            self.look()

    def swapped(self) -> None:
        self.accept()


def _versions(tensors: list[Tensor]) -> list[tuple[int | None, int | None]]:
    """A DTensor and its shard each have a counter."""
    parts = torch_private.versions(torch_private.local_tensors(tensors))
    return list(zip(torch_private.versions(tensors), parts, strict=True))


def _checksum(tensor: Tensor) -> Tensor:
    """In integers, so that it is the same on every device. It depends on the elements' order."""
    values = dtensor.local(tensor).detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for chunk in torch.split(values.reshape(-1).view(_INTEGERS[values.itemsize]), _CHUNK):
        odd = torch.arange(1, 2 * len(chunk) + 1, 2, device=values.device)
        # The shift keeps the signs of two 64-bit numbers from cancelling.
        bits = chunk.long()
        total = 3 * total + ((bits + (bits >> 32)) * odd).sum()
    return total
