"""Exchanging replicated weights, of which each rank has updated its own rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gradweld.interop.distributed import exchange
from gradweld.interop.distributed.collectives import Ranks
from gradweld.interop.tensors import dtensor
from gradweld.params.param import TrainedParam
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import ShareWeights

# The most weight in one message, unless a single tensor has more. Two are under way at a time.
_BYTES = 2**26
# From this many bytes for each rank, a message of its own costs a CPU less than packing does.
_IN_PLACE = 2**19


class SharedWeights:
    """Runs a `ShareWeights`."""

    def __init__(
        self, command: ShareWeights, buffers: Buffers, params: Sequence[TrainedParam], ranks: Ranks
    ) -> None:
        self._numbers = np.array(command.numbers, np.int64)
        self._active, self._agreed = np.array(command.active, np.int64), command.agreed
        self._buffers, self._params, self._ranks = buffers, params, ranks
        self._planned, self._exchange = b"", RowExchange([], ranks)

    def __call__(self) -> None:
        numbers = np.sort(self._numbers[self._buffers.may_all_hold(self._active)])
        if numbers.tobytes() != self._planned:
            with torch.inference_mode(False):
                weights = [self._params[number].tensor.detach() for number in numbers.tolist()]
                self._exchange = RowExchange(weights, self._ranks)
            self._planned = numbers.tobytes()
        self._exchange(None if self._agreed is None else self._buffers.values[self._agreed] != 0)


class RowExchange:
    """Each call gives all ranks the rows of these weights that each rank is in charge of."""

    def __init__(self, weights: Sequence[torch.Tensor], ranks: Ranks) -> None:
        self._ranks = ranks
        self._strided: list[torch.Tensor] = []
        self._in_place: list[tuple[torch.Tensor, int]] = []
        alike = defaultdict(list)
        for weight in (weight for weight in weights if weight.numel()):
            if not weight.is_contiguous() or weight.is_neg():
                self._strided.append(weight)
            elif _is_sent_in_place(weight, ranks):
                rows = dtensor.rows_by_rank(weight, ranks.size)
                self._in_place += [(part.view(-1), rank) for rank, part in enumerate(rows)]
            else:
                alike[weight.dtype, weight.device, len(weight) % ranks.size == 0].append(weight)
        self._buckets = [_Bucket(b, ranks) for each in alike.values() for b in _buckets(each)]

    def __call__(self, agreed: torch.Tensor | None = None) -> None:
        """Unless `agreed`, the weights stay as they are: a rank that dropped out has sent zeros.

        Only a step on a GPU needs that, and there no weight is sent in place.
        """
        ranks, waiting = self._ranks, list[tuple[_Bucket, exchange.Arrival]]()
        broadcasts = [exchange.broadcast(ranks, part, rank) for part, rank in self._in_place]
        for bucket in self._buckets:
            waiting.append((bucket, exchange.all_gather(ranks, torch.cat(bucket.own))))
            if len(waiting) > 1:
                _Bucket.take(*waiting.pop(0), agreed)
        for bucket, arrival in waiting:
            bucket.take(arrival, agreed)
        for arrival in broadcasts:
            arrival()
        for weights in _buckets(self._strided):
            copies = [weight.resolve_neg().contiguous() for weight in weights]
            RowExchange(copies, ranks)(agreed)
            eager.copy_all(weights, copies)


class _Bucket:
    """Contiguous weights in one message. Either the ranks divide the rows of all, or of none."""

    def __init__(self, weights: Sequence[torch.Tensor], ranks: Ranks) -> None:
        self._targets: list[torch.Tensor]
        if len(weights[0]) % ranks.size == 0:
            self._shape: tuple[int, ...] = ranks.size, -1
            self._targets = [weight.view(self._shape) for weight in weights]
            self.own = [target[ranks.rank] for target in self._targets]
        else:
            rows = (dtensor.rows_by_rank(weight, ranks.size) for weight in weights)
            by_rank = [[part.view(-1) for part in each] for each in zip(*rows, strict=True)]
            # The first rank has the most rows, and the others' messages are padded to its length.
            lengths = [sum(map(len, parts)) for parts in by_rank]
            padding = weights[0].new_zeros(lengths[0] - lengths[-1])
            for parts, length in zip(by_rank, lengths, strict=True):
                parts.append(padding[: lengths[0] - length])
            self._shape, self.own = (-1,), by_rank[ranks.rank]
            self._targets = [part for parts in by_rank for part in parts]
        self._sizes = [target.shape[-1] for target in self._targets]

    def take(self, arrival: exchange.Arrival, agreed: torch.Tensor | None) -> None:
        message = arrival().view(self._shape)
        if agreed is not None:
            torch.where(agreed, message, torch.cat(self._targets, -1), out=message)
        torch.split_with_sizes_copy(message, self._sizes, message.ndim - 1, out=self._targets)


def _is_sent_in_place(weight: torch.Tensor, ranks: Ranks) -> bool:
    """gloo's all-gather copies through a buffer of its own, and its broadcast does not."""
    on_cpu = weight.is_cpu and ranks.device_for(weight.device) == weight.device
    return on_cpu and weight.nbytes >= ranks.size * _IN_PLACE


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
