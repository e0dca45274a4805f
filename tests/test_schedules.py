"""`gw.schedules`, against torch's schedulers."""

import pickle

import pytest
import torch
from torch.optim import lr_scheduler as sched

import gradweld as gw
from gradweld import schedules
from tests.models import assert_identical, make_net, through_disk, train


def after_warmup(opt, *rest, at=(4,)):
    return sched.SequentialLR(opt, [sched.LinearLR(opt, 0.1, total_iters=4), *rest], list(at))


# Each has a peak of 0.5, and runs for 12 counts.
CASES = {
    "warmup_cosine": (
        {"peak": 0.5, "warmup": 4, "total": 12, "start": 0.05, "end": 0.1},
        lambda o: after_warmup(o, sched.CosineAnnealingLR(o, 8, eta_min=0.1)),
    ),
    "warmup_linear": (
        {"peak": 0.5, "warmup": 4, "total": 12, "start": 0.05, "end": 0.1},
        lambda o: after_warmup(o, sched.LinearLR(o, 1, 0.2, 8)),
    ),
    "warmup_stable_decay": (
        {"peak": 0.5, "warmup": 4, "total": 12, "decay": 3, "start": 0.05},
        lambda o: after_warmup(o, sched.ConstantLR(o, 1), sched.LinearLR(o, 1, 0, 3), at=(4, 9)),
    ),
    "milestones": (
        {"value": 0.5, "at": [3, 7, 7]},
        lambda o: sched.MultiStepLR(o, [3, 7, 7]),
    ),
    "step": ({"value": 0.5, "every": 5, "factor": 0.3}, lambda o: sched.StepLR(o, 5, 0.3)),
    "piecewise": (
        {"values": [0.5, 1.0, 2.0], "at": [2, 9]},
        lambda o: sched.MultiStepLR(o, [2, 9], 2),
    ),
    "inverse_time": (
        {"value": 0.5, "decay": 0.2},
        lambda o: sched.LambdaLR(o, lambda n: 5 / (5 + n)),
    ),
    "polynomial": ({"value": 0.5, "total": 10, "power": 2}, lambda o: sched.PolynomialLR(o, 10, 2)),
}


@pytest.mark.parametrize("per_epoch", [None, 3])
@pytest.mark.parametrize("name", CASES)
def test_the_values_are_those_of_torchs_scheduler(name, per_epoch):
    arguments, make_scheduler = CASES[name]
    schedule = getattr(schedules, name)(**arguments, per_epoch=per_epoch)
    opt = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, expected = make_scheduler(opt), []

    for _ in range(13):
        expected += scheduler.get_last_lr() * (per_epoch or 1)
        opt.step()
        scheduler.step()

    assert [schedule(n) for n in range(len(expected))] == pytest.approx(expected, rel=1e-10)
    assert pickle.loads(pickle.dumps(schedule))(7) == schedule(7)
    assert repr(schedule).startswith(f"{name}(")


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.warmup_cosine(1, 2, 10, end=0.25),
        schedules.warmup_cosine(1, 10, 10, end=0.25),
        schedules.warmup_linear(1, 0, 10, end=0.25),
        schedules.warmup_stable_decay(1, 2, 10, 0, end=0.25),
        schedules.polynomial(1, 10, 0.5, end=0.25),
    ],
    ids=repr,
)
def test_after_its_total_a_schedule_stays_at_its_end(schedule):
    assert schedule(9) > 0.25
    assert {schedule(n) for n in (10, 11, 15, 10**9)} == {0.25}


def test_a_warm_up_starts_at_zero_and_without_one_the_peak_comes_first():
    assert [schedules.warmup_cosine(2, 4, 10)(n) for n in range(5)] == [0, 0.5, 1, 1.5, 2]
    assert schedules.warmup_cosine(2, 0, 10)(0) == 2


def test_a_run_resumed_at_update_80_of_100_has_the_unbroken_runs_rate():
    def build():
        model = make_net()
        return model, gw.Optimizer(model, [gw.sgd(lr=schedules.warmup_cosine(0.1, 10, 100))])

    unbroken, resumed = build(), build()
    train(*unbroken, 80)
    for source, target in zip(unbroken, resumed, strict=True):
        target.load_state_dict(through_disk(source.state_dict()))

    train(*unbroken, range(80, 83))
    train(*resumed, range(80, 83))

    assert resumed[1].param_groups[0]["lr"] == unbroken[1].param_groups[0]["lr"]
    assert_identical(resumed[0].state_dict(), unbroken[0].state_dict())


def test_until_holds_a_schedule_at_its_last_value():
    held = schedules.until(schedules.inverse_time(6.0, 1.0), 2)

    assert [held(n) for n in range(5)] == [6, 3, 2, 2, 2]
    assert repr(pickle.loads(pickle.dumps(held))) == "until(inverse_time(6.0, decay=1.0), total=2)"
    with pytest.raises(gw.RecipeError, match="function of the update count"):
        schedules.until(0.1, 2)


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.warmup_cosine(1, 2, 7.5, end=0.25),
        schedules.warmup_linear(1, 2, 5, per_epoch=3),
        schedules.warmup_stable_decay(1, 2, 10, 3),
        schedules.polynomial(1, 4),
        schedules.milestones(1, [9, 3], per_epoch=2),
        schedules.piecewise([1, 2, 3], [2, 5]),
        schedules.until(schedules.step(1, 1), 6),
    ],
    ids=repr,
)
def test_a_schedule_knows_its_last_change(schedule):
    end = schedules.last_change(schedule)

    assert schedule(end - 1) != schedule(end) == schedule(end + 1) == schedule(10**6)
