"""The other ranks: those that share this model's data or shards, and the pipeline's stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from gradweld.errors import RecipeError
from gradweld.ranks import shards
from gradweld.ranks.wrappers import Wrappers, refuse_unsupported

Vector = npt.NDArray[np.float64]
T = TypeVar("T")


class Team:
    """Ranks that can reduce together: one process group, or the axes of a grid of them."""

    def __init__(self, axes: Sequence[Any], device: torch.device) -> None:
        self.axes = [axis for axis in axes if axis.size() > 1]
        self.size: int = math.prod(axis.size() for axis in self.axes)
        self.rank = 0
        for axis in self.axes:
            self.rank = self.rank * axis.size() + axis.rank()
        self._device = device

    def __deepcopy__(self, memo: Any) -> Team:
        return self

    def reduce(self, message: Vector, op: str = "sum") -> Vector:
        # A maximum over gloo loses NaN.
        tensor = torch.from_numpy(
            message if op == "sum" else np.where(np.isnan(message), np.inf, message)
        )
        for axis in self.axes:
            # The host is nearest, where the group can reach it.
            on_host = any(device.type == "cpu" for device in axis._device_types)
            tensor = tensor.to("cpu" if on_host else self._device)
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, axis)
        return tensor.cpu().numpy()

    def gather(self, thing: T) -> list[T]:
        """Everyone's `thing`, by rank."""
        things = [thing]
        for axis in reversed(self.axes):
            lists: list[Any] = [None] * axis.size()
            dist.all_gather_object(lists, things, axis)
            things = [each for part in lists for each in part]
        return things


class Peers:
    def __init__(
        self,
        model: torch.nn.Module | None,
        tensors: Sequence[torch.Tensor],
        group: Any,
        stages: Any,
    ) -> None:
        refuse_unsupported(tensors)
        self.wrappers = wrappers = Wrappers(model, tensors)
        self.given = group, stages
        world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        device = tensors[0].device if tensors else torch.device("cpu")
        self.pipelined = stages is not None
        self.stages = Team(_axes(stages, "stages") if self.pipelined else [], device)
        meshes = list({t.device_mesh: None for t in tensors if shards.is_distributed(t)})  # type: ignore[attr-defined]
        found = [axis for mesh in meshes for axis in mesh.get_all_groups()]
        found += [module.process_group for module in wrappers.ddp]
        if group is None:
            self.group = _grid(found, device, world)
        else:
            self.group = Team([] if group == "local" else _axes(group, "group"), device)
        # DDP with "local" is torch's behaviour: no message, and so no weights.
        self._apart = group == "local" and any(axis.size() > 1 for axis in found)
        if group is not None and found and (meshes or not self._apart):
            reached = set(self.group.gather(dist.get_rank()))
            if not all(reached.issuperset(dist.get_process_group_ranks(axis)) for axis in found):
                raise RecipeError(
                    "group must span all the ranks that hold shards or replicas. Leave it out"
                )
        if self.group.size * self.stages.size > world:
            raise RecipeError("group and stages must cross: the ranks of a group hold one stage")

        # Whether we know every rank that averages gradients with this one.
        self.known = group is not None or bool(found) or self.stages.size == world
        # How many ranks of the group see different data, if that can be told.
        self.replicas: int | None = wrappers.replicas if group != "local" else 1
        if self.replicas is None and self.known and (model is not None or not meshes):
            self.replicas = self.group.size // max((mesh.size() for mesh in meshes), default=1)

    @property
    def alone(self) -> bool:
        return self.group.size == 1 and self.stages.size == 1

    def check_known(self, what: str) -> None:
        if self._apart:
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


def _grid(found: list[Any], device: torch.device, world: int) -> Team:
    """The fewest of these groups whose reductions, one after another, reach all of their ranks."""
    members = {frozenset(dist.get_process_group_ranks(axis)): axis for axis in found}
    widest = [ranks for ranks in members if not any(ranks < other for other in members)]
    team = Team([members[ranks] for ranks in widest], device)
    if len(team.axes) < 2:
        return team
    reached = team.gather(dist.get_rank())
    if len(set(reached)) == world:
        return Team([dist.group.WORLD], device)
    if len(set(reached)) < len(reached):
        raise RecipeError("the parameters' meshes form no grid. Pass group=, with all their ranks")
    return team
