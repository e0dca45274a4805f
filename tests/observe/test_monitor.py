"""`gw.monitor()`, against the same figures taken in plain torch."""

import copy
import math
import re

import numpy as np
import pytest
import torch

import gradweld as gw
from gradweld.engine.monitor import history
from gradweld.engine.monitor.monitor import monitor_of
from tests.models import (
    assert_identical,
    batch,
    flat,
    loss_on,
    make_net,
    make_parameters,
    set_gradients,
    split,
    train,
    twins,
)
from tests.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:step skipped")


def weights(model):
    return {name: p.detach().double().clone() for name, p in model.named_parameters()}


def gradients(model, data):
    found = torch.autograd.grad(loss_on(model, data), list(model.parameters()))
    return dict(zip(weights(model), found, strict=True))


def assert_figures(stats, grads, before, after, tolerance=1e-5):
    assert list(stats) == list(grads)
    for name, g in grads.items():
        size = before[name].norm()
        change = (after[name] - before[name]).norm()
        expected = [g.double().norm(), g.abs().max(), 0, size, change / size]
        assert stats[name] == pytest.approx(list(map(float, expected)), rel=tolerance), name


def test_each_figure(backend, device, dtype):
    model = make_net(dtype, device)
    recipe = [gw.monitor(), gw.clip_norm(0.1), gw.adamw(0.01), gw.override(lr=0.02, on="hid*")]
    opt = gw.Optimizer(model, [*recipe, gw.max_norm(0.5)], backend=backend)
    assert opt.stats is None
    train(model, opt, 1)
    grads, before = gradients(model, batch(1)), weights(model)

    train(model, opt, range(1, 2))

    assert_figures(opt.stats, grads, before, weights(model))
    assert (opt.stats.step, opt.stats.report) == (2, opt.report)
    assert (opt.stats.learning_rates, opt.stats.clip_limit) == ((0.01, 0.02), 0.1)


def test_it_sees_the_gradient_as_it_stands_at_its_place(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.scale_grad(-3.0), gw.monitor(), gw.sgd(0.1)], backend=backend)
    grads, before = gradients(model, batch(0)), weights(model)

    train(model, opt, 1)

    assert_figures(opt.stats, {n: -3 * g for n, g in grads.items()}, before, weights(model))


@pytest.mark.parametrize("name", ["clip_adamw_ema", "accumulate_between_clips", "muon"])
def test_at_the_end_of_a_recipe_it_sees_the_gradient_before_the_clip(name):
    def run(recipe):
        model = make_net()
        opt = gw.Optimizer(model, recipe, backend="torch")
        train(model, opt, 6)
        return opt.stats

    recipe = [gw.clip_norm(1e-3), RECIPES[name]()]
    first, last = run([gw.monitor(), recipe]), run([recipe, gw.monitor()])

    assert last.scalars() == first.scalars()
    assert math.hypot(*last.column("grad_norm").values()) == pytest.approx(last.report.grad_norm)


def test_weights_and_the_loss_scale_are_taken_out(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.1)], loss_scale=1024.0, backend=backend)
    grads, before = gradients(model, batch(0)), weights(model)

    for part in split(batch(0), [1, 5, 2]):
        opt.backward(loss_on(model, part), len(part[1]))
    opt.step()

    assert_figures(opt.stats, grads, before, weights(model))


@pytest.mark.parametrize("first", [[], [gw.clip_norm(1.0)]], ids=["first", "after a clip"])
def test_a_skipped_step_counts_what_is_not_finite(first, backend, device):
    model, seen = make_net(device=device), []
    recipe = [first, gw.monitor(seen.append, every=100), gw.adamw()]
    opt = gw.Optimizer(model, recipe, backend=backend)
    set_gradients(model, 0)
    model.hidden.weight.grad[3, :3] = torch.tensor([math.nan, math.inf, -math.inf])

    opt.step()

    assert [stats.report.culprit for stats in seen] == ["hidden.weight"]
    counts = opt.stats.column("nonfinite")
    assert counts == dict.fromkeys(weights(model), 0) | {"hidden.weight": 3}
    assert math.isnan(opt.stats["head.weight"].update_ratio)
    if not first:
        expected = model.head.weight.grad.norm().item()
        assert opt.stats["head.weight"].grad_norm == pytest.approx(expected)


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@pytest.mark.parametrize("name", ["sgd", "adamw", "clip_adamw_ema", "lamb_standardized", "muon"])
def test_it_adds_no_pass_and_no_byte(name, nonfinite):
    def cost(recipe):
        text = gw.Optimizer(make_net(), recipe, nonfinite=nonfinite).explain()
        return re.search(r"update +(.*)", text)[1]

    assert cost([gw.monitor(), RECIPES[name]()]) == cost(RECIPES[name]())


@pytest.mark.parametrize("name", ["clip_adamw_ema", "accumulate_between_clips", "lion_clamped"])
def test_the_update_is_unchanged(name, backend, device):
    model, twin = twins(torch.float32, device)

    recipe = [gw.monitor(histograms=1), RECIPES[name]()]
    train(model, gw.Optimizer(model, recipe, backend=backend), 6)
    train(twin, gw.Optimizer(twin, RECIPES[name](), backend=backend), 6)

    assert_identical(flat(model), flat(twin))


def test_on_and_a_missing_gradient(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.monitor(on="head.*"), gw.sgd(0.1)], backend=backend)
    set_gradients(model, 0)
    model.head.bias.grad = None

    opt.step()

    assert list(opt.stats) == ["head.weight", "head.bias"]
    assert "conv.weight" not in opt.stats
    assert opt.stats["head.weight"].grad_max == pytest.approx(
        model.head.weight.grad.abs().max().item()
    )
    assert all(map(math.isnan, opt.stats["head.bias"]))
    assert not any("head.bias" in key for key in opt.stats.scalars())


@pytest.mark.parametrize("after", [False, True])
def test_with_accumulate(after, backend, device):
    model, seen = make_net(device=device), []
    recipe = [gw.monitor(seen.append, histograms=1), gw.accumulate(2)]
    opt = gw.Optimizer(model, [recipe[:: -1 if after else 1], gw.sgd(0.1)], backend=backend)
    first, last, before = gradients(model, batch(0)), gradients(model, batch(1)), weights(model)

    train(model, opt, 1)
    assert not seen
    assert not opt.stats.histograms
    train(model, opt, range(1, 2))

    (stats,) = seen
    mean = {name: (first[name] + last[name]) / 2 for name in last}
    assert_figures(stats, mean if after else last, before, weights(model))
    assert stats.histograms


def test_with_updates_in_the_backward_pass(backend, device):
    model = make_net(device=device)
    recipe = [gw.monitor(), gw.adamw(0.01)]
    opt = gw.Optimizer(model, recipe, update_in_backward=True, backend=backend)
    grads, before = gradients(model, batch(0)), weights(model)

    opt.backward(loss_on(model, batch(0)), 8)
    opt.step()

    assert_figures(opt.stats, grads, before, weights(model))


def test_callables_get_every_nth_update_and_each_with_histograms():
    model, seen, also = make_net(), [], []
    recipe = [gw.monitor([seen.append, also.append], every=2, histograms=3), gw.sgd()]

    train(model, gw.Optimizer(model, recipe), 7)

    sent = [(stats.step, bool(stats.histograms)) for stats in seen]
    assert sent == [(2, False), (3, True), (4, False), (6, True)]
    assert len(also) == 4


def test_histograms_are_of_the_unscaled_gradient_and_the_weight(backend, device):
    model = make_net(device=device)
    torch.nn.init.constant_(model.norm.bias, 1e30)
    recipe = [gw.monitor(histograms=1), gw.sgd(0.1)]
    opt = gw.Optimizer(model, recipe, loss_scale=64.0, backend=backend)
    expected = {"gradient": gradients(model, batch(0)), "weight": weights(model)}

    opt.backward(loss_on(model, batch(0)), 8)
    opt.step()

    for kind, tensors in expected.items():
        counts, edges = opt.stats.histograms[f"{kind}/head.weight"]
        wanted = np.histogram(tensors["head.weight"].cpu(), 64)
        assert counts.tolist() == wanted[0].tolist()
        assert edges == pytest.approx(wanted[1], abs=1e-8)
    assert opt.stats.histograms["weight/norm.bias"][0].sum() == 19
    assert not monitor_of(opt._engine).history.spans[0].stats.histograms


def test_tensorboard_reads_back_what_an_optimizer_and_its_copy_wrote(tmp_path):
    # Imported here, so that this file's GPU tests run without TensorBoard.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model = make_net()
    with SummaryWriter(tmp_path) as writer:
        opt = gw.Optimizer(model, [gw.monitor(writer, histograms=2), gw.sgd(0.1)])
        train(model, opt, 1)
        model, opt = copy.deepcopy((model, opt))
        train(model, opt, range(1, 2))

    events = EventAccumulator(str(tmp_path)).Reload()
    norms = events.Scalars("grad_norm/head.weight")
    assert [event.step for event in norms] == [1, 2]
    assert norms[1].value == opt.stats["head.weight"].grad_norm
    assert events.Scalars("step/lr_0")[0].value == pytest.approx(0.1)
    (histogram,) = events.Histograms("gradient/head.weight")
    assert (histogram.step, histogram.histogram_value.num) == (2, 95)
    assert "monitor(to=[SummaryWriter], histograms=2)" in opt.explain()


def test_a_copy_keeps_the_history_and_goes_its_own_way(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.monitor(), gw.adamw()], backend=backend)
    train(model, opt, 2)
    twin, other = copy.deepcopy((model, opt))

    train(twin, other, range(2, 3))
    assert [len(monitor_of(each._engine).history.spans) for each in (opt, other)] == [2, 3]
    train(model, opt, range(2, 3))
    assert other.stats.scalars() == opt.stats.scalars()


def test_the_history_is_bounded_and_evenly_spaced(monkeypatch):
    monkeypatch.setattr(history, "_MOST", 8)
    model = make_parameters([(3,)])
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd()])
    for value in [1.0] * 50 + [math.nan] * 10:
        model["p0"].grad = torch.full_like(model["p0"], value)
        opt.step()

    kept = monitor_of(opt._engine).history
    assert [span.stats.step for span in kept.spans] == list(range(1, 51, 8))
    assert [report.skips for report in kept.skips] == [8, 9, 10]


def test_mistakes():
    with pytest.raises(gw.RecipeError, match="to= takes a SummaryWriter"):
        gw.monitor("runs/")
    with pytest.raises(gw.RecipeError, match="one monitor"):
        gw.Optimizer(make_net(), [gw.monitor(), gw.monitor(), gw.sgd()])
    with pytest.raises(gw.RecipeError, match="no monitor"):
        _ = gw.Optimizer(make_net(), [gw.sgd()]).stats
