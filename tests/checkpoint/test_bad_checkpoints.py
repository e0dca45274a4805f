"""Checkpoints that are truncated, damaged, foreign or newer, and those of an edited recipe."""

import copy
from contextlib import suppress

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.params.progress import FORMAT
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    randn,
    set_gradients,
    through_disk,
    train,
    twins,
)
from tests.recipes import smooth


def trained(steps):
    parameters = make_parameters([(2, 20), (3,)], torch.bfloat16)
    recipe = [gw.accumulate(2), gw.adamw(on="p0"), gw.sgd(momentum=0.9), gw.ema(0.9)]
    opt = gw.Optimizer(parameters, recipe, state_dtype=torch.int8, rounding="exact")
    for seed in range(steps):
        set_gradients(parameters, seed)
        opt.step()
    return opt


def paths(value, path=()):
    """The way to everything in nested dicts and lists."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*path, key)
        yield from paths(value[key], (*path, key))


def damaged(saved, path, junk):
    saved = holder = copy.deepcopy(saved)
    for key in path[:-1]:
        holder = holder[key]
    if junk is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = junk
    return saved


JUNK = {
    "missing": ...,
    "None": None,
    "text": "text",
    "negative": -1,
    "NaN": float("nan"),
    "a list": [[]],
    "a dict": {"a": 1},
    "a tensor": torch.ones(5),
    "a sparse tensor": torch.ones(3).to_sparse(),
}


SOME = ("missing", "a list", "NaN")


def may_be_accepted(path, junk):
    """What a checkpoint of torch's, or one that was not rounded exactly, would lack too."""
    # SGD's group has betas only for the sake of torch's schedulers.
    if "declared" in path or "int8" in path or path[:3] == ("param_groups", 1, "betas"):
        return True
    if path[0] == "state":
        return path[-1] == "weight_low" and junk in ("missing", "None")
    return len(path) == 3 and path[-1] != "params" and junk == "missing"


@pytest.mark.parametrize(
    "junk", [pytest.param(junk, marks=[pytest.mark.slow] * (junk not in SOME)) for junk in JUNK]
)
def test_damage_anywhere_is_refused_and_changes_nothing(junk):
    saved, opt = through_disk(trained(3).state_dict()), trained(1)
    before = through_disk(opt.state_dict())

    for path in paths(saved):
        if not may_be_accepted(path, junk):
            with suppress(gw.CheckpointError):
                opt.load_state_dict(damaged(saved, path, JUNK[junk]))
                pytest.fail(f"{path} was accepted")

    assert_identical(opt.state_dict(), before)


def newer(saved):
    saved["param_groups"][-1]["gradweld"] = {"format": FORMAT + 1}
    return saved


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: {"state": saved["state"]}, "truncated: it has no 'param_groups'"),
        (lambda saved: saved | {"param_groups": saved["param_groups"][:1]}, "in no group"),
        (lambda saved: {"optimizer": saved, "epoch": 3}, r"keys begin \['optimizer', 'epoch'\]"),
        (lambda saved: torch.amp.GradScaler("cpu").state_dict(), "not an optimizer's"),
        (lambda saved: [saved], "got list"),
        (newer, f"format {FORMAT + 1}, which is newer.*Upgrade"),
    ],
    ids=["no groups", "a group cut off", "a whole run's", "a scaler's", "a list", "newer"],
)
def test_the_cause_is_given_however_lenient_the_load(change, cause, strict):
    saved, opt = through_disk(trained(3).state_dict()), trained(1)
    before = through_disk(opt.state_dict())

    with pytest.raises(gw.CheckpointError, match=cause):
        opt.load_state_dict(change(saved), strict=strict)

    assert_identical(opt.state_dict(), before)


def test_a_tensor_whose_storage_was_cut_short_is_not_read():
    saved = through_disk(trained(3).state_dict())
    saved["state"][0]["ema"] = saved["state"][0]["ema"].clone()
    saved["state"][0]["ema"].untyped_storage().resize_(8)

    with pytest.raises(gw.CheckpointError, match="ema of p0"):
        trained(1).load_state_dict(saved)


def keys(labels):
    return {label.split(": ")[1] for label in labels}


MOMENTS = {"exp_avg", "exp_avg_sq"}
EDITS = {
    "a transform put in front": (lambda: [gw.clip_value(1.0), *base()], set(), set()),
    "a transform taken out": (lambda: base()[1:], set(), {"smooth/smooth"}),
    "the average taken out": (lambda: base()[:-1], set(), {"ema", "ema_step"}),
    "an override added": (lambda: [*base(), gw.override(lr_scale=0.5, on="p1")], set(), set()),
    "accumulate added": (
        lambda: [gw.accumulate(2), *base()],
        {"accumulated", "accumulated_calls"},
        set(),
    ),
    "another rule": (
        lambda: [smooth(), gw.sgd(momentum=0.9), gw.ema(0.9)],
        {"momentum_buffer", "step"},
        {*MOMENTS, "step"},
    ),
    "a rule that needs one more moment": (
        lambda: [smooth(), gw.adamax(), gw.ema(0.9)],
        {"exp_avg", "exp_inf", "step"},
        {*MOMENTS, "step"},
    ),
    "amsgrad turned on": (
        lambda: [smooth(), gw.adamw(amsgrad=True), gw.ema(0.9)],
        {"max_exp_avg_sq"},
        set(),
    ),
    # The old average divided by a fresh mass would be many times the weights.
    "the average debiased": (
        lambda: [*base()[:-1], gw.ema(0.9, debias=True)],
        {"ema", "ema_step", "ema_mass"},
        {"ema", "ema_step"},
    ),
    "a rule that shares only the name of a moment": (
        lambda: [smooth(), gw.lion(lr=0.1), gw.ema(0.9)],
        {"exp_avg", "step"},
        {"exp_avg", "exp_avg_sq", "step"},
    ),
    "a rule with the same moments": (
        lambda: [smooth(), gw.ademamix(), gw.ema(0.9)],
        {"exp_avg_slow"},
        set(),
    ),
}


def base():
    return [smooth(), gw.adamw(), gw.ema(0.9)]


@pytest.mark.parametrize("edit", EDITS)
def test_strict_false_after_an_edit_keeps_what_applies_and_names_the_rest(edit):
    recipe, new, dropped = EDITS[edit]
    parameters = make_parameters([(4, 5), (3,)])
    old = gw.Optimizer(parameters, base())
    set_gradients(parameters, 0)
    old.step()
    opt = gw.Optimizer(parameters, recipe())

    loaded = opt.load_state_dict(through_disk(old.state_dict()), False, hyperparameters=False)

    assert (keys(loaded.new), keys(loaded.dropped)) == (new, dropped)
    for p in parameters.values():
        assert opt.state[p].keys() == old.state[p].keys() - dropped | new
        for key, value in opt.state[p].items():
            assert_identical(value, torch.zeros_like(value) if key in new else old.state[p][key])
    assert opt.report.updates == 1
    opt.step()


def test_strict_false_with_a_new_head_is_torch_with_the_heads_state_deleted():
    def new_head(model):
        model.head = nn.Linear(19, 7).double()
        nn.init.ones_(model.head.bias)
        model.head.weight.data = randn((7, 19), 0)

    model, reference = twins()
    opt, reference_opt = (
        gw.Optimizer(model, [gw.adamw()]),
        torch.optim.AdamW(reference.parameters()),
    )
    train(model, opt, 2)
    train(reference, reference_opt, 2)
    saved, reference_saved = opt.state_dict(), reference_opt.state_dict()
    del reference_saved["state"][6], reference_saved["state"][7]
    new_head(model)
    new_head(reference)
    start = flat(model)
    opt, reference_opt = (
        gw.Optimizer(model, [gw.adamw()]),
        torch.optim.AdamW(reference.parameters()),
    )

    loaded = opt.load_state_dict(saved, strict=False)
    reference_opt.load_state_dict(reference_saved)
    train(model, opt, 2)
    train(reference, reference_opt, 2)

    assert {label.split(".")[0] for label in loaded.new + loaded.dropped} == {"head"}
    assert_same_change(model, reference, start)


def test_the_average_of_a_weight_that_changed_shape_starts_from_the_new_weight():
    def one_step(parameters, saved=None):
        opt = gw.Optimizer(parameters, [gw.sgd(lr=0.0), gw.ema(0.9)])
        if saved:
            opt.load_state_dict(saved, strict=False)
        set_gradients(parameters, 0)
        opt.step()
        return opt

    parameters = make_parameters([(7,)])

    opt = one_step(parameters, one_step(make_parameters([(5,)])).state_dict())

    assert_identical(opt.averaged_state_dict()["p0"], parameters["p0"].detach())
