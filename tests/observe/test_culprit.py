"""Which parameter is named when a NaN has spread to many."""

import math

import pytest
import torch

import gradweld as gw
from tests.distributed import language
from tests.distributed.layouts import LAYOUTS, in_layouts

pytestmark = pytest.mark.filterwarnings("ignore:step skipped")


def spoil_backward(layer):
    """The forward pass stays finite."""
    layer.register_forward_hook(lambda _, __, out: out + (out * 0).sqrt())


def spoil_forward(layer):
    layer.register_forward_hook(lambda _, __, out: out * math.nan)


def loss_of(model):
    device = model.head.weight.device
    return language.mean_loss(model, [part.to(device) for part in language.batch(0)])


def step(model, opt):
    loss_of(model).backward()
    opt.step()


BUILDERS = {
    "one group": lambda model: gw.Optimizer(model, [gw.adamw()]),
    "groups in another order": lambda model: gw.Optimizer(
        model, [gw.sgd(on="*.bias"), gw.adamw(on="second.*"), gw.lion()]
    ),
    "in the backward pass": lambda model: gw.Optimizer(model, gw.adamw(), update_in_backward=True),
    "a drop-in": lambda model: gw.optim.AdamW(model.named_parameters()),
}


@pytest.mark.parametrize("build", BUILDERS)
def test_it_is_where_the_backward_pass_first_met_it(build, device):
    model = language.make_model().to(device)
    opt = BUILDERS[build](model)
    spoil_backward(model.second.up)

    with pytest.warns(RuntimeWarning, match=r"second\.up\.bias .* to 11 earlier parameters"):
        step(model, opt)

    assert opt.report.culprit == "second.up.bias"


def test_an_outside_scaler_names_the_same():
    model = language.make_model(torch.float32)
    opt, scaler = BUILDERS["groups in another order"](model), torch.amp.GradScaler("cpu")
    spoil_backward(model.second.up)

    scaler.scale(loss_of(model)).backward()
    scaler.step(opt)

    assert opt.report.culprit == "second.up.bias"


def test_a_nan_of_the_forward_pass_is_told_apart():
    model = language.make_model()
    spoil_forward(model.first)

    with pytest.raises(gw.NonFiniteError, match="Look at the batch, the forward pass"):
        step(model, gw.Optimizer(model, [gw.sgd()], nonfinite="raise"))


def test_a_weight_that_is_not_finite_is_named():
    model = language.make_model()
    model.first.up.weight.data[2, 3] = math.nan

    with pytest.warns(RuntimeWarning, match=r"first\.up\.weight itself holds"):
        step(model, gw.Optimizer(model, [gw.sgd()]))


@in_layouts("ddp", "fsdp", "1f1b", "interleaved")
def test_all_ranks_and_stages_name_the_same(layout):
    for spoil, block, tied, message in [
        (spoil_backward, "second", False, r"of second\.up\.bias .* to 11 earlier"),
        (spoil_backward, "first", layout == "1f1b", r"of first\.up\.bias "),
        (spoil_forward, "first", False, r"of head\.bias .* the forward pass"),
    ]:
        model = language.make_model(tied=tied)
        spoil(model.get_submodule(block).up)
        split = LAYOUTS[layout][1](model)
        opt = split.optimizer([gw.sgd(on="*.bias"), gw.adamw()], nonfinite="raise")
        split.backward(opt, language.batch(0))

        with pytest.raises(gw.NonFiniteError, match=message):
            opt.step()
