"""`explain()`, and through it the number of passes that the planner needs."""

import re

import pytest
import torch

import gradweld as gw
from tests.models import make_net, unchanged
from tests.recipes import RECIPES


def explained(recipe, dtype=torch.float32, **options):
    return gw.Optimizer(make_net(dtype), recipe, **options).explain()


def cost(text):
    found = re.search(r"(\d+) pass(?:es)?, (\S+) bytes moved and (\S+) bytes of state", text)
    return tuple(map(float, found.groups()))


@pytest.mark.parametrize(
    ("recipe", "nonfinite", "passes_moved_state"),
    [
        ([gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], "skip", (2, 40, 12)),
        ([gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], "ignore", (2, 40, 12)),
        ([gw.adamw()], "skip", (2, 32, 8)),
        ([gw.adamw()], "ignore", (1, 28, 8)),
        ([gw.scale_grad(2.0), gw.clip_value(1.0), gw.sgd()], "ignore", (1, 12, 0)),
        ([gw.scale_grad(2.0), gw.clip_norm(1.0), gw.sgd(momentum=0.9)], "skip", (2, 24, 4)),
    ],
    ids=str,
)
def test_passes_and_bytes_for_each_parameter(recipe, nonfinite, passes_moved_state):
    assert cost(explained(recipe, nonfinite=nonfinite)) == passes_moved_state


def test_fp64_moves_twice_the_bytes():
    assert cost(explained(RECIPES["clip_adamw_ema"](), torch.float64)) == (2, 80, 24)


@pytest.mark.parametrize(("asked", "used"), [("auto", "llvm"), ("torch", "torch")])
def test_it_names_the_back_end(asked, used):
    assert re.search(rf"back end +{used}\n", explained([gw.sgd()], backend=asked))


def test_it_tells_which_parameter_got_which_transforms_and_values():
    sections = explained(RECIPES["selective"]()).split("\n\n")

    def about(name):
        (section,) = (section for section in sections if name in section)
        return section

    assert "Frozen" in about("conv.bias")
    assert re.search(
        r"clip_norm\(max_norm=0.5\)\s+sgd\(lr=0.05, momentum=0.9", about("conv.weight")
    )
    assert "weight_decay=0.1" in about("hidden.weight")
    assert "ema(decay=0.9)" in about("hidden.weight")
    assert "lr_scale=0.5" in about("head.bias")
    assert "weight_decay=0)" in about("norm.bias")
    assert "clip_norm" not in about("norm.bias")


@pytest.mark.parametrize("name", RECIPES)
def test_any_recipe_can_be_explained_without_a_change(name):
    model = make_net()
    opt = gw.Optimizer(model, RECIPES[name]())

    with unchanged(model, opt):
        text = opt.explain()

    assert all(name in text for name, _ in model.named_parameters())
