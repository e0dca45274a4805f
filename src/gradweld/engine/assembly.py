"""An engine with the observers that its recipe and settings ask for."""

from __future__ import annotations

from gradweld.engine.averages.followers import Followers
from gradweld.engine.in_backward import InBackward
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.step import Engine
from gradweld.params.table import ParamTable


def assemble(table: ParamTable) -> Engine:
    engine = Engine(table)
    in_backward = InBackward(engine) if table.settings.update_in_backward else None
    found = Followers.of(table), Monitor.of(table, engine.window), in_backward
    engine.observers += [observer for observer in found if observer is not None]
    return engine
