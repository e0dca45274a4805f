"""On a GPU the backward pass updates parameters in buckets, with the result of one at a time."""

import math

import numpy as np
import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower.triton import jit
from gradweld.engine import buckets
from tests.models import assert_same_change, flat, make_parameters

SHAPES = [(4, 2)] * 6


@pytest.fixture(autouse=True)
def _buckets_of_three(monkeypatch):
    monkeypatch.setattr(buckets, "BYTES", 3 * 8 * 8)


def build(recipe, backend, device):
    parameters = make_parameters(SHAPES, device=device)
    return parameters, gw.Optimizer(parameters, recipe, backend=backend, update_in_backward=True)


def loss_of(parameters, order, poisoned=None):
    """The gradients arrive in this order."""
    x = 1
    for number in reversed(order):
        x = (x * parameters[f"p{number}"]).sin()
    return x.sum() if poisoned is None else x.sum() + parameters[poisoned][0, 0] * math.inf


def test_there_are_as_many_launches_for_a_bucket_as_for_one_tensor(device, monkeypatch):
    parameters, opt = build([gw.adamw()], "triton", device)
    opt.backward(loss_of(parameters, range(5, -1, -1)))
    opt.step()
    launches = []
    monkeypatch.setattr(jit.Launch, "__call__", lambda launch: launches.append(launch))

    opt.backward(loss_of(parameters, range(5, -1, -1)))

    assert len(launches) == 2 * 4
    assert all(p.grad is None for p in parameters.values())


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize(
    "recipe",
    [
        lambda: [gw.monitor(), gw.adamw(lr=0.1)],
        lambda: [gw.accumulate(2, on="p[0-4]"), gw.monitor(), gw.sgd(lr=0.1, momentum=0.5)],
    ],
    ids=["adamw", "accumulated"],
)
def test_late_absent_and_non_finite_gradients_are_treated_as_on_the_host(device, recipe):
    (ours, opt), (theirs, host) = build(recipe(), "triton", device), build(recipe(), "llvm", "cpu")
    start = flat(ours)
    passes = [([5, 4, 2, 3, 1, 0], None), ([5, 3, 1], None), ([0, 3, 1, 4], None), ([1, 2], None)]

    for order, poisoned in [*passes, (range(6), "p1")]:
        for parameters, each in (ours, opt), (theirs, host):
            each.backward(loss_of(parameters, order, poisoned))
            assert all(p.grad is None for p in parameters.values())
            each.step()
        assert vars(opt.report) == pytest.approx(vars(host.report))
        for name in theirs:
            np.testing.assert_allclose(opt.stats[name], host.stats[name], rtol=1e-6)
            assert opt.state[ours[name]]["step"] == host.state[theirs[name]]["step"]

    assert_same_change(ours, theirs, start)


def test_a_failed_pass_leaves_its_waiting_gradients_unapplied(device):
    parameters, opt = build([gw.sgd(lr=0.1)], "triton", device)
    start = flat(parameters)

    def fail(_):
        raise KeyError

    hook = parameters["p3"].register_hook(fail)
    with pytest.raises(KeyError):
        opt.backward(loss_of(parameters, [5, 4, 3]))
    assert torch.equal(flat(parameters), start)
    hook.remove()
    opt.zero_grad()
    opt.backward(loss_of(parameters, [5, 4, 3]))
    opt.step()

    assert (flat(parameters) != start).tolist() == [False] * 24 + [True] * 24
