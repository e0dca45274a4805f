"""`print(opt)` and `print(opt.stats)`."""

import math
import re

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import make_net, train
from tests.recipes import RECIPES


def test_the_optimizer_shows_its_recipe_and_its_groups_as_they_are_now():
    recipe = [
        gw.freeze("conv.*"),
        gw.rprop(on="head.*"),
        gw.sgd(lr=0.1, weight_decay=0.01),
        gw.override(momentum=0.9, on=gw.matrices),
    ]
    opt = gw.Optimizer(make_net(), recipe, loss_scale=8.0)
    opt.param_groups[1]["lr"] = 1 / 3

    assert str(opt).splitlines() == [
        "Optimizer: 0 updates, 0 skips, loss scale 8",
        "  recipe  freeze('conv.*')",
        "          rprop(on='head.*')",
        "          sgd(lr=0.1, weight_decay=0.01)",
        "          override(momentum=0.9, on=gw.matrices)",
        "",
        "  group   rule       lr  weight_decay  momentum  tensors  parameters  names",
        "  0       rprop    0.01             -         -        2         100  "
        "head.weight, head.bias",
        "  1       sgd    0.3333          0.01         0        3          57  "
        "hidden.bias, norm.weight, norm.bias",
        "  2       sgd       0.1          0.01       0.9        1         684  hidden.weight",
        "  frozen  -           -             -         -        2          76  "
        "conv.weight, conv.bias",
    ]


@pytest.mark.parametrize("name", ["scheduled", "torch_optimizer", "fast_weights", "rigl"])
def test_values_that_are_no_numbers_fit_in_too(name):
    text = str(gw.Optimizer(make_net(), RECIPES[name]()))

    assert "0x" not in text
    assert max(map(len, text.splitlines())) <= 120


def test_a_long_name_breaks_only_after_a_dot():
    name = "base_model.model.language_model.encoder.layers.0.self_attn.q_proj.lora_A.default.weight"
    opt = gw.Optimizer({name: nn.Parameter(torch.ones(2))}, [gw.adamw(on=name)])

    for text, width in (opt.explain(), 80), (str(opt).split("\n\n")[0], 100):
        assert name in re.sub(r"\.\n +", ".", text)
        assert max(map(len, text.splitlines())) <= width


@gw.rule(state={"size": gw.State((), shared=True, is_rate=True)}, lr=1.0)
def growing(g, p, s):
    s.size = s.size + 1e-3
    return s.size * g


@pytest.mark.parametrize(("rule", "key"), [(gw.prodigy, "d"), (growing, "size")])
def test_a_rate_that_the_rule_estimates_is_shown(rule, key, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.1, on="conv.*"), rule(lr=0.5)])
    assert opt.report.estimated_lr is None

    train(model, opt, 8)

    rate = float(opt.state[model.head.bias][key])
    assert opt.report.scalars()["estimated_lr"] == rate
    assert opt.stats.learning_rates == (0.1, 0.5 * rate)
    header, first, second = (line.split() for line in str(opt).splitlines()[-3:])
    assert [row[header.index("estimated_lr")] for row in (first, second)] == ["-", f"{rate:.4g}"]
    with pytest.raises(gw.RecipeError, match="a rate is shared"):
        gw.State((), is_rate=True)


def test_a_drop_in_prints_as_torchs_does():
    ours, theirs = (str(kind.Adam(make_net().parameters())) for kind in (gw.optim, torch.optim))

    assert set(ours.splitlines()) - set(theirs.splitlines()) == {"    lr_scale: 1.0"}


def test_the_stats_have_a_row_for_each_parameter():
    model = {"big": nn.Parameter(torch.tensor([3e3, 4e3])), "idle": nn.Parameter(torch.ones(1))}
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(0.5)])
    opt.backward(model["big"] @ torch.tensor([0.3, 0.4]))
    opt.step()

    assert str(opt.stats).splitlines() == [
        "Step 1: updated, loss 2500, grad_norm 0.5, lr 0.5",
        "parameter  grad_norm  grad_max  nonfinite  weight_norm  update_ratio",
        "big            0.500     0.400          0        5,000      5.00e-05",
        "idle               -         -          -            -             -",
    ]
    opt.zero_grad()
    opt.backward(model["big"].sum() * math.inf)
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step()
    assert str(opt.stats).startswith("Step 2: skipped for big, loss inf")
