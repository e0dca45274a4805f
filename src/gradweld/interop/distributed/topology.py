"""The other ranks: those that share this model's data or shards, and the pipeline's stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradweld.errors import RecipeError
from gradweld.interop.distributed import joins
from gradweld.interop.distributed.collectives import Ranks, Stages, members
from gradweld.interop.distributed.wrappers import Wrappers, ddp_around, refuse_unsupported
from gradweld.interop.tensors import dtensor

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
        self.axes = self.group.axes + self.stages.axes
        # The user has named no ranks, so DDP may bring others later.
        self._is_open = self.given[0] is None and not self.pipelined and dist.is_available()
        self._world = dist.group.WORLD if self._is_open else None
        # The other ranks have heard of the error that is on its way.
        self._told = False
        # Also if it is alone so far: DDP may be found only in a step that is inside a `Join`.
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            joins.watch()

    @classmethod
    def find(
        cls, model: torch.nn.Module | None, tensors: Sequence[torch.Tensor], group: Any, stages: Any
    ) -> Topology:
        """From the model's wrappers, its DTensors and the user's keywords."""
        refuse_unsupported(tensors)
        wrappers = Wrappers.find(model, tensors)
        world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        near = tensors[0] if tensors else torch.device("cpu")
        pipeline = Stages([] if stages is None else _axes(stages, "stages"), near)
        meshes = _meshes(tensors)
        found = _groups(meshes, wrappers)
        if group is None:
            ranks = _grid(found, near, world)
        else:
            ranks = Ranks([] if group == "local" else _axes(group, "group"), near)
        local_under_ddp = group == "local" and any(axis.size() > 1 for axis in found)
        if group is not None and found and (meshes or not local_under_ddp):
            if not all(members(axis) <= _reach(group) for axis in found):
                raise RecipeError(
                    "group must span all the ranks that hold shards or replicas. Leave it out"
                )
        if ranks.size * pipeline.size > world:
            raise RecipeError("group and stages must cross: the ranks of a group hold one stage")

        known = group is not None or bool(found) or pipeline.size == world
        replicas = wrappers.replicas_beside(meshes) if group != "local" else 1
        if replicas is None and known and (model is not None or not meshes):
            replicas = ranks.size // max((mesh.size() for mesh in meshes), default=1)
        return cls((group, stages), wrappers, ranks, pipeline, known, replicas, local_under_ddp)

    @property
    def averaged_over(self) -> int:
        """The number of ranks of whose gradients `.grad` is the mean."""
        return self.replicas or self.group.size

    def may_lack_ddp(self) -> bool:
        """Whether the present world may hold a DDP that was not seen. It is cheap."""
        if not self._is_open or (world := dist.group.WORLD) is None:
            return False
        return world is not self._world if self.wrappers.ddp else world.size() > 1

    def with_ddp_around(self, tensors: Sequence[torch.Tensor]) -> Topology | None:
        """The topology of the DDP modules that hold these tensors, if they agree on one."""
        around = ddp_around(tensors)
        if len({members(module.process_group) for module in around}) != 1:
            return None
        return Topology.find(torch.nn.ModuleList(around), tensors, None, None)

    def all_groups(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The process groups that the optimizer or the model's wrappers send on."""
        groups = self.axes + _groups(_meshes(tensors), self.wrappers)
        return [group for group in dict.fromkeys(groups) if group.size() > 1]

    def check_known(self, what: str) -> None:
        if self.local_under_ddp:
            raise RecipeError(f'{what} needs the ranks that DDP averages over. Drop group="local"')
        # An optimizer that is older than the process group has taken itself to be alone.
        if not self.known or (self.alone and self.may_lack_ddp()):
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
        with self.all_or_none():
            return attempt()

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """A block that every rank runs. If it fails on one, all raise, and none is left waiting.

        Blocks may be nested. Any other collective must come straight after the end of one.
        """
        self._told = False
        try:
            yield
        except BaseException as error:
            self.tell(error)
            raise
        for problem in self._gather_problems(None):
            self._told = True
            raise RecipeError(f"the optimizer cannot be built, as {problem}")

    def tell(self, error: BaseException) -> None:
        """Makes the other ranks raise at the end of their present or next `all_or_none`."""
        if not (self.alone or self._told):
            self._told = True
            why = error if isinstance(error, RecipeError) else repr(error)
            self._gather_problems(f"rank {dist.get_rank()} refused it: {why}")

    def _gather_problems(self, own: str | None) -> list[str]:
        return [p for each in self.stages.gather(self.group.gather(own)) for p in each if p]


def _meshes(tensors: Sequence[Any]) -> list[Any]:
    return list({t.device_mesh: None for t in tensors if dtensor.is_distributed(t)})


def _groups(meshes: Sequence[Any], wrappers: Wrappers) -> list[Any]:
    axes = [axis for mesh in meshes for axis in mesh.get_all_groups()]
    return axes + [module.process_group for module in wrappers.ddp]


def _reach(group: Any) -> frozenset[int]:
    """The ranks of what the user gave as `group`."""
    if hasattr(group, "get_all_groups"):
        return frozenset(group.mesh.flatten().tolist())
    return frozenset([dist.get_rank()]) if group == "local" else members(group)


def _axes(given: Any, keyword: str) -> list[Any]:
    if hasattr(given, "get_all_groups"):
        return list(given.get_all_groups())
    if dist.is_available() and isinstance(given, dist.ProcessGroup):
        return [given]
    local = ' or "local"' * (keyword == "group")
    raise RecipeError(
        f"{keyword} must be a process group with this rank, or a device mesh{local}; got {given!r}"
    )


def _grid(found: list[Any], near: torch.Tensor | torch.device, world: int) -> Ranks:
    """The fewest of these groups whose reductions, one after another, reach all of their ranks."""
    axes = {members(axis): axis for axis in found}
    widest = [ranks for ranks in axes if not any(ranks < other for other in axes)]
    grid = Ranks([axes[ranks] for ranks in widest], near)
    if len(grid.axes) < 2:
        return grid
    reached = grid.gather(dist.get_rank())
    if len(set(reached)) == world:
        return Ranks([dist.group.WORLD], near)
    if len(set(reached)) < len(reached):
        raise RecipeError("the parameters' meshes form no grid. Pass group=, with all their ranks")
    return grid
