"""Runs without an end, cooling down on demand, and extending a run."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.checkpoint.ways import carry
from tests.models import assert_identical, flat, randn

PRESETS = pytest.mark.parametrize("preset", [gw.presets.pretrain, gw.presets.finetune])


def start(preset, *more, **keywords):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), *(nn.Linear(8, 8) for _ in range(2)), nn.Linear(8, 9))
    return model, gw.Optimizer(model, [*preset(model, **keywords), *more], backend="torch")


def train(model, opt, steps):
    """The rates of all groups, in each update."""
    rates = []
    for _ in range(steps):
        for number, p in enumerate(model.parameters()):
            p.grad = randn(p.shape, number + 10 * opt.report.updates).float()
        opt.step()
        rates.append([group["lr"] for group in opt.param_groups])
    return torch.tensor(rates, dtype=torch.float64)


def resumed(model, opt, preset, load=None, **keywords):
    twin, new = start(preset, **keywords)
    twin.load_state_dict(model.state_dict())
    assert new.load_state_dict(copy.deepcopy(opt.state_dict()), **load or {}) == ([], [])
    return twin, new


@PRESETS
def test_a_run_without_an_end_holds_its_rate_until_it_is_cooled_down(preset):
    model, opt = start(preset, steps=None, warmup=2)
    rates = train(model, opt, 5)
    assert (rates[0] < rates[2]).all()
    assert rates[2].equal(rates[4])

    opt.cool_down(4)

    shares = torch.tensor([1, 0.75, 0.5, 0.25], dtype=torch.float64)
    torch.testing.assert_close(train(model, opt, 4), shares[:, None] * rates[4])
    before = flat(model)
    assert not train(model, opt, 2).any()
    assert flat(model).equal(before)


def test_cooling_down_gives_the_run_of_a_schedule_that_was_planned_so():
    def planned(_, total):
        return [gw.adamw(gw.schedules.warmup_stable_decay(0.1, 2, total, 4))]

    runs = [start(planned, total=total) for total in (9, 1000)]
    train(*runs[0], 9)
    train(*runs[1], 5)
    runs[1][1].cool_down(4)
    train(*runs[1], 4)
    assert_identical(flat(runs[0][0]), flat(runs[1][0]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["pickle", "file", "flat", "nested"])
@pytest.mark.parametrize("ramp", ["cooling", "extending"])
def test_a_run_resumes_bit_for_bit_on_its_way_to_another_rate(ramp, how):
    keywords = {"steps": None, "warmup": 4}
    model, opt = start(gw.presets.pretrain, steps=6)
    train(model, opt, 5)
    model, opt = resumed(model, opt, gw.presets.pretrain, **keywords)
    if ramp == "cooling":
        opt.cool_down(5)
    train(model, opt, 2)

    if how == "pickle":
        twin, new = pickle.loads(pickle.dumps((model, opt)))
    else:
        twin, new = start(gw.presets.pretrain, **keywords)
        twin.load_state_dict(model.state_dict())
        carry(how, (model, opt), (twin, new))

    assert train(twin, new, 3).equal(train(model, opt, 3))
    assert_identical(flat(twin), flat(model))


@PRESETS
@pytest.mark.parametrize("steps", [3000, None])
def test_an_extended_run_keeps_its_state_and_reaches_the_new_rate_in_one_warmup(preset, steps):
    model, opt = start(preset, steps=10)
    saved = train(model, opt, 9)[-1]
    wanted = train(*start(preset, steps=steps, warmup=4), 15)[9:]

    twin, new = resumed(model, opt, preset, steps=steps, warmup=4)

    assert_identical(new.state_dict()["state"], opt.state_dict()["state"])
    shares = torch.tensor([0.2, 0.4, 0.6, 0.8, 1, 1], dtype=torch.float64)[:, None]
    torch.testing.assert_close(train(twin, new, 6), saved + shares * (wanted - saved))
    assert new.report.updates == 15


def test_an_extended_run_takes_the_new_numbers_but_keeps_an_edit():
    model, opt = start(gw.presets.pretrain, steps=10)
    opt.param_groups[0]["weight_decay"] = 0.5
    train(model, opt, 3)

    _, new = resumed(model, opt, gw.presets.pretrain, steps=3000)

    fresh = start(gw.presets.pretrain, steps=3000)[1].param_groups[0]
    assert new.param_groups[0]["momentum"] == fresh["momentum"] > opt.param_groups[0]["momentum"]
    assert new.param_groups[0]["slow_momentum"] == fresh["slow_momentum"]
    assert new.param_groups[0]["weight_decay"] == 0.5


def test_an_extension_that_is_shorter_than_a_warmup_still_ends_at_0():
    model, opt = start(gw.presets.pretrain, steps=10)
    train(model, opt, 9)
    twin, new = resumed(model, opt, gw.presets.pretrain, steps=11, warmup=5)
    rates = train(twin, new, 4)
    assert rates[:2].all()
    assert not rates[2:].any()


def test_a_cooled_run_goes_on_if_it_is_loaded_without_its_hyperparameters():
    model, opt = start(gw.presets.pretrain, steps=None, warmup=3)
    peak = train(model, opt, 4)[-1]
    opt.cool_down(3)
    train(model, opt, 3)

    load = {"hyperparameters": False}
    rates = train(*resumed(model, opt, gw.presets.pretrain, load, steps=None, warmup=3), 4)

    assert all((a < b).all() for a, b in pairwise(rates))
    assert rates[-1].equal(peak)


def test_a_part_that_is_unfrozen_in_a_cooldown_ends_with_the_rest():
    model, opt = start(gw.presets.pretrain, gw.freeze("0.*"), steps=None, warmup=0)
    opt.cool_down(4)
    train(model, opt, 2)
    opt.unfreeze("0.*")
    rates = train(model, opt, 2)
    torch.testing.assert_close(rates[1], rates[0] / 2)


@pytest.mark.parametrize("steps", [0, -1, 0.1, True, None])
def test_a_cooldown_takes_a_count(steps):
    with pytest.raises(gw.RecipeError, match="whole number of updates"):
        start(gw.presets.pretrain, steps=None)[1].cool_down(steps)


def test_a_rate_without_a_schedule_cannot_cool_down():
    with pytest.raises(gw.RecipeError, match="lr of sgd has none"):
        start(lambda _: [gw.sgd(0.1)])[1].cool_down(3)


@PRESETS
@pytest.mark.parametrize("keyword", [{"warmup": 0.1}, {"warmup": 1.0}, {"cooldown": 10}])
def test_a_run_without_an_end_has_no_shares_and_no_planned_cooldown(preset, keyword):
    with pytest.raises(gw.RecipeError, match="with steps=None"):
        start(preset, steps=None, **keyword)
