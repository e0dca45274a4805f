"""Opening the pickles of earlier releases, which name modules that no longer exist.

`pickle` finds each class by importing its module, so `install` puts stand-ins for those modules in
`sys.modules`. A public class opens as itself. An internal class of version 1 opens as a bare record
of its attributes, from which `describe` makes the plain data of today's pickles.
"""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType
from typing import Any

from gradweld.engine.pickles import pickling

_REPORT, _SCALE, _STATS = "gradweld:Report", "gradweld:DynamicScale", "gradweld:Stats"
_LOADED = "gradweld.params.checkpoint.findings:Loaded"
_EXPLANATION = "gradweld.engine.text.explain:Explanation"
_PARAMETER_STATS = "gradweld.engine.monitor.stats:ParameterStats"

# What each module that is gone held: where a class is today, or only its name if it is gone too.
_MODULES = {
    "checkpoint": [],
    "checkpoint.findings": [_LOADED],
    "observe": [],
    "observe.explain": [_EXPLANATION],
    "observe.report": [_REPORT],
    "observe.stats": [_PARAMETER_STATS, _STATS],
    "ranks": [],
    "ranks.peers": ["Peers", "Team"],
    "ranks.wrappers": ["Wrappers"],
    "settings": [_SCALE],
    "step": [],
    "step.agreement": ["Pipeline"],
    "step.checkpoint": [_LOADED],
    "step.engine": ["Engine"],
    "step.explain": [_EXPLANATION],
    "step.groups": ["GroupValues", "Values"],
    "step.ledger": ["Ledger"],
    "step.progress": ["Progress", _REPORT],
    "step.recorder": ["Recorder"],
    "step.roster": ["Roster"],
    "step.settings": ["Settings", _SCALE],
    "step.state": ["Slot"],
    "step.stats": [_PARAMETER_STATS, _STATS],
    "step.window": ["Claim", "Window"],
    "trace": [],
    "trace.frame": ["gradweld.compiler.trace.frame:Trait"],
    "transforms.muon": ["gradweld:muon"],
    "verification": [],
    "verification.verdict": ["gradweld:Verification"],
}


class Record:
    """Takes whatever attributes a pickle gives it, and ignores the constructor's arguments."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


def install() -> None:
    for path, classes in _MODULES.items():
        module = ModuleType(
            f"gradweld.{path}", "A stand-in for unpickling. See gradweld.engine.pickles.legacy."
        )
        for entry in classes:
            home, _, name = entry.rpartition(":")
            setattr(module, name, pkgutil.resolve_name(entry) if home else Record)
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
                group, [(s.member.parameter, s.member.chain) for s in slots], numbers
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
