"""A small ragged task, and what plain torch makes of its whole batches."""

import sys
from typing import NamedTuple

import torch
from torch import nn

import gradweld as gw
from tests.integrations import ranks
from tests.models import batch, flat, loss_on, make_net

# The examples in each micro-batch of one process. Windows of 4 leave a last one of 1.
SIZES = (4, 8, 16, 64, 3, 1, 9, 2, 5)
WINDOW = 4
CLIP = 0.05


class Rule(NamedTuple):
    ours: object
    torchs: object


def halving(updates):
    return 0.5**updates


RULES = {
    "sgd": Rule(
        lambda lr=0.1: gw.sgd(lr=lr, momentum=0.9),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    ),
    # A wide eps, so that a gradient that is zero but for rounding does not become a full step.
    "adamw": Rule(
        lambda lr=0.1: gw.adamw(lr=lr, eps=1e-3),
        lambda parameters: torch.optim.AdamW(parameters, lr=0.1, eps=1e-3),
    ),
}


def full_recipe():
    rule = RULES["adamw"].ours(lambda updates: 0.1 * halving(updates))
    return [gw.clip_norm(CLIP), rule, gw.ema(0.5, debias=False)]


def micro_batches(rank=None):
    rank = ranks.rank() if rank is None else rank
    sizes = SIZES[rank:] + SIZES[:rank]
    return [batch(100 * rank + seed, size) for seed, size in enumerate(sizes)]


def whole_batches():
    everyone = [micro_batches(rank) for rank in range(ranks.size())]
    windows = [
        [part for own in everyone for part in own[start : start + WINDOW]]
        for start in range(0, len(SIZES), WINDOW)
    ]
    return [tuple(map(torch.cat, zip(*window, strict=True))) for window in windows]


def by_norm(parameters):
    assert nn.utils.clip_grad_norm_(parameters, CLIP) > CLIP


def by_value(parameters):
    nn.utils.clip_grad_value_(parameters, CLIP / 10)


class Expected(NamedTuple):
    start: torch.Tensor
    live: torch.Tensor
    averaged: torch.Tensor
    norms: list[float]


def plain_torch(rule, batches=None, *, clip=None, schedule=None, model=None, loss=loss_on):
    model = make_net() if model is None else model
    opt = RULES[rule].torchs(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, schedule or (lambda _: 1))
    start, averaged, norms = flat(model), flat(model), []
    for data in whole_batches() if batches is None else batches:
        opt.zero_grad()
        loss(model, data).backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norms.append(float(nn.utils.get_total_norm(gradients)))
        if clip is not None:
            clip(model.parameters())
        opt.step()
        scheduler.step()
        averaged = averaged.lerp(flat(model), 0.5)
    return Expected(start, flat(model), averaged, norms)


def assert_near(actual, expected, start, tolerance=1e-10):
    error = (actual - expected).norm() / (expected - start).norm()
    assert error < tolerance, f"the change of the weights is off by {error:.2e}"


def assert_trained(model, expected, tolerance=1e-10):
    assert_near(flat(model), expected.live, expected.start, tolerance)


def reset_accelerate():
    """Accelerate keeps its settings in singletons."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
