"""`on=`, `freeze` and `override`: which parameter gets what."""

import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradweld as gw
from tests.models import (
    TiedNet,
    assert_same_change,
    flat,
    make_net,
    set_gradients,
    train,
    twins,
)


def selected(model, on, wrapped=None):
    """The names of the parameters that move when only the selected ones have a rate."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    recipe = [gw.sgd(lr=0.0), gw.override(lr=1.0, on=on)]
    opt = gw.Optimizer(model if wrapped is None else wrapped, recipe)
    set_gradients(model, 0)
    opt.step()
    return " ".join(name for name, p in model.named_parameters() if not p.equal(before[name]))


@pytest.mark.parametrize(
    ("on", "names"),
    [
        ("head.bias", "head.bias"),
        ("h*t", "hidden.weight head.weight"),
        ("[cn]o??.bias", "conv.bias norm.bias"),
        (re.compile(r"(conv|head)\.w.*"), "conv.weight head.weight"),
        (nn.Linear, "hidden.weight hidden.bias head.weight head.bias"),
        (lambda name, p: name != "norm.bias" and p.shape == (19,), "hidden.bias norm.weight"),
        (["conv.bias", nn.LayerNorm], "conv.bias norm.weight norm.bias"),
        (gw.vectors, "conv.bias hidden.bias norm.weight norm.bias head.bias"),
        (gw.matrices, "conv.weight hidden.weight head.weight"),
        (gw.vectors & "*.weight", "norm.weight"),
        ("h*" & ~gw.matrices, "hidden.bias head.bias"),
        (gw.select(nn.Conv2d) | "head.bias", "conv.weight conv.bias head.bias"),
        (~gw.select("h*", nn.LayerNorm), "conv.weight conv.bias"),
        (gw.restored({"head.bias": torch.ones(5), "head.weight": torch.ones(9, 19)}), "head.bias"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_each_selector_selects(on, names):
    assert selected(make_net(), on) == names


@pytest.mark.parametrize("on", ["head", "weight", re.compile("head"), re.compile("bias")], ids=str)
def test_a_pattern_must_match_the_whole_name(on):
    with pytest.raises(gw.RecipeError, match="matches no parameter"):
        selected(make_net(), on)


def test_a_class_selects_its_own_parameters_and_not_its_childrens():
    model = make_net()
    model.gain = nn.Parameter(torch.ones(()))

    assert selected(model, type(model)) == "gain"
    assert "gain" in selected(model, gw.vectors)


@pytest.mark.parametrize("given", [lambda m: m, lambda m: m.named_parameters()], ids=["", "named"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: torch.compile(m, backend="eager"),
        lambda m: nn.DataParallel(m),
        lambda m: nn.ModuleDict({"head": checkpoint_wrapper(m.head)}),
    ],
    ids=["compile", "replicated", "checkpointed"],
)
def test_wrappers_are_no_part_of_a_name(wrap, given):
    model = make_net()

    assert selected(model, "head.weight", given(wrap(model))) == "head.weight"


@pytest.mark.parametrize("name", ["embed.*", "lm_head.*"])
def test_a_tied_weight_answers_to_each_name_and_is_updated_once(name):
    model = TiedNet().double()
    opt = gw.Optimizer(model, [gw.sgd(lr=0.5, on=name), gw.sgd(lr=0.0)])
    set_gradients(model, 0)
    expected = model.embed.weight.detach() - 0.5 * model.embed.weight.grad

    opt.step()

    torch.testing.assert_close(model.lm_head.weight.detach(), expected)
    assert opt.report.grad_norm == pytest.approx(flat(p.grad for p in model.parameters()).norm())


def test_any_name_of_a_tied_weight_freezes_it():
    model = TiedNet()
    opt = gw.Optimizer(model, [gw.freeze("lm_head.*"), gw.sgd()])

    assert [id(p) for p in opt.param_groups[0]["params"]] == list(map(id, model.mix.parameters()))


def test_frozen_parameters_are_out_of_updates_norms_and_state(backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    recipe = [gw.clip_norm(0.1), gw.sgd(lr=0.1, weight_decay=0.1), gw.ema(0.9), gw.freeze("h*")]
    opt = gw.Optimizer(model, recipe, backend=backend)
    rest = [*reference.conv.parameters(), *reference.norm.parameters()]
    torch_opt = torch.optim.SGD(rest, lr=0.1, weight_decay=0.1)

    train(model, opt, 3)
    train(reference, torch_opt, 3, before_step=lambda: nn.utils.clip_grad_norm_(rest, 0.1))

    assert_same_change(model, reference, start)
    assert len(opt.state_dict()["state"]) == len(rest)
    assert model.head.weight.requires_grad


def test_stop_gradient_turns_requires_grad_off():
    model = make_net()

    gw.Optimizer(model, [gw.freeze("conv.*", stop_gradient=True), gw.sgd()])

    assert [p.requires_grad for p in model.parameters()] == [False] * 2 + [True] * 6


def test_the_first_rule_and_the_last_override_win():
    model, reference = twins()
    start = flat(model)
    recipe = [
        gw.override(weight_decay=0.3, on="h*"),
        [[gw.sgd(lr=0.2, on="head.*")], gw.sgd(lr=0.1, weight_decay=0.1)],
        gw.override(weight_decay=0.0, lr_scale=0.5, on=gw.vectors),
    ]
    groups = [
        {
            "params": [p],
            "lr": (0.2 if name.startswith("head") else 0.1) * (0.5 if p.ndim < 2 else 1),
            "weight_decay": 0.0 if p.ndim < 2 else 0.3 if name.startswith("h") else 0.1,
        }
        for name, p in reference.named_parameters()
    ]

    train(model, gw.Optimizer(model, recipe), 3)
    train(reference, torch.optim.SGD(groups), 3)

    assert_same_change(model, reference, start)


def test_there_is_one_group_for_each_rule_and_set_of_overrides_in_recipe_order():
    recipe = [
        gw.adamw(lr=0.01, on="h*"),
        gw.sgd(lr=0.1),
        gw.override(lr_scale=0.5, on="head.*"),
    ]

    groups = gw.Optimizer(make_net(), recipe).param_groups

    assert [(g["lr"], g["lr_scale"], g["param_names"]) for g in groups] == [
        (0.01, 1, ["hidden.weight", "hidden.bias"]),
        (0.01, 0.5, ["head.weight", "head.bias"]),
        (0.1, 1, ["conv.weight", "conv.bias", "norm.weight", "norm.bias"]),
    ]
