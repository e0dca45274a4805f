"""Whole optimizers that a release pickled must open, and go on as they did then."""

import pickle
from unittest.mock import ANY

import pytest
import torch

import gradweld as gw
from gradweld.engine.monitor.monitor import monitor_of
from tests.models import assert_identical, assert_same_change, flat, set_gradients
from tests.released import upgrades
from tests.released.pickled import FOLDER, PICKLED
from tests.released.runs import AFTER, BEFORE, outcome


def opened(name):
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    return saved, *pickle.loads(saved["whole"])


@pytest.mark.parametrize("name", PICKLED)
def test_it_opens_whole_and_goes_on_as_it_did(name):
    saved, parameters, opt = opened(name)
    run, expected, start = PICKLED[name], saved["later"], flat(parameters)
    recorded = upgrades.state_dict(name, saved["state_dict"])
    assert_identical(upgrades.without_origin(opt.state_dict()), recorded)
    assert vars(opt.report) == {"estimated_lr": ANY, "skipped_by": None} | saved["report"]
    assert set(saved["defaults"]) <= set(opt.defaults)

    run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))

    found = outcome(parameters, opt)
    assert found.keys() == expected.keys()
    assert found["counts"] == upgrades.counts(name, saved["state_dict"], expected)
    for key in expected.keys() - {"counts"}:
        assert_same_change(found[key], expected[key], start, run.tolerance)


def test_every_file_has_its_run():
    assert {path.stem for path in FOLDER.iterdir()} == PICKLED.keys()


def test_the_model_and_the_class_come_along():
    names = ["codes", "0.weight", "0.bias", "1.weight", "1.bias"]

    assert type(opened("optim.RMSprop")[2]) is gw.optim.RMSprop
    assert "Frozen: 1 tensor" in (opt := opened("module")[2]).explain()
    assert list(copy_of(opt)._engine.table.model.state_dict()) == names


def copy_of(opt):
    return pickle.loads(pickle.dumps(opt))


def test_the_monitors_history_comes_along():
    _, _, opt = opened("monitor")

    assert opt.stats.step == BEFORE
    assert list(opt.stats) == ["weight", "bias", "gain"]
    assert [span.stats.step for span in monitor_of(opt._engine).history.spans] == [1, 2, 4, 5]
    assert "the monitor has seen 4 updates" in opt.diagnose()


def test_it_still_updates_in_the_backward_pass():
    _, parameters, _ = kept = opened("in_backward")
    start = flat(parameters)

    parameters["bias"].sum().backward()

    assert not flat(parameters).equal(start)
    assert parameters["bias"].grad is None
    del kept


def test_it_still_expects_a_weight():
    _, parameters, opt = opened("add_weight")
    set_gradients(parameters, 0)

    with pytest.raises(gw.RecipeError, match="no weight"):
        opt.step()


def test_what_an_optimizer_gives_out_or_takes_opens_too():
    """Such as a report, a `DynamicScale` or a recipe, which a trainer may keep in a checkpoint."""
    for name, (data, text) in torch.load(FOLDER.with_name("objects-9957231.pt")).items():
        assert repr(pickle.loads(data)) == text, name
