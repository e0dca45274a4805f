"""The runs behind the checkpoints that two ranks wrote. Add runs, but never edit one."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.layouts import mesh
from tests.released.runs import _values

# By name: what wraps the model on several ranks, and the optimizer's keywords there.
ON_RANKS = {
    "shard_state": (DistributedDataParallel, {"shard_state": True}),
    "fsdp": (lambda model: fully_shard(model, mesh=mesh()), {}),
}


def first_model():
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    for i, p in enumerate(model.double().parameters()):
        p.data.copy_(_values(p.shape, i))
    return model


def build(name=None):
    """Without a name, for one process."""
    wrap, keywords = ON_RANKS[name] if name else (lambda model: model, {})
    recipe = [
        gw.clip_norm(1.0),
        gw.muon(lr=0.05, normuon=0.9, precision="float64", on="*2.weight"),
        gw.adamw(lr=0.05),
        gw.ema(0.8, debias=True),
    ]
    model = wrap(first_model())
    return model, gw.Optimizer(model, recipe, **keywords)


def train(model, opt, steps, rank=0, ranks=1):
    for step in steps:
        inputs = _values((8, 6), step).double().tensor_split([3][: ranks - 1])[rank]
        opt.backward(torch.mean(model(inputs) ** 2), weight=len(inputs))
        opt.step()
        opt.zero_grad()
