"""The rules that torch.optim lacks, against their papers' formulas in plain torch."""

import pytest
import torch

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    set_gradients,
    train,
    twins,
    unchanged,
)
from tests.transforms.references import ByHand, assert_trains_like


def trust(p, update, coefficient=1, eps=0):
    return coefficient * p.norm() / (update.norm() + eps) if p.any() and update.any() else 1


@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.8), "weight_decay": 0.3}], ids=str)
def test_lion(options, backend, dtype, device):
    (beta1, beta2), decay = options.get("betas", (0.9, 0.99)), options.get("weight_decay", 0)

    def update(p, g, s, t):
        blend = beta1 * s["m"] + (1 - beta1) * g
        s["m"] = beta2 * s["m"] + (1 - beta2) * g
        return p - 0.01 * (blend.sign() + decay * p)

    assert_trains_like([gw.lion(lr=0.01, **options)], update, backend, dtype, device)


@pytest.mark.parametrize("exempt", [False, True], ids=["all", "vectors exempt"])
def test_lamb(exempt, backend, dtype, device):
    def update(p, g, s, t):
        s["m"] = 0.8 * s["m"] + 0.2 * g
        s["v"] = 0.9 * s["v"] + 0.1 * g**2
        u = s["m"] / (1 - 0.8**t) / ((s["v"] / (1 - 0.9**t)).sqrt() + 1e-3) + 0.2 * p
        return p - 0.03 * u * (1 if exempt and p.ndim < 2 else trust(p, u))

    recipe = [gw.lamb(lr=0.03, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)]
    recipe += [gw.override(trust_ratio=False, on=gw.vectors)] * exempt
    assert_trains_like(recipe, update, backend, dtype, device)


@pytest.mark.parametrize(("nesterov", "exempt"), [(False, False), (True, True)])
def test_lars_keeps_the_rate_inside_the_momentum(nesterov, exempt, backend, dtype, device):
    def lr(n):
        return 0.3 / (n + 1)

    def update(p, g, s, t):
        u = g + 0.1 * p
        step = lr(t - 1) * u * (1 if exempt and p.ndim < 2 else trust(p, u, 0.05, 0.01))
        s["v"] = 0.8 * s["v"] + step
        return p - (step + 0.8 * s["v"] if nesterov else s["v"])

    options = {"weight_decay": 0.1, "trust_coefficient": 0.05, "eps": 0.01, "nesterov": nesterov}
    recipe = [gw.lars(lr=lr, momentum=0.8, **options)]
    recipe += [gw.override(trust_ratio=False, on=gw.vectors)] * exempt
    assert_trains_like(recipe, update, backend, dtype, device)


@pytest.mark.parametrize("rule", [gw.lion, gw.lamb, gw.lars, gw.schedule_free_adamw])
def test_a_zero_gradient_moves_nothing(rule, backend, device):
    weights = make_parameters([(3, 4)], device=device)
    start = flat(weights)
    weights["p0"].grad = torch.zeros_like(weights["p0"])

    gw.Optimizer(weights, [rule(lr=0.1)], backend=backend).step()

    assert_identical(flat(weights), start)


@pytest.mark.parametrize(
    ("lr", "power"),
    [(lambda n: 0.02, 2), (lambda n: 0.01 * min(n, 3), 2), (lambda n: 0.01 * min(n + 1, 3), 1)],
    ids=["constant", "warm-up from 0", "power 1"],
)
def test_schedule_free_adamw_trains_at_y_and_evaluates_at_x(lr, power, backend, dtype, device):
    def update(y, g, s, t):
        if t == 1:
            s["x"] = s["z"] = y
        s["v"] = 0.95 * s["v"] + 0.05 * g**2
        s["z"] = s["z"] - lr(t - 1) * (g / ((s["v"] / (1 - 0.95**t)).sqrt() + 1e-3) + 0.1 * y)
        s["total"] += lr(t - 1) ** power
        c = lr(t - 1) ** power / s["total"] if s["total"] else 0
        s["x"] = (1 - c) * s["x"] + c * s["z"]
        return 0.2 * s["z"] + 0.8 * s["x"]

    model, reference = twins(dtype, device)
    start = flat(model)
    rule = gw.schedule_free_adamw(
        lr=lr, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1, weight_lr_power=power
    )
    opt, by_hand = gw.Optimizer(model, [rule], backend=backend), ByHand(reference, update)
    assert_identical(flat(opt.averaged_state_dict()), start)

    train(model, opt, 8)
    train(reference, by_hand, 8)

    assert_same_change(model, reference, start)
    with unchanged(model, opt), opt.averaged():
        assert_same_change(model, [s["x"] for s in by_hand.state.values()], start)


@pytest.mark.parametrize(("fast", "slow"), [("p0", "p1"), ("p1", "p0")])
@pytest.mark.parametrize("options", [{}, {"decay": 0.5}], ids=str)
def test_fast_weights_decay_and_see_the_updated_slow_ones(
    fast, slow, options, backend, dtype, device
):
    weights = make_parameters([(5, 7), (5, 7), (3,)], dtype, device)
    start = flat(weights)
    rule = gw.fast_weights(
        lr=0.1, pairs={fast: slow}, momentum=0.7, weight_decay=0.4, on="p2", **options
    )
    opt = gw.Optimizer(weights, [rule], backend=backend)
    expected = {name: p.detach().clone() for name, p in weights.items()}
    u = dict.fromkeys(weights, 0)

    for step in range(6):
        set_gradients(weights, step)
        opt.step()
        for name in (slow, "p2"):
            u[name] = 0.7 * u[name] - 0.1 * (weights[name].grad + 0.4 * expected[name])
            expected[name] += u[name]
        u[fast] = 0.7 * u[fast] - 0.1 * (weights[fast].grad + 0.4 * expected[slow])
        expected[fast] = options.get("decay", 0.95) * expected[fast] + u[fast]

    assert_same_change(weights, expected, start)


def test_a_fast_weight_moves_when_its_slow_one_has_no_gradient(backend, device):
    weights = make_parameters([(5, 7), (5, 7)], device=device)
    fast, slow = weights.values()
    start = flat(weights)
    set_gradients([fast], 0)
    expected = [0.95 * fast - 0.1 * (fast.grad + 0.4 * slow), slow.clone()]
    rule = gw.fast_weights(lr=0.1, pairs={"p0": "p1"}, weight_decay=0.4)

    gw.Optimizer(weights, [rule], backend=backend).step()

    assert_same_change(weights, expected, start)
