"""Optimizers in plain torch to compare with, and the comparison."""

from collections import defaultdict

import torch

import gradweld as gw
from tests.models import assert_same_change, flat, tensors, train, twins


class ByHand:
    """Sets each weight to `update(p, g, state, t)`, where t counts from 1 and state starts at 0."""

    def __init__(self, model, update):
        self.update, self.t = update, 0
        self.state = {p: defaultdict(float) for p in tensors(model)}

    @torch.no_grad()
    def step(self):
        self.t += 1
        for p, state in self.state.items():
            p.copy_(self.update(p.clone(), p.grad.clone(), state, self.t))

    def zero_grad(self):
        for p in self.state:
            p.grad = None


class Together:
    """Several optimizers, driven as one."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def step(self):
        for opt in self.optimizers:
            opt.step()

    def zero_grad(self):
        for opt in self.optimizers:
            opt.zero_grad()


def by_unit(function, dim, *arguments):
    """Calls `function` on one unit of the arguments at a time. A vector is one unit."""
    if arguments[0].ndim < 2:
        return function(*arguments)
    units = zip(*(tensor.unbind(dim) for tensor in arguments), strict=True)
    return torch.stack([function(*unit) for unit in units], dim)


def assert_trains_like(recipe, update, backend, dtype, device, steps=8):
    model, reference = twins(dtype, device)
    start = flat(model)

    train(model, gw.Optimizer(model, recipe, backend=backend), steps)
    train(reference, ByHand(reference, update), steps)

    assert_same_change(model, reference, start)
