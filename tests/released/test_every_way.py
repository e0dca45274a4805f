"""However a release stored a run, the run must open whole and go on as it did then."""

from unittest.mock import ANY

import pytest
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

import gradweld as gw
from tests.distributed import language
from tests.distributed.worlds import on_ranks as in_world
from tests.models import assert_identical, assert_same_change, flat
from tests.released import on_ranks, stored, upgrades
from tests.released.runs import AFTER, BEFORE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WAYS = pytest.mark.parametrize("way", ["flat", "nested"])


def assert_goes_on(name, saved, parameters, opt):
    run, expected = stored.STORED[name], saved["later"]
    starts = {key: flat(parameters) for key in ("weights", "averaged")}
    if "model" in expected:
        starts |= {key: flat(module.state_dict()) for key, module in parameters.modules.items()}
        starts["averaged"] = starts["model"]

    run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))

    found = stored.full_outcome(parameters, opt)
    assert found.keys() == expected.keys()
    assert found["counts"] == upgrades.counts(name, saved["state_dict"], expected)
    for key in expected.keys() - {"counts"}:
        if flat(expected[key]).equal(starts[key]):
            assert flat(found[key]).equal(starts[key])
        else:
            assert_same_change(found[key], expected[key], starts[key], run.tolerance)


def rebuilt(name, saved):
    run = stored.STORED[name]
    parameters, opt = run.build(run.first_weights())
    modules = stored.modules_of(parameters)
    modules.load_state_dict(saved["modules"])
    return modules["model"], parameters, opt


@pytest.mark.parametrize("name", stored.STORED)
def test_a_pickle(name):
    saved = stored.read(name)

    parameters, opt = stored.from_pickle(saved["pickle"])

    found = upgrades.without_origin(opt.state_dict())
    assert_identical(found, upgrades.state_dict(name, saved["state_dict"]))
    assert vars(opt.report) == {"estimated_lr": ANY, "skipped_by": None} | saved["report"]
    assert_goes_on(name, saved, parameters, opt)


@pytest.mark.parametrize("name", sorted(stored.WITH_NAMES.difference(stored.RETUNED)))
def test_a_state_dict(name):
    saved = stored.read(name)
    _, parameters, opt = rebuilt(name, saved)

    assert opt.load_state_dict(saved["state_dict"]) == ([], [])

    assert_goes_on(name, saved, parameters, opt)


@pytest.mark.sampled
@WAYS
@pytest.mark.parametrize("name", sorted(stored.WITH_NAMES.difference(stored.RETUNED)))
def test_a_distributed_checkpoint(name, way):
    saved = stored.read(name)
    model, parameters, opt = rebuilt(name, saved)
    if name == "net.unfrozen":
        # Such a checkpoint fills only the state that the optimizer has, so the docs ask for this.
        opt.unfreeze("blocks.0.*")
        opt.unfreeze("embed.*", lr=0.01)

    # The changelog's step for a run that left its statistics live, which they no longer are.
    planner = DefaultLoadPlanner(allow_partial_load=name == "net.live_buffers")

    stored.load_distributed(model, opt, way == "flat", saved[way], planner)

    assert_goes_on(name, saved, parameters, opt)


@WAYS
def test_a_distributed_checkpoint_that_lacks_an_unfrozen_layers_state_is_refused(way):
    saved = stored.read("net.unfrozen")
    model, _, opt = rebuilt("net.unfrozen", saved)

    with pytest.raises(gw.CheckpointError, match=r"trained blocks\.0.* opt\.unfreeze"):
        stored.load_distributed(model, opt, way == "flat", saved[way])


def test_a_run_that_left_its_statistics_live_does_so_after_further_resumes():
    saved = stored.read("net.live_buffers")
    model, _, opt = rebuilt("net.live_buffers", saved)
    opt.load_state_dict(saved["state_dict"])
    files = stored.as_distributed(model, opt, flat=True)
    model, parameters, opt = rebuilt("net.live_buffers", saved)

    stored.load_distributed(model, opt, True, files)

    assert_goes_on("net.live_buffers", saved, parameters, opt)


def assert_goes_on_from_ranks(name, way, wrapped, rank, ranks):
    saved, start = stored.read(f"ranks.{name}"), on_ranks.first_model().state_dict()
    model, opt = on_ranks.build(name if wrapped else None)

    stored.load_distributed(model, opt, way == "flat", saved[way])
    on_ranks.train(model, opt, range(BEFORE, BEFORE + AFTER), rank, ranks)

    language.assert_same_change(language.weights(model), saved["later"]["weights"], start)
    with opt.averaged():
        language.assert_same_change(language.weights(model), saved["later"]["averaged"], start)


@WAYS
@pytest.mark.parametrize("name", on_ranks.ON_RANKS)
def test_a_checkpoint_of_two_ranks_in_one_process(name, way):
    assert_goes_on_from_ranks(name, way, False, 0, 1)


@WAYS
@pytest.mark.parametrize("name", on_ranks.ON_RANKS)
@in_world(2)
def test_a_checkpoint_of_two_ranks_on_two(name, way):
    assert_goes_on_from_ranks(name, way, True, dist.get_rank(), 2)


def test_every_file_has_its_run():
    runs = {*stored.STORED, *(f"ranks.{name}" for name in on_ranks.ON_RANKS)}

    assert set(stored.FOLDER.iterdir()) == set(map(stored.path_of, runs))


@pytest.mark.parametrize("name", ["net.views", "net.live_buffers", "soap", "state_int8"])
def test_a_full_state_dict(name):
    saved = stored.read(name)
    model, parameters, opt = rebuilt(name, saved)
    whole, groups = saved["state_dict"], saved["state_dict"]["param_groups"]
    for group in groups:
        for number, key in zip(group["params"], group["param_names"], strict=True):
            whole["state"][key] = whole["state"].pop(number)
        group["params"] = group["param_names"]

    set_optimizer_state_dict(model, opt, whole, options=StateDictOptions(full_state_dict=True))

    assert_goes_on(name, saved, parameters, opt)
