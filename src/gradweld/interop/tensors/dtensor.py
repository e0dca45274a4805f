"""The local part of a DTensor. A plain tensor is its own local part.

torch.distributed.tensor takes long to import, so it is imported only once a DTensor is met.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradweld.errors import RecipeError
from gradweld.interop import torch_private


class Shard(NamedTuple):
    # Where this rank's part lies in the whole tensor.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    # How many different parts the ranks hold.
    parts: int


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    part = torch_private.local_tensor(tensor)
    # The result of a collective that may still be running.
    result: torch.Tensor = part.wait() if hasattr(part, "trigger_wait") else part
    return result


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """`local` of each, without a call for each. None stays None."""
    parts = torch_private.local_tensors(tensors)
    waiting = any(hasattr(kind, "trigger_wait") for kind in set(map(type, parts)))
    return list(map(local, parts)) if waiting else parts


def shard_of(tensor: Any, name: str) -> Shard:
    """Which part of a DTensor this rank holds."""
    torch_private.check_dtensor(tensor)
    shard = _shard(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    if shard is None or shard.sizes != local(tensor).shape:
        raise RecipeError(
            f"{name} has placements {tensor.placements}, under which a rank does not hold one "
            "block of it. Shard and Replicate work, and so does FSDP2 over tensor parallelism"
        )
    return shard


@functools.lru_cache(maxsize=1024)
def _shard(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Shard | None:
    if mesh.get_coordinate() is None or any(placement.is_partial() for placement in placements):
        return None
    # A strided shard is not `is_shard()`.
    dims = [None if placement.is_replicate() else placement.dim for placement in placements]
    for i, placement in enumerate(placements):
        later = math.prod(mesh.size(j) for j in range(i + 1, mesh.ndim) if dims[j] == dims[i])
        if getattr(placement, "split_factor", later) != later:
            return None
    sizes, offsets = torch_private.local_sizes_and_offsets(shape, mesh, placements)
    parts = math.prod(mesh.size(i) for i, dim in enumerate(dims) if dim is not None)
    return Shard(tuple(offsets), tuple(sizes), parts)


def like(weight: Any, part: torch.Tensor, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    """`part` as this rank's share of a tensor that is distributed as `weight` is."""
    if not is_distributed(weight):
        return part
    size = weight.shape if shape is None else torch.Size(shape)
    stride = weight.stride() if shape is None else torch.empty(size, device="meta").stride()
    return _from_local(part, weight.device_mesh, weight.placements, size, stride)


def _from_local(
    part: torch.Tensor, mesh: Any, placements: Any, size: Any, stride: Any
) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    # Under FSDP2's CPU offload, shards are on the CPU and their mesh is of GPUs.
    if part.device.type != mesh.device_type:
        return torch_private.dtensor_in_place(part, mesh, placements, size, stride)
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=size, stride=stride)


def row_bounds(rows: int, ranks: int) -> list[int]:
    """Where each rank's rows start under `Shard(0)`, and where the last end."""
    return [min(rank * -(-rows // ranks), rows) for rank in range(ranks + 1)]


def rows_by_rank(tensor: torch.Tensor, ranks: int) -> Sequence[torch.Tensor]:
    return tensor.tensor_split(row_bounds(len(tensor), ranks)[1:-1])


def by_rows(mesh: Any, part: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`part` as this rank's rows of a tensor that is sharded over a mesh of one axis."""
    from torch.distributed.tensor import Shard

    size, stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
    return _from_local(part, mesh, [Shard(0)], size, stride)


def foreign_share(tensor: Any) -> str | None:
    """Why a DTensor that was read from a file cannot be this rank's, if it cannot."""
    mesh, ranks = tensor.device_mesh, tensor.device_mesh.mesh
    if all(placement.is_replicate() for placement in tensor.placements):
        return None
    saver = int(ranks[tuple(mesh.get_coordinate() or ())])
    live = torch.distributed.is_initialized()
    if live and saver == torch.distributed.get_rank():
        if int(ranks.max()) < torch.distributed.get_world_size():
            return None
    return f"only the share of rank {saver} of {ranks.numel()}"


def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor. For a DTensor, every rank of its mesh must ask."""
    if not is_distributed(tensor):
        return tensor.detach()  # type: ignore[no-any-return]
    return local(_sendable(tensor).full_tensor()).to(tensor.device)


def _sendable(tensor: Any) -> Any:
    """The DTensor, on its mesh's device, since its groups may have no back end for another."""
    kind = tensor.device_mesh.device_type
    return tensor.detach() if tensor.device.type == kind else like(tensor, local(tensor).to(kind))


def are_alike(first: Any, second: Any) -> bool:
    """Whether both are DTensors with one mesh and one set of placements."""
    both = is_distributed(first) and is_distributed(second)
    return both and (first.device_mesh, first.placements) == (second.device_mesh, second.placements)


def part_for(weight: Any, tensor: Any, region: tuple[slice, ...]) -> torch.Tensor:
    """This rank's share of `tensor`, however that is distributed, to go with that of `weight`."""
    if not is_distributed(tensor):
        return tensor[region] if is_distributed(weight) else tensor  # type: ignore[no-any-return]
    if is_distributed(weight) and tensor.device_mesh == weight.device_mesh:
        if tensor.placements != weight.placements:
            # Under sequence parallelism, a replicated weight's gradient is a partial sum.
            summed = _sendable(tensor).redistribute(placements=weight.placements)
            return local(summed).to(tensor.device)
        return local(tensor)
    return whole(tensor)[region]


def anywhere(flag: bool, tensors: Sequence[Any]) -> bool:
    """Whether the flag is set on any rank that holds a part of these tensors."""
    for mesh in dict.fromkeys(t.device_mesh for t in tensors if is_distributed(t)):
        message = torch.tensor(float(flag), device=mesh.device_type)
        for axis in mesh.get_all_groups():
            torch.distributed.all_reduce(message, group=axis)
        flag = bool(message)
    return flag
