"""The ranks that an optimizer trains with. They may be found only after it is built."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradweld.interop.distributed.topology import Topology
from gradweld.params.agreement import Pipeline
from gradweld.params.blocks import Blocks


class Team:
    """Keep this object and not its attributes, which are replaced when the ranks change."""

    def __init__(self, topology: Topology) -> None:
        self.pipeline = Pipeline()
        self.adopt(topology)

    def adopt(self, topology: Topology) -> None:
        self.topology = topology
        self.blocks = Blocks(topology.group)

    def find_anew(self, model: torch.nn.Module | None, tensors: Sequence[torch.Tensor]) -> None:
        self.adopt(Topology.find(model, tensors, *self.topology.given))

    def adopt_pipeline(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
