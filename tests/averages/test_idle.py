"""An average moves on every applied update, also for a parameter that sits it out."""

import copy
import math

import pytest
import torch

import gradweld as gw
from tests.averages.nets import Reference, assert_close, run
from tests.models import assert_identical, make_net, make_parameters, set_gradients, unchanged
from tests.programs import launches


@pytest.mark.parametrize(
    ("first", "options"),
    [
        ([], {}),
        ([], {"nonfinite": "ignore"}),
        ([], {"update_in_backward": True}),
        ([gw.accumulate(2)], {}),
        ([gw.accumulate(3, on="h*")], {}),
    ],
    ids=["plain", "no guard", "in backward", "accumulate", "accumulate some"],
)
@pytest.mark.slow_in_torch
def test_a_layer_that_is_frozen_on_the_way_follows_averaged_model(first, options, backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(
        model, [first, gw.adamw(lr=0.05), gw.ema(0.9, "weights")], backend=backend, **options
    )
    reference = Reference(model, 0.9)
    reference.before()

    run(model, opt, 4, reference)
    model.hidden.requires_grad_(False)
    frozen = model.hidden.weight.clone()
    run(model, opt, range(4, 10), reference)

    assert_close(opt.averaged_state_dict(), reference.state_dict())
    if not first:
        assert model.hidden.weight.equal(frozen)
        assert opt.state[model.hidden.weight]["step"] == 4


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("factor", "weight"), [(math.nan, 1), (1, 0)], ids=["skip", "no weight"])
@pytest.mark.slow_in_torch
def test_it_stays_when_no_update_is_applied(factor, weight, in_backward, backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(
        model, [gw.sgd(0.1), gw.ema(0.5)], backend=backend, update_in_backward=in_backward
    )
    run(model, opt, 2)

    with unchanged(model, opt):
        opt.backward(model.head.weight.sum() * factor, weight)
        opt.step()
        opt.zero_grad()
        opt.step()


def test_a_flush_moves_it():
    parameters = make_parameters([(3,), (3,)])
    opt = gw.Optimizer(parameters, [gw.accumulate(2), gw.sgd(1.0), gw.ema(0.5)])
    set_gradients(parameters, 0)
    opt.step()
    opt.step()
    parameters["p1"].grad, before = None, opt.averaged_state_dict()["p1"]

    opt.step()
    opt.flush()

    torch.testing.assert_close(opt.averaged_state_dict()["p1"], (before + parameters["p1"]) / 2)


def test_a_16_bit_weight_that_sits_out_is_not_rounded_again(narrow):
    parameters = make_parameters([(64,), (64,)], narrow)
    opt = gw.Optimizer(parameters, [gw.sgd(0.01), gw.ema(0.0)], rounding="exact")
    set_gradients(parameters, 0)
    opt.step()
    parameters["p1"].grad = None
    before = copy.deepcopy((parameters["p1"], opt.state[parameters["p1"]]["ema"]))

    opt.step()

    assert_identical((parameters["p1"], opt.state[parameters["p1"]]["ema"]), before)


def test_a_usual_step_has_no_work_for_it_even_beside_a_layer_that_never_trains():
    model = make_net()
    model.conv.requires_grad_(False)
    opt = gw.Optimizer(model, [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)])

    run(model, opt, 2)

    assert launches(opt) == 2
