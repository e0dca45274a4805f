"""`average=False`, and loss scaling from inside and outside, against `torch.amp.GradScaler`."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    flat_gradient,
    loss_on,
    make_net,
    randn,
    snapshot,
    split,
    through_disk,
    train,
    twins,
    unchanged,
)

SCALING = {"init_scale": 64.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 3}
OVERFLOWS = (2, 6, 7, 12)


def spoil(model):
    model.head.bias.grad[0] = torch.inf


def scaled_step(model, opt, step):
    overflow = torch.inf * model.head.bias[0] if step in OVERFLOWS else 0
    opt.backward(loss_on(model, batch(step)) + overflow)
    opt.step()
    opt.zero_grad()


@pytest.mark.parametrize("loss_scale", [None, 1000.0, "dynamic"])
@pytest.mark.parametrize("weights", [None, (3, 0.5)], ids=["unweighted", "weighted"])
def test_average_false_gives_the_sum(weights, loss_scale, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(
        model, [gw.sgd(lr=0.1)], average=False, loss_scale=loss_scale, backend=backend
    )

    for seed, weight in enumerate(weights or (1, 1)):
        if weights:
            opt.backward(loss_on(model, batch(seed)), weight)
        else:
            opt.scale(loss_on(model, batch(seed))).backward()
        (weight * loss_on(reference, batch(seed))).backward()
    opt.step()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("loss_scale", [65536, 0.3, "dynamic"])
def test_the_clip_and_the_report_see_the_unscaled_gradient(loss_scale, backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    recipe = [gw.clip_norm(1.0), gw.sgd(lr=0.1)]
    opt = gw.Optimizer(model, recipe, loss_scale=loss_scale, backend=backend)
    factor = 65536 if loss_scale == "dynamic" else loss_scale

    opt.backward(loss_on(model, batch(0)), weight=8)
    opt.step()
    loss_on(reference, batch(0)).backward()
    norm = clip_grad_norm_(reference.parameters(), 1.0).item()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    assert norm > 1
    assert opt.report.loss_scale == factor
    assert opt.report.grad_norm == pytest.approx(norm, rel=1e-5)
    assert flat_gradient(model).norm().item() == pytest.approx(factor * norm, rel=1e-5)
    assert_same_change(model, reference, start)


def test_a_dynamic_scale_follows_grad_scalers_sequence(backend, device):
    model, reference = twins(torch.float32, device)
    start = flat(model)
    scale = gw.DynamicScale(**SCALING)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1, momentum=0.5)], loss_scale=scale, backend=backend)
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.5)
    scaler = torch.amp.GradScaler(device.type, **SCALING)

    for step in range(17):
        scaled_step(model, opt, step)
        assert opt.report.loss_scale == scaler.get_scale()
        assert opt.report.skipped == (step in OVERFLOWS)
        scaler.scale(loss_on(reference, batch(step))).backward()
        if step in OVERFLOWS:
            spoil(reference)
        scaler.step(torch_opt)
        scaler.update()
        torch_opt.zero_grad()

    assert_same_change(model, reference, start)


def test_the_defaults_are_grad_scalers():
    theirs = torch.amp.GradScaler("cpu").state_dict()
    theirs["init_scale"] = theirs["scale"]

    assert all(getattr(gw.DynamicScale(), key) == theirs[key] for key in SCALING)


def test_a_dynamic_scale_may_go_below_one():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()], loss_scale=gw.DynamicScale(init_scale=1.0))

    for step in (6, 7, 8):
        scaled_step(model, opt, step)

    assert opt.report.loss_scale == 0.25


def test_a_static_scale_stays_and_warns_of_an_overflow():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()], loss_scale=128)

    with unchanged(model, opt), pytest.warns(Warning, match=r"head\.bias"):
        scaled_step(model, opt, OVERFLOWS[0])
    scaled_step(model, opt, 0)

    assert opt.report.loss_scale == 128


def test_the_scale_and_its_run_of_clean_steps_are_saved():
    def build():
        model = make_net()
        return model, gw.Optimizer(model, [gw.adamw()], loss_scale=gw.DynamicScale(**SCALING))

    unbroken, resumed = build(), build()
    for step in range(5):
        scaled_step(*unbroken, step)
    for source, target in zip(unbroken, resumed, strict=True):
        target.load_state_dict(through_disk(source.state_dict()))

    for step in range(5, 10):
        scaled_step(*unbroken, step)
        scaled_step(*resumed, step)
        assert resumed[1].report == unbroken[1].report
    assert_identical(snapshot(*resumed), snapshot(*unbroken))


@pytest.mark.parametrize(
    ("loss_scale", "nonfinite"), [(1024, "ignore"), (1024, "skip"), ("dynamic", "skip")]
)
@pytest.mark.parametrize("clip", [[], [gw.clip_norm(1.0)]], ids=["unclipped", "clipped"])
def test_unscaling_costs_no_pass_and_no_byte(clip, loss_scale, nonfinite):
    def cost(**options):
        opt = gw.Optimizer(make_net(), [clip, gw.adamw()], nonfinite=nonfinite, **options)
        return re.search(r"\d+ pass(es)?, \S+ bytes moved", opt.explain()).group()

    assert cost(loss_scale=loss_scale) == cost()


@pytest.mark.parametrize("loss_scale", [1024, "dynamic"])
@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_scale_that_was_never_applied_raises(good_steps, loss_scale):
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()], loss_scale=loss_scale)
    for step in range(good_steps):
        scaled_step(model, opt, step)

    loss_on(model, batch(0)).backward()

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"loss_scale.*opt\.backward"):
        opt.step()


@pytest.mark.parametrize("read", ["before zero_grad", "after zero_grad"])
def test_an_outside_scalers_skip_holds_back_the_schedule_and_the_average(read, backend, device):
    model, reference = twins(torch.float32, device)
    recipe = [gw.sgd(lr=lambda n: 0.1 / (n + 1)), gw.ema(0.5)]
    opt = gw.Optimizer(model, recipe, backend=backend)
    reference_opt = gw.Optimizer(reference, recipe, backend=backend)
    scaler = torch.amp.GradScaler(device.type)
    reports = []

    for seed, overflows in [(0, False), (9, True), (1, False)]:
        scaler.scale(loss_on(model, batch(seed))).backward()
        if overflows:
            spoil(model)
        scaler.step(opt)
        scaler.update()
        if read == "after zero_grad":
            opt.zero_grad()
        reports.append(opt.report)
        opt.zero_grad()
    train(reference, reference_opt, 2)

    assert [(r.updated, r.skipped, r.culprit, r.updates, r.skips) for r in reports] == [
        (True, False, None, 1, 0),
        (False, True, "head.bias", 1, 1),
        (True, False, None, 2, 1),
    ]
    assert_identical(snapshot(model, opt), snapshot(reference, reference_opt))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_outside_scaler_works_in_a_weighted_window(unscale_first):
    model, reference = twins()
    start, opt, scaler = (
        flat(model),
        gw.Optimizer(model, [gw.sgd(0.1)]),
        torch.amp.GradScaler("cpu"),
    )
    for spike in torch.inf, 0:
        for part in split(batch(0), [3, 5]):
            loss = loss_on(model, part) + spike * model.head.bias[0]
            opt.backward(scaler.scale(loss), weight=len(part[1]))
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()

    loss_on(reference, batch(0)).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert (opt.report.updates, opt.report.skips) == (1, 1)
    assert_same_change(model, reference, start)


def test_an_fp16_model_trains_through_an_overflow(backend, device):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    inputs = randn((32, 6), 0, torch.float32, device)
    labels = inputs[:, :3].argmax(1)
    recipe = [gw.clip_norm(1.0), gw.adamw(lr=0.05)]
    opt = gw.Optimizer(model, recipe, loss_scale=gw.DynamicScale(2.0**21), backend=backend)
    losses, reports = [], []

    for _ in range(40):
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(model(inputs), labels)
        opt.backward(loss, weight=len(labels))
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
        reports.append(opt.report)

    first = next(i for i, report in enumerate(reports) if report.updated)
    assert first > 0, "nothing overflowed"
    assert losses[first] == losses[0]
    assert reports[first].loss_scale == 2 ** (21 - first)
    assert opt.report.updates + opt.report.skips == 40
    assert losses[-1] < losses[0] / 10
