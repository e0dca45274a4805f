"""The observers that an engine's recipe and settings ask for."""

from __future__ import annotations

from gradweld.engine.averages.followers import Followers
from gradweld.engine.in_backward import InBackward
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.step import Engine


def add_observers(engine: Engine) -> None:
    table = engine.table
    in_backward = InBackward(engine) if table.settings.update_in_backward else None
    found = (
        Followers.of(table, engine.team),
        Monitor.of(engine.store, engine.progress, engine.window),
        in_backward,
    )
    engine.observers += [observer for observer in found if observer is not None]
