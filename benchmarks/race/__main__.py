"""Tunes the rivals on the race's tasks, or runs the race with the stored settings."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.race import records, results, tuning
from benchmarks.race.contenders import RIVALS
from benchmarks.race.tasks import SIZES, TASKS, usual


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("command", choices=["tune", "run"])
    add("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default those for the device")
    add("--device", default="cpu")
    add("--tuned", type=Path, default=records.FOLDER, metavar="FOLDER", help="for tried settings")
    for size in SIZES:
        add(f"--{size}", type=count, help="in place of the task's own")
    add("--rival", choices=list(RIVALS), help="tune: only this one")
    add("--trials", type=count, default=30, help="tune: the most settings for each rival")
    add("--jobs", type=count, default=1, help="tune: processes, each of which takes whole tasks")
    add("--seeds", type=int, nargs="+", default=results.SEEDS, help="run: in place of 1 2 3")
    add("--untimed", action="store_true", help="run: only count steps, which bears other load")
    options = parser.parse_intermixed_args()
    for unknown in set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown!r}")
    sizes = {size: value for size in SIZES if (value := getattr(options, size))}
    if sizes.get("width", 0) % 64 or sizes.get("steps", 4) < 4:
        parser.error("--width must be a multiple of 64, and --steps at least 4")
    tasks = [TASKS[name].resized(**sizes) for name in options.tasks or usual(options.device)]

    if options.command == "run":
        results.race(tasks, options.device, options.tuned, options.seeds, not options.untimed)
        return
    tune = partial(
        tuning.tune,
        device=options.device,
        folder=options.tuned,
        rivals=[options.rival] if options.rival else list(RIVALS),
        trials=options.trials,
    )
    if options.jobs == 1:
        for task in tasks:
            tune(task)
        return
    threads = max(torch.get_num_threads() // options.jobs, 1)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(tune, tasks))


if __name__ == "__main__":
    main()
