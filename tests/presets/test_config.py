"""Presets that a config names."""

import pytest
import yaml
from torch import nn

import gradweld as gw

MODEL = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("pretrain", {"steps": 70}),
        ("gw.presets.pretrain", {"steps": 70}),
        ("pretrain: 1e4", {"steps": 10_000}),
        ("pretrain: {steps: null, warmup: 1e2}", {"steps": None, "warmup": 100}),
        (
            "pretrain: {lr-scale: 5e-1, cooldown: 1.0}",
            {"steps": 70, "lr_scale": 0.5, "cooldown": 1.0},
        ),
        (
            "Pretrain: {hidden: '1.*', low_memory: yes}",
            {"steps": 70, "hidden": "1.*", "low_memory": True},
        ),
    ],
)
def test_it_gives_what_python_gives(text, keywords):
    found = gw.from_config(yaml.safe_load(text), model=MODEL, steps=70)
    assert repr(found) == repr(gw.presets.pretrain(MODEL, **keywords))


def test_other_entries_may_follow():
    config = [{"finetune": {"steps": 9, "layer_decay": 0.5}}, {"ema": 0.9}]
    wanted = [*gw.presets.finetune(MODEL, steps=9, layer_decay=0.5), gw.ema(0.9)]
    assert repr(gw.from_config(config, model=MODEL)) == repr(wanted)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        ("finetune: 100", {}, "Pass model="),
        ("finetune", {"model": MODEL}, "it needs steps"),
        ("finetune: {stepz: 9}", {}, "unknown argument 'stepz'"),
        ("finetune: {steps: 10,000}", {}, "comma"),
        ("finetune: '10,000'", {}, "comma"),
        ("finetune:\nsteps: 9", {"model": MODEL, "steps": 5}, "Indent it under finetune"),
        ("finetune: {steps: 2.5}", {"model": MODEL}, r"config\.finetune.*whole number"),
    ],
)
def test_a_mistake_is_named(text, given, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.from_config(yaml.safe_load(text), **given)
