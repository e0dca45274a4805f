"""`opt.diagnose()` on runs with planted faults, and on healthy ones."""

import copy
import math
import re

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld import schedules
from gradweld.engine.monitor import history
from tests.observe.runs import Language, adapted, convolutions, perceptron, train, trained

HEALTHY = {
    "adamw": (Language, [gw.clip_norm(1.0), gw.adamw(schedules.warmup_cosine(1e-2, 10, 60))]),
    "the preset": (Language, lambda model: gw.presets.transformer(model, steps=60)),
    "prodigy": (Language, gw.prodigy()),
    "fine-tuning": (Language, gw.adamw(1e-5)),
    "early in a warm-up": (Language, gw.adamw(schedules.warmup_cosine(1e-4, 10**5, 10**6))),
    "a long cool-down": (perceptron, gw.adamw(lambda n: 1e-2 * 0.1 ** max(n - 5, 0))),
    "a frozen group": (perceptron, [gw.adamw(), gw.override(lr_scale=0.0, on="1.*")]),
    "sgd on convolutions": (convolutions, gw.sgd(0.05, momentum=0.9, weight_decay=5e-4)),
    "lora": (adapted, gw.adamw(1e-2)),
    "lora with sgd": (adapted, gw.sgd(0.1)),
    "a clip of scaled gradients": (
        perceptron,
        [gw.scale_grad(1e-3), gw.clip_norm(0.01), gw.adam()],
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_silent(name):
    build, recipe = HEALTHY[name]
    model = build()

    opt = trained(model, [recipe(model) if callable(recipe) else recipe, gw.monitor()])

    assert opt.diagnose() == ""


def test_the_end_of_a_resumed_cool_down_is_healthy():
    model = perceptron()
    recipe = [gw.monitor(), gw.adamw(lambda n: 1e-2 if n < 5 else 1e-9 * 0.99**n)]
    opt = gw.Optimizer(model, recipe)
    opt.load_state_dict(trained(model, recipe, 5).state_dict())

    train(model, opt, 20)

    assert opt.diagnose() == ""


FAULTS = {
    "one rate too high": (
        Language,
        [gw.adamw(3e-3), gw.override(lr_scale=100, on="blocks.1.linear1.weight")],
        r"Updates far too large in blocks\.1\.linear1\.weight: ",
    ),
    "some rates too low": (
        Language,
        [gw.adamw(3e-3), gw.override(lr_scale=1e-3, on="blocks.*.linear2.*")],
        r"Updates far too small in blocks\.\{0,1\}\.linear2\.weight: ",
    ),
    "all rates too low": (
        perceptron,
        gw.adamw(1e-8),
        r"Updates far too small in \{1,3,5\}\.weight",
    ),
    "deep sigmoids": (
        lambda: perceptron(10, nn.Sigmoid),
        gw.adam(),
        r"Vanished gradients in \{1,3,[5.]+,[79]\}\.weight: ",
    ),
    "a tight clip": (
        perceptron,
        [gw.clip_norm(0.01), gw.adamw()],
        "The clip is always on: .* 100%",
    ),
}


@pytest.mark.parametrize("is_thinned", [False, True], ids=["whole", "thinned"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_the_only_finding(name, is_thinned, monkeypatch):
    build, recipe, pattern = FAULTS[name]
    if is_thinned:
        monkeypatch.setattr(history, "_MOST", 16)

    opt = trained(build(), [recipe, gw.monitor()], 40)

    assert re.fullmatch(f"{pattern}.*", opt.diagnose())


def test_dead_activations():
    model = perceptron()
    nn.init.constant_(model[3].bias, -100)

    text = trained(model, [gw.monitor(), gw.sgd(0.1)], 20).diagnose()

    assert re.fullmatch(r"Vanished gradients in \{1,3,5\}\.weight: .* exactly 0\..*", text)


def spiky(recipe, steps=60):
    model = perceptron()
    faulty = {25: model[3].weight, 26: model[3].weight, 47: model[1].bias}
    return trained(
        model, recipe, steps, lambda step: faulty[step].sum() * step if step in faulty else 0
    )


@pytest.mark.parametrize(
    ("recipe", "most"),
    [
        ([gw.monitor(), gw.clip_norm(1.0), gw.adamw()], 1024),
        ([gw.clip_norm(1.0), gw.monitor(), gw.adamw()], 1024),
        ([gw.monitor(), gw.clip_norm(1.0), gw.adamw()], 16),
    ],
    ids=["before the clip", "after the clip", "thinned"],
)
def test_spikes_are_named_with_their_parameters(recipe, most, monkeypatch):
    monkeypatch.setattr(history, "_MOST", most)

    opt = spiky(recipe)

    found = re.findall(r"^Spike at step (\d+): .* in (\S+) \(100%", opt.diagnose(), re.MULTILINE)
    assert found == [("26", "3.weight"), ("47", "1.bias")]
    assert len(opt.diagnose().splitlines()) == 2
    assert copy.deepcopy(opt).diagnose() == opt.diagnose()


def test_a_spike_in_a_call_that_accumulate_holds():
    text = spiky([gw.monitor(), gw.accumulate(2), gw.adamw()]).diagnose()

    assert re.search(r"Spike at step 24: .* in 1\.bias", text)


def test_a_spike_outside_the_monitor_is_blamed_on_nobody():
    text = spiky([gw.monitor(on="5.*"), gw.adamw()], 30).diagnose()

    assert re.fullmatch(r"Spike at step 26: .* times the usual\.", text)


@pytest.mark.parametrize("lacks", [["sources"], ["sources", "extents"]], ids=str)
def test_the_history_of_an_earlier_release(lacks):
    opt = spiky([gw.monitor(), gw.adamw()])
    state, opened = copy.deepcopy(opt.__getstate__()), object.__new__(gw.Optimizer)
    for key in lacks:
        del state["gradweld"]["monitor"][key]

    opened.__setstate__(state)

    assert opened.diagnose() == opt.diagnose() != ""


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
def test_skips_are_a_finding_unless_a_loss_scale_needs_them(loss_scale):
    model = perceptron()

    def extra(step):
        return model[3].bias.sum() * math.nan if step in (3, 9) else 0

    opt = trained(model, [gw.monitor(), gw.adamw()], 25, extra, loss_scale=loss_scale)

    expected = "Skipped: 2 steps. The last was step 9, for the gradient of 3.bias."
    assert opt.diagnose() == ("" if loss_scale else expected)


def test_a_group_that_joins_on_the_way():
    model = perceptron()
    opt = trained(model, [gw.monitor(), gw.freeze("1.*"), gw.adamw()], 20)
    opt.unfreeze("1.*", lr=1e-9)
    train(model, opt, 10)

    assert re.fullmatch(r"Updates far too small in 1\.weight: .*", opt.diagnose())


def test_what_it_needs():
    assert "seen 3 updates" in trained(perceptron(), [gw.monitor(), gw.sgd()], 3).diagnose()
    for opt in gw.Optimizer(perceptron(), gw.sgd()), gw.optim.SGD([nn.Parameter(torch.ones(1))]):
        with pytest.raises(gw.RecipeError, match=r"gw\.monitor\(\)"):
            opt.diagnose()
