"""The race to a held-out loss, as a suite of `make bench`. See docs/figures/race.md."""

from benchmarks.race import records, results, tasks


def run(device: str) -> None:
    results.race([tasks.TASKS[name] for name in tasks.usual(device)], device, records.FOLDER)
