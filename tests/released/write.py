"""Records what is new for a release: `python -m tests.released.write`.

It only adds. A file that is there is a promise, and is never written again.
"""

import copy
import tempfile

import torch
import torch.distributed as dist

from tests.distributed.worlds import World
from tests.released import on_ranks, stored
from tests.released.runs import AFTER, BEFORE, FOLDER, FOLDER_2, RUNS, RUNS_2, outcome


def write_checkpoints(folder=FOLDER, runs=RUNS):
    for name, run in runs.items():
        path = folder / f"{name}.pt"
        if path.exists():
            continue
        parameters, opt = run.build(run.first_weights())
        run.train(parameters, opt, range(BEFORE))
        weights = {name: p.detach().clone() for name, p in parameters.items()}
        saved = {"weights": weights, "optimizer": copy.deepcopy(opt.state_dict())}
        run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))
        with path.open("xb") as file:
            torch.save(saved | {"later": outcome(parameters, opt)}, file)
        print("wrote", path)


def write_every_way():
    for name, run in stored.STORED.items():
        if stored.path_of(name).exists():
            continue
        parameters, opt = run.build(run.first_weights())
        run.train(parameters, opt, range(BEFORE))
        saved = {"pickle": stored.as_pickle(parameters, opt), "report": vars(opt.report)}
        saved["state_dict"] = copy.deepcopy(opt.state_dict())
        if name in stored.WITH_NAMES:
            modules = stored.modules_of(parameters)
            saved["modules"] = copy.deepcopy(modules.state_dict())
            for way in "flat", "nested":
                saved[way] = stored.as_distributed(modules["model"], opt, way == "flat")
        run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))
        stored.write(name, saved | {"later": stored.full_outcome(parameters, opt)})


def save_on_ranks(name, flat, folder):
    model, opt = on_ranks.build(name)
    on_ranks.train(model, opt, range(BEFORE), dist.get_rank(), dist.get_world_size())
    stored.save_distributed(model, opt, flat, folder)


def write_on_ranks():
    # Not this module's own function, which the ranks would look for in `__main__`.
    from tests.released.write import save_on_ranks

    world = World(2)
    for name in on_ranks.ON_RANKS:
        if stored.path_of(f"ranks.{name}").exists():
            continue
        saved = {}
        for way in "flat", "nested":
            with tempfile.TemporaryDirectory() as folder:
                world.run(save_on_ranks, name, way == "flat", folder)
                saved[way] = stored.files_in(folder)
        model, opt = on_ranks.build()
        on_ranks.train(model, opt, range(BEFORE + AFTER))
        saved["later"] = {"weights": model.state_dict(), "averaged": opt.averaged_state_dict()}
        stored.write(f"ranks.{name}", saved)
    world.stop()


if __name__ == "__main__":
    write_checkpoints()
    write_checkpoints(FOLDER_2, RUNS_2)
    write_every_way()
    write_on_ranks()
