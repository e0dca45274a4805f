"""Which parameters the backward pass updates together on a GPU, where each launch costs time."""

from __future__ import annotations

import itertools

import torch

from gradweld.compiler.lower import backends
from gradweld.params.param import TrainedParam
from gradweld.params.table import ParamTable

# The most gradient that waits for an update, unless a single tensor has more.
BYTES = 32 * 2**20


def buckets(table: ParamTable) -> list[range]:
    """For each parameter, the numbers of those in its bucket."""

    def kind(param: TrainedParam) -> tuple[torch.device, bool]:
        # Only an update that no accumulator holds counts, so an outcome must not mix the two.
        return param.tensor.device, table.recipe.holder in param.chain

    result: list[range] = []
    for (device, _), alike in itertools.groupby(table.params, kind):
        limit = BYTES if backends.wanted_on(table.settings.backend, device) == "triton" else -1
        start, size = len(result), 0
        for param in alike:
            size += param.tensor.nbytes
            if size > limit:
                result += [range(start, param.number)] * (param.number - start)
                start, size = param.number, param.tensor.nbytes
        result += [range(start, param.number + 1)] * (param.number + 1 - start)
    return result
