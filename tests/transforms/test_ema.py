"""`gw.ema` with a scheduled decay, a zero start and buffers."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gradweld as gw
from tests.models import assert_identical, assert_same_change, flat, make_net, randn, train


@pytest.mark.parametrize("debias", [False, True, None])
@pytest.mark.parametrize("start", ["weights", "zero", None])
def test_a_scheduled_decay(start, debias, backend, dtype, device):
    def decay(n):
        return (n + 5) / (n + 10)

    model = make_net(dtype, device)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(decay, start, debias)], backend=backend)
    first, history = flat(model), []

    train(model, opt, 6, after_step=lambda: history.append(flat(model)))

    debias = start is None if debias is None else debias
    expected, share_of_start = first if start != "zero" and not debias else 0, 1
    for n, weights in enumerate(history):
        expected = decay(n) * expected + (1 - decay(n)) * weights
        share_of_start *= decay(n)
    expected = expected / (1 - share_of_start) if debias else expected
    assert_same_change([expected], opt.averaged_state_dict(), first)


def test_a_decay_of_n_over_n_plus_one_is_torchs_running_mean(backend, device):
    model = make_net(device=device)
    start, mean = flat(model), AveragedModel(model, avg_fn=lambda a, p, n: a + (p - a) / (n + 1))
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(lambda n: n / (n + 1))], backend=backend)

    train(model, opt, 6, after_step=lambda: mean.update_parameters(model))

    assert_same_change(opt.averaged_state_dict(), mean, start)


@pytest.mark.parametrize("debias", [False, True])
def test_before_any_update_a_zero_start_gives_the_live_weights(debias):
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd(), gw.ema(0.9, "zero", debias)])

    assert_identical(flat(opt.averaged_state_dict()), flat(model))


def test_with_buffers_off_they_are_the_live_ones():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(0.9, buffers=False)])
    for step in range(3):
        model(randn((8, 4), step, torch.float32)).exp().mean().backward()
        opt.step()
        opt.zero_grad()
    live = {name: buffer.clone() for name, buffer in model.named_buffers()}

    exported = opt.averaged_state_dict()

    assert not exported["1.weight"].equal(model[1].weight)
    assert_identical({name: exported[name] for name in live}, live)
    with opt.averaged():
        assert_identical(dict(model.named_buffers()), live)
