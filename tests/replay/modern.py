"""Configs of the rules that were recorded in float64 from their authors' code."""

import math

import gradweld as gw
from tests.replay.config import Translation, Unsupported, adam_arguments, plain_rate

_SCALINGS = {"spectral_norm": "spectral_unclamped", "rms_norm": "match_rms_adamw", None: "unscaled"}


def translate(config, record):
    rule = _RULES.get((record["system"], config("rule")))
    if rule is None:
        raise Unsupported(f"rule {config('rule')!r} of {record['system']}")
    shared = {"lr": plain_rate(config), "weight_decay": config("weight_decay", 0), "on": "*"}
    # None of these codes takes three dimensions for a stack of matrices.
    is_deep = any(isinstance(x[0], list) and isinstance(x[0][0], list) for x in _arrays(record))
    views = [gw.view(stacked=False)] * is_deep
    if heads := config("heads", None):
        views = [gw.view(rows=heads, stacked=False)]
    return Translation([*views, rule(config, shared)], float64=True)


def _arrays(record):
    return (x for x in record["params"].values() if isinstance(x, list))


def _soap(config, shared):
    return gw.soap(
        **shared,
        **adam_arguments(config),
        factor_beta=config("shampoo_beta", None),
        every=config("frequency"),
        max_dim=config("max_dim", 10_000),
        original=True,
    )


def _shampoo(config, shared):
    return gw.shampoo(
        **shared,
        betas=(config("beta1"), config("graft_beta2")),
        eps=config("graft_epsilon"),
        factor_beta=config("beta2"),
        root_eps=config("epsilon"),
        relative_eps=0,
        every=config("frequency"),
        start=config("start", config("frequency")),
        block=config("block", 1024),
    )


def _momentum(config):
    return {"momentum": config("momentum"), "nesterov": config("nesterov", False)}


def _normuon(config, shared):
    return gw.muon(**shared, **_momentum(config), coefficients="jordan", normuon=config("beta2"))


def _dion(config, shared):
    if (scaling := config("adjust_lr", None)) not in _SCALINGS:
        raise Unsupported(f"adjust_lr {scaling!r}")
    return gw.muon(
        **shared,
        **_momentum(config),
        coefficients="polar_express",
        summed=True,
        eps=config("epsilon"),
        adjust_lr_fn=_SCALINGS[scaling],
        cautious_decay=config("cautious_decay", False),
        normuon=config("beta2") if config("rule") == "normuon" else None,
        normuon_eps=1e-8,
    )


def _ademamix(config, shared):
    return gw.ademamix(
        **shared,
        betas=(config("beta1"), config("beta2"), config("beta3")),
        eps=config("epsilon"),
        alpha=config("alpha"),
        beta3_warmup=config("beta3_warmup", 0),
        alpha_warmup=config("alpha_warmup", 0),
    )


def _prodigy(config, shared):
    return gw.prodigy(
        **shared,
        **adam_arguments(config),
        beta3=config("beta3", None),
        d0=config("d0"),
        d_coef=config("d_coef", 1.0),
        growth_rate=config("growth_rate", math.inf),
        bias_correction=config("bias_correction", False),
        safeguard_warmup=config("safeguard_warmup", False),
    )


def _galore(config, shared):
    return gw.galore(
        **shared,
        **adam_arguments(config),
        rank=config("rank"),
        scale=config("scale"),
        every=config("frequency"),
        original=True,
    )


_RULES = {
    ("soap", "soap"): _soap,
    ("shampoo", "shampoo"): _shampoo,
    ("normuon", "normuon"): _normuon,
    ("dion", "muon"): _dion,
    ("dion", "normuon"): _dion,
    ("ademamix", "ademamix"): _ademamix,
    ("prodigy", "prodigy"): _prodigy,
    ("galore", "galore"): _galore,
}
SYSTEMS = {system for system, _ in _RULES}
