"""The runs behind the committed pickles of whole optimizers. Add runs, but never edit one."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import gradweld as gw
from tests.released.runs import RUNS, OnSparse, Run, _values

FOLDER = Path(__file__).parent / "pickles-1"


def is_gain(name, _):
    return name == "gain"


@dataclass
class DropIn(Run):
    name: str = "AdamW"

    def build(self, weights, backend="auto"):
        parameters = {name: nn.Parameter(w.clone()) for name, w in weights.items()}
        first, *rest = parameters.values()
        opt = getattr(gw.optim, self.name)([{"params": [first], "note": "kept"}], lr=0.05)
        opt.add_param_group({"params": rest, "lr": 0.02})
        opt.param_groups[0]["lr"] = 0.03
        return parameters, opt


class DropInOnMatrices(DropIn):
    def first_weights(self):
        return {"wide": _values((3, 16), 1), "tall": _values((5, 4), 2)}


class DropInOnSparse(DropIn, OnSparse):
    pass


class OnModule(Run):
    def first_weights(self):
        shapes = {"0.weight": (3, 16), "0.bias": (3,), "1.weight": (3,), "1.bias": (3,)}
        return {name: _values(shape, i) for i, (name, shape) in enumerate(shapes.items())}

    def build(self, weights, backend="auto"):
        model = nn.Sequential(nn.Linear(16, 3), nn.LayerNorm(3))
        model.load_state_dict(weights)
        parameters = dict(model.named_parameters())
        model.codes = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
        return parameters, gw.Optimizer(model, self.recipe, backend=backend)


class WithTeacher(OnModule):
    def build(self, weights, backend="auto"):
        model, teacher = (nn.Sequential(nn.Linear(16, 3), nn.BatchNorm1d(3)) for _ in range(2))
        model.load_state_dict(weights, strict=False)
        recipe = [gw.sgd(lr=0.1), gw.ema(0.8, debias=True, buffers=True, into=teacher)]
        return dict(model.named_parameters()), gw.Optimizer(model, recipe, backend=backend)


class AddsWeight(Run):
    def train(self, parameters, opt, steps):
        for step in steps:
            terms = (p * _values(p.shape, step + i) for i, p in enumerate(parameters.values()))
            opt.scale(sum(term.sum() for term in terms)).backward()
            opt.add_weight(step + 1)
            opt.step()
            opt.zero_grad()


_WARM_UP = gw.schedules.piecewise([0.02, 0.06], at=[6])
_CONFIG = [{"adamw": {"lr": 0.05}}, {"override": {"lr": 0.01, "on": {"class": "LayerNorm"}}}]

PICKLED = {
    **RUNS,
    # Its own schedule is a lambda, which no pickle can hold.
    "schedule_free_adamw": replace(
        RUNS["schedule_free_adamw"], recipe=[gw.schedule_free_adamw(lr=_WARM_UP)]
    ),
    "monitor": Run(
        [gw.monitor(to=id), gw.clip_norm(_WARM_UP), gw.sgd(lr=1.0)],
        options={"loss_scale": "dynamic"},
    ),
    "in_backward": Run([gw.adamw(lr=0.05)], options={"update_in_backward": True}),
    "add_weight": AddsWeight([gw.sgd(lr=0.1)], options={"loss_scale": 8.0, "average": False}),
    "selectors": Run(
        [
            gw.scale_grad(2.0, on=~gw.select(re.compile("b.*")) & gw.vectors),
            gw.l2(0.1, on=gw.restored({"bias": torch.ones(4)})),
            gw.muon(lr=0.01),
            gw.sgd(lr=0.1, momentum=0.5, on=is_gain),
            gw.adamw(lr=0.05),
        ],
        tolerance=5e-2,
    ),
    "module": OnModule([gw.freeze("0.bias"), gw.sgd(lr=0.1, on=nn.Linear), gw.adamw(lr=0.05)]),
    "teacher": WithTeacher([]),
    "config": OnModule(gw.from_config(_CONFIG)),
    **{
        f"optim.{name}": DropIn([], name=name)
        for name in ("SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "RMSprop")
    },
    **{
        f"optim.{name}": DropIn([], name=name)
        for name in ("ASGD", "Adafactor", "NAdam", "RAdam", "Rprop")
    },
    "optim.Muon": DropInOnMatrices([], name="Muon", tolerance=5e-2),
    "optim.SparseAdam": DropInOnSparse([], name="SparseAdam"),
}
