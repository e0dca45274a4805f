"""Finding the running statistics, such as batch norm's, that belong with an average's weights."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from gradweld.params.param import TrainedParam
from gradweld.params.table import ParamTable
from gradweld.recipe import parameters
from gradweld.recipe.parameters import Buffer


def exist(model: nn.Module) -> bool:
    return any(name.rpartition(".")[2].startswith("running_") for name, _ in model.named_buffers())


def is_statistic(buffer: Buffer) -> bool:
    return buffer.key.startswith("running_") or buffer.key == "num_batches_tracked"


def without_teachers(table: ParamTable) -> list[Buffer]:
    """The model's buffers, but not those of a teacher that is one of its submodules."""
    assert table.model is not None
    taught = {module for teacher in table.recipe.teachers for module in teacher.modules()}
    return [buffer for buffer in parameters.buffers(table.model) if buffer.owner not in taught]


def following(table: ParamTable, position: int) -> list[Buffer]:
    """The statistics of the average at this place in the recipe.

    They go with the average that selects them, or else with that of the layer before them.
    """
    assert table.model is not None
    averages, sources = table.recipe.averages, {each.tensor: each for each in table.parameters}
    name = averages[position].arguments["name"]
    rivals = {i: t.on for i, t in averages.items() if t.arguments["name"] == name}
    before: dict[nn.Module, list[parameters.Parameter]] = {}
    layer: list[parameters.Parameter] = []
    for module in table.model.modules():
        before[module] = layer
        layer = [sources[p] for p in module.parameters(recurse=False) if p in sources] or layer

    def owner(buffer: Buffer) -> int | None:
        evidence = buffer.parameter(), *before[buffer.owner]
        return next((i for each in evidence for i, on in rivals.items() if on.matches(each)), None)

    return [b for b in without_teachers(table) if is_statistic(b) and owner(b) == position]


def nearest(buffers: Sequence[Buffer], params: Sequence[TrainedParam]) -> list[TrainedParam]:
    """For each buffer, a parameter of its own module, or else of the smallest one around that.

    A distributed checkpoint files state under a parameter's name. This one stays the same when
    a pipeline is cut elsewhere, or other layers are frozen.
    """
    inside: dict[str, TrainedParam] = {}
    for param in sorted(params, key=lambda param: param.name):
        inside |= dict.fromkeys(_modules_around(param.name), param)
    return [next(inside[m] for m in _modules_around(b.name) if m in inside) for b in buffers]


def _modules_around(name: str) -> list[str]:
    """From the innermost to the model itself, whose name is empty."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]
