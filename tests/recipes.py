"""Recipes for `models.Net`. Each one is run on every back end and dtype, and saved and resumed."""

from torch import nn

import gradweld as gw


@gw.rule(state=["velocity"])
def unit_momentum(g, p, s, *, beta=0.8):
    s.velocity = gw.ops.lerp(g, s.velocity, beta)
    return s.velocity / (gw.ops.norm(s.velocity, over="unit") + 0.1)


@gw.gradient(state=["smooth"])
def smooth(g, p, s, share=0.5):
    s.smooth = gw.ops.lerp(s.smooth, g, share)
    return s.smooth


@gw.constraint
def shrink_columns(p, s, limit):
    return p * gw.ops.minimum(limit / gw.ops.norm(p, over="unit", dim=1), 1)


RECIPES = {
    "sgd": lambda: [gw.sgd(lr=0.1)],
    "sgd_nesterov": lambda: [gw.sgd(lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)],
    "sgd_dampened": lambda: [gw.sgd(lr=0.05, momentum=0.9, dampening=0.3)],
    "adam_amsgrad": lambda: [gw.adam(lr=0.01, weight_decay=0.01, amsgrad=True)],
    "adamw": lambda: [gw.adamw(lr=0.01)],
    "clip_adamw_ema": lambda: [gw.clip_norm(0.5), gw.adamw(lr=0.01), gw.ema(0.9)],
    "debiased_ema": lambda: [gw.sgd(lr=0.1), gw.ema(0.9, start="zero", debias=True)],
    "gradient_chain": lambda: [
        gw.scale_grad(3.0),
        gw.clip_value(0.2),
        gw.clip_norm(0.4, per="tensor"),
        gw.clip_norm(0.5),
        gw.sgd(lr=0.1, momentum=0.5),
    ],
    "scheduled": lambda: [
        gw.clip_norm(lambda n: 1 / (n + 1)),
        gw.adamw(lr=lambda n: 0.02 * 0.9**n, betas=(lambda n: 0.9 - 0.3 / (n + 1), 0.99)),
        gw.ema(lambda n: (n + 1) / (n + 10)),
    ],
    "selective": lambda: [
        gw.freeze("conv.bias"),
        gw.clip_norm(0.5, on=gw.matrices),
        gw.sgd(lr=0.05, momentum=0.9, on=nn.Conv2d),
        gw.adamw(lr=0.01, weight_decay=0.1),
        gw.override(weight_decay=0.0, on=gw.vectors),
        gw.override(lr_scale=0.5, on="head.*"),
        gw.ema(0.9, on="h*"),
    ],
    "user_written": lambda: [
        smooth(),
        unit_momentum(lr=0.05, weight_decay=0.1),
        shrink_columns(0.4, on=gw.matrices),
    ],
}
