"""What `print(opt)` shows: the progress, the recipe, and a row for each group."""

from __future__ import annotations

from typing import Any

import torch

from gradweld.engine import rates
from gradweld.engine.text.names import folded
from gradweld.engine.text.tables import aligned, counted, wrapped
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.recipe.transform import show

_WIDTH = 100
_NAMES_WIDTH = 40
_ALWAYS = "lr", "weight_decay"


def summary(store: StateStore, progress: Progress, title: str) -> str:
    table, frozen = store.table, store.table.frozen
    facts = [counted(progress.updates, "update"), counted(progress.skips, "skip")]
    if table.settings.loss_scale is not None:
        facts.append(f"loss scale {progress.loss_scale:g}")
    lines = [f"{title}: {', '.join(facts)}"]
    for i, entry in enumerate(table.recipe.entries):
        label = "" if i else "recipe"
        lines += wrapped(repr(entry), _WIDTH, f"  {label:<8}", 14)

    # A group may have been added to `param_groups` since the last step.
    groups = list(zip(table.groups, table.param_groups, strict=False))
    values = [{**g.declared, **g.written, **live} for g, live in groups]
    keys = dict.fromkeys(_ALWAYS)
    # Any other value has a column if a group has changed it from the recipe's.
    for (group, _), own in zip(groups, values, strict=True):
        given = table.recipe.rules[group.position].arguments
        keys |= {key: None for key in given if show(own[key]) != show(given[key])}
    for number, estimate in rates.estimates(store).items():
        if number < len(values):
            keys["estimated_lr"], values[number]["estimated_lr"] = None, estimate
    rows = [["group", "rule", *keys, "tensors", "parameters", "names"]]
    for number, ((group, live), own) in enumerate(zip(groups, values, strict=True)):
        known = own.keys() & {*group.declared, "estimated_lr"}
        cells = [_value(own[key]) if key in known else "-" for key in keys]
        names = _names([param.name for param in group.params])
        rows.append([str(number), group.definition.__name__, *cells, *_size(live["params"]), names])
    if frozen:
        size, names = _size([p.tensor for p in frozen]), _names([p.name for p in frozen])
        rows.append(["frozen", "-", *["-"] * len(keys), *size, names])
    body = aligned(rows, left=(0, 1, len(rows[0]) - 1))
    return "\n".join([*lines, "", *(f"  {line}" for line in body)])


def _value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else show(value)


def _size(tensors: list[torch.Tensor]) -> tuple[str, str]:
    count = sum(tensor.numel() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    return f"{len(tensors):,}", f"{count:,}"


def _names(names: list[str]) -> str:
    patterns = list(folded(names))
    shown = patterns[:1]
    for pattern in patterns[1:]:
        if len(", ".join([*shown, pattern])) > _NAMES_WIDTH:
            return ", ".join([*shown, "..."])
        shown.append(pattern)
    return ", ".join(shown)
