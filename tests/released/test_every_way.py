"""However a release stored a run, the run must open whole and go on as it did then."""

import pytest
import torch.distributed as dist

from tests.distributed import language
from tests.distributed.worlds import on_ranks as in_world
from tests.models import assert_identical, assert_same_change, flat
from tests.released import on_ranks, stored, upgrades
from tests.released.runs import AFTER, BEFORE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.* leaves out norm")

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

    assert_identical(opt.state_dict(), upgrades.state_dict(name, saved["state_dict"]))
    assert vars(opt.report) == saved["report"]
    assert_goes_on(name, saved, parameters, opt)


@pytest.mark.parametrize("name", sorted(stored.WITH_NAMES))
def test_a_state_dict(name):
    saved = stored.read(name)
    _, parameters, opt = rebuilt(name, saved)

    assert opt.load_state_dict(saved["state_dict"]) == ([], [])

    assert_goes_on(name, saved, parameters, opt)


@WAYS
@pytest.mark.parametrize("name", sorted(stored.WITH_NAMES))
def test_a_distributed_checkpoint(name, way):
    saved = stored.read(name)
    model, parameters, opt = rebuilt(name, saved)
    if name == "net.unfrozen":
        # Such a checkpoint fills only the state that the optimizer has, so the docs ask for this.
        opt.unfreeze("blocks.0.*")
        opt.unfreeze("embed.*", lr=0.01)

    stored.load_distributed(model, opt, way == "flat", saved[way])

    assert_goes_on(name, saved, parameters, opt)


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
