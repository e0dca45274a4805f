"""A recipe that cannot be right is refused, by name, and nothing changes."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import flat, make_net, set_gradients, train, unchanged

NAN = float("nan")


def test_the_errors_extend_pythons_own():
    assert issubclass(gw.RecipeError, ValueError)
    assert issubclass(gw.CheckpointError, ValueError)
    assert issubclass(gw.NonFiniteError, FloatingPointError)


BAD_RECIPES = {
    "negative lr": (lambda: gw.adamw(lr=-1), r"adamw.*lr.*-1"),
    "NaN lr": (lambda: gw.sgd(lr=NAN), r"sgd.*lr.*nan"),
    "lr as text": (lambda: gw.adamw(lr="3e-4"), r"adamw.*lr.*number"),
    "beta of 1": (lambda: gw.adam(betas=(0.9, 1.0)), r"adam.*betas"),
    "one beta": (lambda: gw.adam(betas=0.9), r"adam.*betas"),
    "negative eps": (lambda: gw.adamw(eps=-1e-8), r"adamw.*eps"),
    "negative decay": (lambda: gw.adamw(weight_decay=-0.1), r"adamw.*weight_decay"),
    "nesterov without momentum": (lambda: gw.sgd(nesterov=True), r"sgd.*nesterov.*momentum"),
    "misspelt argument": (lambda: gw.adamw(weight_decy=0.1), r"weight_decy.*weight_decay"),
    "missing argument": (lambda: [gw.clip_norm(), gw.sgd()], r"clip_norm.*max_norm"),
    "negative max_norm": (lambda: [gw.clip_norm(-1), gw.sgd()], r"clip_norm.*max_norm"),
    "unknown scope": (lambda: [gw.clip_norm(1, per="layer"), gw.sgd()], r"per.*'tensor'"),
    "negative bound": (lambda: [gw.clip_value(-1), gw.sgd()], r"clip_value.*bound"),
    "decay above 1": (lambda: [gw.sgd(), gw.ema(1.5)], r"ema.*decay"),
    "clip after the rule": (lambda: [gw.adamw(), gw.clip_norm(1)], r"\[clip_norm, adamw\]"),
    "average first": (
        lambda: [gw.ema(0.9), gw.clip_norm(1), gw.sgd()],
        r"\[clip_norm, sgd, ema\]",
    ),
    "no rule": (lambda: [gw.clip_norm(1)], "no rule"),
    "transform not called": (lambda: [gw.adamw], r"adamw\(\.\.\.\)"),
    "not a transform": (lambda: ["adamw"], "list of transforms"),
    "uncovered parameter": (lambda: gw.sgd(on=~gw.select("norm.bias")), r"norm\.bias has no rule"),
    "shadowed rule": (lambda: [gw.adamw(), gw.sgd(on="head.*")], r"sgd.*no parameter"),
    "rule of frozen parameters": (
        lambda: [gw.freeze("head.*"), gw.sgd(on="head.*"), gw.adamw()],
        r"sgd.*no parameter",
    ),
    "misspelt pattern": (lambda: [gw.freeze("haed.weight"), gw.sgd()], r"haed.*'head\.weight'"),
    "one misspelt pattern of two": (
        lambda: [gw.freeze(["conv.*", "nrom.bias"]), gw.sgd()],
        r"nrom.*'norm\.bias'",
    ),
    "absent class": (lambda: [gw.freeze(nn.Embedding), gw.sgd()], r"Embedding.*LayerNorm"),
    "empty intersection": (
        lambda: [gw.clip_norm(1, on=gw.vectors & gw.matrices), gw.sgd()],
        r"clip_norm.*no parameter",
    ),
    "not a selector": (lambda: gw.sgd(on=3), "on="),
    "`and` of selectors": (lambda: gw.sgd(on=gw.vectors and "head.*"), "&"),
    "key of another rule": (
        lambda: [gw.sgd(on="conv.*"), gw.adamw(), gw.override(momentum=0.5, on="head.*")],
        r"override.*momentum",
    ),
    "bad override": (lambda: [gw.sgd(), gw.override(lr_scale=-1)], r"override.*lr_scale"),
    "two averages": (lambda: [gw.sgd(), gw.ema(0.9), gw.ema(0.5)], r"ema.*conv\.weight"),
}


@pytest.mark.parametrize("case", BAD_RECIPES)
def test_a_bad_recipe_is_refused_and_leaves_the_model_alone(case):
    recipe, message = BAD_RECIPES[case]
    model = make_net()
    before = flat(model)

    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(model, [gw.freeze("hidden.bias", stop_gradient=True), recipe()])

    assert flat(model).equal(before)
    assert model.hidden.bias.requires_grad


@pytest.mark.parametrize(
    ("option", "value"),
    [("backend", "cuda"), ("nonfinite", "warn"), ("max_skips", -1), ("average", "yes")],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(gw.RecipeError, match=f"{option}.*{value}"):
        gw.Optimizer(make_net(), [gw.sgd()], **{option: value})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda p: [], "no parameters"),
        (lambda p: p, "Parameter"),
        (lambda p: {p}, "ordered"),
        (lambda p: [{"params": [p]}, {"params": [p]}], "more than one"),
        (lambda p: {"a": p, "b": nn.Parameter(p.data[1:])}, "shares memory"),
        (lambda p: {"doubled": p * 2}, "doubled"),
        (lambda p: {"phase": nn.Parameter(p.data.cfloat().conj())}, r"phase.*complex"),
    ],
    ids=["none", "bare tensor", "set", "in two groups", "overlapping", "not a leaf", "conjugate"],
)
def test_parameters_that_cannot_be_trained_are_refused(given, message):
    parameters = given(nn.Parameter(torch.ones(4)))

    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(parameters, [gw.sgd()])


def test_a_pattern_needs_names():
    with pytest.raises(gw.RecipeError, match="named_parameters"):
        gw.Optimizer(make_net().parameters(), [gw.freeze("head.*"), gw.sgd()])


@pytest.mark.parametrize("value", [-1.0, NAN, "0.1"])
def test_a_bad_value_in_the_last_group_stops_the_whole_step(value):
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(), gw.override(lr_scale=0.5, on="head.*")])
    train(model, opt, 1)
    opt.param_groups[-1]["weight_decay"] = value

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"adamw.*weight_decay"):
        train(model, opt, 1)


def test_a_parameter_without_a_rule_raises_when_it_gets_a_gradient():
    model = make_net()
    model.head.requires_grad_(False)
    opt = gw.Optimizer(model, [gw.sgd(on=~gw.select("head.*"))])
    train(model, opt, 1)
    model.head.requires_grad_(True)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"head\.weight"):
        train(model, opt, 1)


def test_a_resized_weight_is_refused_rather_than_overrun(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.adamw()], backend=backend)
    train(model, opt, 1)
    model.head.bias.data = model.head.bias.new_zeros(500)
    set_gradients(model, 0)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"head\.bias"):
        opt.step()


def test_a_spelt_out_name_is_pointed_to_its_initials():
    with pytest.raises(gw.RecipeError, match="The nearest are 'lr'"):
        gw.adamw(learning_rate=1e-3)
