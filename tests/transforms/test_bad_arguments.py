"""A bad argument is refused at construction, by name, and the model is left alone."""

import pytest
import torch

import gradweld as gw
from gradweld import schedules
from tests.models import assert_identical, flat, make_net

HEAD = "head.weight"

GRADIENT = {
    "accumulate.*k.*0": lambda: gw.accumulate(0),
    "accumulate.*k.*whole": lambda: gw.accumulate(2.5),
    "accumulate.*k.*number": lambda: gw.accumulate(lambda n: 2),
    "accumulate.*average": lambda: gw.accumulate(2, "mean"),
    "accumulate": lambda: [gw.accumulate(2), gw.accumulate(3)],
    "adaptive_clip.*ratio": lambda: gw.adaptive_clip(0),
    "adaptive_clip.*eps": lambda: gw.adaptive_clip(0.1, eps=-1),
    "centralize.*dim": lambda: gw.centralize(dim=2),
    "centralize.*dim.*whole": lambda: gw.centralize(dim=0.5),
    "l2.*coefficient": lambda: gw.l2(-0.1),
}
RULE = {
    "rmsprop.*alpha": lambda: gw.rmsprop(alpha=-0.1),
    "rmsprop.*momentum": lambda: gw.rmsprop(momentum=-1),
    "adagrad.*lr_decay": lambda: gw.adagrad(lr_decay=-1),
    "adagrad.*initial_accumulator_value": lambda: gw.adagrad(initial_accumulator_value=-1),
    "adadelta.*rho": lambda: gw.adadelta(rho=1.1),
    "adamax.*betas": lambda: gw.adamax(betas=(1.0, 0.9)),
    "adafactor.*beta2_decay": lambda: gw.adafactor(beta2_decay=0.8),
    "adafactor.*eps": lambda: gw.adafactor(eps=1e-3),
    "adafactor.* d ": lambda: gw.adafactor(d=0.5),
    "muon.*adjust_lr_fn": lambda: [gw.muon(adjust_lr_fn="rms"), gw.sgd()],
    "muon.*ns_coefficients": lambda: [gw.muon(ns_coefficients=(1, 2)), gw.sgd()],
    "muon.*ns_steps": lambda: [gw.muon(ns_steps=100), gw.sgd()],
    r"muon.*head\.bias.*matrices": lambda: [gw.muon(on="head.*"), gw.sgd()],
    r"conv\.bias.*no rule": lambda: gw.muon(),
    "coefficients.*NaN": lambda: [gw.muon(coefficients=[(torch.nan, 1, 1)]), gw.sgd()],
    "coefficients.*finite": lambda: [gw.muon(coefficients=[(torch.inf, 1, 1)]), gw.sgd()],
    "adamw.*lr.*fp32": lambda: gw.adamw(lr=1e39),
    r"adamw.*lr.*below 2\*\*64": lambda: gw.adamw(lr=10**5000),
    "prodigy.*d0.*fp32": lambda: gw.prodigy(d0=1e-300),
    "LBFGS needs a closure": lambda: gw.torch_optimizer(torch.optim.LBFGS),
    "lion.*betas": lambda: gw.lion(betas=(0.9,)),
    "lamb.*trust_ratio": lambda: gw.lamb(trust_ratio=0.5),
    "lars.*lr": lambda: gw.lars(),
    "lars.*trust_coefficient": lambda: gw.lars(lr=1, trust_coefficient=0),
    "schedule_free_adamw.*betas": lambda: gw.schedule_free_adamw(betas=(0, 0.9)),
    "schedule_free_adamw.*ema|ema.*schedule_free": lambda: [gw.schedule_free_adamw(), gw.ema(0.9)],
    "fast_weights.*pairs": lambda: gw.fast_weights(lr=1, pairs=[("norm.bias", "hidden.bias")]),
    "fast_weights.*shape": lambda: [gw.fast_weights(lr=1, pairs={"norm.bias": HEAD}), gw.sgd()],
    "fast_weights.*both": lambda: [gw.fast_weights(lr=1, pairs={HEAD: HEAD}), gw.sgd()],
    "nrom": lambda: [gw.fast_weights(lr=1, pairs={"nrom.bias": "hidden.bias"}), gw.sgd()],
}
AFTER_RULE = {
    "clamp.*bound": lambda: gw.clamp(-1),
    "max_norm.*limit": lambda: gw.max_norm(0),
    "standardize.*dim": lambda: gw.standardize(dim=-3),
    "power_ema.*width.*fp32": lambda: gw.power_ema(1e-200),
    "ema.*start": lambda: gw.ema(0.9, start="zeros"),
    "sparse.*density.*None": lambda: gw.sparse(),
    "sparse.*density.*got 0": lambda: gw.sparse(0),
    "sparse.*density.*got 90": lambda: gw.sparse(90),
    "sparse.*density.*one number": lambda: gw.sparse(lambda n: 0.5),
    "sparse.*method.*'rigl'": lambda: gw.sparse(0.5, "RigL"),
    "sparse.*every": lambda: gw.sparse(0.5, every=0),
    "sparse.*drop": lambda: gw.sparse(0.5, drop=1.5),
    "sparse.*until": lambda: gw.sparse(0.5, until=-1),
    "sparse.*callback": lambda: gw.sparse(0.5, callback=[]),
    r"sparse.*hidden\.weight.*blocks of 2": lambda: gw.sparse(0.5, block=2),
    "sparse.*mask.*0 and 1": lambda: gw.sparse(mask=torch.full((5, 19), 0.5), on=HEAD),
    r"sparse.*head\.weight.*\(19, 5\)": lambda: gw.sparse(mask=torch.ones(19, 5), on=HEAD),
    "sparse.*whole blocks": lambda: gw.sparse(
        mask={"conv.weight": torch.eye(4, 18).view(4, 2, 3, 3)}, block=2
    ),
    "haed": lambda: gw.sparse(0.5, mask={"haed.weight": torch.ones(5, 19)}),
    r"sparse.*head\.weight": lambda: [gw.sparse(0.5), gw.sparse(0.1, on=HEAD)],
    r"\[sgd, sparse, ema\]": lambda: [gw.ema(0.9), gw.sparse(0.5)],
}


def assert_refused(message, recipe):
    model = make_net()
    before = flat(model)

    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(model, recipe())

    assert_identical(flat(model), before)


@pytest.mark.parametrize("message", GRADIENT)
def test_of_a_gradient_transform(message):
    assert_refused(message, lambda: [GRADIENT[message](), gw.sgd(), gw.sparse(0.5)])


@pytest.mark.parametrize("message", RULE)
def test_of_a_rule(message):
    assert_refused(message, lambda: [RULE[message]()])


@pytest.mark.parametrize("message", AFTER_RULE)
def test_of_a_constraint_or_an_average(message):
    assert_refused(message, lambda: [gw.sgd(), AFTER_RULE[message]()])


ELSEWHERE = {
    "loss_scale.*got 0": lambda: gw.Optimizer(make_net(), [gw.sgd()], loss_scale=0),
    "loss_scale.*auto": lambda: gw.Optimizer(make_net(), [gw.sgd()], loss_scale="auto"),
    "loss_scale.*True": lambda: gw.Optimizer(make_net(), [gw.sgd()], loss_scale=True),
    "dynamic.*nonfinite": lambda: gw.Optimizer(
        make_net(), [gw.sgd()], loss_scale="dynamic", nonfinite="ignore"
    ),
    "init_scale": lambda: gw.DynamicScale(init_scale=float("inf")),
    "growth_factor": lambda: gw.DynamicScale(growth_factor=1),
    "backoff_factor": lambda: gw.DynamicScale(backoff_factor=1),
    "growth_interval": lambda: gw.DynamicScale(growth_interval=0),
    "restored.*state dict": lambda: gw.restored("pretrained.pt"),
    "warmup_cosine.*total": lambda: schedules.warmup_cosine(1, warmup=20, total=10),
    "warmup_cosine.*peak": lambda: schedules.warmup_cosine("3e-4", 1, 10),
    "warmup_linear.*warmup.*negative": lambda: schedules.warmup_linear(1, -1, 10),
    "warmup_linear.*total": lambda: schedules.warmup_linear(1, 1, None),
    "warmup_stable_decay.*exceed": lambda: schedules.warmup_stable_decay(1, 5, 10, 6),
    "at must be a list": lambda: schedules.milestones(1, 30),
    "step.*every": lambda: schedules.step(1, 0),
    "step.*per_epoch": lambda: schedules.step(1, 2, per_epoch=0),
    "piecewise.*one entry more": lambda: schedules.piecewise([1, 2], [3, 4]),
    "piecewise.*increase": lambda: schedules.piecewise([1, 2, 3], [4, 4]),
    "inverse_time.*decay": lambda: schedules.inverse_time(1, -0.5),
    r"polynomial.*total.*below 2\*\*64": lambda: schedules.polynomial(1, 10**400),
    "step.*overflows after 2000": lambda: schedules.step(1, 1, 2.0)(2000),
    "state_dtype.*'int4'": lambda: gw.Optimizer(make_net(), [gw.sgd()], state_dtype="int4"),
    "polynomial.*total": lambda: schedules.polynomial(1, 0),
}


@pytest.mark.parametrize("message", ELSEWHERE)
def test_of_a_loss_scale_a_selector_or_a_schedule(message):
    with pytest.raises(gw.RecipeError, match=message):
        ELSEWHERE[message]()
