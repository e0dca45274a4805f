"""Records what is new for a release: `python -m tests.released.write`.

It only adds. A checkpoint or a line that is there is a promise, and is never written again.
"""

import copy
import pickle

import torch

from tests.released import api, pickled
from tests.released.runs import AFTER, BEFORE, FOLDER, RUNS, outcome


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


def write_pickles():
    for name, run in pickled.PICKLED.items():
        path = pickled.FOLDER / f"{name}.pt"
        if path.exists():
            continue
        parameters, opt = run.build(run.first_weights())
        run.train(parameters, opt, range(BEFORE))
        saved = {"whole": pickle.dumps((parameters, opt)), "report": vars(opt.report)}
        saved |= {"state_dict": copy.deepcopy(opt.state_dict()), "defaults": list(opt.defaults)}
        run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))
        with path.open("xb") as file:
            torch.save(saved | {"later": outcome(parameters, opt)}, file)
        print("wrote", path)


def write_listing():
    for module in api.CORE + api.adapters():
        known = api.listed(module)
        new = {name: text for name, text in api.current(module).items() if name not in known}
        with api.LISTING.open("a") as file:
            file.writelines(f"{module} {name} {text}\n" for name, text in new.items())


if __name__ == "__main__":
    write_checkpoints()
    write_pickles()
    write_listing()
