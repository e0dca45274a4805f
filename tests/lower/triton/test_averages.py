"""Buffers, teachers and idle parameters where only the device knows of a skip, and in a graph."""

import math

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.lower.triton.graphs import capture
from tests.lower.triton.test_no_waiting import Ops
from tests.models import assert_identical, randn, set_gradients

pytestmark = pytest.mark.filterwarnings("ignore:step skipped")


def build(device, backend, first=(), **options):
    model, teacher = nn.BatchNorm1d(5).double().to(device), nn.BatchNorm1d(5).to(device)
    decay = gw.schedules.until(lambda n: (1 + n) / (3 + n), 10)
    averages = [
        gw.ema(decay, buffers=True, into=teacher),
        gw.power_ema(0.2, name="p", buffers=True),
    ]
    opt = gw.Optimizer(model, [first, gw.sgd(0.1), averages], backend=backend, **options)
    return model, teacher, opt


def feed(model, step):
    model(randn((4, 5), step).to(model.weight))
    model.weight.grad.fill_(math.inf if step == 2 else step + 1)


def assert_same(found, wanted):
    for name in None, "p":
        averages = (opt.averaged_state_dict(name) for _, _, opt in (found, wanted))
        torch.testing.assert_close(*averages, rtol=1e-12, atol=0)
    assert_identical(found[1].state_dict(), wanted[1].state_dict())


@pytest.mark.parametrize(
    "how", ["graph", "steps", pytest.param("accumulate", marks=pytest.mark.slow)]
)
def test_they_are_what_the_host_gives(device, how):
    first = [gw.accumulate(2)] * (how == "accumulate")
    ours, theirs = build(device, "triton", first), build("cpu", "torch", first)
    for model, _, opt in ours, theirs:
        set_gradients(model, 0)
        opt.step()
        # From now on the bias sits out.
        model.bias.grad = None
    step = capture(ours[2].step, device) if how == "graph" else ours[2].step

    for number in range(5):
        feed(ours[0], number)
        feed(theirs[0], number)
        with Ops() as ops:
            step()
        theirs[2].step()

    assert "_local_scalar_dense" not in ops.names
    ours[1].cpu()
    ours[0].cpu()
    assert_same(ours, theirs)


@pytest.mark.slow
def test_a_graph_may_capture_the_very_first_step(device):
    (model, teacher, opt), theirs = build(device, "triton"), build(device, "torch")
    for each in model, theirs[0]:
        set_gradients(each, 0)
    replay = capture(opt.step, device)

    for number in range(2):
        feed(model, number)
        feed(theirs[0], number)
        replay()
        theirs[2].step()

    assert_same((model, teacher, opt), theirs)


@pytest.mark.slow
def test_a_backward_pass_that_updates_nothing_moves_nothing(device):
    ours, theirs = (build(device, name, update_in_backward=True) for name in ("triton", "torch"))

    for model, _, opt in ours, theirs:
        for step, factor in enumerate([1, math.nan, 2]):
            output = model(randn((4, 5), step).to(model.weight))
            opt.backward(model.weight.sum() * factor if step else output.exp().sum())
            opt.step()

    assert_same(ours, theirs)


def test_the_loss_arrives_with_the_outcome(device):
    model = nn.Linear(2, 1).to(device)
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.1)], backend="triton")

    for _ in range(2):
        loss = model.weight.square().sum()
        with Ops() as ops:
            opt.backward(loss, 3)
            opt.step()
        opt.zero_grad()

    assert "_local_scalar_dense" not in ops.names
    assert opt.stats.loss == pytest.approx(loss.item())
