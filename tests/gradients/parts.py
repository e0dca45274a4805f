"""An encoder and a decoder with an optimizer each, beside a twin that plain torch trains."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import assert_identical, assert_same_change, flat, randn

RATE = 0.1
SCALES = [None, 1024, gw.DynamicScale(growth_interval=1)]


def layers(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()


def rows(seed, count=8):
    return randn((count, 4), seed)


def error(model, data):
    return (model(data) - data.sin()).square().mean()


def clip(model):
    assert clip_grad_norm_(model.parameters(), 0.01) > 0.01


def sgd(kind, module, **options):
    """SGD hides no wrong factor. `kind` is "gradweld", "drop-in" or "torch"."""
    if kind == "gradweld":
        return gw.Optimizer(module, [gw.sgd(lr=RATE)], **options)
    return (torch.optim if kind == "torch" else gw.optim).SGD(module.parameters(), RATE, **options)


class Dies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


class Parts:
    """`first` trains the encoder and runs the backward passes. `second` trains the decoder."""

    def __init__(self, kind, **options):
        self.model = nn.Sequential(layers(0), layers(1))
        self.encoder, self.decoder = self.model
        self.twin = copy.deepcopy(self.model)
        self.starts = [flat(part) for part in self.model]
        self.first = sgd("gradweld", self.encoder, **options)
        self.second = kind and sgd(kind, self.decoder)

    def backward(self, data, sizes=None):
        for part in data.split(sizes or len(data)):
            self.first.backward(error(self.model, part), weight=len(part))

    def step(self):
        for opt in self.first, self.second:
            opt.step()
        for opt in self.first, self.second:
            opt.zero_grad()

    def step_twin(self, loss, only=None, edit=None):
        """Plain SGD on all of the twin, or on `only`."""
        self.twin.zero_grad()
        loss.backward()
        if edit:
            edit(self.twin)
        torch.optim.SGD((only or self.twin).parameters(), RATE).step()

    def assert_like_twin(self, *numbers):
        for number in numbers or (0, 1):
            assert_same_change(self.model[number], self.twin[number], self.starts[number])

    def assert_stepped_on(self, *batches, edit=None):
        for data in batches:
            self.step_twin(error(self.twin, data), edit=edit)
        self.assert_like_twin()

    def assert_refused(self, action, match):
        before = flat(self.model)
        with pytest.raises(gw.RecipeError, match=match):
            action()
        assert_identical(flat(self.model), before)
