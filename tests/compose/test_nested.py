"""Rules that use other rules, and switching from one rule to another."""

import copy
import pickle

import pytest
import torch

import gradweld as gw
from tests.compose.plain import SHAPES, adam, check, polar
from tests.models import assert_identical, flat, make_parameters, set_gradients


def grafted():
    muon = gw.muon(nesterov=False, coefficients="polar_express", precision="float64")
    return gw.graft(muon, gw.adamw(lr=0.05, weight_decay=0.3))


def run(weights, opt, steps):
    for t in steps:
        set_gradients(weights, t)
        opt.step()


def test_graft(backend):
    def formula(w, g, s, t):
        s["muon"] = 0.95 * s.get("muon", 0) + 0.05 * g
        d = polar(s["muon"], 1e-7)
        return (1 - 0.05 * 0.3) * w - 0.05 * d * adam(g, s, t).norm() / d.norm()

    opt = check([grafted()], formula, backend)
    keys = {"step", "exp_avg", "exp_avg_sq", "direction_momentum_buffer"}
    assert all(state.keys() == keys for state in opt.state.values())


def test_a_rule_of_ones_own_may_change_the_gradient_of_the_inner_one(backend):
    @gw.rule(state=["last"])
    def optimistic(g, p, s, inner, share=0.5):
        ahead, s.last = g + share * (g - s.last), g
        return inner(ahead)

    def formula(w, g, s, t):
        ahead, s["last"] = g + 0.25 * (g - s.get("last", 0)), g
        return w - 0.1 / t * adam(ahead, s, t)

    inner = gw.adamw(lr=lambda n: 0.1 / (n + 1), weight_decay=0)
    check([optimistic(inner, share=0.25)], formula, backend)


def test_graft_takes_only_what_both_rules_take():
    weights = make_parameters([(4, 3), (3,)])
    opt = gw.Optimizer(weights, [grafted(), gw.sgd(lr=0.1)])
    assert [len(group["params"]) for group in opt.param_groups] == [1, 1]
    assert "graft(muon, adamw)" in opt.explain()


def test_a_pickled_graft_goes_on():
    weights = make_parameters(SHAPES)
    opt = gw.Optimizer(weights, [grafted()])
    run(weights, opt, range(2))
    copied = pickle.loads(pickle.dumps((weights, opt)))
    for pair in (weights, opt), copied:
        run(*pair, range(2, 4))
    assert_identical(flat(copied[0]), flat(weights))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gw.graft(gw.muon, gw.adamw()), "muon is not called"),
        (lambda: gw.graft(gw.clip_norm(1), gw.adamw()), "direction must be a rule"),
        (lambda: gw.graft(gw.sgd(), gw.schedule_free_adamw()), "more than a direction"),
        (lambda: gw.graft(gw.sgd()), "size"),
    ],
)
def test_what_cannot_be_nested_is_refused(make, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(make_parameters(SHAPES), [make()])


def switched(old, new):
    """The state of one parameter before a switch, and after it."""
    weights = make_parameters(SHAPES)
    first = old(weights.values()) if callable(old) else gw.Optimizer(weights, [old])
    run(weights, first, range(3))
    before = copy.deepcopy(dict(first.state[weights["p0"]]))
    second = gw.Optimizer(weights, [new])
    with pytest.raises(gw.CheckpointError, match="strict=False"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), strict=False, hyperparameters=False)
    return before, second.state[weights["p0"]]


@pytest.mark.parametrize("old", [gw.adamw(), gw.nadam(), torch.optim.AdamW], ids=repr)
@pytest.mark.parametrize("new", [gw.ademamix(), gw.lamb(), grafted()], ids=repr)
def test_a_switch_keeps_adams_moments_and_their_count(old, new):
    before, after = switched(old, new)
    for key in "exp_avg", "exp_avg_sq":
        assert torch.equal(after[key], before[key])
    assert after["step"] == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (gw.adamw(), gw.lion()),
        (torch.optim.AdamW, gw.lion()),
        (gw.prodigy(), gw.adamw()),
        (gw.sgd(momentum=0.9), gw.muon()),
        (lambda params: torch.optim.SGD(params, momentum=0.9), gw.muon()),
        (gw.muon(), gw.dion2()),
    ],
)
def test_a_switch_drops_state_that_only_shares_a_name(old, new):
    before, after = switched(old, new)
    assert before.keys() & after.keys() - {"step"}
    assert not any(value.any() for value in after.values())
