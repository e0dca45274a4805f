"""The other ranks: those that share this model's data or shards, and the pipeline's stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradweld.distributed.collectives import Ranks
from gradweld.distributed.wrappers import Wrappers, refuse_unsupported
from gradweld.errors import RecipeError
from gradweld.tensors import dtensor

T = TypeVar("T")


@dataclass
class Topology:
    # The `group=` and `stages=` that the user passed.
    given: tuple[Any, Any]
    wrappers: Wrappers
    # The ranks that hold replicas or shards of this rank's parameters.
    group: Ranks
    # One rank of each pipeline stage.
    stages: Ranks
    # Whether we know every rank that averages gradients with this one.
    known: bool
    # How many ranks of the group see different data, if that can be told.
    replicas: int | None
    # DDP averages the gradients, but group="local" forbids the messages that weights need.
    local_under_ddp: bool

    def __post_init__(self) -> None:
        self.alone = self.group.size == 1 and self.stages.size == 1
        self.pipelined = self.given[1] is not None

    @classmethod
    def find(
        cls, model: torch.nn.Module | None, tensors: Sequence[torch.Tensor], group: Any, stages: Any
    ) -> Topology:
        """From the model's wrappers, its DTensors and the user's keywords."""
        refuse_unsupported(tensors)
        wrappers = Wrappers.find(model, tensors)
        world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        device = tensors[0].device if tensors else torch.device("cpu")
        pipeline = Ranks([] if stages is None else _axes(stages, "stages"), device)
        meshes = list({t.device_mesh: None for t in tensors if dtensor.is_distributed(t)})  # type: ignore[attr-defined]
        found = [axis for mesh in meshes for axis in mesh.get_all_groups()]
        found += [module.process_group for module in wrappers.ddp]
        if group is None:
            ranks = _grid(found, device, world)
        else:
            ranks = Ranks([] if group == "local" else _axes(group, "group"), device)
        local_under_ddp = group == "local" and any(axis.size() > 1 for axis in found)
        if group is not None and found and (meshes or not local_under_ddp):
            reached = set(ranks.gather(dist.get_rank()))
            if not all(reached.issuperset(dist.get_process_group_ranks(axis)) for axis in found):
                raise RecipeError(
                    "group must span all the ranks that hold shards or replicas. Leave it out"
                )
        if ranks.size * pipeline.size > world:
            raise RecipeError("group and stages must cross: the ranks of a group hold one stage")

        known = group is not None or bool(found) or pipeline.size == world
        replicas = wrappers.replicas if group != "local" else 1
        if replicas is None and known and (model is not None or not meshes):
            replicas = ranks.size // max((mesh.size() for mesh in meshes), default=1)
        return cls((group, stages), wrappers, ranks, pipeline, known, replicas, local_under_ddp)

    def check_known(self, what: str) -> None:
        if self.local_under_ddp:
            raise RecipeError(f'{what} needs the ranks that DDP averages over. Drop group="local"')
        if not self.known:
            raise RecipeError(
                f"{what} needs the ranks that average gradients with this one, and they are "
                "unknown. Give the optimizer the DDP module itself, or pass group=; "
                'group="local" says that there are none'
            )

    def check_replicas(self) -> None:
        self.check_known("average=False")
        if self.replicas is None:
            raise RecipeError(
                "average=False needs the number of replicas, and DTensors alone do not tell data "
                "parallelism from tensor parallelism. Give the optimizer the model itself"
            )

    def together(self, attempt: Callable[[], T]) -> T:
        """Runs `attempt` on every rank. If it fails on one, all raise, and none is left waiting."""
        if self.alone:
            return attempt()
        try:
            result = attempt()
        except Exception as error:
            self._gather_problems(f"rank {dist.get_rank()} refused it: {error}")
            raise
        for problem in self._gather_problems(None):
            raise RecipeError(f"the optimizer cannot be built, as {problem}")
        return result

    def _gather_problems(self, own: str | None) -> list[str]:
        return [p for each in self.stages.gather(self.group.gather(own)) for p in each if p]


def _axes(given: Any, keyword: str) -> list[Any]:
    if hasattr(given, "get_all_groups"):
        return list(given.get_all_groups())
    if dist.is_available() and isinstance(given, dist.ProcessGroup):
        return [given]
    local = ' or "local"' * (keyword == "group")
    raise RecipeError(
        f"{keyword} must be a process group with this rank, or a device mesh{local}; got {given!r}"
    )


def _grid(found: list[Any], device: torch.device, world: int) -> Ranks:
    """The fewest of these groups whose reductions, one after another, reach all of their ranks."""
    members = {frozenset(dist.get_process_group_ranks(axis)): axis for axis in found}
    widest = [ranks for ranks in members if not any(ranks < other for other in members)]
    grid = Ranks([members[ranks] for ranks in widest], device)
    if len(grid.axes) < 2:
        return grid
    reached = grid.gather(dist.get_rank())
    if len(set(reached)) == world:
        return Ranks([dist.group.WORLD], device)
    if len(set(reached)) < len(reached):
        raise RecipeError("the parameters' meshes form no grid. Pass group=, with all their ranks")
    return grid
