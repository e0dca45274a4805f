"""The runs that need a whole model, and are stored in every way. Add runs, but never edit one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import gradweld as gw
from tests.released.runs import Run, _values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)


class Net(nn.Module):
    """It has no forward pass: a run makes up the gradients and the running statistics."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 12, bias=False)


class Parameters(dict):
    """A model's parameters by name, and the modules that a checkpoint must hold as well."""

    def __init__(self, modules):
        super().__init__(modules["model"].named_parameters())
        self.modules = modules


@dataclass
class OnNet(Run):
    """`recipe` is a function of the model and a second one, which may be a teacher."""

    # Called with the optimizer and the step's number, before the step.
    between: Callable | None = None
    # The name of a parameter that never gets a gradient.
    unused: str | None = None

    def first_weights(self):
        named = enumerate(Net().named_parameters())
        return {name: _values(p.shape, i).to(self.dtype) for i, (name, p) in named}

    def build(self, weights, backend="auto"):
        model = Net().to(self.dtype)
        model.load_state_dict(weights, strict=False)
        teacher = copy.deepcopy(model).requires_grad_(False)
        made = self.recipe(model, teacher)
        if not isinstance(made, torch.optim.Optimizer):
            made = gw.Optimizer(model, made, backend=backend, **self.options)
        return Parameters(nn.ModuleDict({"model": model, "teacher": teacher})), made

    def train(self, parameters, opt, steps):
        norm = parameters.modules["model"].norm
        for step in steps:
            if self.between:
                self.between(opt, step)
            norm.running_mean.lerp_(_values((8,), step).to(self.dtype), 0.5)
            norm.num_batches_tracked += 1
            super().train({n: p for n, p in parameters.items() if n != self.unused}, opt, [step])


def _unfreeze(opt, step):
    if step == 2:
        opt.unfreeze("blocks.0.*")
    if step == 3:
        opt.unfreeze("embed.*", lr=0.01)


def _drop_in(name, **values):
    return lambda model, _: getattr(gw.optim, name)(model.parameters(), lr=0.05, **values)


ON_MODELS = {
    # The preset's matrix products are in bf16. From 1,000 steps on it keeps a second momentum.
    "preset": OnNet(lambda model, _: gw.presets.transformer(model, steps=20), tolerance=5e-2),
    "long_preset": OnNet(
        lambda model, _: gw.presets.transformer(model, steps=1000), tolerance=5e-2
    ),
    "buffers": OnNet(
        lambda *_: [
            gw.sgd(lr=0.1),
            gw.ema(0.8, buffers=True),
            gw.power_ema(0.2, name="power", buffers=True),
        ]
    ),
    "live_buffers": OnNet(lambda *_: [gw.sgd(lr=0.1), gw.ema(0.8, on="blocks.*")]),
    "teacher": OnNet(lambda _, teacher: [gw.sgd(lr=0.1), gw.ema(0.8, buffers=True, into=teacher)]),
    "debiased_teacher": OnNet(
        lambda _, teacher: [gw.sgd(lr=0.1), gw.ema(0.8, debias=True, buffers=True, into=teacher)]
    ),
    "cautious_decay": OnNet(lambda *_: [gw.adamw(lr=0.05, weight_decay=0.5, cautious_decay=True)]),
    "views": OnNet(
        lambda *_: [
            gw.view(rows=3, on="*.in_proj_weight"),
            gw.shampoo(lr=0.05, start=3, every=2, on="*.in_proj_weight"),
            gw.adamw(lr=0.05),
        ],
        torch.float64,
    ),
    "unfrozen": OnNet(
        lambda *_: [gw.freeze("embed.*"), gw.freeze("blocks.0.*"), gw.adamw(lr=0.05)],
        between=_unfreeze,
    ),
    "drop_in_adamw": OnNet(_drop_in("AdamW", amsgrad=True)),
    "drop_in_sgd": OnNet(_drop_in("SGD", momentum=0.9, dampening=0.1)),
    "drop_in_adagrad": OnNet(_drop_in("Adagrad", initial_accumulator_value=0.1)),
    "drop_in_with_unused": OnNet(_drop_in("AdamW"), unused="head.weight"),
}
