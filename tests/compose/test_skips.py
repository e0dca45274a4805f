"""Skips of the recipe."""

import statistics

import pytest
import torch

import gradweld as gw
from tests.checkpoint.ways import WAYS, carry
from tests.models import (
    assert_identical,
    flat,
    make_net,
    make_parameters,
    randn,
    set_gradients,
    snapshot,
    train,
)

NORMS = (1 + 0.05 * randn((60,), 0)).tolist()
NORMS[2], NORMS[12], NORMS[25] = 3, 9, 40
NORMS[45:] = [5 * x for x in NORMS[45:]]


def step_with(opt, weights, norm):
    set_gradients(weights, 0)
    whole = flat(p.grad for p in weights.values()).norm()
    for p in weights.values():
        p.grad *= norm / whole
    opt.step()


@pytest.mark.parametrize("options", [{}, {"nonfinite": "raise"}, {"nonfinite": "ignore"}], ids=str)
def test_skip_spikes_is_its_formula(options, backend):
    weights, plain = (make_parameters([(4, 3), (5,)]) for _ in "12")
    recipe = [gw.clip_norm(1.0), gw.adamw(lr=0.01), gw.ema(0.9)]
    opt = gw.Optimizer(weights, [gw.skip_spikes(4, 16), *recipe], backend=backend, **options)
    reference, skipped = gw.Optimizer(plain, recipe, backend=backend), []

    for t, norm in enumerate(NORMS):
        step_with(opt, weights, norm)
        recent = NORMS[max(t - 16, 0) : t]
        if t >= 7 and norm > statistics.mean(recent) + 4 * statistics.stdev(recent):
            skipped.append(t)
        else:
            step_with(reference, plain, norm)
        assert opt.report.skipped_by == ("skip_spikes" if t in skipped else None)
        assert opt.report.updated != opt.report.skipped

    assert {12, 25, 45} <= {*skipped}
    assert max(skipped) < 50
    assert opt.report.skips == len(skipped)
    assert_identical(snapshot(weights, opt), snapshot(plain, reference))


@gw.skip(state={"calls": gw.State(())})
def every_third(g, p, s):
    s.calls = s.calls + 1
    return s.calls % 3 == 0


def test_a_skip_names_the_largest_gradient_and_keeps_the_loss_scale():
    weights = make_parameters([(4, 3), (5,), (2,)])
    opt = gw.Optimizer(weights, [every_third(), gw.sgd()], loss_scale="dynamic")
    for _ in range(3):
        opt.backward(sum(p.sum() for p in weights.values()) + 9 * weights["p1"].sum())
        opt.step()
        opt.zero_grad()
        scale = opt.report.loss_scale
    assert (opt.report.skipped_by, opt.report.culprit) == ("every_third", "p1")
    opt.backward(weights["p0"].sum())
    opt.step()
    assert (opt.report.loss_scale, opt.report.skipped_by, opt.report.updates) == (scale, None, 3)


def test_a_step_that_is_not_finite_does_not_enter_the_state():
    weights = make_parameters([(4, 3)])
    opt = gw.Optimizer(weights, [every_third(), gw.sgd()])
    step_with(opt, weights, 1)
    step_with(opt, weights, 1)
    with pytest.warns(RuntimeWarning, match="not finite"):
        step_with(opt, weights, torch.nan)
    assert (opt.report.skipped, opt.report.skipped_by) == (True, None)
    step_with(opt, weights, 1)
    assert opt.report.skipped_by == "every_third"


def test_a_skip_that_never_ends_raises():
    @gw.skip
    def always(g, p, s):
        return gw.ops.norm(g, over="global") > 0

    weights = make_parameters([(4, 3)])
    opt = gw.Optimizer(weights, [always(), gw.sgd()], max_skips=1)
    step_with(opt, weights, 1)
    with pytest.raises(gw.NonFiniteError, match="always has fired"):
        step_with(opt, weights, 1)


def test_a_skipped_call_is_not_accumulated():
    weights = make_parameters([(1,)])
    start = flat(weights)
    opt = gw.Optimizer(weights, [every_third(), gw.accumulate(3), gw.sgd(lr=1.0)])
    for value in 1, 2, 100, 3:
        weights["p0"].grad = torch.tensor([value], dtype=torch.float64)
        opt.step()
    torch.testing.assert_close(flat(weights), start - 2)


@pytest.mark.parametrize("way", WAYS)
def test_its_state_resumes(way):
    models = make_net(), make_net()
    source, target = ((model, gw.Optimizer(model, [every_third(), gw.adamw()])) for model in models)
    train(*source, 2)
    carry(way, source, target)
    train(*target, 1)
    assert target[1].report.skipped_by == "every_third"
    train(*source, 1)
    assert source[1].report.skipped_by == "every_third"


def test_its_state_is_no_hyperparameter_and_is_missed_by_name():
    model = make_net()
    first, second = (gw.Optimizer(model, [every_third(), gw.adamw()]) for _ in "12")
    train(model, first, 2)
    second.load_state_dict(first.state_dict(), hyperparameters=False)
    train(model, second, 1)
    assert second.report.skipped

    without = gw.Optimizer(model, [gw.adamw()]).state_dict()
    with pytest.raises(gw.CheckpointError, match="every_third/calls is missing"):
        first.load_state_dict(without)
    assert "every_third/calls" in first.load_state_dict(without, strict=False).new
    train(model, first, 1)
    assert not first.report.skipped


def test_a_skip_that_parameters_could_disagree_on_is_refused():
    @gw.skip
    def local(g, p, s):
        return gw.ops.norm(g) > 1

    with pytest.raises(gw.RecipeError, match="differs between parameters"):
        gw.Optimizer(make_net(), [local(), gw.sgd()])


@pytest.mark.parametrize("scale", [None, "dynamic"])
def test_the_diagnosis_names_the_skip(scale):
    weights = make_parameters([(4, 3)])
    opt = gw.Optimizer(weights, [gw.monitor(), every_third(), gw.sgd()], loss_scale=scale)
    for _ in range(4):
        opt.backward(weights["p0"].sum())
        opt.step()
        opt.zero_grad()
    assert "by every_third" in str(opt.diagnose())
