"""Exchanging replicated weights, of which each rank has updated its own rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from gradweld.interop.distributed import exchange
from gradweld.interop.distributed.collectives import Ranks
from gradweld.interop.distributed.exchange import TensorHeader
from gradweld.interop.tensors import dtensor
from gradweld.params.param import TrainedParam
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import ShareWeights

# The most weight in one message, unless a single tensor has more. Two are under way at a time.
_BYTES = 2**26
# From this many bytes for each rank, a message of its own costs a CPU less than packing does.
_IN_PLACE = 2**19


def share(
    command: ShareWeights, buffers: Buffers, params: Sequence[TrainedParam], ranks: Ranks
) -> None:
    pairs = zip(command.numbers, command.gates, strict=True)
    weights = [params[number].tensor.detach() for number, gate in pairs if buffers.read(gate)]
    share_rows(weights, ranks)


def share_rows(weights: Sequence[torch.Tensor], ranks: Ranks) -> None:
    # gloo's all-gather copies through a buffer of its own, and its broadcast does not.
    large = [w for w in weights if _is_sent_in_place(w, ranks)]
    weights = [w for w in weights if not _is_sent_in_place(w, ranks)]
    broadcasts = [
        exchange.broadcast(ranks.axes[0], part, rank)
        for weight in large
        for rank, part in enumerate(dtensor.rows_by_rank(weight, ranks.size))
    ]
    waiting: list[tuple[exchange.Arrival, list[Sequence[torch.Tensor]]]] = []
    for bucket in _buckets(weights):
        by_rank = list(zip(*(dtensor.rows_by_rank(w, ranks.size) for w in bucket), strict=True))
        items = [
            [TensorHeader(tuple(part.shape), part.dtype) for part in parts] for parts in by_rank
        ]
        device = ranks.device_for(bucket[0].device)
        arrival = exchange.all_gather(ranks.axes[0], by_rank[ranks.rank], items, device)
        waiting.append((arrival, [*by_rank]))
        if len(waiting) > 1:
            _take(*waiting.pop(0), ranks.rank)
    for arrival, targets in waiting:
        _take(arrival, targets, ranks.rank)
    for wait in broadcasts:
        wait()


def _is_sent_in_place(weight: torch.Tensor, ranks: Ranks) -> bool:
    is_large = weight.nbytes >= ranks.size * _IN_PLACE
    on_cpu = weight.is_cpu and ranks.device_for(weight.device) == weight.device
    return is_large and on_cpu and weight.is_contiguous()


def _take(arrival: exchange.Arrival, targets: Sequence[Sequence[torch.Tensor]], own: int) -> None:
    for rank, parts in enumerate(arrival()):
        if rank != own:
            eager.copy_all(list(targets[rank]), parts)


def _buckets(weights: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, size = list[torch.Tensor](), 0
    for weight in weights:
        if bucket and size + weight.nbytes > _BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.nbytes
    if bucket:
        yield bucket
