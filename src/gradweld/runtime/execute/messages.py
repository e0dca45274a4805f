"""Moving stacks of tensors between ranks, by a plan that is made once.

A stack is cut into flat pieces with one op, and a message is packed with one more, so a step's cost
follows neither the number of tensors nor that of ranks.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradweld.interop.distributed import exchange
from gradweld.interop.distributed.collectives import Ranks
from gradweld.params.placement import Placement


class Division(NamedTuple):
    """A stack as flat pieces."""

    shape: tuple[int, ...]
    sizes: list[int]
    # For each rank, the numbers of the pieces that go to it or come from it.
    shares: Sequence[Sequence[int]]
    # The block of all entries that each piece is. Without these, the pieces follow one another.
    regions: Sequence[tuple[slice, ...]] = ()

    def cut(self, stack: torch.Tensor) -> Sequence[torch.Tensor]:
        if self.regions:
            return [stack[:, *region].reshape(-1) for region in self.regions]
        return stack.reshape(-1).split_with_sizes(self.sizes)

    def joined(self, pieces: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        if pieces and not self.regions:
            return torch.cat(list(pieces)).view(self.shape)
        stack = like.new_empty(self.shape)
        for piece, region in zip(pieces, self.regions, strict=True):
            stack[:, *region] = piece.view(stack[:, *region].shape)
        return stack

    def only(self, ranks: set[int]) -> Division:
        return self._replace(shares=[s if r in ranks else () for r, s in enumerate(self.shares)])


def by_count(counts: Sequence[int], shape: tuple[int, ...]) -> Division:
    """A stack of which each rank's share is so many entries."""
    sizes = [count * math.prod(shape) for count in counts]
    return Division((sum(counts), *shape), sizes, [[rank] for rank in range(len(counts))])


def by_block(count: int, blocks: Sequence[Placement]) -> Division:
    """A stack of whole tensors, of which each rank's share is its block of every one."""
    shape = blocks[0].shape
    different = sorted({(b.offsets, b.sizes): b for b in blocks if count and all(b.sizes)}.items())
    numbers = {key: number for number, (key, _) in enumerate(different)}
    own = [numbers.get((block.offsets, block.sizes)) for block in blocks]
    sizes = [math.prod(block.sizes) for _, block in different]
    if all(block.sizes[1:] == shape[1:] for _, block in different):
        shares = [() if n is None else range(n, count * len(sizes), len(sizes)) for n in own]
        return Division((count, *shape), sizes * count, shares)
    regions = [block.region for _, block in different]
    each = [() if n is None else (n,) for n in own]
    return Division((count, *shape), [count * size for size in sizes], each, regions)


class Transfer(NamedTuple):
    """One stack, as it leaves this rank and as it arrives here."""

    dtype: torch.dtype
    # With a single share, that goes to all ranks.
    sent: Division
    received: Division


class Messages:
    """As few collectives as these transfers need: one for each type, to all ranks or to each."""

    def __init__(self, ranks: Ranks, transfers: Sequence[Transfer], device: torch.device) -> None:
        alike = defaultdict(list)
        for number, transfer in enumerate(transfers):
            alike[transfer.dtype, len(transfer.sent.shares)].append(number)
        self._messages = [
            (numbers, _Message(ranks, [transfers[n] for n in numbers], device))
            for numbers in alike.values()
        ]

    def start(self, stacks: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """The result waits, and gives a new stack for each transfer."""
        count = len(stacks)
        started = [(own, m, m.start([stacks[n] for n in own])) for own, m in self._messages]

        def receive() -> list[torch.Tensor]:
            found: dict[int, torch.Tensor] = {}
            while started:
                numbers, message, arrival = started.pop(0)
                found.update(zip(numbers, message.unpacked(arrival()), strict=True))
            return [found[number] for number in range(count)]

        return receive


class _Message:
    def __init__(self, ranks: Ranks, transfers: Sequence[Transfer], device: torch.device) -> None:
        self._ranks, self._transfers, self._device = ranks, transfers, device
        sent, received = [t.sent for t in transfers], [t.received for t in transfers]
        self._sent, self._received = _totals(sent), _totals(received)
        self._is_to_all = len(self._sent) == 1
        # An all-gather takes equally much from each rank.
        room = max(self._received)
        padding = [(room - total) * self._is_to_all for total in self._received]
        self._padding = padding[ranks.rank]
        # The first of the pieces is the padding.
        starts = list(itertools.accumulate((len(each.sizes) for each in sent), initial=1))
        self._order = [
            start + piece
            for rank in range(len(self._sent))
            for start, each in zip(starts, sent, strict=False)
            for piece in each.shares[rank]
        ] + [0]
        # The pieces of the answer, and which of them make each stack.
        self._sizes: list[int] = []
        self._pieces = [[0] * len(each.sizes) for each in received]
        for rank in range(ranks.size):
            for each, pieces in zip(received, self._pieces, strict=True):
                for piece in each.shares[rank]:
                    pieces[piece] = len(self._sizes)
                    self._sizes.append(each.sizes[piece])
            self._sizes.append(padding[rank])

    def start(self, stacks: Sequence[torch.Tensor]) -> exchange.Arrival:
        dtype = self._transfers[0].dtype
        pieces = [torch.empty(self._padding, dtype=dtype, device=self._device)]
        for transfer, stack in zip(self._transfers, stacks, strict=True):
            pieces += transfer.sent.cut(stack.to(self._device))
        message = torch.cat([pieces[number] for number in self._order])
        if self._is_to_all:
            return exchange.all_gather(self._ranks, message)
        return exchange.all_to_all(self._ranks, message, self._sent, self._received)

    def unpacked(self, answer: torch.Tensor) -> list[torch.Tensor]:
        pieces = answer.split_with_sizes(self._sizes)
        return [
            transfer.received.joined([pieces[number] for number in own], answer)
            for transfer, own in zip(self._transfers, self._pieces, strict=True)
        ]


def _totals(divisions: Sequence[Division]) -> list[int]:
    """The elements of each rank's shares."""
    each = ([sum(d.sizes[piece] for piece in share) for share in d.shares] for d in divisions)
    return list(map(sum, zip(*each, strict=True)))
