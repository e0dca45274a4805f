"""`--host-route` takes CUDA's route, and notices each way of waiting for a device."""

import pytest
import torch

import gradweld as gw
from gradweld.engine.gradients import sweeps
from gradweld.runtime.execute import device
from tests import host_route
from tests.models import make_net, train
from tests.programs import executors

WAITS = {
    "float": "float(values[0])",
    "a condition": "bool(values[0] > 0)",
    "a list": "values.tolist()",
    "a copy": "values.cpu()",
    "a copy into the host's values": "torch.from_numpy(self.buffers.host).copy_(values)",
    "a mask": "values[values > 0]",
    "its own outcome": "self.outcome()",
}


@pytest.fixture
def trained():
    with host_route.enabled():
        model = make_net()
        opt = gw.Optimizer(model, [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)])
        train(model, opt, range(2))
        yield model, opt


def test_values_are_apart_from_the_hosts_and_outcomes_are_late(trained):
    _, opt = trained

    assert isinstance(executors(opt)[0], device.DeviceExecutor)
    assert opt._engine.progress.updates == 1
    assert opt.report.updates == 2


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_in_gradwelds_code_fails_the_test(wait, trained, monkeypatch):
    source = f"""def finish(self):
        original(self)
        values = self.buffers.values
        {WAITS[wait]}"""
    scope = {**vars(device), "original": device.DeviceExecutor._finish}
    exec(source, scope)
    monkeypatch.setattr(device.DeviceExecutor, "_finish", scope["finish"])

    with pytest.raises(pytest.fail.Exception, match=r"step\(\) would wait"):
        train(*trained, range(1))


def test_gradients_that_the_optimizer_has_zeroed_are_not_scanned(trained, monkeypatch):
    (model, opt), scanned = trained, []
    monkeypatch.setattr(sweeps, "holds_anything", scanned.append)

    for _ in range(3):
        for weight in 2, torch.tensor(3):
            opt.backward(sum(p.sum() for p in model.parameters()), weight)
        opt.step()
        opt.zero_grad(set_to_none=False)

    assert (opt.report.updates, scanned) == (5, [])
