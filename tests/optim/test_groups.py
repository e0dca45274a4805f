"""What callers and schedulers do to a drop-in's groups gives torch's result."""

import collections
import copy
import fractions
import types

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

import gradweld as gw
from tests.models import through_disk
from tests.optim import pairs
from tests.optim.pairs import assert_alike, both, build, listed, step, steps, weight, weights


def layers():
    return [{"params": [p], "lr_scale": 0.5**depth} for depth, p in enumerate(weights())]


def decay_by_layer(opt):
    """The loop of MAE and timm, with a warm-up from 0."""
    for seed, rate in enumerate([0.0, 0.01, 0.02, 0.015]):
        for group in opt.param_groups:
            group["lr"] = rate * group["lr_scale"]
        step(opt, seed)
    return opt


def test_layer_wise_decay_is_applied_once_and_without_a_warning(name):
    both(name, lambda cls: decay_by_layer(build(cls, layers())))


def test_a_recipe_refuses_to_apply_layer_wise_decay_twice():
    opt = gw.Optimizer(layers(), [gw.adamw()])

    with pytest.raises(gw.RecipeError, match="multiply by lr_scale again"):
        decay_by_layer(opt)

    # The warm-up's first rate is 0.
    assert opt.report.updates == 1


def test_a_drop_in_ignores_an_lr_scale_that_nobody_applies(name):
    both(name, lambda cls: steps(build(cls, layers()), 3))


def test_groups_change_in_the_middle_of_a_weighted_window():
    def run(cls):
        opt = cls(weights(), lr=0.1)
        loss = sum(p.square().sum() for p in listed(opt))
        opt.backward(loss, weight=8) if cls is gw.optim.SGD else loss.backward()
        del opt.param_groups[0]["params"][0]
        opt.step()
        return opt

    both("SGD", run)


def test_a_scheduler_that_ends_just_below_zero_runs(name):
    def run(make):
        opt = make(weights())
        scheduler = lr_scheduler.LinearLR(opt, 0.9, 0.0, 30)
        for seed in range(32):
            step(opt, seed)
            scheduler.step()
        assert -1e-16 < opt.param_groups[0]["lr"] < 0
        return opt

    expected = listed(run(lambda params: torch.optim.SGD(params, lr=0.1)))

    for make in gw.optim.SGD, lambda params, lr: gw.Optimizer(params, [gw.sgd(lr=lr)]):
        torch.testing.assert_close(listed(run(lambda p, make=make: make(p, lr=0.1))), expected)


def test_a_recipe_still_refuses_a_negative_rate():
    opt = gw.Optimizer(weights(), [gw.sgd()])
    opt.param_groups[0]["lr"] = -1e-9

    with pytest.raises(gw.RecipeError, match="lr must be"):
        step(opt, 0)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("SGD", {"lr": -0.01, "momentum": -0.3, "weight_decay": -0.1}),
        ("SGD", {"nesterov": True, "momentum": 0}),
        ("SGD", {"nesterov": True, "momentum": 0.5, "dampening": 0.2}),
        ("SGD", {"nesterov": None, "maximize": 1}),
        ("RMSprop", {"momentum": -0.5}),
        ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.3}),
        ("Adagrad", {"initial_accumulator_value": 5.0}),
    ],
    ids=str,
)
def test_a_groups_values_are_taken_as_torch_takes_them(name, values):
    both(name, lambda cls: steps(build(cls, [{"params": weights(), **values}]), 3))


def test_adamw_refuses_to_couple_its_decay():
    opt = gw.optim.AdamW(weights(), weight_decay=0.1)
    opt.param_groups[0]["decoupled_weight_decay"] = False

    with pytest.raises(gw.RecipeError, match=r"Use gw\.optim\.Adam"):
        step(opt, 0)


def test_the_callers_dicts_are_the_groups_and_defaults_fill_new_ones(name):
    def run(cls):
        a, b, c, _ = weights()
        opt = build(cls, groups := [{"params": a}, {"params": iter([b])}])
        opt.defaults["lr"] = 0.05
        opt.add_param_group(added := {"params": [c]})
        steps(opt, 1)
        groups[0]["lr"], added["weight_decay"] = 0.1, 0.3
        return steps(opt, [1])

    both(name, run)


def test_empty_groups_and_tensors_that_cannot_be_trained_keep_their_places(name):
    def run(cls):
        opt = build(cls, [{"params": []}])
        steps(opt, 1).add_param_group({"params": []})
        codes = nn.Parameter(torch.arange(4), requires_grad=False)
        opt.add_param_group({"params": [codes, *weights()]})
        return steps(opt, 2)

    ours, theirs = both(name, run)
    saved = through_disk(ours.state_dict())
    ours.load_state_dict(through_disk(theirs.state_dict()))
    theirs.load_state_dict(saved)

    assert_alike(steps(ours, [2]), steps(theirs, [2]))


def test_a_schedule_given_as_the_rate_reaches_later_groups():
    a, b, *_ = weights()
    opt = steps(gw.optim.SGD([{"params": [a]}], lr=lambda n: 0.1 / (n + 1)), 2)
    opt.add_param_group({"params": [b]})
    opt.param_groups[0]["params"].append(weight((2,), 0))

    assert [group["lr"] for group in steps(opt, 2).param_groups] == [0.025, 0.025]


def test_a_parameter_listed_twice_gets_a_warning_and_one_update():
    a, b, *_ = weights()
    with pytest.warns(UserWarning, match="a parameter group with duplicate parameters") as caught:
        ours, theirs = gw.optim.Adam([a, b, a]), torch.optim.Adam(copy.deepcopy([a, b, a]))
    once = torch.optim.Adam(copy.deepcopy([a, b]))
    for opt in ours, once:
        for p in listed(opt):
            p.grad = p.detach().cos()
        opt.step()
    theirs.load_state_dict(through_disk(ours.state_dict()))
    ours.load_state_dict(through_disk(theirs.state_dict()))

    assert caught[0].filename == __file__
    torch.testing.assert_close([a, b], listed(once))
    torch.testing.assert_close(ours.state[a]["exp_avg"], once.state[listed(once)[0]]["exp_avg"])


def test_a_tensor_that_retains_its_gradient_can_be_trained():
    both("SGD", lambda cls: steps(cls([_retaining()], lr=0.1), 2))


def _retaining():
    tensor = weight((3,), 0) * 2
    tensor.retain_grad()
    return tensor


@pytest.mark.parametrize(
    "values",
    [
        {"lr": np.float32(0.25), "betas": np.array([0.5, 0.75]), "amsgrad": np.True_},
        {"lr": np.array(0.25), "betas": OmegaConf.create([0.5, 0.75]), "amsgrad": np.int64(1)},
        {"lr": fractions.Fraction(1, 4), "betas": collections.deque([0.5, 0.75]), "amsgrad": 1},
        {"lr": 0.25, "betas": torch.tensor([0.5, 0.75]), "amsgrad": torch.tensor(True)},
    ],
    ids=["numpy", "config", "fraction", "tensor"],
)
@pytest.mark.parametrize("where", ["constructor", "group", "edit", "recipe"])
def test_values_of_other_types_work_and_are_saved_as_plain_ones(values, where):
    extra = {"note": OmegaConf.create({"tags": ["a"]}), "best": np.float64(1.5)}
    group = collections.OrderedDict(params=weights(), **extra, **values if where == "group" else {})
    if where == "recipe":
        opt = gw.Optimizer([types.MappingProxyType(group)], [gw.adam(**values)])
    else:
        opt = gw.optim.Adam([group], **values if where == "constructor" else {})
    if where == "edit":
        opt.param_groups[0].update(values)
    expected = torch.optim.Adam(weights(), lr=0.25, betas=(0.5, 0.75), amsgrad=True)

    saved = through_disk(steps(opt, 2).state_dict())
    opt.load_state_dict(types.MappingProxyType(saved))

    torch.testing.assert_close(listed(steps(opt, [2])), listed(steps(expected, 3)))
    assert {key: saved["param_groups"][0][key] for key in extra} == {
        "note": {"tags": ["a"]},
        "best": 1.5,
    }


def test_an_array_in_a_group_may_change_in_place():
    opt, expected = gw.optim.SGD(weights()), torch.optim.SGD(weights(), lr=0.1)
    opt.param_groups[0]["lr"] = rate = np.array(0.1)
    for each in opt, expected:
        steps(each, 1)
    rate[...] = expected.param_groups[0]["lr"] = 0.3

    torch.testing.assert_close(listed(steps(opt, [1])), listed(steps(expected, [1])))


def test_stats_without_a_monitor_is_no_attribute():
    assert not hasattr(gw.optim.SGD(weights()), "stats")


def test_a_subclass_sees_each_group_of_the_constructor(name):
    def run(cls):
        class Halving(cls):
            def add_param_group(self, group):
                super().add_param_group(group)
                self.param_groups[-1]["lr"] = self.defaults["lr"] / 2 ** len(self.param_groups)

        Halving.__name__ = name
        a, b, c, _ = weights()
        opt = build(Halving, iter([{"params": a}, {"params": iter([b])}]))
        opt.add_param_group({"params": c})
        return steps(opt, 2)

    both(name, run)


def test_groups_that_another_optimizer_has_filled():
    def run(cls):
        groups = [{"params": weights()}]
        (gw.optim if cls is gw.optim.AdamW else torch.optim).Adam(groups, lr=0.5)
        return steps(cls(groups), 2)

    ours, _ = both("AdamW", run)

    with pytest.warns(UserWarning, match="those of another optimizer"):
        gw.Optimizer(ours.param_groups, [gw.sgd(lr=0.01)])


@pytest.mark.parametrize("name", sorted(set(pairs.NAMES) - {"AdamW"}))
def test_the_defaults_build_another_optimizer(name):
    ours, theirs = pairs.classes(name)
    defaults = ours(weights(), lr=0.3).defaults

    assert ours(weights(), **defaults).defaults == theirs(weights(), **defaults).defaults


def test_a_refused_group_can_be_mended_and_given_again():
    a, b, *_ = weights()
    groups = [{"params": iter([a]), "differentiable": True}]
    with pytest.raises(gw.RecipeError, match="differentiable"):
        gw.optim.Adam(groups, lr=0.5)
    del groups[0]["differentiable"]
    opt, group = gw.optim.Adam(groups, lr=0.1), {"params": iter([b]), "betas": (1.0, 0.9)}
    with pytest.raises(gw.RecipeError, match="betas"):
        opt.add_param_group(group)

    opt.add_param_group(group | {"betas": (0.5, 0.9)})

    assert [(len(g["params"]), g["lr"]) for g in opt.param_groups] == [(1, 0.1), (1, 0.1)]
