"""Finite gradients whose squares, or whose norm, are beyond their own type."""

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.recipe.transform import Stage
from tests.models import randn


def by_unit(gradient):
    # The weights are zero, so the limit is ratio * eps.
    return gradient / gradient.norm(dim=1, keepdim=True) * 0.5


CLIPS = {
    "global": (lambda: gw.clip_norm(2.0), lambda g: g / g.norm() * 2),
    "per tensor": (lambda: gw.clip_norm(2.0, per="tensor"), lambda g: g / g.norm() * 2),
    "adaptive": (lambda: gw.adaptive_clip(0.5, eps=1.0), by_unit),
    "by value": (lambda: gw.clip_value(2.0), lambda g: g.clamp(-2, 2)),
}


def clipped(recipe, gradient, loss_scale=None, backend="auto"):
    """The gradient as the rule gets it: SGD's first momentum, which is fp32 for any weight."""
    p = nn.Parameter(torch.zeros_like(gradient))
    recipe = [recipe, gw.sgd(lr=1.0, momentum=0.9)]
    opt = gw.Optimizer([p], recipe, loss_scale=loss_scale, backend=backend)
    opt.scale(p.sum()).backward()
    p.grad.copy_(gradient)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(gradient.double().norm() / (loss_scale or 1))
    assert p.isfinite().all()
    return opt.state[p]["momentum_buffer"].double()


@pytest.mark.parametrize("loss_scale", [None, 65536.0])
@pytest.mark.parametrize(
    ("kind", "size"),
    [(torch.float32, 3e38), (torch.bfloat16, 3e38), (torch.float16, 65504.0)],
    ids=["fp32", "bf16", "fp16"],
)
@pytest.mark.parametrize("clip", CLIPS)
def test_they_are_clipped_and_neither_zeroed_nor_skipped(clip, kind, size, loss_scale, backend):
    transform, reference = CLIPS[clip]
    gradient = (randn((3, 40), 0).tanh() * size).to(kind)

    found = clipped(transform(), gradient, loss_scale, backend)

    expected = reference(gradient.double() / (loss_scale or 1))
    assert (found - expected).norm() <= 1e-5 * expected.norm()


# Their step is proportional to the gradient, or they need more than a dense matrix.
APART = {"sgd", "asgd", "lars", "graphcore_sgd", "neon_sgd", "fast_weights", "sparse_adam"}
APART |= {"graft", "polora", "whitened"}
RULES = {
    name: [each(lr=1e-2, **dict.fromkeys({"epoch"} & each.arguments.keys(), 0))]
    for module in (gw, gw.compat)
    for name, each in vars(module).items()
    if getattr(each, "stage", None) is Stage.RULE and name not in APART
} | {
    "prodigy": [gw.prodigy(d0=1e-2)],
    "normuon": [gw.muon(summed=True, normuon=0.9)],
    "whitened": [gw.muon(whiten=0.25, slow_momentum=0.98)],
    "whitened adamw": [gw.whitened(gw.adamw())],
    "graft": [gw.graft(gw.muon(), gw.adamw())],
    "hyperball": [gw.adamw(), gw.cautious(), gw.hyperball()],
    "centered": [gw.rmsprop(centered=True, momentum=0.9)],
    "gradient_ema": [gw.gradient_ema(0.5), gw.adam()],
    "doubled": [gw.scale_grad(2.0), gw.adam()],
}


def after_spikes(recipe, size, at, dtype=torch.float32, shape=(8, 12), steps=16, **options):
    """The weight and its state. The spikes alternate in sign, and all their elements are equal."""
    p = nn.Parameter(randn(shape, 99).float().to(dtype))
    opt = gw.Optimizer([p], recipe, **options)
    for step in range(steps):
        g = randn(shape, 0).sign() * size * (-1) ** step if step in at else randn(shape, step)
        p.grad = g.to(dtype)
        opt.step()
    return p.detach().double() - randn(shape, 99).float(), opt.state[p]


@pytest.mark.parametrize("name", RULES)
def test_a_rule_keeps_finite_state_and_takes_the_steps_of_fp64(name):
    # Powers of two, since one rule rounds to those.
    for size, at in (2.0**67, [6]), (2.0**100, [6]), (2.0**127 * 1.9, [6, 7]):
        found, state = after_spikes(RULES[name], size, at, backend="torch")
        expected, _ = after_spikes(RULES[name], size, at, torch.float64, backend="torch")

        assert all(value.isfinite().all() for value in state.values())
        # SOAP's basis then rests on the spike alone, beside which rounding decides.
        if name == "soap":
            assert found.norm() < 2 * expected.norm()
        elif len(at) == 1 and name != "gradient_ema":
            assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    "rule",
    [gw.adamw(betas=(0.3, 0.3), weight_decay=0), gw.soap(betas=(0.3, 0.3), weight_decay=0)],
    ids=["adamw", "soap"],
)
def test_the_weights_move_again_once_the_spike_has_decayed(rule, backend):
    def last_steps(size):
        runs = [after_spikes([rule], size, [6], steps=n, backend=backend) for n in (90, 100)]
        return (runs[1][0] - runs[0][0]).norm().item()

    assert last_steps(1e30) == pytest.approx(last_steps(1.0), rel=0.3)


@pytest.mark.parametrize("rule", [gw.adafactor(), gw.rowwise_adagrad()], ids=str)
def test_a_vector_under_a_rule_with_reduced_state(rule, backend):
    found, _ = after_spikes([rule], 1e30, [6], shape=(9,), backend=backend)
    expected, _ = after_spikes([rule], 1e30, [6], torch.float64, (9,), backend=backend)

    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_one_that_overflows_only_when_a_small_loss_scale_is_removed(backend):
    p = nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer([p], [gw.adam(lr=0.5)], loss_scale=2.0**-10, backend=backend)
    opt.scale(p.sum()).backward()
    p.grad.copy_(torch.tensor([3e38, -3e38, 1]))

    opt.step()

    torch.testing.assert_close(p.detach(), torch.tensor([-0.5, 0.5, -0.5]))


@gw.rule
def within_ten(g, p, s):
    return gw.ops.bounded(g, 10)


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
def test_bounded_clamps_only_guarded_fp32(nonfinite, dtype, backend, device):
    p = nn.Parameter(torch.zeros(3, dtype=dtype, device=device))
    p.grad = torch.tensor([-20.0, 3.0, 20.0]).to(p)

    gw.Optimizer([p], [within_ten(lr=1.0)], nonfinite=nonfinite, backend=backend).step()

    limit = 10 if (nonfinite, dtype) == ("skip", torch.float32) else 20
    assert p.tolist() == [limit, -3, -limit]
