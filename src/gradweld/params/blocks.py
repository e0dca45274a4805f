"""Which block of each parameter the ranks of the group hold, or update."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh

from gradweld.errors import RecipeError
from gradweld.interop.distributed.collectives import Ranks
from gradweld.interop.tensors import dtensor
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement


class Blocks:
    """Asks the ranks once for each way of sharding, and keeps the answers. A rank may rebuild its
    program alone, and cannot start a collective then."""

    def __init__(self, group: Ranks) -> None:
        self.group = group
        self._meshes: dict[str, DeviceMesh] = {}
        self._known: dict[Hashable, Sequence[Placement]] = {}

    def divide(self, param: TrainedParam, splits: bool) -> None:
        """Says whether a replicated weight is split, and gives its state the mesh that it needs."""
        weight, has_mesh = param.tensor, len(self.group.axes) == 1
        is_sharded = dtensor.is_distributed(weight)
        if splits and len(self.group.axes) > 1:
            raise RecipeError("shard_state=True needs the replicas as one process group, in group=")
        has_rows = not torch.nn.parameter.is_lazy(weight) and weight.ndim > 0
        param.is_split = (
            splits and has_mesh and has_rows and not (is_sharded or weight.is_complex())
        )
        param.mesh = None
        if has_mesh and (param.is_split or is_sharded):
            if (kind := self.group.device_for(weight.device).type) not in self._meshes:
                self._meshes[kind] = DeviceMesh.from_group(self.group.axes[0], kind)
            param.mesh = self._meshes[kind]

    def of(self, params: Sequence[TrainedParam]) -> list[Sequence[Placement]]:
        """Each parameter's placement on each rank. All ranks must pass the same parameters."""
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
    mesh, placements = getattr(weight, "device_mesh", None), getattr(weight, "placements", None)
    return weight.shape, mesh, placements, param.is_split
