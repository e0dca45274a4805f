"""`gw.ema`, `averaged()` and `averaged_state_dict()`."""

import pytest
import torch

import gradweld as gw
from tests.models import (
    TiedNet,
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    set_gradients,
    train,
    unchanged,
)


@pytest.fixture
def model():
    return make_net()


@pytest.fixture
def opt(model):
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(0.8)])
    train(model, opt, 3)
    return opt


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("start", ["weights", "zero"])
def test_the_average_is_a_weighted_sum_of_past_weights(start, debias, backend, dtype, device):
    model = make_net(dtype, device)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(0.8, start, debias)], backend=backend)
    first, history = flat(model), []

    train(model, opt, 6, after_step=lambda: history.append(flat(model)))

    expected = sum(0.2 * 0.8**age * weights for age, weights in enumerate(reversed(history)))
    if debias:
        expected /= 1 - 0.8**6
    elif start == "weights":
        expected += 0.8**6 * first
    assert_same_change([expected], opt.averaged_state_dict(), first)


def test_the_average_starts_at_the_first_update_and_not_at_construction(model):
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1), gw.ema(0.8, "weights")])
    model.load_state_dict(make_net(seed=1).state_dict())
    loaded = flat(model)
    assert_identical(flat(opt.averaged_state_dict()), loaded)

    train(model, opt, 1)

    assert_same_change(opt.averaged_state_dict(), [loaded.lerp(flat(model), 0.2)], loaded)


def test_averaged_swaps_the_average_in_and_restores_the_live_weights(model, opt):
    live, average = flat(model), flat(opt.averaged_state_dict())
    assert not average.equal(live)

    with unchanged(model, opt), opt.averaged():
        assert_identical(flat(model), average)
        assert_identical(flat(opt.averaged_state_dict()), average)


def test_averaged_restores_after_an_exception(model, opt):
    with unchanged(model, opt), pytest.raises(KeyError), opt.averaged():
        raise KeyError


@pytest.mark.parametrize(
    "action",
    [lambda o: o.step(), lambda o: o.state_dict(), lambda o: o.averaged().__enter__()],
    ids=["step", "state_dict", "averaged"],
)
def test_what_is_refused_inside_averaged(model, opt, action):
    set_gradients(model, 0)

    with unchanged(model, opt), opt.averaged(), pytest.raises(gw.RecipeError, match="averaged"):
        action(opt)


def test_the_averaged_state_dict_is_the_whole_models():
    model = TiedNet()
    model.register_buffer("seen", torch.tensor(3))
    recipe = [gw.freeze("mix.bias"), gw.sgd(lr=1.0), gw.ema(0.5, "weights", on="embed.*")]
    opt = gw.Optimizer(model, recipe)
    set_gradients(model, 0)
    halfway = model.embed.weight.detach() - model.embed.weight.grad / 2
    opt.step()

    expected = model.state_dict() | {"embed.weight": halfway, "lm_head.weight": halfway}
    torch.testing.assert_close(opt.averaged_state_dict(), expected)


def test_an_exported_average_does_not_follow_later_steps(model, opt):
    exported = opt.averaged_state_dict()
    before = flat(exported)

    train(model, opt, 1)

    assert_identical(flat(exported), before)


def test_without_an_average_both_point_to_ema(model):
    opt = gw.Optimizer(model, [gw.sgd()])

    with pytest.raises(gw.RecipeError, match="ema"):
        opt.averaged_state_dict()
    with pytest.raises(gw.RecipeError, match="ema"), opt.averaged():
        pass
