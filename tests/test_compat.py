"""What the recorded trajectories leave untested in `gw.compat`, and the detection recipe."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld import compat

NEEDED = {"neon_shift_adamax": {"epoch": lambda n: n // 2}}
RULES = [name for name in compat.__all__ if name != "tf_clip_norm"]
CLIPPED = [name for name in RULES if "clip_norm" in getattr(compat, name).arguments]


def preset(name, **arguments):
    return getattr(compat, name)(**{"lr": 0.05, **NEEDED.get(name, {}), **arguments})


def start(dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    shapes = {"a": (5, 7), "b": (19,)}
    return {
        name: nn.Parameter(torch.randn(shape, generator=generator).to(dtype))
        for name, shape in shapes.items()
    }


def train(weights, opt, steps, scale=1.0):
    for step in steps:
        for index, weight in enumerate(weights.values()):
            generator = torch.Generator().manual_seed(10 * step + index)
            weight.grad = scale * torch.randn(weight.shape, generator=generator).to(weight.dtype)
        opt.step()
    return weights


def run(recipe, backend, scale=1.0):
    weights = start()
    return train(weights, gw.Optimizer(weights, recipe, backend=backend), range(6), scale)


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_takes_on(name, backend):
    mixed = run([preset(name, on="a"), gw.sgd(0.1)], backend)
    assert_same(mixed["a"], run([preset(name)], backend)["a"])
    assert_same(mixed["b"], run([gw.sgd(0.1)], backend)["b"])


@pytest.mark.parametrize("name", RULES)
def test_a_resumed_run_is_exact(name, backend, dtype):
    recipe = [preset(name, **({"momentum": 0.9} if name == "neon_sgd" else {}))]
    weights = start(dtype)
    opt = gw.Optimizer(weights, recipe, backend=backend)
    resumed = copy.deepcopy(train(weights, opt, range(3)))
    other = gw.Optimizer(resumed, recipe, backend=backend)
    other.load_state_dict(copy.deepcopy(opt.state_dict()))
    wanted = train(weights, opt, range(3, 6))
    torch.testing.assert_close(train(resumed, other, range(3, 6)), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", CLIPPED)
def test_a_scheduled_limit_of_zero_is_off(name, backend):
    scheduled = preset(name, clip_norm=lambda n: 0.0, clip_value=lambda n: 0.0)
    assert_same(run([scheduled], backend), run([preset(name)], backend))


@pytest.mark.parametrize("name", CLIPPED)
def test_zero_gradients_pass_through_the_clips(name, backend):
    assert_same(run([preset(name, clip_norm=1.0, clip_value=1.0)], backend, scale=0.0), start())


def test_the_norm_of_a_neon_rule_spans_its_overrides(backend):
    rule = compat.neon_sgd(0.1, clip_norm=1.0)
    exempt = gw.override(lr_scale=0.5, on="b")
    wanted = run([compat.tf_clip_norm(1.0), gw.sgd(0.1), exempt], backend)
    assert_same(run([rule, exempt], backend), wanted)


@pytest.mark.parametrize("nesterov", [False, True])
def test_neon_sgd_is_torch_sgd_at_a_constant_rate(nesterov, backend):
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05, "nesterov": nesterov}
    wanted = start()
    train(wanted, torch.optim.SGD(wanted.values(), **options), range(6))
    assert_same(run([compat.neon_sgd(**options)], backend), wanted)


@pytest.mark.parametrize("make", [compat.neon_sgd, compat.graphcore_sgd])
def test_no_momentum_keeps_no_buffer(make):
    weights = start()
    opt = gw.Optimizer(weights, [make(0.1, momentum=0)])
    train(weights, opt, range(1))
    assert not opt.state[weights["a"]].keys() & {"velocity", "momentum_buffer"}


@pytest.mark.parametrize("per", ["global", "tensor"])
def test_tf_clip_norm_has_no_eps(per, backend):
    # At this size, torch's 1e-6 would make the result a third too small.
    weights = {name: nn.Parameter(torch.zeros(4, dtype=torch.float64)) for name in "ab"}
    recipe = [compat.tf_clip_norm(1e-6, per, on="a"), gw.sgd(1e6)]
    opt = gw.Optimizer(weights, recipe, backend=backend)
    for weight in weights.values():
        weight.grad = torch.full_like(weight, 1e-6)
    opt.step()
    assert [weight.norm().item() for weight in weights.values()] == pytest.approx([1, 2])


def test_shift_adamax_follows_its_formula(backend, dtype):
    def shift(x):
        return 2 ** torch.as_tensor(x).log2().round()

    def rate(n):
        return 0.002 * n  # The rate 0 has no logarithm.

    weights = start(dtype)
    rule = compat.neon_shift_adamax(rate, epoch=lambda n: n // 2)
    opt = gw.Optimizer(weights, [rule, gw.clamp(1.0)], backend=backend)
    wanted = weights["a"].detach().clone()
    mean = peak = torch.zeros_like(wanted)
    for n in range(6):
        g = train(weights, opt, [n])["a"].grad
        mean, peak = 0.9 * mean + 0.1 * g, torch.maximum(0.999 * peak, g.abs())
        step = mean * shift(1 / (peak + 1e-8)) * shift(rate(n) / (1 - 0.9 ** (n // 2 + 1)))
        wanted = (wanted - step).clamp(-1, 1)
        torch.testing.assert_close(weights["a"].detach(), wanted)


@pytest.mark.parametrize("name", compat.__all__)
def test_a_preset_can_be_pickled(name):
    assert pickle.loads(pickle.dumps(getattr(compat, name))) is getattr(compat, name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compat.neon_sgd(), "neon_sgd.*lr"),
        (lambda: compat.neon_sgd(0.1, nesterov=True), "neon_sgd.*nesterov needs a momentum"),
        (lambda: compat.neon_sgd(0.1, clip_norm=-1), "neon_sgd: clip_norm must be"),
        (lambda: compat.neon_adam(clip_value=-1), "neon_adam: clip_value must be"),
        (lambda: compat.neon_adagrad(eps=-1), "neon_adagrad: eps must be"),
        (lambda: compat.neon_rmsprop(alpha=1.5), "neon_rmsprop: alpha must be"),
        (lambda: compat.neon_rmsprop_nesterov(momentum=math.nan), "momentum must be"),
        (lambda: compat.neon_shift_adamax(), "neon_shift_adamax.*epoch"),
        (lambda: compat.tf_adam(0.1, 0.9), "tf_adam: betas must be 2 values"),
        (lambda: compat.tf_clip_norm(0), "tf_clip_norm: max_norm must be"),
        (lambda: compat.tf_clip_norm(1, per="unit"), "tf_clip_norm: per must be"),
        (lambda: compat.graphcore_adamw(0.1, betas=(0.9, 1)), "graphcore_adamw: betas must be"),
        (lambda: compat.graphcore_sgd(0.1, loss_scale=128), "no argument 'loss_scale'"),
    ],
)
def test_a_bad_argument_is_refused_at_construction(make, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(start(), [make()])


@pytest.mark.parametrize("devices", range(1, 9))
def test_the_detection_recipe_is_the_mean_of_eight_batches(devices, backend):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    plain = copy.deepcopy(model)
    calls = math.ceil(8 / devices)
    recipe = [
        gw.scale_grad(devices / 8),
        gw.accumulate(calls, average=False),
        gw.l2(0.01, on=gw.matrices),
        gw.scale_grad(2.0, on="*.bias"),
        gw.clip_norm(0.2),
        gw.sgd(lr=0.1, momentum=0.9),
    ]
    opt = gw.Optimizer(model, recipe, backend=backend)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for batches in torch.randn(3, 8, 4, 3, dtype=torch.float64):
        for share in batches.split(devices):
            # DDP's mean, in which a device without a batch has a gradient of 0.
            (sum(model(x).square().mean() for x in share) / devices).backward()
            opt.step()
            opt.zero_grad()
        penalty = sum(p.square().sum() for p in plain.parameters() if p.ndim > 1)
        (plain(batches).square().mean() + 0.01 / 2 * penalty).backward()
        for layer in plain[::2]:
            layer.bias.grad *= 2
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.2) > 0.2
        reference.step()
        reference.zero_grad()
        assert_same(model.state_dict(), plain.state_dict())
