"""The logic of benchmarks/race, and the settings that it stores."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import gradweld as gw
from benchmarks.race import contenders, data, models, records, search, timed, tuning
from benchmarks.race.crossing import Finish, crossing, next_length
from benchmarks.race.tasks import TASKS, Task, usual
from benchmarks.race.training import Run
from gradweld.recipe.parameters import collect
from gradweld.transforms.presets.roles import Role, sort

STORED = [(task, rival) for task in usual("cpu") for rival in contenders.RIVALS]
STORED.append(("demo", "adamw"))


def counting():
    rows = (torch.arange(64)[:, None] + torch.arange(9)) % 16
    return data.Data(*[data.Rows(rows[:, :-1], rows[:, 1:])] * 2)


TINY = Task("tiny", partial(models.GPT2, vocabulary=16, context=8), counting, 16, 1, 16, 10)


def finishes(**losses):
    return [Finish(int(key[1:]), int(key[1:]) / 10, loss) for key, loss in losses.items()]


def test_a_crossing_is_exact_where_the_loss_falls_with_the_logarithm_of_time():
    runs = [Finish(steps, steps / 10, 9 - math.log(steps)) for steps in (400, 100, 200)]
    assert crossing(runs, 9 - math.log(300))[:2] == (300, pytest.approx(30))


@pytest.mark.parametrize(("target", "length"), [(1.0, 260), (4.0, 76), (2.5, None)])
def test_a_loss_outside_the_runs_takes_another_run_and_no_extrapolation(target, length):
    runs = finishes(n100=3.0, n200=2.0)
    assert (crossing(runs, target) is None) == (length is not None)
    assert next_length(runs, target, limit=1000) == length


def test_a_lucky_short_run_does_not_count():
    assert crossing(finishes(n50=3.0, n100=1.9, n200=2.1), 2.0) is None
    assert crossing(finishes(n50=3.0, n100=1.9, n200=2.1, n400=1.9), 2.0).steps == 283


def test_a_diverged_short_run_gives_the_time_of_the_long_one():
    assert crossing(finishes(n100=math.inf, n200=1.0), 2.0).steps == 200


def test_a_contender_that_never_arrives_has_no_speed_up():
    heat = {"adamw": finishes(n100=2.0), "gradweld": finishes(n100=3.0, n200=2.5)}
    assert next_length(heat["gradweld"], 2.0, limit=200) is None
    assert math.isnan(*timed.speedups([heat], "adamw"))


@pytest.mark.parametrize("start", [1e-4, 0.0047, 1.0])
def test_the_search_ends_at_the_minimum_and_has_tried_both_sides(start):
    tried = []

    def loss(setting):
        tried.append(setting)
        bowl = math.log(setting["lr"] / 0.0047) ** 2 + (setting["beta1"] - 0.9) ** 2
        return bowl if setting["lr"] < 0.1 else math.inf

    best = search.descend(loss, {"lr": start, "beta1": 0.5}, ["lr", "beta1"])
    assert best == {"lr": 0.0047, "beta1": 0.9}
    assert search.edges(best, tried) == []


def test_a_best_value_at_an_edge_is_named_unless_nothing_lies_beyond_it():
    best = {"lr": 0.01, "beta2": 0.95, "decay": 0.0, "warmup": 0.0}
    tried = [best, {**best, "lr": 0.001}, {**best, "decay": 0.1}]
    tried += [{**best, "beta2": beta} for beta in (0.9, 0.99)]
    assert search.edges(best, tried) == ["lr", "warmup"]


@pytest.mark.parametrize(("task", "rival"), STORED)
def test_each_stored_rival_is_the_best_of_ten_or_more_and_at_no_edge(task, rival):
    record = records.load(TASKS[task])
    tried = [trial.setting for trial in record.tried(rival)]
    assert len({tuple(setting.items()) for setting in tried}) >= 10
    assert search.edges(record.best(rival).setting, tried) == []


@pytest.mark.parametrize("name", TASKS)
def test_the_rivals_have_the_presets_groups(name):
    with torch.device("meta"):
        model = TASKS[name].model(TASKS[name].width, 2)
    roles = sort(model, collect(model)[0].parameters, None).roles
    hidden, (outer, _) = contenders.groups(dict.fromkeys(search.GRID, 0.0), model)
    for group, role in (hidden, Role.HIDDEN), (outer, Role.OUTER):
        assert set(group["params"]) == {p.tensor for p in roles if roles[p] is role}


def test_the_rivals_can_have_the_presets_schedule():
    ours = gw.schedules.warmup_stable_decay(1.0, 20, 100, 40, start=1 / 21)
    theirs = [contenders.rate_factor(step, 100, warmup=0.2, cooldown=0.5) for step in range(101)]
    assert theirs == pytest.approx([ours(step) for step in range(101)])


@pytest.mark.parametrize("model", [models.Llama, models.GPT2])
def test_the_language_models_cannot_see_their_targets(model):
    model, tokens = model(32, 1, vocabulary=16, context=8), torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 0
    changed = (torch.sub(*model(tokens)).abs() > 1e-6).any(-1)
    assert changed.tolist() == [False] * 5 + [True] * 3


def test_taking_turns_does_not_change_a_run():
    with torch.random.fork_rng():
        whole, paused = (Run(TINY, counting(), contenders.preset, 6, seed=1) for _ in range(2))
    with pytest.raises(AssertionError, match="mid-schedule"):
        paused.advance(0.5).final_loss()
    assert paused.advance().final_loss() == whole.advance().final_loss() < math.log(16)


def test_a_tiny_task_is_tuned_once_and_raced(tmp_path, capsys):
    with pytest.raises(SystemExit, match="no tuned rivals"):
        timed.race([TINY], "cpu", tmp_path)
    with torch.random.fork_rng():
        tuning.tune(TINY, "cpu", tmp_path, ["adamw", "muon"], trials=3)
        record = records.load(TINY, tmp_path)
        tuning.tune(TINY, "cpu", tmp_path, ["adamw", "muon"], trials=3)
        timed.race([TINY], "cpu", tmp_path, tmp_path / "results.json")
    assert records.load(TINY, tmp_path) == record
    assert len(record.tried("adamw")) == 3
    assert "NOT TRIED ON BOTH SIDES" in capsys.readouterr().out

    results = json.loads((tmp_path / "results.json").read_text())["tiny"]
    assert len({seed["adamw"][0]["loss"] for seed in results["seeds"]}) == 3
    assert all(len(seed["muon"]) > 1 < len(seed["gradweld"]) for seed in results["seeds"])
    with pytest.raises(SystemExit, match="another --tuned folder"):
        records.load(replace(TINY, steps=11), tmp_path)
