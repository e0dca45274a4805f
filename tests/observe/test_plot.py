"""The data in `gw.plot`'s panels."""

import math
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.engine.monitor import history
from tests.models import flat, flat_gradient, make_net, set_gradients


def run(model, opt, steps, bad=()):
    """The gradient's norm in each update."""
    norms = []
    for step in range(1, steps + 1):
        opt.backward(
            sum(p.sin().sum() for p in model.parameters()) * (math.nan if step in bad else 1)
        )
        norms += [flat_gradient(model).norm().item()]
        opt.step()
        opt.zero_grad()
        norms[-1:] = [norms[-1] / opt.report.loss_scale] * opt.report.updated
    return norms


def lines(figure, name):
    return [line.get_xydata().T.tolist() for line in figure.findobj(lambda a: a.get_gid() == name)]


def heat_map(figure):
    axes = figure.axes[-1]
    return [label.get_text() for label in axes.get_yticklabels()], axes.collections[0].get_array()


@pytest.mark.parametrize("order", [1, -1], ids=["before the clip", "after the clip"])
def test_the_panels_hold_the_run(order):
    model = make_net()
    watched = [gw.monitor(), gw.clip_norm(lambda n: n + 1.0)][::order]
    recipe = [watched, gw.sgd(lambda n: 1 / 2**n), gw.override(lr_scale=0.5, on="conv.*")]
    opt = gw.Optimizer(model, recipe, loss_scale=gw.DynamicScale(init_scale=16.0))
    norms = run(model, opt, 5, bad=(1, 4))

    figure = gw.plot(opt)

    assert lines(figure, "norm") == [[[2, 3, 5], pytest.approx(norms)]]
    assert lines(figure, "limit") == [[[2, 3, 5], [1, 2, 3]]]
    assert lines(figure, "skips")[0][0] == [1, 4]
    assert lines(figure, "scale") == [[[1, 2, 3, 4, 5], [16, 8, 8, 8, 4]]]
    assert [rates for _, rates in lines(figure, "rate")] == [[1, 0.5, 0.25], [0.5, 0.25, 0.125]]
    labels, ratios = heat_map(figure)
    assert labels == [name for name, _ in model.named_parameters()]
    assert ratios[:, -1].tolist() == pytest.approx(list(opt.stats.column("update_ratio").values()))


@pytest.mark.parametrize("calls", [1, 2], ids=["plain", "accumulate"])
def test_thinning_keeps_spikes_dips_and_early_skips(calls, monkeypatch):
    monkeypatch.setattr(history, "_MOST", 16)
    weight = nn.Parameter(torch.full((1,), 1e4))
    recipe = [gw.monitor(), [gw.accumulate(calls)] * (calls > 1), gw.sgd(1e-3)]
    opt = gw.Optimizer([weight], recipe, loss_scale="dynamic")
    odd = {3: math.nan, 131: 2925.0, 202: 0.01} | dict.fromkeys(range(240, 300, 2), math.nan)
    for step in range(1, 301):
        size = odd.get(step, 1.0)
        for call in range(1 if math.isnan(size) else calls):
            opt.backward((weight - weight.detach() + 1).sum() * (1.0 if call else size))
            opt.step()
            opt.zero_grad()

    figure = gw.plot(opt)

    ((steps, norms),), ((_, losses),) = lines(figure, "norm"), lines(figure, "loss")
    assert len(steps) <= 32
    assert (max(norms), min(norms)) == pytest.approx((2925, 0.01))
    assert (steps[np.argmax(norms)], steps[np.argmin(norms)]) == (131, 202)
    assert max(losses) == pytest.approx((2925 + calls - 1) / calls)
    assert heat_map(figure)[1].max() == pytest.approx(max(losses) * 1e-7, rel=1e-3)
    ((skips, _),) = lines(figure, "skips")
    assert (skips[0], skips[-1], len(skips) <= 16) == (3, 298, True)
    assert "2,925 at step 131" in [text.get_text() for text in figure.axes[1].texts]


def test_the_loss_is_the_windows_weighted_mean():
    weight = nn.Parameter(torch.zeros(()))
    opt = gw.Optimizer([weight], [gw.monitor(), gw.sgd(0.0)], loss_scale=64.0)
    opt.backward(weight + 100)
    opt.zero_grad()

    opt.backward(loss := weight + 2, weight=1)
    loss += 100
    opt.backward(weight + 18, weight=3, summed=True)
    opt.backward(weight + math.nan, weight=0)
    opt.step()
    opt.zero_grad()
    assert (opt.stats.loss, opt.stats.scalars()["step/loss"]) == (5, 5)
    opt.scale(weight + 1).backward()
    opt.step()

    assert opt.stats.loss is None
    assert lines(gw.plot(opt), "loss") == [[[1], [5]]]


def test_a_large_model_is_drawn_by_layer(tmp_path):
    blocks = [nn.Sequential(*(nn.Linear(2, 2) for _ in range(6))) for _ in range(42)]
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks), "head": nn.Linear(2, 2, bias=False)})
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.1)])
    before = flat(blocks[7])
    run(model, opt, 1)

    figure = gw.plot(opt, tmp_path / "run.png")

    labels, ratios = heat_map(figure)
    assert labels == [*(f"blocks.{i}.*" for i in range(42)), "head.weight"]
    expected = (flat(blocks[7]) - before).norm() / before.norm()
    assert ratios[7, 0] == pytest.approx(expected.item(), rel=1e-5)
    assert not lines(figure, "scale") + lines(figure, "limit") + lines(figure, "skips")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            [gw.override(lr=0.5, on="0.*")],
            ["muon: {1-7}.weight", "muon: 0.weight", "adamw: {1-7}.bias", "adamw: 0.bias"],
        ),
        ([], ["muon", "adamw"]),
        ([gw.override(lr=0.5, on="0.bias")], ["muon", "adamw: {1-7}.bias", "adamw: 0.bias"]),
        (
            [gw.override(lr_scale=0.9**i, on=f"{i}.bias") for i in range(8)],
            ["muon", "adamw: 8 rates, from dark (first) to light"],
        ),
    ],
)
def test_rates_are_named_by_their_rules(overrides, expected):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8)))
    opt = gw.Optimizer(model, [gw.monitor(), gw.muon(1e-3), gw.adamw(1e-3), overrides])
    run(model, opt, 1)

    assert gw.plot(opt).axes[-2].get_legend_handles_labels()[1] == expected


def test_a_group_added_on_the_way():
    first, second = (nn.Parameter(torch.ones(3)) for _ in range(2))
    opt = gw.Optimizer([first], [gw.monitor(), gw.sgd(0.5)])
    set_gradients([first, second], 0)
    opt.step()
    opt.add_param_group({"params": [second], "lr": 0.25})
    opt.step()

    figure = gw.plot(opt)

    np.testing.assert_equal([r for _, r in lines(figure, "rate")], [[0.5, 0.5], [math.nan, 0.25]])
    assert heat_map(figure)[1].mask.tolist() == [[False, False], [True, False]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [(), (1, 2)], ids=["no movement", "only skips"])
def test_a_run_that_goes_nowhere_shows_in_a_notebook(bad):
    model = make_net()
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.0)], loss_scale="dynamic")
    run(model, opt, 2, bad)

    assert gw.plot(opt)._repr_png_().startswith(b"\x89PNG")


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(gw.RecipeError, match=r"Add gw\.monitor"):
        gw.plot(gw.Optimizer(make_net(), [gw.sgd()]))
    opt = gw.Optimizer(make_net(), [gw.monitor(), gw.sgd()])
    with pytest.raises(gw.RecipeError, match="before the first update"):
        gw.plot(opt)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"gradweld\[plot\]"):
        gw.plot(opt)
