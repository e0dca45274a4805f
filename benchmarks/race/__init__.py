"""The race to a held-out loss, as a suite of `make bench`. docs/race.md gives the method."""

from benchmarks.race import records, tasks, timed


def run(device: str) -> None:
    timed.race([tasks.TASKS[name] for name in tasks.usual(device)], device, records.FOLDER)
