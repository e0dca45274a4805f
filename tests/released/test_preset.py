"""A run that the released preset saved goes on under today's, with its moments and its count."""

import copy

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

import gradweld as gw
from tests.models import flat
from tests.released import stored
from tests.released.runs import AFTER, BEFORE
from tests.released.test_every_way import rebuilt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

MOMENTS = "momentum_buffer", "exp_avg", "exp_avg_sq", "row_mean_square", "step"


def by_name(saved):
    pairs = (zip(g["param_names"], g["params"], strict=True) for g in saved["param_groups"])
    return {name: saved["state"][number] for each in pairs for name, number in each}


@pytest.mark.parametrize("way", ["state_dict", "flat", "nested"])
@pytest.mark.parametrize("name", stored.RETUNED)
def test_it_keeps_its_moments_and_its_count(name, way):
    saved = stored.read(name)
    model, parameters, opt = rebuilt(name, saved)
    if way == "state_dict":
        assert opt.load_state_dict(saved["state_dict"]).dropped == []
    else:
        # The changelog's step, since the preset now keeps more state.
        planner = DefaultLoadPlanner(allow_partial_load=True)
        stored.load_distributed(model, opt, way == "flat", saved[way], planner)

    found = by_name(opt.state_dict())
    for key, state in by_name(saved["state_dict"]).items():
        assert state.keys() <= {*MOMENTS}
        assert all(found[key][moment].equal(value) for moment, value in state.items())
    before = flat(parameters)
    stored.STORED[name].train(parameters, opt, range(BEFORE, BEFORE + AFTER))
    assert opt.report.updates == saved["later"]["counts"][0]
    ours, theirs = flat(parameters) - before, flat(saved["later"]["weights"]) - before
    assert torch.cosine_similarity(ours, theirs, 0) > 0.3


def moved(saved, name, rule):
    """The checkpoint, as if the release had given this parameter its other rule."""
    saved = copy.deepcopy(saved)
    (source,) = (group for group in saved["param_groups"] if name in group["param_names"])
    target = next(g for g in saved["param_groups"] if g["gradweld_rule"]["name"] == rule)
    place = source["param_names"].index(name)
    for key in "params", "param_names":
        target[key].append(source[key].pop(place))
    state = saved["state"][target["params"][-1]]
    moment = state.get("momentum_buffer", state.get("exp_avg"))
    keys = ["momentum_buffer"] if rule == "muon" else ["exp_avg", "exp_avg_sq"]
    saved["state"][target["params"][-1]] = {"step": state["step"]} | dict.fromkeys(keys, moment)
    saved["param_groups"] = [group for group in saved["param_groups"] if group["params"]]
    return saved, moment


@pytest.mark.parametrize(
    ("name", "was", "key"),
    [("blocks.0.up.weight", "adamw", "momentum_buffer"), ("head.weight", "muon", "exp_avg")],
)
def test_a_parameter_that_is_sorted_anew_keeps_its_momentum(name, was, key):
    saved = stored.read("net.preset")
    _, parameters, opt = rebuilt("net.preset", saved)
    checkpoint, moment = moved(saved["state_dict"], name, was)

    opt.load_state_dict(checkpoint)

    state = opt.state[parameters[name]]
    assert state[key].equal(moment)
    assert state["step"] == by_name(checkpoint)[name]["step"]
    before = parameters[name].detach().clone()
    parameters[name].grad = torch.zeros_like(before)
    opt.step()
    rate = next(group["lr"] for group in opt.param_groups if name in group["param_names"])
    assert 0 < (parameters[name] - before).abs().max() < 2 * rate


def test_a_weight_that_is_cut_anew_keeps_its_momentum():
    saved, name = stored.read("net.long_preset"), "blocks.0.attention.in_proj_weight"
    _, parameters, opt = rebuilt("net.long_preset", saved)
    state = by_name(saved["state_dict"])[name]
    state["row_mean_square"] = state["row_mean_square"].reshape(-1, 1)

    opt.load_state_dict(saved["state_dict"])

    assert opt.state[parameters[name]]["momentum_buffer"].equal(state["momentum_buffer"])
    assert opt.state[parameters[name]]["step"] == state["step"]


def test_another_recipes_run_is_still_refused():
    _, _, opt = rebuilt("net.preset", stored.read("net.preset"))
    with pytest.raises(gw.CheckpointError, match="saved by adamw"):
        opt.load_state_dict(stored.read("net.cautious_decay")["state_dict"])
