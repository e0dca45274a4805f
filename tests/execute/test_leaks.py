import gc
import re
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

import gradweld as gw
from tests.models import batch, loss_on, make_net, make_parameters, set_gradients

STATUS = Path("/proc/self/status")


def footprint():
    """Python's live blocks, and the resident bytes, which also count tensors and machine code."""
    gc.collect()
    # The interpreter's cache of attribute lookups keeps names alive, and has another name in 3.13.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    resident = re.findall(r"VmRSS:\s+(\d+)", STATUS.read_text()) if STATUS.exists() else ["0"]
    return sys.getallocatedblocks(), 1024 * int(resident[0])


def assert_no_growth(work, warm_up, count):
    for i in range(warm_up):
        work(i)
    threads, (blocks, resident) = threading.active_count(), footprint()
    for i in range(warm_up, warm_up + count):
        work(i)
    after = footprint()
    # One object kept in each turn would be `count` blocks.
    assert after[0] - blocks < count // 2
    assert after[1] - resident < 8 * 2**20
    assert threading.active_count() == threads


@pytest.mark.parametrize("count", [500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_steps_leak_nothing(device, count):
    model, data = make_net(torch.float32, device), batch(0, 2)
    recipe = [gw.clip_norm(1.0), gw.adamw(lr=lambda n: 1e-2 / (n + 1)), gw.ema(0.9)]
    opt = gw.Optimizer(model, recipe, loss_scale=gw.DynamicScale(growth_interval=3))

    def step(i):
        opt.backward(loss_on(model, data) * (1 if i % 10 else torch.inf), weight=1 + i % 3)
        opt.step()
        opt.zero_grad()
        if i % 250 == 0:
            with opt.averaged():
                pass
            opt.load_state_dict(opt.state_dict())

    assert_no_growth(step, 251, count)
    assert opt.report.skips > 0
    assert opt.report.updates > count // 2


@pytest.mark.parametrize("count", [60, pytest.param(1_000, marks=pytest.mark.slow)])
def test_dropped_optimizers_leak_nothing(device, count):
    model = make_parameters([(256, 256), (3,)], torch.float32, device)

    def build_and_drop(i):
        opt = gw.Optimizer(model, [gw.clip_norm(1.0 + i), gw.adamw(lr=1e-3 / (i + 1)), gw.ema(0.9)])
        opt.backward(sum(p.square().mean() for p in model.values()), weight=2)
        opt.step()
        opt.zero_grad()

    assert_no_growth(build_and_drop, 10, count)
    assert not any(p._backward_hooks for p in model.values())


@pytest.mark.parametrize("options", [{}, {"update_in_backward": True}])
def test_state_is_freed_without_the_cycle_collector(backend, device, options):
    model = make_parameters([(8, 8)], torch.float32, device)
    opt = gw.Optimizer(model, [gw.monitor(), gw.adamw(), gw.ema(0.9)], backend=backend, **options)
    set_gradients(model, 0)
    opt.step()
    state = weakref.ref(opt.state[model["p0"]]["exp_avg"])

    gc.disable()
    try:
        del opt
        assert state() is None
    finally:
        gc.enable()


def test_the_monitors_history_is_bounded():
    model = make_parameters([(2,)], torch.float32)
    opt = gw.Optimizer(model, [gw.monitor(), gw.sgd(lr=1e-3)])
    set_gradients(model, 0)

    # The history is at its fullest just before it is first thinned.
    assert_no_growth(lambda _: opt.step(), 1023, 1500)
