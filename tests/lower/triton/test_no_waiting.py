"""A step on a device never waits for its own window, and yet counts as one on the host does."""

import math
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.execute import device as on_device
from gradweld.lower.triton import jit
from tests.models import assert_same_change, flat, make_parameters, set_gradients, unchanged
from tests.programs import executors


def build(device, backend="triton", recipe=None, **options):
    parameters = make_parameters([(6, 5), (7,)], device=device)
    recipe = recipe or [gw.clip_norm(1.0), gw.adamw(lr=lambda n: 0.1 / (n + 1)), gw.ema(0.9)]
    return parameters, gw.Optimizer(parameters, recipe, backend=backend, **options)


def loss_of(parameters, poisoned=False):
    loss = sum(p.sin().sum() for p in parameters.values())
    return loss + parameters["p1"][3] * math.inf if poisoned else loss


class Reads(TorchDispatchMode):
    """Counts the reads of a tensor's value by Python."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def test_a_step_reads_nothing_back_until_the_report_is_read(device, monkeypatch):
    parameters, opt = build(device)
    set_gradients(parameters, 0)
    opt.step()
    assert opt.report.updates == 1
    waits, download = [], on_device.download

    def counted(values):
        wait = download(values)
        return lambda: waits.append(1) or wait()

    monkeypatch.setattr(on_device, "download", counted)
    with Reads() as reads:
        opt.step()
    assert executors(opt)[0].program.device == parameters["p0"].device

    assert (reads.count, waits) == (0, [])
    assert opt.report.updates == 2
    assert waits == [1]


def test_there_is_one_launch_for_each_pass_and_no_upload_of_unchanged_pointers(device, monkeypatch):
    parameters, opt = build(device)
    tables, launch = [], jit.launch
    monkeypatch.setattr(jit, "launch", lambda *args: tables.append(args[-1]) or launch(*args))
    set_gradients(parameters, 0)
    opt.step()
    tables.clear()

    opt.step()
    opt.step()
    parameters["p0"].grad = parameters["p0"].grad.clone()
    opt.step()

    assert len(tables) == 6
    assert [table is tables[0] for table in tables] == [True] * 4 + [False] * 2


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


@pytest.mark.parametrize("weights", [(3, 5), (0, 0)])
def test_a_weight_may_stay_on_the_device(device, weights, monkeypatch):
    if device.type == "cpu":
        # A tensor on the host is read at once; let it pass as one on a device does.
        monkeypatch.setattr("gradweld.optimizer.checked_weight", lambda w: w.double())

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
