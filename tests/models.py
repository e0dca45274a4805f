"""Small models, seeded data, and the comparisons that the tests share."""

import copy
import io
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn import functional as F

from gradweld.params.checkpoint import sealed

# Relative L2 error of the change in weights.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}


class Net(nn.Module):
    """No true gradient here is zero, so Adam has no pure rounding noise to amplify."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.hidden = nn.Linear(36, 19)
        self.norm = nn.LayerNorm(19)
        self.head = nn.Linear(19, 5)

    def forward(self, images):
        features = self.conv(images).tanh().flatten(1)
        return self.head(self.norm(self.hidden(features)).tanh())


class TiedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.mix = nn.Linear(6, 6)
        self.lm_head = nn.Linear(6, 11, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        return self.lm_head(self.mix(self.embed(tokens)).tanh())


def make_net(dtype=torch.float64, device="cpu", seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Net().to(device, dtype)


def twins(dtype=torch.float64, device="cpu"):
    """Two equal models: one for gradweld, and one for the reference."""
    return make_net(dtype, device), make_net(dtype, device)


def randn(shape, seed, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def batch(seed, size=8):
    images = randn((size, 2, 5, 5), seed)
    return images, images[:, 0, 0].argmax(1)


def split(data, sizes):
    return zip(*(tensor.split(sizes) for tensor in data), strict=True)


def loss_on(model, data, reduction="mean"):
    images, labels = data
    like = next(model.parameters())
    return F.cross_entropy(model(images.to(like)), labels.to(like.device), reduction=reduction)


def train(model, opt, steps, *, before_step=None, after_step=None):
    """A plain loop, for any optimizer. `steps` is a count, or a range to resume from."""
    for step in range(steps) if isinstance(steps, int) else steps:
        loss_on(model, batch(step)).backward()
        if before_step:
            before_step()
        opt.step()
        if after_step:
            after_step()
        opt.zero_grad()


def make_parameters(shapes, dtype=torch.float64, device="cpu"):
    return {
        f"p{i}": nn.Parameter(randn(shape, 1000 + i, dtype, device))
        for i, shape in enumerate(shapes)
    }


def tensors(model):
    """The tensors of a module, a mapping or a list."""
    if isinstance(model, nn.Module):
        return list(model.parameters())
    return list(model.values() if isinstance(model, dict) else model)


def set_gradients(model, seed):
    """Gives each parameter a contiguous gradient that depends only on its place and the seed."""
    for i, p in enumerate(tensors(model)):
        p.grad = randn(p.shape, 10_000 * (seed + 1) + i, p.dtype, p.device)


def flat(model):
    """A copy of all the values, as one fp64 vector on the CPU."""
    return torch.cat([t.detach().reshape(-1).to("cpu", torch.float64) for t in tensors(model)])


def flat_gradient(model):
    return flat(p.grad for p in tensors(model))


def assert_same_change(actual, expected, start, tolerance=None):
    """Compares the changes since `start`, as the weights themselves would hide a wrong step."""
    if tolerance is None:
        tolerance = TOLERANCE[tensors(expected)[0].dtype]
    change = (flat(expected) - start).norm()
    assert change > 0, "the reference did not move"
    error = ((flat(actual) - flat(expected)).norm() / change).item()
    assert error <= tolerance, f"the change is off by {error:.2e}, more than {tolerance:.0e}"


def assert_identical(actual, expected, path="value"):
    """Bit for bit, dtypes included, through nested dicts, lists and tuples."""
    actual, expected = sealed.opened(actual), sealed.opened(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}"
        )
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_identical(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{path}[{i}]")
    else:
        assert actual == expected, path


def snapshot(model, opt):
    """The weights, the state and the rates. Unlike `state_dict()`, it is safe inside a window."""
    return {
        "weights": [p.detach().clone() for p in tensors(model)],
        "state": [copy.deepcopy(dict(opt.state.get(p, {}))) for p in tensors(model)],
        "lr": [float(group["lr"]) for group in opt.param_groups],
        "updates": opt.report.updates,
    }


@contextmanager
def unchanged(model, opt):
    before = snapshot(model, opt)
    yield
    assert_identical(snapshot(model, opt), before)


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def open_window(opt, weight=1):
    """Runs a pass of this weight, and drops its gradients for the caller to set others."""
    parameters = [p for group in opt.param_groups for p in group["params"]]
    opt.backward(sum(p.sum() for p in parameters), weight)
    for p in parameters:
        p.grad = None
