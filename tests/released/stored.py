"""Every way to store a run, with the lines that the docs give for each."""

import copy
import io
import lzma
import pickle
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.released.on_models import ON_MODELS, Parameters
from tests.released.pickled import PICKLED
from tests.released.runs import RUNS, outcome

# One file for each run, with each way in which the release 9957231 could store it.
FOLDER = Path(__file__).parent / "9957231"
STORED = {**PICKLED, **{f"net.{name}": run for name, run in ON_MODELS.items()}}
# Their optimizers were built on a mapping, so a distributed checkpoint can find their names.
WITH_NAMES = {*RUNS.keys() - {"unnamed"}, *(f"net.{name}" for name in ON_MODELS)}
# A new optimizer of these has other numbers than the saved one had. See test_preset.py.
RETUNED = "net.preset", "net.long_preset"


def path_of(name):
    return FOLDER / f"{name}.pt.xz"


def write(name, saved):
    """Compressed, since a distributed checkpoint spends a kilobyte on each number."""
    torch.save(saved, data := io.BytesIO())
    with lzma.open(path_of(name), "xb") as file:
        file.write(data.getvalue())
    print("wrote", path_of(name))


def read(name):
    return torch.load(io.BytesIO(lzma.decompress(path_of(name).read_bytes())), weights_only=False)


def modules_of(parameters):
    if isinstance(parameters, Parameters):
        return parameters.modules
    return nn.ModuleDict({"model": nn.ParameterDict(parameters)})


def full_outcome(parameters, opt):
    """With the buffers and the teacher."""
    found = outcome(parameters, opt)
    if isinstance(parameters, Parameters):
        for key, module in parameters.modules.items():
            found[key] = copy.deepcopy(module.state_dict())
        if "averaged" in found:
            found["averaged"] = dict(opt.averaged_state_dict())
    return found


def as_pickle(parameters, opt):
    modules = parameters.modules if isinstance(parameters, Parameters) else None
    return pickle.dumps((dict(parameters), modules, opt))


def from_pickle(data):
    parameters, modules, opt = pickle.loads(data)
    return parameters if modules is None else Parameters(modules), opt


def _distributed_state(model, opt, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, state = get_state_dict(model, opt, options=options)
    return {"model": weights, "optimizer": state}, options


def save_distributed(model, opt, flat, folder):
    # A checkpoint holds the path that it was given.
    with chdir(folder):
        dcp.save(_distributed_state(model, opt, flat)[0], checkpoint_id="run")


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "run").iterdir()}


def as_distributed(model, opt, flat):
    """The checkpoint's files, by name."""
    with tempfile.TemporaryDirectory() as folder:
        save_distributed(model, opt, flat, folder)
        return files_in(folder)


def load_distributed(model, opt, flat, files, planner=None):
    state, options = _distributed_state(model, opt, flat)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        dcp.load(state, checkpoint_id=folder, planner=planner)
    set_state_dict(
        model,
        opt,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
