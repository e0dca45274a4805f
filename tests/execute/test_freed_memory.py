"""Memory that is freed between two calls. A regression here crashes the process."""

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, batch, flat, loss_on, make_net, train


def free(tensor):
    tensor.untyped_storage().resize_(0)


def reshape(tensor):
    tensor.data = torch.zeros(3, 3)


@pytest.mark.parametrize("damage", [free, reshape])
def test_averaged_restores_the_other_weights(damage):
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(0.5)])
    train(model, opt, 2)
    first, *others = model.parameters()
    live = flat(others)

    with pytest.raises(gw.RecipeError, match=r"conv\.weight was freed or resh"), opt.averaged():
        damage(first)

    assert_identical(flat(others), live)
    assert opt.state_dict()["state"]


def test_a_freed_gradient_is_refused_until_it_is_cleared():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1)])
    opt.backward(loss_on(model, batch(0)), weight=8)
    opt.step()
    for p in model.parameters():
        free(p.grad)

    with pytest.raises(gw.RecipeError, match="zero_grad"):
        opt.backward(loss_on(model, batch(1)), weight=8)
    opt.zero_grad(set_to_none=False)
    opt.backward(loss_on(model, batch(1)), weight=8)
    opt.step()

    assert opt.report.updates == 2
