"""Schedules in the recipe, and torch's schedulers through `param_groups`."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler as sched

import gradweld as gw
from gradweld.compiler.lower.llvm import jit
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    through_disk,
    train,
    twins,
    unchanged,
)

STEPS = 10

SCHEDULERS = {
    "Lambda": lambda o: sched.LambdaLR(o, lambda n: n / 5),
    "Multiplicative": lambda o: sched.MultiplicativeLR(o, lambda n: 0.8),
    "Step": lambda o: sched.StepLR(o, 3, 0.5),
    "MultiStep": lambda o: sched.MultiStepLR(o, [2, 7]),
    "Constant": lambda o: sched.ConstantLR(o, 0.2, 4),
    "Linear": lambda o: sched.LinearLR(o, 0.1, total_iters=6),
    "Exponential": lambda o: sched.ExponentialLR(o, 0.8),
    "Polynomial": lambda o: sched.PolynomialLR(o, STEPS, 2),
    "Cosine": lambda o: sched.CosineAnnealingLR(o, STEPS, eta_min=1e-3),
    "WarmRestarts": lambda o: sched.CosineAnnealingWarmRestarts(o, 3, 2),
    "Cyclic": lambda o: sched.CyclicLR(o, 1e-3, 0.03, step_size_up=3),
    "OneCycle": lambda o: sched.OneCycleLR(o, 0.03, total_steps=STEPS + 1),
    "Sequential": lambda o: sched.SequentialLR(
        o, [sched.LinearLR(o, total_iters=3), sched.ExponentialLR(o, 0.7)], [3]
    ),
    "Chained": lambda o: sched.ChainedScheduler([sched.ConstantLR(o), sched.ExponentialLR(o, 0.9)]),
    "Plateau": lambda o: sched.ReduceLROnPlateau(o, factor=0.5, patience=1),
}


def stepper(scheduler):
    if isinstance(scheduler, sched.ReduceLROnPlateau):
        return lambda: scheduler.step(1.0)
    return scheduler.step


def two_rules():
    return [gw.sgd(lr=0.05, momentum=0.9, on="conv.*"), gw.adamw(lr=0.01)]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler_drives_two_rules_as_it_would_two_optimizers(name):
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, two_rules())
    sgd = torch.optim.SGD(reference.conv.parameters(), lr=0.05, momentum=0.9)
    adamw = torch.optim.AdamW(list(reference.parameters())[2:], lr=0.01)
    schedule_sgd, schedule_adamw = (stepper(SCHEDULERS[name](o)) for o in (sgd, adamw))

    def finish_reference_step():
        sgd.step()
        sgd.zero_grad()
        schedule_sgd()
        schedule_adamw()

    train(model, opt, STEPS, after_step=stepper(SCHEDULERS[name](opt)))
    train(reference, adamw, STEPS, after_step=finish_reference_step)

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("name", ["OneCycle", "Cyclic"])
def test_momentum_is_cycled_for_sgd_alone(name):
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.05)])
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.05)

    train(model, opt, STEPS, after_step=SCHEDULERS[name](opt).step)
    train(reference, torch_opt, STEPS, after_step=SCHEDULERS[name](torch_opt).step)

    assert_same_change(model, reference, start)


def test_lr_scale_survives_a_scheduler_that_gives_all_groups_one_rate():
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model, [gw.adamw(), gw.override(lr_scale=0.1, on="head.*")])
    parameters = list(reference.parameters())
    torch_opt = torch.optim.AdamW([{"params": parameters[:-2]}, {"params": parameters[-2:]}])

    train(model, opt, STEPS, after_step=sched.OneCycleLR(opt, 0.03, 20).step)
    train(
        reference, torch_opt, STEPS, after_step=sched.OneCycleLR(torch_opt, [0.03, 3e-3], 20).step
    )

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("name", ["Cosine", "OneCycle", "Step"])
def test_a_torch_scheduler_resumes(name):
    def build():
        model = make_net()
        opt = gw.Optimizer(model, two_rules())
        return model, opt, SCHEDULERS[name](opt)

    model, opt, scheduler = unbroken = build()
    train(model, opt, 7, after_step=scheduler.step)
    saved = through_disk([part.state_dict() for part in unbroken])
    train(model, opt, range(7, STEPS), after_step=scheduler.step)

    resumed, opt, scheduler = parts = build()
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(resumed, opt, range(7, STEPS), after_step=scheduler.step)

    assert_identical(resumed.state_dict(), model.state_dict())


def test_a_tensor_lr_is_read_on_every_step(backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    lr = torch.tensor(0.1, dtype=torch.float64)
    opt = gw.Optimizer(model, [gw.sgd(lr=lr)], backend=backend)
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.1)

    train(model, opt, 4, after_step=lambda: lr.mul_(0.5))
    train(reference, torch_opt, 4, after_step=sched.ExponentialLR(torch_opt, 0.5).step)

    assert_same_change(model, reference, start)


def test_a_scheduler_fills_a_tensor_lr_that_an_override_split_in_two():
    model, reference = twins()
    start = flat(model)
    lr = torch.tensor(0.1, dtype=torch.float64)
    opt = gw.Optimizer(model, [gw.sgd(lr=lr), gw.override(weight_decay=0.0, on=gw.vectors)])
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.1)

    train(model, opt, 4, after_step=sched.ExponentialLR(opt, 0.5).step)
    train(reference, torch_opt, 4, after_step=sched.ExponentialLR(torch_opt, 0.5).step)

    assert_same_change(model, reference, start)


def test_values_written_into_a_group_take_effect(backend, device):
    def run(model, opt):
        train(model, opt, 2)
        opt.param_groups[0].update(lr=0.02, momentum=0.8, weight_decay=0.1)
        train(model, opt, range(2, 5))

    model, reference = twins(device=device)
    start = flat(model)

    run(model, gw.Optimizer(model, [gw.sgd(lr=0.1)], backend=backend))
    run(reference, torch.optim.SGD(reference.parameters(), lr=0.1))

    assert_same_change(model, reference, start)


def test_any_number_may_be_a_function_of_the_updates_so_far(backend, device):
    lr, beta = lambda n: 0.01 * n, lambda n: 0.5 + 0.05 * n
    decay, limit = lambda n: 0.1 * (n % 2), lambda n: 1 / (n + 1)
    model, reference = twins(device=device)
    start = flat(model)
    recipe = [gw.clip_norm(limit), gw.adamw(lr=lr, betas=(beta, 0.99), weight_decay=decay)]
    torch_opt = torch.optim.AdamW(reference.parameters())
    updates = iter(range(6))

    def schedule_by_hand():
        n = next(updates)
        clip_grad_norm_(reference.parameters(), limit(n))
        torch_opt.param_groups[0].update(lr=lr(n), betas=(beta(n), 0.99), weight_decay=decay(n))

    train(model, gw.Optimizer(model, recipe, backend=backend), 6)
    train(reference, torch_opt, 6, before_step=schedule_by_hand)

    assert_same_change(model, reference, start)


def test_a_new_value_is_neither_traced_nor_compiled_again():
    traces = []

    @gw.rule
    def counted(g, p, s, gain=1.0):
        traces.append(gain)
        return gain * g

    model = make_net()
    opt = gw.Optimizer(model, [counted(lr=0.1, gain=lambda n: n % 3)], backend="llvm")
    scheduler = sched.PolynomialLR(opt, 4)
    train(model, opt, 1, after_step=scheduler.step)
    before = len(traces), jit.compile.cache_info().misses

    train(model, opt, 5, after_step=scheduler.step)

    assert (len(traces), jit.compile.cache_info().misses) == before


def test_a_schedule_and_a_scheduler_on_the_same_value_raise():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(lr=lambda n: 0.01)])
    sched.StepLR(opt, 100)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"adamw.*lr.*scheduler"):
        train(model, opt, 1)


@pytest.mark.parametrize("bad", [-1.0, float("nan"), None])
def test_a_schedule_that_turns_bad_raises_before_the_step(bad):
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(lr=lambda n: 0.01 if n < 2 else bad)])
    train(model, opt, 2)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match=r"adamw.*lr"):
        train(model, opt, 1)
