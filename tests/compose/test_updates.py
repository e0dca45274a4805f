"""The update stage, and the built-in updates against their formulas."""

import pytest
import torch

import gradweld as gw
from tests.compose.plain import SHAPES, adam, check
from tests.models import assert_same_change, flat, make_parameters, set_gradients

LR, DECAY = 0.05, 0.3
KEPT = 1 - LR * DECAY


def adamw():
    return gw.adamw(lr=LR, weight_decay=DECAY)


def cautious(u, g):
    keep = (u * g < 0).double()
    return u * keep / keep.mean().clamp(min=1e-3)


def test_cautious(backend):
    def formula(w, g, s, t):
        return KEPT * w + cautious(-LR * adam(g, s, t), g)

    check([adamw(), gw.cautious()], formula, backend, [*SHAPES, (7,)])


def test_cautious_follows_what_the_rule_maximises(backend):
    def formula(w, g, s, t):
        return w + cautious(-LR * adam(-g, s, t), -g)

    check([gw.adam(lr=LR, maximize=True), gw.cautious()], formula, backend)


def test_hyperball_projects_after_the_decay(backend):
    def formula(w, g, s, t):
        radius, d = s.setdefault("radius", w.norm()), adam(g, s, t)
        w = KEPT * w - LR * radius * d / d.norm()
        return radius * w / w.norm()

    check([adamw(), gw.hyperball()], formula, backend)


def test_hyperball_leaves_a_weight_of_zero_to_its_rule(backend):
    ours, theirs = ({"w": torch.zeros(4, 3, dtype=torch.float64, requires_grad=True)} for _ in "12")
    opt = gw.Optimizer(ours, [adamw(), gw.hyperball()], backend=backend)
    reference = torch.optim.AdamW(theirs.values(), lr=LR, weight_decay=DECAY)
    for t in range(3):
        for weights, each in (ours, opt), (theirs, reference):
            set_gradients(weights, t)
            each.step()
    assert_same_change(ours, theirs, 0)


def test_hyperball_keeps_the_weight_under_a_step_of_zero(backend):
    weights = make_parameters(SHAPES)
    start = flat(weights)
    opt = gw.Optimizer(weights, [gw.sgd(lr=LR), gw.hyperball()], backend=backend)
    for p in weights.values():
        p.grad = torch.zeros_like(p)
    opt.step()
    torch.testing.assert_close(flat(weights), start, rtol=1e-14, atol=0)


def lookahead(before, after, s, t, every, momentum):
    slow = s.setdefault("slow", before)
    if t % every:
        return after
    s["velocity"] = momentum * s.get("velocity", 0) + (after - slow)
    s["slow"] = slow + 0.5 * (after - slow + momentum * s["velocity"])
    return s["slow"]


@pytest.mark.parametrize(("every", "momentum"), [(3, 0), (2, 0.6), (1, 0.6)])
def test_lookahead_restarts_after_the_decay(every, momentum, backend):
    def formula(w, g, s, t):
        return lookahead(w, KEPT * w - LR * adam(g, s, t), s, t, every, momentum)

    opt = check([adamw(), gw.lookahead(every, momentum=momentum)], formula, backend)
    assert all(("lookahead/velocity" in state) == bool(momentum) for state in opt.state.values())


def test_updates_run_in_the_order_of_the_recipe(backend):
    def formula(w, g, s, t):
        return lookahead(w, KEPT * w + cautious(-LR * adam(g, s, t), g), s, t, 3, 0)

    check([adamw(), gw.cautious(), gw.lookahead(3)], formula, backend)


@gw.update
def halved(u, g, p, s):
    return u / 2


@pytest.mark.parametrize("rule", [gw.adamw, gw.soap, gw.galore, gw.muon, gw.lion])
def test_an_update_gets_no_decoupled_decay(rule, backend):
    """Half the step at twice the rate and half the decay is the rule alone."""
    ours, theirs = make_parameters(SHAPES), make_parameters(SHAPES)
    start = flat(ours)
    opt = gw.Optimizer(ours, [rule(lr=2 * LR, weight_decay=DECAY / 2), halved()], backend=backend)
    reference = gw.Optimizer(theirs, [rule(lr=LR, weight_decay=DECAY)], backend=backend)
    for t in range(3):
        for weights, each in (ours, opt), (theirs, reference):
            set_gradients(weights, t)
            each.step()
    assert_same_change(ours, theirs, start)


def test_an_update_gets_the_rate_of_its_own_parameter(backend):
    @gw.update
    def signed(u, g, p, s, lr):
        return lr * gw.ops.sign(u)

    recipe = [gw.sgd(lr=lambda n: 0.1 / (n + 1)), gw.override(lr_scale=3, on="*"), signed()]
    check(recipe, lambda w, g, s, t: w - 0.3 / t * g.sign(), backend)


def test_state_starts_as_the_weights_that_the_first_update_finds(backend):
    @gw.constraint(state={"anchor": gw.State(start="weights")})
    def near(p, s):
        return gw.ops.lerp(p, s.anchor, 0.5)

    weights = make_parameters(SHAPES)
    opt = gw.Optimizer(weights, [gw.sgd(lr=1.0), near()], backend=backend)
    with torch.no_grad():
        for p in weights.values():
            p.fill_(4).grad = torch.ones_like(p)
    opt.step()
    opt.step()
    assert flat(weights).unique().tolist() == [3.25]


def test_an_update_before_the_rule_is_refused():
    with pytest.raises(gw.RecipeError, match="adamw must come before cautious"):
        gw.Optimizer(make_parameters(SHAPES), [gw.cautious(), adamw()])


def test_clip_history(backend):
    def formula(w, g, s, t):
        limit = 10.5 if t <= 2 else 1.01 * s["usual"]
        norm = min(float(g.norm()), limit)
        s["usual"] = min(s.get("usual", norm), norm) if t <= 2 else 0.9 * s["usual"] + 0.1 * norm
        return w - LR * g * norm / g.norm()

    check([gw.clip_history(1.01, 0.9, 2, 10.5), gw.sgd(lr=LR)], formula, backend)


def test_clip_history_recovers_from_gradients_of_zero(backend):
    w = torch.zeros(4, requires_grad=True)
    opt = gw.Optimizer([w], [gw.clip_history(warmup=2), gw.sgd(lr=1.0)], backend=backend)
    for value in 0, 0, 0, 0.25, 0, 0.25:
        w.grad = torch.full_like(w, value)
        opt.step()
    assert w.tolist() == [-0.5] * 4
