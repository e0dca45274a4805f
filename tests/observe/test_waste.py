"""The warnings for steps that cannot train the model, and the healthy runs that have none."""

import copy
import re
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import gradweld as gw
from gradweld import schedules
from gradweld.engine import waste
from tests.distributed import language
from tests.distributed.layouts import LAYOUTS, in_layouts


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x))


class Mixture(Net):
    def __init__(self, name, choose):
        super().__init__()
        self.name, self.choose, self.calls = name, choose, 0
        self.add_module(name, nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, x):
        self.calls += 1
        return self.head(self.get_submodule(self.name)[self.choose(self.calls)](self.body(x)))


class Adapted(nn.Module):
    """Wraps a layer as peft does."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer, self.lora = layer.requires_grad_(False), nn.Linear(3, 4, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora(x)


def warned(model, opt, steps=140, after=None):
    x = torch.ones(3).to(next(model.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            model(x).sin().sum().backward()
            opt.step()
            if after:
                after()
            model.zero_grad()
    return [str(warning.message) for warning in caught]


def assert_once(messages, pattern):
    assert len(messages) == 1, messages
    assert re.search(pattern, messages[0]), messages[0]


SHORT = schedules.warmup_cosine(0.1, 2, 5)


@pytest.mark.parametrize(
    ("recipe", "pattern"),
    [
        (gw.sgd(SHORT), r"sgd on body\.weight.* ended at update 5,"),
        ([gw.adam(SHORT, on="head.*"), gw.sgd()], r"adam on head\.weight, head\.bias has"),
        (gw.sgd(lr_scale=SHORT), "ended at update 5,"),
        (gw.sgd(lambda n: 0.1 * (n < 5)), "schedule gives 0"),
        (gw.sgd(schedules.milestones(0.1, [5], factor=0)), "schedule gives 0"),
        (gw.sgd(lr_scale=0.0), "lr_scale is 0"),
        ([gw.accumulate(2), gw.sgd(0.0)], "lr is 0"),
    ],
)
def test_a_rate_that_stays_at_zero(recipe, pattern, device):
    model = Net().to(device)

    assert_once(warned(model, gw.Optimizer(model, recipe)), pattern)


@pytest.mark.parametrize("stepped", [True, False], ids=["ran out", "never stepped"])
def test_a_torch_scheduler_that_stays_at_zero(stepped):
    model = Net()
    opt = gw.optim.SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.LambdaLR(opt, lambda n: float(0 < n < 5))

    assert_once(warned(model, opt, after=stepped and scheduler.step), "Its scheduler has run out")


@pytest.mark.parametrize(
    "recipe",
    [
        gw.sgd(schedules.warmup_cosine(0.1, 130, 139)),
        gw.sgd(schedules.warmup_linear(0.1, 2, 5, per_epoch=100)),
        gw.sgd(schedules.piecewise([0.0, 0.1], at=[500])),
        gw.sgd(schedules.warmup_cosine(0.1, 2, 5, end=0.01)),
        gw.sgd(lambda n: 0.01 * (n % 16)),
        [gw.sgd(), gw.override(lr_scale=0.0, on="body.*")],
        [gw.sgd(schedules.piecewise([0.1, 0.0], at=[5]), on="body.*"), gw.sgd()],
        [gw.freeze("body.*"), gw.sgd()],
        [gw.accumulate(200), gw.sgd(SHORT)],
    ],
    ids=str,
)
def test_warm_ups_last_steps_and_frozen_groups_are_healthy(recipe):
    model = Net()

    assert not warned(model, gw.Optimizer(model, recipe))


BUILDERS = {
    "recipe": lambda model: gw.Optimizer(model, [gw.adamw()]),
    "drop-in": lambda model: gw.optim.SGD(model.parameters(), lr=0.01),
    "in backward": lambda model: gw.Optimizer(model, [gw.adamw()], update_in_backward=True),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_parameters_that_never_get_a_gradient(kind, device):
    model = Net()
    model.spare, model.frozen = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False)
    opt = BUILDERS[kind](model.to(device))

    names = r"#\{4,5\} .*\(2, 4\)" if kind == "drop-in" else r"spare\.weight, spare\.bias\."
    assert_once(warned(model, opt, 250), f"^2 trainable .* updates: {names}")


@pytest.mark.parametrize(
    ("kind", "name", "choose"),
    [("recipe", "experts", lambda _: 0), ("drop-in", "branches", lambda n: n % 2)],
)
def test_idle_experts_are_healthy_and_hide_no_other_layer(kind, name, choose):
    model = Mixture(name, choose)
    assert not warned(model, BUILDERS[kind](model))

    model.spare = nn.Linear(7, 7, bias=False)
    assert_once(warned(model, BUILDERS[kind](model)), "^1 trainable parameter never")


def test_a_resumed_run_knows_what_has_had_a_gradient():
    model = Net()
    opt = BUILDERS["recipe"](model)
    warned(model, opt, 3)
    resumed = BUILDERS["recipe"](model)
    resumed.load_state_dict(opt.state_dict())
    model.body.register_forward_hook(lambda _, __, out: out.detach())

    assert not warned(model, resumed)


def test_a_layer_that_is_unfrozen_late_gets_its_time():
    model = Net()
    model.spare = nn.Linear(7, 7).requires_grad_(False)
    opt = BUILDERS["recipe"](model)
    assert not warned(model, opt, 100)
    model.spare.requires_grad_(True)

    assert not warned(model, opt, 90)
    assert_once(warned(model, opt, 100), r"spare\.weight")


def with_adapter(model):
    model.requires_grad_(False).body = Adapted(model.body)
    return model


def converted(model):
    return model.to("meta").to_empty(device="cpu")


@pytest.mark.parametrize(
    ("kind", "change", "pattern"),
    [
        ("recipe", copy.deepcopy, r"body\.weight.*If the model was copied"),
        ("recipe", with_adapter, r"go to body\.lora\.weight, which"),
        ("drop-in", copy.deepcopy, "If the model was copied"),
        ("drop-in", converted, "If the model was copied"),
        ("drop-in", with_adapter, "If the model was copied"),
    ],
)
@pytest.mark.parametrize("resumed", [False, True])
def test_an_optimizer_on_the_wrong_copy(kind, change, pattern, resumed):
    model = Net()
    opt = BUILDERS[kind](model)
    if resumed:
        warned(model, opt, 3)
        opt.load_state_dict(opt.state_dict())

    assert_once(warned(change(model), opt, 50), f"^20 steps in a row .*{pattern}")


def test_an_optimizer_that_has_trained_may_pause_or_be_frozen():
    model = Net()
    opt = BUILDERS["drop-in"](model.body)
    assert not warned(model, opt, 3) + warned(Net(), opt, 90) + warned(model, opt, 1)

    model.body.requires_grad_(False)
    assert not warned(model, opt)
    model.body.requires_grad_(True)
    assert_once(warned(Net(), opt), "^100 steps in a row")


def test_an_adapter_beside_layers_that_still_train(device):
    model = Net().to(device)
    opt = BUILDERS["recipe"](model)
    model.body = Adapted(model.body).to(device)

    assert_once(warned(model, opt), r"not being trained.* body\.lora\.weight, which")


@pytest.mark.parametrize("fused", [False, True])
def test_an_adapter_with_an_optimizer_of_its_own_is_healthy(fused):
    model = Net()
    opt = BUILDERS["recipe"](model)
    model.body = Adapted(model.body)
    other = torch.optim.AdamW(model.body.lora.parameters(), fused=fused)

    assert not warned(model, opt, after=other.step)


def test_a_healthy_step_has_no_observer_and_is_seldom_looked_at(monkeypatch):
    looks, look = [], waste.Waste.look
    monkeypatch.setattr(waste.Waste, "look", lambda *args: looks.append(look(*args)))
    model = Net()
    opt = BUILDERS["recipe"](model)

    assert not warned(model, opt, 160)
    assert (len(looks), opt._engine.observers) == (10, [])


@in_layouts("fsdp", "1f1b")
def test_on_ranks_only_the_unused_layer_is_named(layout):
    model = language.make_model()
    model.first.spare = nn.Linear(7, 7, bias=False).double()
    split = LAYOUTS[layout][1](model)
    split.micro_batches, opt = 1, split.optimizer([gw.sgd()])

    with (
        mock.patch.object(waste, "_SHORTEST_GAP", 10),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        split.train(opt, [language.batch(0)] * 18)

    found = re.findall(r"never had a gradient in 1\d updates: (\S+)\. ", " ".join(map(str, seen)))
    assert found == ["first.spare.weight"] * hasattr(split.model, "first")
