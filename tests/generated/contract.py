"""The optimizer's contract, said again in plain fp64 torch. It keeps true, unscaled gradients."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import gradweld as gw

CLIP, DECAY = 1.5, 0.8
DYNAMIC = gw.DynamicScale(init_scale=48.0, growth_factor=3.0, growth_interval=2)
RULES = {
    "adamw": (torch.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.1}),
    "sgd": (torch.optim.SGD, {"momentum": 0.8, "dampening": 0.1, "weight_decay": 0.1}),
}


class Setup(NamedTuple):
    rule: str
    scheduled: bool
    # Where the gradient is clipped: on each "call", on each "update", or None.
    clip: str | None
    # The arguments of `accumulate`, if there is one.
    k: int | None
    mean_of_calls: bool
    average: bool
    loss_scale: object

    def rate(self, updates):
        return 0.1 / (1 + self.scheduled * updates)

    def optimizer(self, parameters, backend):
        lr = self.rate if self.scheduled else self.rate(0)
        recipe = [
            [gw.clip_norm(CLIP)] if self.clip == "call" else [],
            [gw.accumulate(self.k, self.mean_of_calls)] if self.k else [],
            [gw.clip_norm(CLIP)] if self.clip == "update" else [],
            getattr(gw, self.rule)(lr=lr, **RULES[self.rule][1]),
            gw.ema(DECAY, "weights"),
        ]
        options = {"average": self.average, "loss_scale": self.loss_scale}
        return gw.Optimizer(parameters, recipe, backend=backend, **options)


@dataclass
class Window:
    """What the backward passes since the last `zero_grad` add up to."""

    sums: dict[str, torch.Tensor] = field(default_factory=dict)
    weight: float | None = None
    scale: float | None = None
    # A step has seen it.
    ended: bool = False

    def add(self, gradients, weight, scale):
        for name, gradient in gradients.items():
            self.sums[name] = self.sums.get(name, 0) + gradient * (1 if weight is None else weight)
        self.weight = None if weight is None else (self.weight or 0) + weight
        self.scale = scale

    @property
    def is_clear(self):
        return not any(total.any() for total in self.sums.values())


class Contract:
    """The weights, and all that a checkpoint holds."""

    def __init__(self, setup, weights):
        self.setup = setup
        self.weights = {name: w.detach().to("cpu", copy=True) for name, w in weights.items()}
        rule, arguments = RULES[setup.rule]
        self.rule = rule(self.weights.values(), foreach=False, **arguments)
        self.ema = {}
        # The gradients and the weight of each call that `accumulate` holds.
        self.held = []
        self.updates = self.skips = self.clean_steps = 0
        self.scale = DYNAMIC.init_scale if setup.loss_scale is DYNAMIC else setup.loss_scale or 1
        self.report = self._report()

    def saved(self):
        """What loading a checkpoint that is taken now must give."""
        twin = copy.deepcopy(self)
        twin.setup, twin.report = self.setup, self._report()
        return twin

    @property
    def averaged(self):
        return self.weights | self.ema

    def step(self, window):
        weight = 1 if window.weight is None else window.weight
        weight = weight if window.sums else 0
        facts = {"weight": window.weight, "loss_scale": window.scale or self.scale}
        bad = [n for n in self.weights if n in window.sums and not window.sums[n].isfinite().all()]
        if bad:
            self.skips += 1
            self._rescale(DYNAMIC.backoff_factor)
            self.report = self._report(skipped=True, culprit=bad[-1], **facts)
            return

        divisor = weight if self.setup.average and weight else 1
        gradients = {name: total / divisor for name, total in window.sums.items()}
        if gradients:
            facts["grad_norm"] = _norm(gradients)
        if weight:
            self.clean_steps += 1
            if self.clean_steps == DYNAMIC.growth_interval:
                self._rescale(DYNAMIC.growth_factor)
        due = len(self.held) + 1 == (self.setup.k or 1)
        # A call of weight 0 counts towards k, but leaves nothing to hold.
        self.held.append((self._clipped(gradients, "call") if weight or due else {}, weight))
        self.report = self._report(updated=due and self._update(), **facts)

    def flush(self):
        self.report = self._report(updated=self._update())

    def _update(self):
        calls, self.held = self.held, []
        total, gradients = sum(weight for _, weight in calls), {}
        if not total:
            return False
        for each, weight in calls:
            share = weight / total if self.setup.mean_of_calls else 1
            for name, gradient in each.items():
                gradients[name] = gradients.get(name, 0) + share * gradient
        for name, gradient in self._clipped(gradients, "update").items():
            self.weights[name].grad = gradient
        self.ema = self.ema or {name: weight.clone() for name, weight in self.weights.items()}
        self.rule.param_groups[0]["lr"] = self.setup.rate(self.updates)
        self.rule.step()
        self.rule.zero_grad()
        for name in self.ema:
            self.ema[name] = DECAY * self.ema[name] + (1 - DECAY) * self.weights[name]
        self.updates += 1
        return True

    def _clipped(self, gradients, place):
        factor = min(1, CLIP / (_norm(gradients) + 1e-6)) if self.setup.clip == place else 1
        return {name: gradient * factor for name, gradient in gradients.items()}

    def _rescale(self, factor):
        self.clean_steps = 0
        if self.setup.loss_scale is DYNAMIC:
            self.scale *= factor

    def _report(self, **facts):
        facts.setdefault("loss_scale", self.scale)
        return gw.Report(updates=self.updates, skips=self.skips, **facts)


def _norm(gradients):
    return sum(gradient.square().sum().item() for gradient in gradients.values()) ** 0.5
