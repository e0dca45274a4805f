"""The logic of benchmarks/race, and the settings that it stores."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import gradweld as gw
from benchmarks.race import contenders, data, models, records, results, search, tuning
from benchmarks.race.crossing import crossing, median, steps_to
from benchmarks.race.tasks import TASKS, Task, usual
from benchmarks.race.training import Run
from gradweld.recipe.parameters import collect
from gradweld.transforms.presets.roles import Role, sort

STORED = [(task, rival) for task in usual("cpu") for rival in contenders.RIVALS]
STORED.append(("demo", "adamw"))


def counting():
    rows = (torch.arange(64)[:, None] + torch.arange(9)) % 16
    return data.Data(*[data.Rows(rows[:, :-1], rows[:, 1:])] * 2)


TINY = Task("tiny", partial(models.GPT2, vocabulary=16, context=8), counting, 16, 1, 16, 10, 7)


@pytest.mark.parametrize(("steps", "lengths"), [(150, [100, 130, 169]), (70, [100, 76, 58])])
def test_runs_are_made_until_two_enclose_the_loss(steps, lengths):
    made = []

    def loss(length):
        made.append(length)
        return 9 - math.log(length)

    assert steps_to(9 - math.log(steps), loss, 100, limit=1000) == pytest.approx(steps)
    assert made == lengths


def test_a_lucky_short_run_does_not_count():
    assert crossing({50: 3.0, 100: 1.9, 200: 2.1}, 2.0) is None
    assert round(crossing({50: 3.0, 100: 1.9, 200: 2.1, 400: 1.9}, 2.0)) == 283


def test_a_diverged_short_run_gives_the_length_of_the_long_one():
    assert crossing({100: math.inf, 200: 1.0}, 2.0) == 200


def test_a_contender_that_never_arrives_counts_as_the_slowest():
    never = steps_to(2.0, lambda _: 3.0, 100, limit=200)
    assert math.isnan(never)
    assert median([2.0, never, 1.5]) == 1.5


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
def test_each_stored_rival_is_the_best_of_eight_or_more_and_its_rate_is_at_no_edge(task, rival):
    record = records.load(TASKS[task])
    tried = [trial.setting for trial in record.tried(rival)]
    assert record.lengths[rival] == TASKS[task].length(rival)
    assert len({tuple(setting.items()) for setting in tried}) >= 8
    edges = search.edges(record.best(rival).setting, tried)
    # A search that starts from another task's result does not reach the later axes.
    assert "lr" not in edges if TASKS[task].like else edges == []


def test_muon_steps_a_convolution_as_the_matrix_of_its_filters():
    setting = dict.fromkeys(search.GRID, 0.5) | {"decay": 0.0, "warmup": 0.0}
    model = models.ResNet(8, 1, classes=3)
    weight = model.blocks[0].branch[0].weight
    update, before = contenders.muon(setting, model, 10), weight.detach().clone()
    model(torch.randn(16, 1, 8, 8)).square().mean().backward()
    update()
    assert weight.grad is None
    assert 0.3 < torch.linalg.matrix_norm((weight - before).flatten(1), 2) < 0.65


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
        paused.advance(3).final_loss()
    assert paused.advance().final_loss() == whole.advance().final_loss() < math.log(16)


def test_a_tiny_task_is_tuned_once_and_raced_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="no tuned rivals"):
        results.race([TINY], "cpu", tmp_path)
    with torch.random.fork_rng():
        tuning.tune(TINY, "cpu", tmp_path, ["adamw", "muon"], trials=3)
        record = records.load(TINY, tmp_path)
        tuning.tune(TINY, "cpu", tmp_path, ["adamw", "muon"], trials=3)
        untimed = results.race([TINY], "cpu", tmp_path, is_timed=False)
        lines = (tmp_path / "tiny.jsonl").read_text()
        timed = results.race([TINY], "cpu", tmp_path)
    assert records.load(TINY, tmp_path) == record
    assert len(record.tried("adamw")) == 3
    assert "NOT TRIED ON BOTH SIDES" in capsys.readouterr().out

    assert (tmp_path / "tiny.jsonl").read_text() == lines
    assert lines.count('"adamw"') == lines.count('"muon"') == 3
    assert untimed.items() < timed.items()
    assert timed["tiny", "adamw", "time"] > 0
    with pytest.raises(SystemExit, match="another --tuned folder"):
        records.load(replace(TINY, steps=11), tmp_path)
