"""`gw.optim`: the same code gives the same result as with `torch.optim`."""

import copy
import inspect

import pytest
import torch

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    snapshot,
    through_disk,
    train,
    twins,
)

# Positional arguments after the parameters, none of them at its default.
ARGUMENTS = {
    "SGD": (0.05, 0.8, 0.1, 0.2),
    "Adam": (0.01, (0.7, 0.8), 1e-3, 0.2, True),
    "AdamW": (0.01, (0.7, 0.8), 1e-3, 0.2, True),
    "RMSprop": (0.005, 0.8, 1e-3, 0.2, 0.5, True),
    "Adagrad": (0.05, 0.1, 0.2, 0.3, 1e-3),
    "Adadelta": (0.5, 0.8, 1e-3, 0.2),
    "Adamax": (0.01, (0.7, 0.8), 1e-3, 0.2),
}


@pytest.fixture(params=ARGUMENTS)
def name(request):
    return request.param


@pytest.fixture
def classes(name):
    return getattr(gw.optim, name), getattr(torch.optim, name)


def assert_same_run(classes, run):
    models = twins()
    start = flat(models[0])
    for model, cls in zip(models, classes, strict=True):
        run(model, cls)
    assert_same_change(*models, start)


def test_the_signature_is_torchs(classes):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(cls).parameters.values()
            if p.kind is not p.VAR_KEYWORD
        ]
        for cls in classes
    )

    assert ours == theirs


def test_the_groups_hold_torchs_parameters_and_values(classes):
    model = make_net()

    def groups():
        return [
            {"params": model.head.parameters(), "lr": 0.5, "tag": "head"},
            {"params": model.conv.weight},
            {"params": model.norm.parameters()},
        ]

    ours, theirs = (cls(groups()) for cls in classes)

    assert isinstance(ours, gw.Optimizer)
    for group, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert_identical({key: group.get(key, "absent") for key in expected}, expected)


def test_the_defaults_are_the_constructors_and_not_the_first_groups(classes):
    ours, theirs = (cls([{"params": make_net().parameters(), "lr": 0.5}], 0.1) for cls in classes)

    assert ours.defaults["lr"] == theirs.defaults["lr"]


@pytest.mark.parametrize("given", ["defaults", "positional", "maximize"])
def test_the_result_is_torchs(name, classes, given):
    arguments = () if given == "defaults" else ARGUMENTS[name]
    options = {"maximize": True, "foreach": False} if given == "maximize" else {}

    def run(model, cls):
        train(model, cls(model.parameters(), *arguments, **options), 5)

    assert_same_run(classes, run)


@pytest.mark.parametrize("named", [False, True])
def test_groups_added_later_and_scheduled(name, classes, named):
    def run(model, cls):
        def of(layer):
            module = model.get_submodule(layer)
            return list(module.named_parameters(layer) if named else module.parameters())

        groups = [{"params": of("head"), "lr": 0.02}, {"params": of("conv"), "weight_decay": 0}]
        opt = cls(groups, *ARGUMENTS[name])
        train(model, opt, 2, after_step=model.zero_grad)
        opt.add_param_group({"params": of("hidden"), "lr": 0.003})
        opt.add_param_group({"params": of("norm")})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.7)
        train(model, opt, range(2, 6), after_step=scheduler.step)

    assert_same_run(classes, run)


def test_a_checkpoint_with_groups_moves_both_ways(name, classes):
    def run(model, cls):
        parameters, saved = list(model.parameters()), None
        for leg, each in enumerate([classes[1], cls, classes[1]]):
            groups = [{"params": parameters[3:], "lr": 0.02}, {"params": parameters[:3]}]
            opt = each(groups, *ARGUMENTS[name])
            if saved:
                opt.load_state_dict(saved)
            train(model, opt, range(2 * leg, 2 * leg + 2))
            saved = through_disk(opt.state_dict())

    assert_same_run(classes, run)


def test_a_deep_copy_goes_on_alone(classes):
    model = make_net()
    opt = classes[0](model.parameters())
    train(model, opt, 1)
    copied = copy.deepcopy((model, opt))

    train(*copied, 2)
    train(model, opt, 2)

    assert_identical(snapshot(*copied), snapshot(model, opt))


def test_further_keywords_go_to_the_optimizer(classes):
    model = make_net()
    opt = classes[0](model.parameters(), nonfinite="raise")

    with pytest.raises(gw.NonFiniteError):
        train(model, opt, 1, before_step=lambda: model.head.bias.grad.fill_(torch.nan))


@pytest.mark.parametrize("options", [{"differentiable": True}, {"lr": -1}], ids=str)
def test_what_cannot_be_done_is_refused(classes, options):
    with pytest.raises(gw.RecipeError, match=next(iter(options))):
        classes[0](make_net().parameters(), **options)


def test_a_parameter_cannot_join_twice(classes):
    model = make_net()
    opt = classes[0](model.parameters())

    with pytest.raises(ValueError, match=r"more than one|already|twice"):
        opt.add_param_group({"params": model.head.parameters()})

    assert len(opt.param_groups) == 1
