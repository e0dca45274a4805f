"""`gw.freeze(gw.restored(...))` trains only what a pretrained checkpoint lacks."""

import pytest
import torch

import gradweld as gw
from tests.models import TiedNet, assert_same_change, flat, make_net, set_gradients, train, twins

CHECKPOINTS = {
    "no head": lambda body: body,
    "a head of another size": lambda body: (
        body | {"head.weight": torch.zeros(9, 19), "head.bias": torch.zeros(9)}
    ),
    "saved under wrappers": lambda body: {f"module._orig_mod.{k}": v for k, v in body.items()},
    "other entries too": lambda body: body | {"decoder.weight": torch.zeros(3), "epoch": 7},
}


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_only_the_new_head_is_trained(case):
    body = {k: v for k, v in make_net(seed=1).state_dict().items() if not k.startswith("head")}
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, [gw.freeze(gw.restored(CHECKPOINTS[case](body))), gw.adamw()])

    train(model, opt, 3)
    train(reference, torch.optim.AdamW(reference.head.parameters()), 3)

    assert_same_change(model, reference, start)
    assert len(opt.state_dict()["state"]) == 2


@pytest.mark.parametrize("name", ["embed.weight", "lm_head.weight"])
def test_a_tied_weight_is_restored_under_either_name(name):
    model = TiedNet()
    saved = {name: model.embed.weight.detach().clone()}
    set_gradients(model, 0)

    gw.Optimizer(model, [gw.freeze(gw.restored(saved)), gw.sgd()]).step()

    assert model.embed.weight.equal(saved[name])


def test_a_checkpoint_that_holds_nothing_of_the_model_raises():
    model = make_net()

    with pytest.raises(gw.RecipeError, match="restored"):
        gw.Optimizer(model, [gw.freeze(gw.restored({"model": model.state_dict()})), gw.sgd()])
