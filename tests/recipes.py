"""Recipes for `models.Net`. Each one is run on every back end and dtype, and saved and resumed."""

import torch
from torch import nn

import gradweld as gw

# The ops that are no function of their arguments' elements. They have tests of their own.
NO_FORMULAS = {"bounded", "call", "shape", "ndim", "epsilon", "rand", "randn", "seed"}
NO_FORMULAS |= {"listed", "new_weight", "role", "together"}


@gw.rule(state=["velocity"])
def unit_momentum(g, p, s, *, beta=0.8):
    s.velocity = gw.ops.lerp(g, s.velocity, beta)
    return s.velocity / (gw.ops.norm(s.velocity, over="unit") + 0.1)


@gw.gradient(state=["smooth"])
def smooth(g, p, s, share=0.5):
    s.smooth = gw.ops.lerp(s.smooth, g, share)
    return s.smooth


@gw.constraint
def shrink_columns(p, s, limit):
    return p * gw.ops.minimum(limit / gw.ops.norm(p, over="unit", dim=1), 1)


@gw.gradient
def signs(g, p, s):
    """Muon rounds to bf16, which magnifies a last bit. Signs at momentum 0.5 are exact."""
    return gw.ops.sign(g)


@gw.rule
def every_op(g, p, s):
    ops = gw.ops
    smooth = (
        ops.tanh(g)
        + ops.log(1 + abs(g)) * ops.exp(-p * p)
        + (1 + abs(g)) ** 0.3
        - ops.rsqrt(1 + p * p)
    )
    bounded = ops.clamp(smooth, -ops.amax(abs(g), "unit"), ops.amax(abs(g), "global"))
    return ops.where((g > -9) & ~(p > 9) ^ (p < -9), bounded + ops.floor(p * p / 99), 0)


# An iteration that does not magnify the rounding noise in a gradient of low rank.
_GENTLE = ((1.5, -0.5, 0.0),) * 3

RECIPES = {
    "sgd": lambda: [gw.sgd(lr=0.1)],
    "sgd_nesterov": lambda: [gw.sgd(lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)],
    "sgd_dampened": lambda: [gw.sgd(lr=0.05, momentum=0.9, dampening=0.3)],
    "adam_amsgrad": lambda: [gw.adam(lr=0.01, weight_decay=0.01, amsgrad=True)],
    "adamw": lambda: [gw.adamw(lr=0.01)],
    "clip_adamw_ema": lambda: [gw.clip_norm(0.5), gw.adamw(lr=0.01), gw.ema(0.9)],
    "debiased_ema": lambda: [gw.sgd(lr=0.1), gw.ema(0.9, start="zero", debias=True)],
    "named_averages": lambda: [gw.sgd(lr=0.1), gw.power_ema(0.2, name="a"), gw.ema(0.9, name="b")],
    "gradient_chain": lambda: [
        gw.scale_grad(3.0),
        gw.clip_value(0.2),
        gw.clip_norm(0.4, per="tensor"),
        gw.clip_norm(0.5),
        gw.sgd(lr=0.1, momentum=0.5),
    ],
    "scheduled": lambda: [
        gw.clip_norm(lambda n: 1 / (n + 1)),
        gw.adamw(lr=lambda n: 0.02 * 0.9**n, betas=(lambda n: 0.9 - 0.3 / (n + 1), 0.99)),
        gw.ema(lambda n: (n + 1) / (n + 10)),
    ],
    "selective": lambda: [
        gw.freeze("conv.bias"),
        gw.clip_norm(0.5, on=gw.matrices),
        gw.sgd(lr=0.05, momentum=0.9, on=nn.Conv2d),
        gw.adamw(lr=0.01, weight_decay=0.1),
        gw.override(weight_decay=0.0, on=gw.vectors),
        gw.override(lr_scale=0.5, on="head.*"),
        gw.ema(0.9, on="h*"),
    ],
    "user_written": lambda: [
        smooth(),
        unit_momentum(lr=0.05, weight_decay=0.1),
        shrink_columns(0.4, on=gw.matrices),
    ],
    "unit_gradients": lambda: [
        gw.l2(0.05),
        gw.centralize(),
        gw.adaptive_clip(0.2),
        gw.centralize(dim=1, on="conv.weight"),
        gw.sgd(lr=0.2),
    ],
    # A period of 3 leaves a call in the buffer when a test saves, copies or skips.
    "accumulate_between_clips": lambda: [
        gw.clip_norm(0.8),
        gw.accumulate(3),
        gw.clip_norm(0.3),
        gw.adamw(lr=gw.schedules.warmup_linear(0.05, 1, 10, start=0.02)),
        gw.ema(0.9, debias=True),
    ],
    "accumulate_some": lambda: [
        smooth(),
        gw.accumulate(3, average=False, on="h*"),
        gw.clip_norm(0.5),
        gw.lars(lr=0.5, trust_coefficient=0.05, weight_decay=0.01),
    ],
    "classic_rules": lambda: [
        gw.clip_norm(0.5),
        gw.rmsprop(lr=0.002, eps=1e-4, momentum=0.5, centered=True, on="conv.*"),
        gw.adagrad(lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1, on="hidden.*"),
        gw.adadelta(eps=1e-4, on="norm.*"),
        gw.adamax(lr=0.01),
    ],
    # With betas[1] = 0.9, RAdam turns adaptive in update 6.
    "adam_variants": lambda: [
        gw.nadam(lr=0.01, eps=1e-4, weight_decay=0.1, momentum_decay=0.5, on="h*"),
        gw.radam(lr=0.1, betas=(0.8, 0.9), weight_decay=0.1, decoupled_weight_decay=True),
    ],
    "asgd_and_rprop": lambda: [
        gw.rprop(lr=0.01, step_sizes=(0.004, 0.02), on="head.*"),
        gw.asgd(lr=gw.schedules.inverse_time(0.2, 1.0), lambd=0.1, t0=1, weight_decay=0.01),
    ],
    "adafactor": lambda: [gw.clip_norm(0.5), gw.adafactor(lr=0.05, eps=(1e-7, 1e-3)), gw.ema(0.9)],
    "muon": lambda: [
        signs(on=gw.matrices),
        gw.muon(lr=0.05, momentum=0.5, precision="bfloat16"),
        gw.adamw(lr=0.01),
        gw.max_norm(0.6),
        gw.ema(0.9),
    ],
    "normuon": lambda: [
        gw.view(columns=(8, 4), on="hidden.weight"),
        gw.muon(
            lr=0.05,
            coefficients="polar_express",
            normuon=0.8,
            summed=True,
            precision="float64",
            eps=0.1,
        ),
        gw.adamw(lr=0.01),
    ],
    # With a large eps, since Adam would otherwise magnify the rounding of the rotations.
    "soap_and_galore": lambda: [
        gw.clip_norm(0.5),
        gw.galore(lr=0.05, eps=1e-2, rank=2, every=3, on="head.*"),
        gw.soap(lr=0.02, eps=1e-2, start=2, every=2, max_dim=5, on="*"),
    ],
    "shampoo": lambda: [
        gw.shampoo(lr=0.01, eps=1e-3, relative_eps=1e-2, start=2, every=2, block=16, on="*"),
        gw.ema(0.9),
    ],
    "prodigy_and_ademamix": lambda: [
        gw.gradient_ema(0.5, debias=True),
        gw.ademamix(lr=0.01, eps=1e-4, beta3_warmup=4, alpha_warmup=3, on="conv.*"),
        gw.prodigy(d0=5e-3, d_coef=2.0, eps=1e-4, weight_decay=0.1),
    ],
    "updates": lambda: [
        gw.clip_history(warmup=2, max_norm=0.5),
        gw.adamw(lr=0.01, eps=1e-4, weight_decay=0.1),
        gw.cautious(),
        gw.hyperball(on="h*.weight"),
        gw.lookahead(3, momentum=0.5),
    ],
    "skip_and_graft": lambda: [
        gw.skip_spikes(sigmas=0.5, window=6),
        gw.graft(gw.sgd(momentum=0.5), gw.adamw(lr=0.01, eps=1e-4), on=gw.matrices),
        gw.sgd(lr=0.1),
        gw.ema(0.9),
    ],
    "dion2_and_whitening": lambda: [
        gw.dion2(lr=0.05, fraction=0.5, precision="float64", eps=0.1, on="head.weight"),
        gw.muon(
            lr=0.05,
            whiten=0.25,
            whiten_every=3,
            whiten_eps=0.3,
            slow_momentum=0.98,
            precision="float64",
            eps=0.1,
        ),
        gw.adamw(lr=0.01),
    ],
    "polora_and_kl_soap": lambda: [
        gw.polora(
            lr=0.05, pair=("hidden.weight", "head.weight"), damping=0.1, coefficients=_GENTLE
        ),
        gw.soap(lr=0.02, eps=1e-2, start=2, every=2, max_dim=5, kl=True, on="*"),
    ],
    "torch_optimizer": lambda: [
        gw.clip_norm(0.5),
        gw.torch_optimizer(
            torch.optim.Adamax, lr=gw.schedules.inverse_time(0.02, 0.1), gather=True, on="h*"
        ),
        gw.sgd(lr=0.1),
        gw.ema(0.9),
    ],
    "lion_clamped": lambda: [gw.lion(lr=0.01, weight_decay=0.1), gw.clamp(0.2, on=gw.matrices)],
    "lamb_standardized": lambda: [
        gw.clip_norm(0.5),
        gw.lamb(lr=0.03, weight_decay=0.1),
        gw.override(trust_ratio=False, on=gw.vectors),
        gw.standardize(on="conv.weight"),
        gw.max_norm(0.4, dim=1, on="h*.weight"),
    ],
    "schedule_free": lambda: [gw.schedule_free_adamw(lr=lambda n: 0.01 * min(n, 3), eps=1e-4)],
    "fast_weights": lambda: [
        gw.clip_norm(0.5),
        gw.fast_weights(
            lr=0.1, pairs={"hidden.bias": "norm.bias"}, momentum=0.5, weight_decay=0.3, on="*"
        ),
        gw.clamp(0.1, on="*.bias"),
    ],
    "rigl": lambda: [
        gw.clip_norm(0.5),
        gw.adamw(lr=0.01, eps=1e-4),
        gw.sparse(0.5, every=3, until=12),
        gw.max_norm(0.4),
        gw.ema(0.9),
    ],
    "accumulated_set": lambda: [
        gw.accumulate(3),
        gw.adafactor(lr=0.1, eps=(1e-7, 1e-3)),
        gw.sparse(0.5, "set", every=1, block=2, on="conv.weight"),
        gw.sparse(0.5, "set", every=2, on="h*.weight"),
    ],
}
