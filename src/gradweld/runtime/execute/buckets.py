"""Running a `Sweep` on the torch back end, with small tensors joined so that they share each op."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gradweld.compiler.lower import forks, reference
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import OperandPlaces, Sweep

# The most elements in a bucket. On the CPU the temporaries then stay in the cache, and elsewhere
# there are few launches.
_ON_CPU, _ELSEWHERE = 2**16, 2**22
# Joining a tensor copies it twice, which costs more than the launches that it saves a larger one.
_LARGEST_JOINED = 2**17
# torch runs an op on this many elements without its threads, which hang in a forked child.
_AFTER_FORK = 2**15 - 1


class TorchSweep:
    def __init__(self, sweep: Sweep, buffers: Buffers, on_host: bool) -> None:
        """With `on_host`, the host has the values and can tell which scalars tensors share."""
        self._sweep, self._on_host = sweep, on_host
        self._kernel = sweep.kernel
        self._buffers = buffers
        self._loaded = {i.attr for i in sweep.kernel.code if i.op == "load"}
        self._fill_buckets()

    def _fill_buckets(self) -> None:
        sweep, kernel, self._after_fork = self._sweep, self._kernel, forks.is_child
        limit = _AFTER_FORK if forks.is_child else _ON_CPU
        limit = limit if sweep.device.type == "cpu" else _ELSEWHERE
        members = [member for member in sweep.members if member.format.numel]
        buckets = list(_buckets(members, limit if sweep.joins and self._on_host else 0))
        self._alone = [bucket[0] for bucket in buckets if len(bucket) == 1]
        buckets = [bucket for bucket in buckets if len(bucket) > 1]
        # All buckets take turns in one vector for each stream.
        size = max((sum(member.format.numel for member in each) for each in buckets), default=0)
        with torch.inference_mode(False):
            vectors = [torch.zeros(size, dtype=t, device=sweep.device) for t in kernel.streams]
            self._buckets = [_Bucket(bucket, vectors, kernel.scalars) for bucket in buckets]

    def __call__(self) -> None:
        if self._after_fork != forks.is_child:
            self._fill_buckets()
        kernel, buffers = self._kernel, self._buffers
        # By the bytes of the scalars, which most tensors have alike.
        steady: dict[bytes, reference.Steady] = defaultdict(reference.Steady)
        for member in self._alone:
            if buffers.may_hold(member.active) and buffers.may_hold(member.scalars):
                operands = eager.operands(kernel, member, buffers)
                if self._on_host:
                    own = buffers.host[member.scalars : member.scalars + kernel.scalars]
                    operands.steady = steady[own.tobytes()]
                results, _ = reference.run(kernel, operands)
                for start, result in zip(member.results, results, strict=True):
                    buffers.values[start : start + result.numel()] = result.reshape(-1)
        for bucket in self._buckets:
            self._run(bucket, steady)

    def _run(self, bucket: _Bucket, steady: dict[bytes, reference.Steady]) -> None:
        """A tensor whose gate is closed is neither read nor written. Its room holds leftovers."""
        kernel, buffers = self._kernel, self._buffers
        rows = buffers.host[bucket.scalars]
        if not (open := rows[:, 0] != 0).any():
            return
        chosen, first = open.tolist(), int(open.argmax())

        def pairs(stream: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
            places = itertools.compress(bucket.places[stream], chosen)
            views = itertools.compress(bucket.views[stream], chosen)
            return [buffers.tensors[place] for place in places], list(views)

        for tensors, views in map(pairs, self._loaded):
            eager.copy_all(views, tensors)
        shared = (rows[open] == rows[first]).all(0)
        columns = zip(torch.from_numpy(rows).T, shared, strict=True)
        scalars = [column[first] if same else column for column, same in columns]
        size, device = sum(bucket.lengths), bucket.vectors[0].device
        whole = (size,), (slice(0, size),), device, bucket.lengths, bucket.firsts
        operands = reference.Operands(bucket.vectors, scalars, (), *whole)
        if shared.all():
            operands.steady = steady[rows[first].tobytes()]
        results, _ = reference.run(kernel, operands)
        for stream, _ in kernel.stores:
            eager.copy_all(*pairs(stream))
        for positions, result in zip(bucket.results, results, strict=True):
            buffers.host[positions[open]] = result.cpu().numpy()[open]


class _Bucket:
    """Tensors that lie one after another in each stream's vector."""

    def __init__(
        self, members: Sequence[OperandPlaces], vectors: list[torch.Tensor], scalars: int
    ) -> None:
        self.lengths = [member.format.numel for member in members]
        self.firsts = [member.format.placement.first_index for member in members]
        self.vectors = [vector[: sum(self.lengths)] for vector in vectors]
        shapes = [member.format.placement.sizes for member in members]
        # By stream, then by member.
        self.views = [
            list(map(torch.Tensor.view, torch.split(vector, self.lengths), shapes))
            for vector in self.vectors
        ]
        self.places = list(zip(*(member.places for member in members), strict=True))
        # The positions of each member's scalars, and of each reduction's results.
        self.scalars = np.add.outer([member.scalars for member in members], range(scalars))
        self.results = np.array([member.results for member in members], np.int64).T


def _buckets(members: Sequence[OperandPlaces], limit: int) -> Iterator[list[OperandPlaces]]:
    bucket, size = list[OperandPlaces](), 0
    for member in members:
        if member.format.numel > _LARGEST_JOINED:
            yield [member]
            continue
        if bucket and size + member.format.numel > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(member)
        size += member.format.numel
    if bucket:
        yield bucket
