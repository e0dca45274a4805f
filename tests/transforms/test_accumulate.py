"""`gw.accumulate`, against torch's optimizers on the whole batch."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    make_parameters,
    set_gradients,
    snapshot,
    split,
    through_disk,
    train,
    twins,
    unchanged,
)

# Unlike Adam's, this update is proportional to the gradient, so a wrong divisor shows.
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}


def call(model, opt, data, weight=None):
    if weight is None:
        loss_on(model, data).backward()
    else:
        opt.backward(loss_on(model, data), weight=weight)
    opt.step()
    opt.zero_grad()


def train_on_windows(model, windows, after_backward=None):
    """One update of torch's SGD for each {seed of a batch: its factor in the loss}."""
    opt = torch.optim.SGD(model.parameters(), **SGD)
    for window in windows:
        sum(factor * loss_on(model, batch(seed)) for seed, factor in window.items()).backward()
        if after_backward:
            after_backward()
        opt.step()
        opt.zero_grad()


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("average", [True, False], ids=["mean", "sum"])
def test_every_kth_call_applies_the_mean_or_the_sum(k, average, backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.accumulate(k, average), gw.sgd(**SGD)], backend=backend)

    train(model, opt, 2 * k)
    factor = 1 / k if average else 1
    train_on_windows(reference, [dict.fromkeys(range(n, n + k), factor) for n in (0, k)])

    assert_same_change(model, reference, start)


def test_a_held_call_moves_no_weight_schedule_or_average(backend, device):
    model, reference = twins(device=device)
    recipe = [gw.sgd(lr=lambda n: 0.1 / (n + 1)), gw.ema(0.5)]
    opt = gw.Optimizer(model, [gw.accumulate(3), recipe], backend=backend)
    reference_opt = gw.Optimizer(reference, recipe, backend=backend)
    start = flat(model)

    for step in range(3):
        before = flat(model), flat(opt.averaged_state_dict())
        for _ in range(2):
            call(model, opt, batch(step))
            assert (opt.report.updated, opt.report.skipped) == (False, False)
            assert_identical((flat(model), flat(opt.averaged_state_dict())), before)
        call(model, opt, batch(step))
        assert (opt.report.updated, opt.report.updates) == (True, step + 1)
    train(reference, reference_opt, 3)

    assert_same_change(model, reference, start)
    assert_same_change(opt.averaged_state_dict(), reference_opt.averaged_state_dict(), start)


@pytest.mark.parametrize("loss_scale", [None, gw.DynamicScale(growth_interval=1)], ids=str)
def test_ragged_calls_give_the_big_batchs_update(loss_scale, backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    recipe = [gw.accumulate(4), gw.sgd(**SGD)]
    opt = gw.Optimizer(model, recipe, loss_scale=loss_scale, backend=backend)
    torch_opt = torch.optim.SGD(reference.parameters(), **SGD)

    for step in range(2):
        for part in split(batch(step, 92), [4, 8, 16, 64]):
            call(model, opt, part, weight=len(part[1]))
        call(reference, torch_opt, batch(step, 92))

    assert_same_change(model, reference, start)


def test_with_no_averaging_anywhere_the_weights_multiply(backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    recipe = [gw.accumulate(2, average=False), gw.sgd(**SGD)]
    opt = gw.Optimizer(model, recipe, average=False, backend=backend)

    call(model, opt, batch(0), weight=3)
    call(model, opt, batch(1), weight=0.5)
    train_on_windows(reference, [{0: 3, 1: 0.5}])

    assert_same_change(model, reference, start)


def test_transforms_before_it_see_each_call_and_those_after_it_the_mean(backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    recipe = [gw.clip_norm(0.5), gw.accumulate(3), gw.clip_norm(0.1), gw.sgd(**SGD)]
    torch_opt = torch.optim.SGD(reference.parameters(), **SGD)

    train(model, gw.Optimizer(model, recipe, backend=backend), 6)
    for first in (0, 3):
        calls = []
        for seed in range(first, first + 3):
            loss_on(reference, batch(seed)).backward()
            assert clip_grad_norm_(reference.parameters(), 0.5) > 0.5
            calls.append([p.grad for p in reference.parameters()])
            torch_opt.zero_grad()
        for p, *gradients in zip(reference.parameters(), *calls, strict=True):
            p.grad = sum(gradients) / 3
        assert clip_grad_norm_(reference.parameters(), 0.1) > 0.1
        torch_opt.step()
        torch_opt.zero_grad()

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("arrived", [1, 3])
def test_flush_divides_by_what_arrived_and_starts_a_new_window(arrived, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    recipe = [gw.scale_grad(2.0), gw.accumulate(4), gw.scale_grad(0.5), gw.sgd(**SGD)]
    opt = gw.Optimizer(model, recipe, backend=backend)

    train(model, opt, arrived)
    opt.flush()
    assert opt.report.updated
    train(model, opt, range(4, 8))
    windows = [dict.fromkeys(range(arrived), 1 / arrived), dict.fromkeys(range(4, 8), 1 / 4)]
    train_on_windows(reference, windows)

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("before_rule", [[], [gw.accumulate(2)]], ids=["plain", "accumulating"])
def test_flush_with_nothing_held_does_nothing(before_rule):
    model = make_net()
    opt = gw.Optimizer(model, [before_rule, gw.sgd(**SGD)])
    train(model, opt, 2)

    with unchanged(model, opt):
        opt.flush()

    assert not opt.report.updated


def test_flush_refuses_to_leave_out_an_open_window():
    model = make_net()
    opt = gw.Optimizer(model, [gw.accumulate(4), gw.sgd(**SGD)])
    call(model, opt, batch(0), weight=8)
    opt.backward(loss_on(model, batch(1)), weight=8)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"flush.*step"):
        opt.flush()


def test_parameters_outside_its_selection_move_on_every_call(backend, device):
    weights, reference = (make_parameters([(3, 4), (5,)], device=device) for _ in range(2))
    start = flat(weights)
    opt = gw.Optimizer(weights, [gw.accumulate(3, on="p0"), gw.sgd(**SGD)], backend=backend)
    torch_opt = torch.optim.SGD(reference.values(), **SGD)
    held = []

    for step in range(7):
        set_gradients(weights, step)
        set_gradients(reference, step)
        held.append(reference["p0"].grad)
        reference["p0"].grad = sum(held[-3:]) / 3 if step % 3 == 2 else None
        opt.step()
        torch_opt.step()

        assert_same_change(weights, reference, start)


@pytest.mark.parametrize("present", [(), (0,), (1,), (2,), (0, 2)], ids=str)
def test_a_missing_gradient_is_zero_unless_all_are_missing(present, backend, device):
    weights, reference = (make_parameters([(3, 4), (5,)], device=device) for _ in range(2))
    start = flat(weights)
    opt = gw.Optimizer(weights, [gw.accumulate(3), gw.sgd(**SGD)], backend=backend)
    torch_opt = torch.optim.SGD(reference.values(), **SGD)

    for window, calls in enumerate([range(3), present, range(3)]):
        for index in range(3):
            set_gradients(weights, 3 * window + index)
            if index not in calls:
                weights["p0"].grad = None
            opt.step()
            for ours, theirs in zip(weights.values(), reference.values(), strict=True):
                if ours.grad is not None:
                    (theirs * ours.grad / 3).sum().backward()
        torch_opt.step()
        torch_opt.zero_grad()

    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_nan_call_is_dropped_and_not_counted(place, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.accumulate(3), gw.sgd(**SGD)], backend=backend)

    train(model, opt, place)
    with unchanged(model, opt), pytest.warns(Warning, match=r"head\.bias"):
        train(model, opt, 1, before_step=lambda: model.head.bias.grad[1].fill_(torch.nan))
    train(model, opt, range(place, 6))
    train_on_windows(reference, [dict.fromkeys(range(n, n + 3), 1 / 3) for n in (0, 3)])

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("weights", [(0, 1, 3), (1, 0, 3), (1, 3, 0), (4, 0, 0)], ids=str)
def test_a_call_of_weight_zero_adds_nothing(weights, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.accumulate(3), gw.sgd(**SGD)], backend=backend)

    for seed, weight in enumerate(weights):
        call(model, opt, batch(seed), weight)
    train_on_windows(reference, [{seed: weight / 4 for seed, weight in enumerate(weights)}])

    assert opt.report.updated
    assert_same_change(model, reference, start)


@pytest.mark.parametrize("average", [True, False], ids=["mean", "sum"])
def test_calls_that_all_have_weight_zero_make_no_update(average, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.accumulate(2, average), gw.sgd(**SGD)], backend=backend)

    for seed in range(2):
        call(model, opt, batch(seed), weight=0)
    assert (opt.report.updated, opt.report.updates) == (False, 0)
    assert_identical(flat(model), start)

    for seed in range(2):
        call(model, opt, batch(seed), weight=1)
    train_on_windows(reference, [dict.fromkeys(range(2), 0.5 if average else 1)])
    assert_same_change(model, reference, start)


@pytest.mark.parametrize("finish", ["calls", "flush"])
def test_a_save_after_two_calls_of_four_resumes(finish, backend, dtype, device):
    def build(seed):
        model = make_net(dtype, device, seed)
        return model, gw.Optimizer(model, [gw.accumulate(4), gw.sgd(**SGD)], backend=backend)

    unbroken, resumed = build(0), build(1)
    call(*unbroken, batch(0), weight=5)
    call(*unbroken, batch(1), weight=2)
    for source, target in zip(unbroken, resumed, strict=True):
        target.load_state_dict(through_disk(source.state_dict()))

    for model, opt in (unbroken, resumed):
        if finish == "flush":
            opt.flush()
        else:
            call(model, opt, batch(2), weight=1)
            call(model, opt, batch(3), weight=7)
        assert opt.report.updates == 1

    assert_identical(snapshot(*resumed), snapshot(*unbroken))
