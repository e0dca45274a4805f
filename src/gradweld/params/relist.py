"""Following other code that has changed which tensors are in `param_groups`."""

from __future__ import annotations

from gradweld.distributed.topology import Topology
from gradweld.params import edits
from gradweld.params.table import ParamTable


def follow(table: ParamTable) -> None:
    edits.follow_swaps(table.groups, table.param_groups, table.state)
    table.tensors[:] = [param.tensor for param in table.params]
    table.topology = Topology.find(table.model, table.tensors, *table.topology.given)
