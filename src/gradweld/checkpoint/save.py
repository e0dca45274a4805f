"""Writing a state dict, in torch's layout."""

from __future__ import annotations

import copy
from typing import Any

from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.plan import codecs


def save(table: ParamTable) -> dict[str, Any]:
    table.state_is_shared = True
    groups = []
    for live, group in zip(table.param_groups, table.groups, strict=True):
        saved = {key: copy.deepcopy(value) for key, value in live.items() if key != "params"}
        saved |= {"params": [p.number for p in group.params], PROGRESS: dict(vars(table.progress))}
        coded = [param.name for param in group.params if any(map(codecs.is_blocked, param.state))]
        groups.append(saved | {RULE: group.record() | {"int8": coded}})
    # Tensors are shared with the optimizer, as in torch. Counters are views, so are copied.
    counters = table.store.rows
    state = {
        param.number: {k: v.clone() if k in counters else v for k, v in param.state.items()}
        for param in table.params
    }
    return {"state": state, "param_groups": groups}
