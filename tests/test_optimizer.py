"""What trainers and other hosts expect of any torch.optim.Optimizer."""

import gc
import pickle

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    set_gradients,
    snapshot,
    through_disk,
    train,
    twins,
    unchanged,
)
from tests.recipes import RECIPES


@pytest.mark.parametrize(
    "given",
    [
        lambda m: m,
        lambda m: m.parameters(),
        lambda m: m.named_parameters(),
        lambda m: dict(m.named_parameters()),
        lambda m: [{"params": layer.parameters()} for layer in m.children()],
    ],
    ids=["module", "parameters", "named_parameters", "mapping", "groups"],
)
def test_each_way_to_give_the_parameters(given):
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(given(model), [gw.adamw()])

    train(model, opt, 2)
    train(reference, torch.optim.AdamW(reference.parameters()), 2)

    assert isinstance(opt, torch.optim.Optimizer)
    assert_same_change(model, reference, start)


def test_groups_have_their_own_values_and_may_be_added_later():
    def run(model, build):
        opt = build(
            [
                {"params": model.conv.parameters(), "lr": 0.02, "label": "stem"},
                {"params": model.hidden.parameters(), "weight_decay": 0.5},
            ]
        )
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.8)
        train(model, opt, 2, after_step=scheduler.step)
        model.zero_grad()
        opt.add_param_group({"params": model.head.parameters(), "betas": (0.5, 0.9)})
        train(model, opt, range(2, 5), after_step=scheduler.step)
        assert opt.param_groups[0]["label"] == "stem"

    model, reference = twins()
    start = flat(model)

    run(model, lambda groups: gw.Optimizer(groups, [gw.adamw(lr=0.01)]))
    run(reference, lambda groups: torch.optim.AdamW(groups, lr=0.01))

    assert_same_change(model, reference, start)


def test_a_closure_runs_first_with_grad_enabled_and_its_loss_is_returned():
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1)])
    losses = []

    def closure():
        losses.append(loss_on(model, batch(len(losses))))
        opt.zero_grad()
        opt.backward(losses[-1], weight=8)
        return losses[-1]

    for _ in range(2):
        with torch.no_grad():
            assert opt.step(closure) is losses[-1]
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), 2)

    assert_same_change(model, reference, start)


def test_step_hooks_fire_once_around_the_update():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()])
    seen = []
    opt.register_step_pre_hook(lambda o, *_: seen.append(("pre", o.report.updates)))
    opt.register_step_post_hook(lambda o, *_: seen.append(("post", o.report.updates)))

    train(model, opt, 2)

    assert seen == [("pre", 0), ("post", 1), ("pre", 1), ("post", 2)]


def test_checkpoint_hooks_fire_and_may_replace_the_checkpoint():
    opt = gw.Optimizer(make_net(), [gw.sgd()])
    seen = []
    opt.register_state_dict_pre_hook(lambda o: seen.append("saving"))
    opt.register_state_dict_post_hook(lambda o, saved: {"wrapped": saved})
    opt.register_load_state_dict_pre_hook(lambda o, saved: saved["wrapped"])
    opt.register_load_state_dict_post_hook(lambda o: seen.append("loaded"))

    opt.load_state_dict(opt.state_dict())

    assert seen == ["saving", "loaded"]


def test_a_pending_backward_pass_notices_the_update(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.sgd()], backend=backend)

    # Twice, as a later step may reuse what the first one prepared.
    for _ in range(2):
        pending = loss_on(model, batch(0))
        train(model, opt, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()
        opt.zero_grad()


def test_an_open_autocast_region_sees_the_new_weights(backend, device):
    layer = nn.Linear(4, 4, device=device)
    opt = gw.Optimizer(layer, [gw.sgd(lr=1.0), gw.ema(0.5)], backend=backend)
    x = torch.ones(1, 4, device=device)
    set_gradients(layer, 0)

    def assert_fresh():
        weight, bias = layer.weight.detach().bfloat16(), layer.bias.detach().bfloat16()
        assert_identical(layer(x), nn.functional.linear(x, weight, bias))

    with torch.autocast(device.type, torch.bfloat16):
        assert_fresh()
        opt.step()
        assert_fresh()
        with opt.averaged():
            assert_fresh()
        assert_fresh()


@pytest.mark.parametrize("name", ["clip_adamw_ema", "selective", "user_written"])
def test_a_pickled_optimizer_goes_on_alone(name):
    model = make_net()
    opt = gw.Optimizer(model, RECIPES[name]())
    opt.backward(loss_on(model, batch(0)), weight=8)
    opt.step()
    opt.zero_grad()
    copied, copied_opt = pickle.loads(pickle.dumps((model, opt)))

    train(copied, copied_opt, 2)
    train(model, opt, 2)

    assert_identical(snapshot(copied, copied_opt), snapshot(model, opt))


def test_an_outside_grad_scaler_works_in_an_unweighted_loop():
    model, reference = twins(torch.float32)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.clip_norm(0.5), gw.sgd(lr=0.1)])
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    for seed, factor in [(0, 1), (9, torch.inf), (1, 1)]:
        scaler.scale(loss_on(model, batch(seed)) * factor).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    train(
        reference,
        torch.optim.SGD(reference.parameters(), lr=0.1),
        2,
        before_step=lambda: nn.utils.clip_grad_norm_(reference.parameters(), 0.5),
    )

    assert (scaler.get_scale(), opt.report.updates) == (512, 2)
    assert_same_change(model, reference, start)


# At a scale of 1 the gradients keep their values, so the check for edits cannot stand in.
def test_replaced_parameters_raise_rather_than_train_nothing():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()])
    train(model, opt, 1)
    model.load_state_dict(make_net(seed=1).state_dict(), assign=True)

    with pytest.raises(gw.RecipeError, match=r"conv\.weight"):
        train(model, opt, 1)


def test_a_parameter_gets_its_state_with_its_first_gradient(backend, device):
    def run(model, build):
        model.conv.requires_grad_(False)
        opt = build(model)
        train(model, opt, 2)
        assert not opt.state.get(model.conv.weight)
        model.conv.requires_grad_(True)
        train(model, opt, range(2, 4))

    model, reference = twins(device=device)
    start = flat(model)

    run(model, lambda m: gw.Optimizer(m, [gw.adamw()], backend=backend))
    run(reference, lambda m: torch.optim.AdamW(m.parameters()))

    assert_same_change(model, reference, start)


@pytest.mark.parametrize(
    "reset",
    [
        lambda opt: opt.state.clear(),
        lambda opt: [s.update(exp_avg=s["exp_avg"] * 0) for s in opt.state.values()],
        lambda opt: [s["step"].zero_() for s in opt.state.values()],
    ],
    ids=["cleared", "moment replaced", "step zeroed"],
)
def test_state_edited_from_outside_is_used(reset, backend, device):
    def run(model, opt):
        train(model, opt, 2)
        reset(opt)
        train(model, opt, range(2, 4))

    model, reference = twins(device=device)
    start = flat(model)

    run(model, gw.Optimizer(model, [gw.adamw()], backend=backend))
    run(reference, torch.optim.AdamW(reference.parameters()))

    assert_same_change(model, reference, start)


def test_state_of_the_wrong_shape_is_refused_rather_than_overrun(backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, [gw.adamw()], backend=backend)
    train(model, opt, 1)
    opt.state[model.hidden.weight]["exp_avg"] = model.hidden.weight.new_zeros(2, 2)

    with unchanged(model, opt), pytest.raises(ValueError, match=r"hidden\.weight"):
        train(model, opt, 1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_clears_frozen_parameters_too(set_to_none):
    model = make_net()
    opt = gw.Optimizer(model, [gw.freeze("conv.*"), gw.sgd()])
    set_gradients(model, 0)

    opt.zero_grad(set_to_none)

    assert all(p.grad is None if set_to_none else not p.grad.any() for p in model.parameters())


def test_saving_a_model_inside_a_window_stores_nothing_of_the_optimizer():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd()])
    opt.backward(loss_on(model, batch(0)))

    loaded = through_disk(list(model.parameters()))

    assert_identical(loaded, list(model.parameters()))
    # torch saves a tensor's attributes with it, and equal values say nothing of those.
    assert not any(vars(p) for p in loaded)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        model = make_net()
        train(model, gw.Optimizer(model, [gw.sgd()]), 1)
        with pytest.raises(gw.RecipeError):
            gw.Optimizer(model, [])
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
