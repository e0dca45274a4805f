"""Opening the pickles of version 1, which name classes that no longer exist.

`pickle` finds each class by importing its module, so `install` puts stand-ins for those modules in
`sys.modules`. An internal class opens as a bare record of its attributes, from which `describe`
makes the plain data of today's pickles.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from gradweld.checkpoint import pickling
from gradweld.checkpoint.findings import Loaded
from gradweld.observe.explain import Explanation
from gradweld.observe.report import Report
from gradweld.observe.stats import ParameterStats, Stats
from gradweld.settings import DynamicScale
from gradweld.transforms.matrix.muon import muon

# For each module that is gone, what it held: a name for a record, or the thing that took its place.
_MODULES: dict[str, list[Any]] = {
    "ranks": [],
    "ranks.peers": ["Peers", "Team"],
    "ranks.wrappers": ["Wrappers"],
    "step": [],
    "step.agreement": ["Pipeline"],
    "step.checkpoint": [Loaded],
    "step.engine": ["Engine"],
    "step.explain": [Explanation],
    "step.groups": ["GroupValues", "Values"],
    "step.ledger": ["Ledger"],
    "step.progress": ["Progress", Report],
    "step.recorder": ["Recorder"],
    "step.roster": ["Roster"],
    "step.settings": ["Settings", DynamicScale],
    "step.state": ["Slot"],
    "step.stats": [ParameterStats, Stats],
    "step.window": ["Claim", "Window"],
    "transforms.muon": [muon],
}


class Record:
    """Takes whatever attributes a pickle gives it, and ignores the constructor's arguments."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


def install() -> None:
    for path, classes in _MODULES.items():
        module = ModuleType(
            f"gradweld.{path}", "A stand-in for unpickling. See gradweld.checkpoint."
        )
        for entry in classes:
            name, kind = (entry, Record) if isinstance(entry, str) else (entry.__name__, entry)
            setattr(module, name, kind)
        sys.modules[module.__name__] = module


def describe(engine: Any) -> dict[str, Any]:
    """The data of `pickling.describe`, from the record of a version 1 engine."""
    table, outcomes, monitor = engine.roster, engine.ledger, engine.ledger.recorder
    ranks, numbers = table.peers, {id(source): i for i, source in enumerate(table.parameters)}
    return {
        "version": 1,
        "model": table.model,
        "recipe": table.recipe.entries,
        "settings": pickling.plain_settings(table.settings),
        **pickling.plain_parameters(table.parameters, table.frozen, table.idle),
        "groups": [
            pickling.plain_group(
                group, [(s.member.parameter, s.member.chain, s.partner) for s in slots], numbers
            )
            for group, slots in table.groups
        ],
        "param_groups": table.param_groups,
        "state": table.state,
        "progress": vars(table.progress),
        "report": vars(outcomes.report),
        "warned": outcomes._warned,
        "expects_weight": engine.window.expects_weight,
        "monitor": monitor
        and pickling.plain_monitor(
            monitor.last, monitor.history, monitor.skips, monitor._calls, monitor._spacing
        ),
        "ranks": {
            "given": ranks.given,
            # Version 1 could not pickle a process group, so there is none.
            "axes": (),
            "device": ranks.group._device,
            "ddp": ranks.wrappers.ddp,
            "fsdp": ranks.wrappers._units,
            "facts": (ranks.known, ranks.replicas, ranks._apart),
        },
    }
