"""Which block of each parameter the other ranks of the group hold."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gradweld.distributed.collectives import Ranks
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement


class Blocks:
    """Asks the ranks once for each way of sharding. It must outlive the programs, which one rank
    may build anew by itself."""

    def __init__(self, group: Ranks) -> None:
        self.group = group
        self._known: dict[Hashable, Sequence[Placement]] = {}

    def of(self, params: Sequence[TrainedParam]) -> list[Sequence[Placement]]:
        """For each parameter, the placement on each rank. All ranks must ask for the same ones."""
        keys = [_sharding(param) for param in params]
        pairs = zip(keys, params, strict=True)
        if new := {key: param.placement for key, param in pairs if key not in self._known}:
            own = list(new.values())
            is_sharded = any(placement.parts > 1 for placement in own)
            by_rank = self.group.gather(own) if is_sharded else [own] * self.group.size
            self._known.update(zip(new, zip(*by_rank, strict=True), strict=True))
        return [self._known[key] for key in keys]


def _sharding(param: TrainedParam) -> Hashable:
    weight = param.tensor
    return weight.shape, getattr(weight, "device_mesh", None), getattr(weight, "placements", None)
