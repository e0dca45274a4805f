"""A step on a device never waits for its own window, and yet counts as one on the host does."""

import math
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.compiler.lower.triton import jit
from gradweld.interop import cuda
from tests.models import assert_same_change, flat, make_parameters, set_gradients, unchanged
from tests.programs import executors


def build(device, backend="triton", recipe=None, **options):
    parameters = make_parameters([(6, 5), (7,)], device=device)
    recipe = recipe or [gw.clip_norm(1.0), gw.adamw(lr=lambda n: 0.1 / (n + 1)), gw.ema(0.9)]
    return parameters, gw.Optimizer(parameters, recipe, backend=backend, **options)


def loss_of(parameters, poisoned=False):
    loss = sum(p.sin().sum() for p in parameters.values())
    return loss + parameters["p1"][3] * math.inf if poisoned else loss


class Ops(TorchDispatchMode):
    """Lists torch's ops, other than views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.namespace == "aten":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_a_step_reads_nothing_back_until_the_report_is_read(device, monkeypatch):
    parameters, opt = build(device)
    set_gradients(parameters, 0)
    opt.step()
    assert opt.report.updates == 1
    waits, wait = [], cuda.Download.wait
    monkeypatch.setattr(cuda.Download, "wait", lambda self: waits.append(1) or wait(self))

    with Ops() as ops:
        opt.step()

    assert executors(opt)[0].program.device == parameters["p0"].device
    assert ("_local_scalar_dense" in ops.names, waits) == (False, [])
    assert opt.report.updates == 2
    assert waits == [1]


@pytest.mark.parametrize("count", [1, 3000])
def test_clip_adamw_and_ema_are_four_launches_and_one_copy_each_way(device, count, monkeypatch):
    parameters = make_parameters([(3,)] * count, device=device)
    opt = gw.Optimizer(parameters, [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], backend="triton")
    launches = []
    # The probes must have run for real.
    warm, warm_opt = build(device, recipe=[gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)])
    set_gradients(warm, 0)
    warm_opt.step()
    monkeypatch.setattr(jit.Launch, "__call__", lambda launch: launches.append(launch))
    set_gradients(parameters, 0)
    opt.step()
    launches.clear()
    set_gradients(parameters, 1)

    with Ops() as ops:
        opt.step()

    assert (len(launches), ops.names) == (4, ["copy_", "copy_"])


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("recipe", [None, [gw.muon(on=gw.matrices), gw.adafactor()]])
def test_cuda_sees_no_wait_in_a_weighted_loop(device, set_to_none, recipe):
    if device.type != "cuda":
        pytest.skip("only CUDA reports its waits")
    parameters, opt = build(device, recipe=recipe)
    weight = torch.tensor(3, device=device)

    def train():
        for each in weight, 2:
            opt.backward(loss_of(parameters), each)
        opt.step()
        opt.zero_grad(set_to_none)

    train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        train()
        train()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert opt.report.updates == 3


@pytest.mark.parametrize("accumulating", [False, True])
def test_skips_scale_and_schedule_are_those_of_the_host(device, accumulating):
    def run(backend, device):
        recipe = [gw.accumulate(2)] * accumulating + [gw.adafactor(lr=lambda n: 0.1 / (n + 1))]
        scale = gw.DynamicScale(init_scale=4.0, growth_interval=2)
        parameters, opt = build(device, backend, recipe, loss_scale=scale)
        for step in range(8):
            opt.backward(loss_of(parameters, poisoned=step in (1, 4, 5)), weight=step + 1)
            opt.step()
            opt.zero_grad()
        return parameters, opt

    (ours, opt), (theirs, host) = run("triton", device), run("llvm", "cpu")

    assert_same_change(ours, theirs, flat(build("cpu", "llvm")[0]))
    assert opt.report.skips == 3
    assert opt.param_groups[0]["gradweld"] == host.param_groups[0]["gradweld"]
    assert opt.state[ours["p0"]]["step"] == host.state[theirs["p0"]]["step"]


def test_a_skip_changes_nothing_and_its_warning_comes_a_step_late(device):
    parameters, opt = build(device)
    loss_of(parameters, poisoned=True).backward()
    start = flat(parameters)
    with warnings.catch_warnings(action="error"):
        opt.step()
    assert torch.equal(flat(parameters), start)

    opt.zero_grad()
    loss_of(parameters).backward()
    with pytest.warns(RuntimeWarning, match="p1"):
        opt.step()
    assert (opt.report.updates, opt.report.skips) == (1, 1)


def test_nonfinite_raise_raises_when_the_report_is_read(device):
    parameters, opt = build(device, nonfinite="raise")
    loss_of(parameters, poisoned=True).backward()
    with unchanged(parameters, opt):
        opt.step()
        with pytest.raises(gw.NonFiniteError, match="p1"):
            _ = opt.report


def test_a_late_error_does_not_cost_the_next_batch(device):
    parameters, opt = build(device, recipe=[gw.sgd(lr=0.1)], nonfinite="raise")
    start = flat(parameters)
    loss_of(parameters, poisoned=True).backward()
    opt.step()
    opt.zero_grad()
    loss_of(parameters).backward()

    with pytest.raises(gw.NonFiniteError, match="p1"):
        opt.step()

    torch.testing.assert_close(flat(parameters), start - 0.1 * start.cos())
    assert opt.report.updates == 1


def test_a_step_that_an_outside_scaler_skips_is_reported(device):
    parameters, opt = build(device)
    scaler = torch.amp.GradScaler(device.type)
    for poisoned in False, True:
        scaler.scale(loss_of(parameters, poisoned)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()

    assert (opt.report.skipped, opt.report.updates, opt.report.skips) == (True, 1, 1)


@pytest.mark.parametrize("weights", [(3, 5), (0, 0)])
def test_a_weight_may_stay_on_the_device(device, weights, monkeypatch):
    if device.type == "cpu":
        # A tensor on the host is read at once; let it pass as one on a device does.
        monkeypatch.setattr("gradweld.engine.backward.checked_weight", torch.Tensor.double)

    def run(backend, device):
        parameters, opt = build(device, backend, [gw.sgd(lr=0.1)])
        for i, weight in enumerate(weights):
            opt.backward(loss_of(parameters) * (i + 1), torch.tensor(weight, device=device))
        opt.step()
        return parameters, opt.report

    ours, report = run("triton", device)
    start = flat(build("cpu", "llvm")[0])

    assert (report.weight, report.updated) == (sum(weights), sum(weights) > 0)
    factor = 13 / 8 if sum(weights) else 0
    torch.testing.assert_close(flat(ours), start - 0.1 * factor * start.cos(), rtol=1e-12, atol=0)
