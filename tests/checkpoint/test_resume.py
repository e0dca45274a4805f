"""Saving and loading, between gradweld optimizers and both ways with torch.optim."""

import warnings

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.params.table import PROGRESS
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    snapshot,
    through_disk,
    train,
    twins,
    unchanged,
)

BOTH_WAYS = pytest.mark.parametrize(
    ("rule", "torch_rule", "options"),
    [
        (gw.adamw, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
        (gw.adam, torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True}),
        (gw.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
        (gw.sgd, torch.optim.SGD, {"lr": 0.1}),
    ],
    ids=["adamw", "adam", "sgd with momentum", "sgd"],
)


def trained(recipe=None, model=None, steps=3):
    model = model or make_net()
    opt = gw.Optimizer(model, recipe or [gw.adamw()])
    train(model, opt, steps)
    return model, opt


def checkpoint(recipe=None, model=None):
    return through_disk(trained(recipe, model)[1].state_dict())


@BOTH_WAYS
@pytest.mark.parametrize("named", [False, True], ids=["by position", "by name"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_moves_from_torch_and_back(rule, torch_rule, options, named, steps):
    model, reference = twins()
    start = flat(model)

    def new_torch_opt():
        return torch_rule(model.named_parameters() if named else model.parameters(), **options)

    first, second, third = new_torch_opt(), gw.Optimizer(model, [rule(**options)]), new_torch_opt()
    train(model, first, steps)
    second.load_state_dict(through_disk(first.state_dict()))
    train(model, second, range(steps, 6))
    third.load_state_dict(through_disk(second.state_dict()))
    train(model, third, range(6, 9))
    train(reference, torch_rule(reference.parameters(), **options), 9)

    assert_same_change(model, reference, start)


@BOTH_WAYS
@pytest.mark.parametrize("steps", [0, 3])
def test_torch_goes_on_from_a_run_that_gradweld_began(rule, torch_rule, options, steps):
    if steps == 0:
        # torch takes the buffer, which exists from the start, to mean that the first step has
        # been made, and dampens. docs/reference/checkpoints.md states this limit.
        options = {key: value for key, value in options.items() if key != "dampening"}
    model, reference = twins()
    start = flat(model)
    _, opt = trained([rule(**options)], model, steps)
    torch_opt = torch_rule(model.parameters(), **options)

    torch_opt.load_state_dict(through_disk(opt.state_dict()))
    train(model, torch_opt, range(steps, 6))
    train(reference, torch_rule(reference.parameters(), **options), 6)

    assert_same_change(model, reference, start)


def test_a_schedule_goes_on_from_torchs_step_count():
    model = make_net()
    torch_opt = torch.optim.AdamW(model.parameters())
    train(model, torch_opt, 3)
    opt = gw.Optimizer(model, [gw.adamw(lr=lambda n: n / 1000)])

    opt.load_state_dict(torch_opt.state_dict())
    train(model, opt, 1)

    assert opt.param_groups[0]["lr"] == 3 / 1000


def test_state_is_matched_by_name_not_by_position():
    model, opt = trained()
    reordered = gw.Optimizer(dict(reversed(list(model.named_parameters()))), [gw.adamw()])

    reordered.load_state_dict(through_disk(opt.state_dict()))

    assert_identical(snapshot(model, reordered), snapshot(model, opt))


def test_loading_copies_the_checkpoints_tensors():
    saved = checkpoint()
    before = through_disk(saved)
    model, opt = trained(steps=0)

    opt.load_state_dict(saved)
    train(model, opt, 1)

    assert_identical(saved, before)


def test_loading_into_a_running_optimizer_rewinds_it(backend, device):
    model = make_net(device=device)
    recipe = [gw.adamw(lr=lambda n: 0.01 / (n + 1)), gw.ema(0.9)]
    opt = gw.Optimizer(model, recipe, backend=backend)
    train(model, opt, 2)
    weights, state = through_disk([model.state_dict(), opt.state_dict()])
    train(model, opt, range(2, 4))
    expected = snapshot(model, opt)

    model.load_state_dict(weights)
    opt.load_state_dict(state)
    train(model, opt, range(2, 4))

    assert_identical(snapshot(model, opt), expected)


def test_saving_and_loading_before_the_first_step_changes_nothing():
    model, opt = trained([gw.adamw(), gw.ema(0.9)], steps=0)
    # State from the constructor also keeps torch's distributed checkpoint from faking a step.
    assert all(opt.state[p] for p in model.parameters())

    opt.load_state_dict(opt.state_dict())
    train(model, opt, 3)

    assert_identical(snapshot(model, opt), snapshot(*trained([gw.adamw(), gw.ema(0.9)])))


def test_a_large_step_count_is_not_cast_to_the_weights_dtype():
    model, opt = trained(model=make_net(torch.float32))
    saved = through_disk(opt.state_dict())
    for state in saved["state"].values():
        state["step"] = torch.tensor(2**24 + 1)

    opt.load_state_dict(saved)
    train(model, opt, 2)

    assert int(opt.state_dict()["state"][0]["step"]) == 2**24 + 3


def test_saved_values_replace_the_recipes_with_a_warning():
    _, opt = trained([gw.adamw(lr=0.5)], steps=0)

    with pytest.warns(UserWarning, match=r"lr.*hyperparameters=False"):
        opt.load_state_dict(checkpoint([gw.adamw(lr=0.01)]))

    assert opt.param_groups[0]["lr"] == 0.01


def test_hyperparameters_false_keeps_the_recipes_values():
    model, opt = trained([gw.adamw(lr=0.5)], steps=0)

    opt.load_state_dict(checkpoint([gw.adamw(lr=0.01)]), hyperparameters=False)

    assert opt.param_groups[0]["lr"] == 0.5
    assert opt.state[model.head.bias]["step"] == 3


def test_keys_that_an_old_checkpoint_lacks_keep_their_values():
    model, opt = trained([gw.adamw(eps=1e-3, lr_scale=0.5)])
    saved = through_disk(opt.state_dict())
    for key in ("eps", "lr_scale", "maximize"):
        del saved["param_groups"][0][key]

    opt.load_state_dict(saved)
    train(model, opt, 1)

    assert (opt.param_groups[0]["eps"], opt.param_groups[0]["lr_scale"]) == (1e-3, 0.5)


def with_head(head):
    model = make_net()
    model.head = head.double()
    return model


def edited(edit):
    saved = checkpoint()
    edit(saved)
    return saved


def torch_checkpoint(model, rule=torch.optim.AdamW, **options):
    opt = rule(model.parameters(), **options)
    train(model, opt, 1)
    return opt.state_dict()


UNFITTING = {
    "another shape": (lambda: checkpoint(model=with_head(nn.Linear(19, 6))), r"head\.weight"),
    "another shape, unnamed": (
        lambda: torch_checkpoint(with_head(nn.Linear(19, 6))),
        r"head\.weight",
    ),
    "another name": (
        lambda: checkpoint(model=with_head(nn.Sequential(nn.Linear(19, 5)))),
        r"head\.0\.weight",
    ),
    "a parameter missing": (lambda: checkpoint([gw.freeze("norm.*"), gw.adamw()]), r"norm\.weight"),
    "a parameter missing, unnamed": (
        lambda: torch_checkpoint(with_head(nn.Linear(19, 5, bias=False))),
        "position",
    ),
    "another rule": (lambda: checkpoint([gw.sgd(momentum=0.9)]), "sgd"),
    "another of torch's rules": (
        lambda: torch_checkpoint(make_net(), torch.optim.SGD, momentum=0.9),
        "adamw",
    ),
    "extra state": (lambda: checkpoint([gw.adamw(), gw.ema(0.9)]), "ema"),
    "the last moment missing": (
        lambda: edited(lambda c: c["state"][7].pop("exp_avg_sq")),
        r"exp_avg_sq.*head\.bias",
    ),
    "a moment transposed": (
        lambda: edited(lambda c: c["state"][6].update(exp_avg=torch.zeros(19, 5))),
        r"head\.weight",
    ),
    "a moment that is no tensor": (
        lambda: edited(lambda c: c["state"][7].update(exp_avg="zeros")),
        r"head\.bias",
    ),
    "a bad value": (lambda: edited(lambda c: c["param_groups"][0].update(lr=-1.0)), "lr"),
    "a newer format": (
        lambda: edited(lambda c: c["param_groups"][0][PROGRESS].update(format=99)),
        "format",
    ),
    "the model's state dict": (lambda: make_net().state_dict(), "optimizer's state dict"),
    "a path": (lambda: "optimizer.pt", "state dict"),
}


@pytest.mark.parametrize("case", UNFITTING)
def test_an_unfitting_checkpoint_raises_and_changes_nothing(case):
    make, message = UNFITTING[case]
    saved = make()
    model, opt = trained(steps=2)

    with unchanged(model, opt), pytest.raises(gw.CheckpointError, match=message):
        opt.load_state_dict(saved)


def test_strict_false_keeps_what_applies_and_tells_the_rest():
    old, old_opt = trained([gw.freeze("conv.*"), gw.adamw()])
    model, opt = trained([gw.freeze("head.*"), gw.adamw()], steps=0)

    new, dropped = opt.load_state_dict(old_opt.state_dict(), strict=False)

    assert {entry.split(".")[0] for entry in new} == {"conv"}
    assert {entry.split(".")[0] for entry in dropped} == {"head"}
    assert_identical(opt.state[model.norm.bias], old_opt.state[old.norm.bias])
    assert opt.state[model.conv.bias]["step"] == 0


def test_an_average_added_on_resuming_starts_from_the_weights_of_that_time():
    model, old_opt = trained()
    opt = gw.Optimizer(model, [gw.adamw(), gw.ema(0.9, "weights")])
    opt.load_state_dict(old_opt.state_dict(), strict=False)
    before = flat(model)

    train(model, opt, 1)

    torch.testing.assert_close(flat(opt.averaged_state_dict()), before.lerp(flat(model), 0.1))


@pytest.mark.parametrize("skips", [0, 2])
def test_a_checkpoint_without_a_loss_scale_leaves_a_dynamic_one_at_its_start(skips):
    model = make_net()
    plain = gw.Optimizer(model, [gw.adamw()])
    train(model, plain, 2)
    with warnings.catch_warnings(action="ignore"):
        train(model, plain, skips, before_step=lambda: model.head.bias.grad.fill_(torch.inf))
    opt = gw.Optimizer(model, [gw.adamw()], loss_scale="dynamic")

    opt.load_state_dict(plain.state_dict())

    assert opt.scale(torch.tensor(1.0)) == 65536


@pytest.mark.parametrize("overflows", ["xx", "xx.", "xxx..", ".x.x"])
def test_a_dynamic_scale_that_has_come_to_1_stays_there(overflows):
    model = make_net()
    scale = gw.DynamicScale(init_scale=4.0, growth_interval=2)
    first, opt = (gw.Optimizer(model, [gw.sgd()], loss_scale=scale) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        for overflow in overflows:
            first.backward(loss_on(model, batch(0)) * (torch.inf if overflow == "x" else 1))
            first.step()
            first.zero_grad()

    opt.load_state_dict(first.state_dict())

    assert opt.scale(torch.tensor(1.0)) == first.scale(torch.tensor(1.0)) == 1
