"""Training a frozen parameter from the middle of a run on."""

import copy
import pickle

import pytest
import torch

import gradweld as gw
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

CALLS = {
    "unfreeze": lambda model, opt: opt.unfreeze("conv.*"),
    "with values": lambda model, opt: opt.unfreeze("conv.*", lr=3e-3),
    "as a group": lambda model, opt: opt.add_param_group(
        {"params": model.conv.parameters(), "lr": 3e-3}
    ),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def recipe(stop_gradient=False):
    return [
        gw.freeze(["conv.*", "hidden.bias"], stop_gradient=stop_gradient),
        gw.clip_norm(0.5),
        gw.adamw(lr=1e-2),
        gw.override(weight_decay=0.0, on=gw.vectors),
        gw.ema(0.9),
    ]


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_it_gives_what_a_new_group_gives_in_torch(call, stop_gradient):
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, recipe(stop_gradient))
    train(model, opt, 3)
    call(model, opt)
    train(model, opt, range(3, 6))

    def groups(params, **values):
        return [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1), **values} for p in params]

    trained = [reference.hidden.weight, *reference.norm.parameters(), *reference.head.parameters()]
    theirs = torch.optim.AdamW(groups(trained), lr=1e-2)
    hooks = {
        "before_step": lambda: torch.nn.utils.clip_grad_norm_(trained, 0.5),
        "after_step": reference.zero_grad,
    }
    train(reference, theirs, 3, **hooks)
    trained += reference.conv.parameters()
    for group in groups(
        reference.conv.parameters(), lr=1e-2 if call is CALLS["unfreeze"] else 3e-3
    ):
        theirs.add_param_group(group)
    train(reference, theirs, range(3, 6), **hooks)

    assert_same_change(model, reference, start)
    assert (opt.state[model.conv.bias]["step"], opt.state[model.head.bias]["step"]) == (3, 6)


@pytest.mark.parametrize("how", ["load", "call and load", "pickle"])
@pytest.mark.parametrize("saved_at", [1, 2, 4])
def test_the_run_resumes_exactly(call, how, saved_at):
    def run(model, opt, steps):
        for step in steps:
            train(model, opt, [step])
            if step == 1:
                call(model, opt)

    def build():
        model = make_net(torch.bfloat16)
        return model, gw.Optimizer(model, recipe(stop_gradient=True))

    unbroken, first = build(), build()
    run(*unbroken, range(6))
    run(*first, range(saved_at))
    if how == "pickle":
        model, opt = pickle.loads(pickle.dumps(first))
    else:
        model, opt = build()
        model.load_state_dict(first[0].state_dict())
        if how == "call and load" and saved_at > 1:
            call(model, opt)
        opt.load_state_dict(through_disk(first[1].state_dict()))
    run(model, opt, range(saved_at, 6))

    assert_identical(snapshot(model, opt), snapshot(*unbroken))
    assert_identical(opt.state_dict(), unbroken[1].state_dict())


def test_a_call_with_a_schedule_must_be_repeated_before_the_load():
    saving, opt = (gw.Optimizer(model, recipe()) for model in twins())
    saving.unfreeze("conv.*", lr=lambda n: 1e-3 * n)

    with pytest.raises(gw.CheckpointError, match=r"conv.weight .* see opt.unfreeze"):
        opt.load_state_dict(saving.state_dict())


def test_a_scheduler_reaches_what_joins_its_groups():
    model = make_net()
    opt = gw.Optimizer(model, [gw.freeze("conv.*"), gw.sgd(lr=1.0)])
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.5**n)
    train(model, opt, 2, after_step=scheduler.step)
    opt.unfreeze("conv.bias")
    train(model, opt, 1, after_step=scheduler.step)
    loss_on(model, batch(0)).backward()
    expected = model.conv.bias.detach() - 0.125 * model.conv.bias.grad
    opt.step()

    torch.testing.assert_close(model.conv.bias.detach(), expected)


def test_it_keeps_the_options_of_the_group_that_it_came_in():
    model = make_net()
    groups = [
        {"params": list(model.conv.named_parameters("conv")), "lr": 0.5},
        {"params": list(model.head.named_parameters("head"))},
    ]
    opt = gw.Optimizer(groups, [gw.freeze("conv.*"), gw.sgd(lr=0.1)])

    opt.unfreeze("conv.*")

    assert [(g["lr"], g["param_names"]) for g in opt.param_groups] == [
        (0.1, ["head.weight", "head.bias"]),
        (0.5, ["conv.weight", "conv.bias"]),
    ]


@pytest.mark.parametrize("options", [{}, {"update_in_backward": True}], ids=str)
def test_weighted_windows_and_the_monitor_follow(options):
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, [gw.freeze("conv.*"), gw.monitor(), gw.sgd(lr=0.1)], **options)
    theirs = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(3):
        if step == 1:
            opt.unfreeze("conv.*")
        reference.conv.requires_grad_(step > 0)
        train(reference, theirs, [step])
        opt.backward(loss_on(model, batch(step)), weight=8)
        opt.step()
        opt.zero_grad()

    assert_same_change(model, reference, start)
    assert list(opt.stats) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize(
    ("on", "values", "message"),
    [
        ("head.*", {}, "selects no parameter that gw.freeze has frozen. The nearest are"),
        ("conv.*", {"learning_rate": 0.1}, "no rule has 'learning_rate'. The nearest are 'lr'"),
        ("conv.*", {"lr": -1}, "lr must be"),
        ("conv.*", {}, "conv.bias has no rule"),
    ],
)
def test_what_cannot_be_unfrozen_is_refused_and_stays_frozen(on, values, message):
    model = make_net()
    rule = gw.sgd(on=~gw.select("conv.bias") if "has no rule" in message else None)
    opt = gw.Optimizer(model, [gw.freeze("conv.*", stop_gradient=True), rule])
    before = copy.deepcopy(opt.state_dict())

    with pytest.raises(gw.RecipeError, match=message):
        opt.unfreeze(on, **values)

    assert_identical(opt.state_dict(), before)
    assert not model.conv.weight.requires_grad


def test_a_load_that_fails_unfreezes_nothing(call):
    first, model = twins()
    saving, opt = (gw.Optimizer(each, recipe(stop_gradient=True)) for each in (first, model))
    call(first, saving)
    saved = saving.state_dict()
    del saved["state"][0]["exp_avg"]
    train(model, opt, 1)
    groups = copy.deepcopy(opt.state_dict()["param_groups"])

    with unchanged(model, opt), pytest.raises(gw.CheckpointError, match="exp_avg of"):
        opt.load_state_dict(saved)

    assert opt.state_dict()["param_groups"] == groups
    assert not model.conv.weight.requires_grad
    train(model, opt, 1)


def test_a_load_puts_an_unfrozen_group_in_its_place():
    def build(unfreeze):
        model = make_net()
        opt = gw.Optimizer(dict(model.conv.named_parameters()), [gw.freeze("bias"), gw.sgd(lr=0.1)])
        if unfreeze:
            opt.unfreeze("bias", lr=1e-5)
        opt.add_param_group({"params": [("head", model.head.weight)], "lr": 0.5})
        return opt

    opt = build(unfreeze=False)

    opt.load_state_dict(build(unfreeze=True).state_dict())

    assert [group["lr"] for group in opt.param_groups] == [0.1, 1e-5, 0.5]


def test_a_load_repeats_only_the_values_of_the_call():
    saving, opt = (
        gw.Optimizer(make_net(), [gw.freeze("conv.*"), gw.adamw(lr=lr)]) for lr in (1e-2, 1e-5)
    )
    saving.unfreeze("conv.*", weight_decay=0.5)

    opt.load_state_dict(saving.state_dict(), hyperparameters=False)

    assert [(g["lr"], g["weight_decay"]) for g in opt.param_groups] == [(1e-5, 0.01), (1e-5, 0.5)]
