"""Finding the arguments that change between the replays of a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld import schedules
from gradweld.errors import RecipeError
from gradweld.params.groups import SCHEDULER_TRACES, TransformValues
from gradweld.params.table import ParamTable
from gradweld.recipe.transform import show


class Item(NamedTuple):
    """One number among a transform's arguments: a float, a tensor or a schedule."""

    owner: TransformValues
    name: str
    index: int  # type: ignore[assignment]
    value: Any

    def __str__(self) -> str:
        return f"{self.name} of {self.owner.definition.__name__}"

    @property
    def place(self) -> int:
        return self.owner.places[self.name, self.index]

    @property
    def is_scheduled(self) -> bool:
        return self.name in self.owner.scheduled and callable(self.value)


def items(table: ParamTable) -> Iterator[Item]:
    """As `param_groups` has them now. It reads no tensor."""
    sources: list[tuple[TransformValues, Mapping[str, Any]]]
    sources = [*((other, {}) for other in table.others.values())]
    sources += zip(table.groups, table.param_groups, strict=False)
    for owner, group in sources:
        for name, declared in owner.declared.items():
            value = declared if name in owner.scheduled else group.get(name, declared)
            for index, item in enumerate(value if isinstance(value, tuple | list) else [value]):
                if not owner.argument(name).is_object:
                    yield Item(owner, name, index, item)


def tensors(table: ParamTable, device: torch.device) -> dict[int, torch.Tensor]:
    """The arguments that are tensors, which each replay reads anew, by their places."""
    found = {}
    for item in items(table):
        if isinstance(item.value, torch.Tensor):
            if item.value.device != device:
                raise _refusal(item, f"is a tensor on {item.value.device}", f"Put it on {device}")
            if (item.name, item.index) not in item.owner.places:
                raise _refusal(item, "is a tensor of 0, which turns it off", "Give it a number")
            found[item.place] = item.value
    for group in table.param_groups:
        if SCHEDULER_TRACES["lr"] in group and not isinstance(group["lr"], torch.Tensor):
            raise RecipeError(
                "a CUDA graph cannot follow a torch scheduler that sets lr to a Python number. "
                f"Pass lr as a tensor on {device}, or as one of gw.schedules"
            )
    return found


def scheduled(table: ParamTable) -> tuple[list[int], np.ndarray]:
    """The places of the scheduled arguments, and their values up to the last change of any."""
    found = [item for item in items(table) if item.is_scheduled]
    ends = [schedules.last_change(item.value) for item in found]
    for item, end in zip(found, ends, strict=True):
        if end is None:
            problem = f"has a schedule with no known end, {show(item.value)}"
            raise _refusal(item, problem, "Wrap it in gw.schedules.until(schedule, total)")
    rows = max(filter(None, ends), default=0) + 1

    # Groups mostly share their schedules.
    @functools.cache
    def column(schedule: Any) -> np.ndarray:
        return np.fromiter(map(schedule, range(rows)), np.float64, rows)

    values = np.zeros((rows, len(found)))
    for number, item in enumerate(found):
        values[:, number] = each = column(item.value)
        # A range is an interval, so these raise if any value is outside it or is NaN.
        for update in int(each.argmin()), int(each.argmax()):
            item.owner.at(update)
    return [item.place for item in found], values


def _refusal(item: Item, problem: str, advice: str) -> RecipeError:
    return RecipeError(f"a CUDA graph cannot capture this step: {item} {problem}. {advice}")
