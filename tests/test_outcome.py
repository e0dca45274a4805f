"""The guard against inf and NaN, and the report."""

import warnings

import pytest
import torch

import gradweld as gw
from tests.models import (
    batch,
    flat_gradient,
    loss_on,
    make_net,
    make_parameters,
    set_gradients,
    through_disk,
    train,
    unchanged,
)

quiet_skips = pytest.mark.filterwarnings("ignore:step skipped")


def bad_step(model, opt, value=torch.nan):
    train(model, opt, 1, before_step=lambda: model.hidden.weight.grad[3, 5].fill_(value))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("clip", [[], gw.clip_norm(1.0), gw.clip_value(1.0)], ids=str)
def test_one_bad_element_skips_the_step_and_is_named(value, clip, backend, device):
    model = make_net(torch.float32, device)
    opt = gw.Optimizer(model, [clip, gw.adamw(), gw.ema(0.9)], backend=backend)
    train(model, opt, 1)

    with unchanged(model, opt), pytest.warns(Warning, match=r"hidden\.weight"):
        bad_step(model, opt, value)

    report = opt.report
    assert (report.updated, report.skipped, report.culprit) == (False, True, "hidden.weight")
    assert (report.updates, report.skips) == (1, 1)


@quiet_skips
def test_a_bad_element_is_found_in_any_place(backend, dtype, device):
    parameters = make_parameters([(), (37,)], dtype, device)
    opt = gw.Optimizer(parameters, [gw.sgd()], backend=backend)

    for name, p in parameters.items():
        for place in range(p.numel()):
            set_gradients(parameters, 0)
            p.grad.view(-1)[place] = torch.inf
            opt.step()
            assert opt.report.culprit == name


def test_only_the_first_skip_warns():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bad_step(model, opt)
        train(model, opt, 1)
        bad_step(model, opt)

    assert len(caught) == 1


def test_raise_names_the_parameter_and_changes_nothing():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw()], nonfinite="raise")

    with unchanged(model, opt), pytest.raises(gw.NonFiniteError, match=r"hidden\.weight"):
        bad_step(model, opt)
    opt.zero_grad()
    train(model, opt, 1)

    assert opt.report.updated


def test_ignore_lets_the_nan_through(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.sgd()], nonfinite="ignore", backend=backend)

    bad_step(model, opt)

    assert opt.report.updated
    assert model.hidden.weight.isnan().nonzero().tolist() == [[3, 5]]


@quiet_skips
@pytest.mark.parametrize(("options", "limit"), [({}, 100), ({"max_skips": 2}, 2)])
def test_too_many_skips_in_a_row_raise(options, limit):
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()], **options)
    bad_step(model, opt)
    train(model, opt, 1)

    for _ in range(limit):
        bad_step(model, opt)
    with pytest.raises(gw.NonFiniteError, match=r"hidden\.weight"):
        bad_step(model, opt)


def test_a_frozen_parameters_gradient_is_not_guarded():
    model = make_net()
    opt = gw.Optimizer(model, [gw.freeze("hidden.*"), gw.clip_norm(1.0), gw.sgd()])

    bad_step(model, opt)

    assert opt.report.updated
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("before_rule", [[], [gw.scale_grad(7.0), gw.clip_norm(0.01)]], ids=str)
def test_the_report_has_the_mean_gradients_norm_before_any_transform(before_rule, backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [before_rule, gw.sgd()], backend=backend)
    opt.backward(loss_on(model, batch(0)), weight=8)

    opt.step()

    report = opt.report
    assert report.grad_norm == pytest.approx(flat_gradient(model).norm().item(), rel=1e-12)
    assert (report.updated, report.skipped, report.culprit) == (True, False, None)
    assert (report.weight, report.loss_scale, report.updates, report.skips) == (8, 1, 1, 0)


def test_a_step_without_gradients_is_neither_an_update_nor_a_skip():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(), gw.ema(0.9)])

    with unchanged(model, opt):
        opt.step()

    assert not opt.report.updated
    assert not opt.report.skipped


@quiet_skips
def test_the_running_counts_are_saved():
    model = make_net()
    opt, resumed = (gw.Optimizer(model, [gw.sgd()]) for _ in range(2))
    train(model, opt, 2)
    bad_step(model, opt)

    resumed.load_state_dict(through_disk(opt.state_dict()))
    train(model, resumed, 1)

    assert (resumed.report.updates, resumed.report.skips) == (3, 1)
