"""One parameter as the launcher sees it, and the numbers of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gradweld.ir.program import PARTNER, PARTNER_REST, WEIGHT
from gradweld.plan.codecs import RESTS
from gradweld.ranks import shards

Key = tuple[Any, ...]


@dataclass(eq=False)
class Item:
    # Its place in the step's list of gradients and in the tables of counters.
    number: int
    name: str
    tensor: torch.Tensor
    # The dict in `optimizer.state`.
    state: dict[str, Any]
    group: int
    # Seeds its noise.
    identity: int
    partner: Item | None = None
    # False for all but one copy of a weight that is tied across pipeline stages.
    counted: bool = True
    # The part of the whole tensor that this process holds, and how many parts there are.
    region: tuple[slice, ...] = ()
    parts: int = 1

    @property
    def local(self) -> torch.Tensor:
        return shards.local(self.tensor)

    @property
    def rest(self) -> Any:
        """What exact rounding keeps beside the weight, if anything."""
        return self.state.get(RESTS.get(self.tensor.dtype, ("",))[0])

    def locate(self) -> None:
        self.region, self.parts = shards.shard_of(self.tensor, self.name)

    def stream(self, name: str) -> torch.Tensor:
        """The tensor behind any stream but the gradient. It may be a DTensor."""
        if name in (PARTNER, PARTNER_REST):
            assert self.partner is not None
            return self.partner.tensor if name == PARTNER else self.partner.rest
        tensor: torch.Tensor = self.tensor if name == WEIGHT else self.state[name]
        return tensor


@dataclass
class Inputs:
    """The values of a program's `input` nodes."""

    shared: dict[Key, Any]
    by_group: Sequence[Mapping[Key, float]]
    counters: Mapping[str, npt.NDArray[np.float64]]
    update: int
