"""Views and a torch optimizer's state, on each way from one optimizer to another."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradweld as gw
from tests.models import assert_identical, randn, set_gradients, through_disk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Run:
    def __init__(self, *recipe, steps=0, named=True):
        self.model = nn.ParameterDict({"weight": nn.Parameter(randn((6, 6), 0))})
        self.opt = gw.Optimizer(self.model if named else self.model.parameters(), list(recipe))
        self.train(range(steps))

    def train(self, steps):
        for step in steps:
            set_gradients(self.model, step)
            self.opt.step()
            self.opt.zero_grad()


@pytest.fixture(params=["memory", "copy", "file", "distributed", "flattened", "asynchronous"])
def carry(request, tmp_path):
    def carry(source, target):
        target.model.load_state_dict(source.model.state_dict())
        plain = {"memory": lambda x: x, "copy": copy.deepcopy, "file": through_disk}
        if request.param in plain:
            return target.opt.load_state_dict(plain[request.param](source.opt.state_dict()))
        options = StateDictOptions(flatten_optimizer_state_dict=request.param != "distributed")
        saved, loaded = (
            get_optimizer_state_dict(run.model, run.opt, options=options)
            for run in (source, target)
        )
        if request.param == "asynchronous":
            dcp.async_save(saved, checkpoint_id=tmp_path).result()
        else:
            dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
        return set_optimizer_state_dict(target.model, target.opt, loaded, options=options)

    return carry


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "recipe",
    [
        [gw.torch_optimizer(torch.optim.NAdam, lr=0.1)],
        [gw.view(rows=(4, 2)), gw.soap(lr=0.1, start=2, every=2)],
    ],
    ids=["torch_optimizer", "view"],
)
def test_it_goes_on_as_the_unbroken_run(recipe, steps, carry):
    source, target, unbroken = Run(*recipe, steps=steps), Run(*recipe), Run(*recipe, steps=6)

    carry(source, target)
    target.train(range(steps, 6))

    assert_identical(target.model.state_dict(), unbroken.model.state_dict())


def test_a_state_dict_keeps_a_torch_optimizers_state_as_it_was():
    run = Run(gw.torch_optimizer(torch.optim.Adam), steps=2)
    saved = run.opt.state_dict()

    run.train([2])

    assert saved["state"][0]["torch_state"][0]["step"] == 2


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({}, {"transposed": True}),
        ({"transposed": True}, {}),
        ({"rows": (4, 2)}, {"rows": (2, 4)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", [gw.soap, gw.shampoo, gw.galore], ids=lambda rule: rule.__name__)
def test_state_of_the_same_size_under_another_view_is_refused(rule, saved, loaded, carry):
    source, target = Run(gw.view(**saved), rule(), steps=2), Run(gw.view(**loaded), rule())

    with pytest.raises(gw.CheckpointError, match=r"weight was saved under view\(.*here has view\("):
        carry(source, target)


def test_without_strict_that_rule_starts_afresh():
    source = Run(gw.shampoo(), gw.ema(0.9), steps=2, named=False)
    target = Run(gw.view(transposed=True), gw.shampoo(), gw.ema(0.9), named=False)

    loaded = target.opt.load_state_dict(source.opt.state_dict(), strict=False)

    keys = "step", "exp_avg", "exp_avg_sq", "factors", "roots"
    assert {*loaded.new} == {*loaded.dropped} == {f"#0: {key}" for key in keys}


def test_a_rule_without_shaped_state_is_another_rule_under_another_view(carry):
    source, target = Run(gw.muon(), steps=2), Run(gw.view(rows=2), gw.muon())

    with pytest.raises(gw.CheckpointError, match=r"under view\(\), and here has view\(rows=2\)"):
        carry(source, target)
    target.opt.load_state_dict(source.opt.state_dict(), strict=False)

    assert_identical(target.opt.state_dict()["state"], source.opt.state_dict()["state"])


def test_a_checkpoint_that_names_no_view_loads_under_any(carry):
    source, target = (Run(gw.view(rows=2), gw.soap(), steps=steps) for steps in (2, 0))
    source.opt.register_state_dict_post_hook(
        lambda _, saved: saved["param_groups"][0]["gradweld_rule"]["int8"].clear()
    )

    carry(source, target)

    assert_identical(target.opt.state_dict()["state"], source.opt.state_dict()["state"])
