"""A net with batch norm, and torch's `AveragedModel` as the reference for its averages."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.models import batch, loss_on


def normed_net(dtype=torch.float64, device="cpu", seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(36, 5)).to(device, dtype)


class Reference:
    """Call `before` just before each step and `after` just after each update."""

    def __init__(self, model, decay, buffers=False):
        self.model = model
        average = get_ema_multi_avg_fn(decay)
        self.averaged = AveragedModel(model, multi_avg_fn=average, use_buffers=buffers)

    def before(self):
        if not self.averaged.n_averaged:
            self.after()

    def after(self):
        self.averaged.update_parameters(self.model)

    def state_dict(self):
        """torch also averages the count of batches, and rounds it down."""
        counts = {k: v for k, v in self.model.state_dict().items() if not v.is_floating_point()}
        return self.averaged.module.state_dict() | counts


def run(model, opt, steps, *references):
    for step in range(steps) if isinstance(steps, int) else steps:
        opt.backward(loss_on(model, batch(step)))
        for reference in references:
            reference.before()
        opt.step()
        opt.zero_grad()
        for reference in references if opt.report.updated else ():
            reference.after()


def assert_close(found, wanted):
    wide = all(value.dtype is not torch.float32 for value in wanted.values())
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-13 if wide else 5e-7)
