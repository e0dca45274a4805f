"""The default seed of the noise, which follows from the weights that training starts at.

With a fixed seed, each new optimizer would replay the last one's noise, and a weight's rounding
errors would add up over the stages of a run. Replicas and reruns have the same weights.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from gradweld.interop import torch_private
from gradweld.interop.distributed import wrappers
from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.checks import is_freed
from gradweld.params.param import TrainedParam
from gradweld.params.state import StateStore

# Elements at a time, which bounds the temporaries.
_CHUNK = 2**20


def agree(store: StateStore) -> None:
    """Every rank calls this. Where no rank has all weights, the seed cannot wait for a step."""
    table, topology = store.table, store.team.topology
    is_whole = topology.alone or (topology.wrappers.ddp and not topology.pipelined)
    if table.seed is None and (table.sharded or not is_whole):
        is_noisy = any(map(any, topology.stages.gather(topology.group.gather(_is_noisy(store)))))
        counted = [param for param in table.params if param.counted and is_noisy]
        own = sum(_checksum(param) * _parts(param) for param in counted)
        everyone = topology.stages.gather(sum(topology.group.gather(own)) // topology.group.size)
        table.seed = sum(everyone) % 2**63


def choose(store: StateStore) -> None:
    """Call it before the first write. It sends nothing."""
    table, topology = store.table, store.team.topology
    params: Iterable[TrainedParam] = table.params
    if table.sharded or not _is_noisy(store):
        params = ()
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        around = topology.wrappers.ddp or wrappers.ddp_around(table.tensors)
        if around or topology.given[0] != "local":
            # Only DDP's are sure to be equal on all ranks.
            shared = {tensor for ddp in around for tensor in torch_private.ddp_parameters(ddp)}
            params = (param for param in params if param.tensor in shared)
    table.seed = sum(map(_checksum, params)) % 2**63


def renew(store: StateStore) -> None:
    """The count of updates starts over, which would replay the noise. Every rank calls this."""
    store.table.seed = store.table.settings.seed
    agree(store)
    # The programs hold the seed.
    store.rebuild()


def _is_noisy(store: StateStore) -> bool:
    table = store.table
    is_narrow = any(tensor.dtype.itemsize < 4 for tensor in table.tensors)
    return is_narrow or table.settings.state_dtype is not None or store.traces.draws_noise()


def _parts(param: TrainedParam) -> int:
    return param.placement.parts if dtensor.is_distributed(param.tensor) else 1


def _checksum(param: TrainedParam) -> int:
    """The sum of the bits of this rank's elements in fp32, which no order or sharding changes."""
    tensor = param.tensor
    if torch.nn.parameter.is_lazy(tensor) or not tensor.requires_grad:
        return 0
    part = dtensor.local(tensor).detach()
    if part.is_meta or part.layout is not torch.strided or is_freed(part):
        return 0
    chunks = part.real.reshape(-1).split(_CHUNK)  # type: ignore[no-untyped-call]
    return int(sum(chunk.float().contiguous().view(torch.int32).sum() for chunk in chunks))
