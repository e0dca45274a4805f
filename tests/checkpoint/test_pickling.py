"""Whole optimizers, pickled or copied."""

import copy
import io
import pickle

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, flat, make_net, train
from tests.recipes import RECIPES

# The others have a lambda, which no pickle can hold.
NAMES = [name for name in RECIPES if name not in ("scheduled", "schedule_free")]


def names_in(data):
    """The modules and names that unpickling looks up."""
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_names_nothing_internal_and_trains_on(name):
    model = make_net()
    opt = gw.Optimizer(model, RECIPES[name]())
    train(model, opt, 2)

    data = pickle.dumps((model, opt))

    ours = {module for module, _ in names_in(data) if module.startswith("gradweld")}
    assert ours <= {"gradweld.schedules"}
    twin, restored = pickle.loads(data)
    train(model, opt, range(2, 5))
    train(twin, restored, range(2, 5))
    assert_identical(flat(twin), flat(model))


def test_a_shallow_copy_is_the_same_optimizer():
    model, twin = make_net(), make_net()
    opt, reference = (gw.Optimizer(each, [gw.adamw(0.01)]) for each in (model, twin))

    train(model, opt, 2)
    train(model, copy.copy(opt), range(2, 4))
    train(twin, reference, 4)

    assert opt.report.updates == 4
    assert_identical(flat(model), flat(twin))


def test_a_pickle_of_lazy_from_before_it_had_strict_opens(monkeypatch):
    opt = gw.Optimizer(torch.nn.Embedding(4, 3), [gw.soap(), gw.lazy(strict=False)])
    monkeypatch.setattr(gw.lazy, "as_given", lambda _: {}, raising=False)

    assert "lazy(strict=False)" in pickle.loads(pickle.dumps(opt)).explain()
