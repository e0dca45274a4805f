"""Giving each parameter's calls to one rank, so that all ranks have about equal work."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping

from gradweld.compiler import views
from gradweld.compiler.ir.call import View

Shape = tuple[int, ...]


def cost(view: View, shape: Shape) -> int:
    """Products and decompositions of an m x n matrix take about m * n * min(m, n) operations."""
    pieces = views.pieces(view, shape)
    return sum(count * math.prod(each) * min(each, default=1) for count, each in pieces)


def assign(groups: Iterable[Mapping[int, int]], ranks: int) -> dict[int, int]:
    """The owner of each parameter, from the costs of those that run at the same time.

    The most costly goes first, to the rank with the least work in its group, and then overall.
    """
    owners, totals = dict[int, int](), [0] * ranks
    for costs in groups:
        loads = [(0, total, rank) for rank, total in enumerate(totals)]
        heapq.heapify(loads)
        for number in sorted(costs.keys() - owners.keys(), key=lambda n: (-costs[n], n)):
            load, _, rank = loads[0]
            owners[number] = rank
            totals[rank] += costs[number]
            heapq.heapreplace(loads, (load + costs[number], totals[rank], rank))
    return owners
