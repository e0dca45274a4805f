"""Configs of the Graphcore examples."""

import math

import torch

import gradweld as gw
from tests.replay.config import Translation, Unsupported, adam_arguments, only, plain_rate


def translate(config, record):
    kind, lr, decay = config("rule"), plain_rate(config), config("weight_decay", 0)
    if kind in ("momentum", "rigl"):
        rule = gw.compat.graphcore_sgd(lr, momentum=config("momentum", 0), weight_decay=decay)
    elif kind == "adamw":
        make = gw.adamw if config("bias_correction", False) else gw.compat.graphcore_adamw
        rule = make(lr, **adam_arguments(config), weight_decay=decay)
    else:
        raise Unsupported(f"rule {kind!r}")
    parts, ema = config("no_decay_if_name_contains", []), config("ema_decay", None)
    exempt = [name for name in record["params"] if any(part in name for part in parts)]
    return Translation(
        [
            gw.scale_grad(1 / config("loss_scale", 1)),
            rule,
            only(exempt, gw.override, weight_decay=0.0),
            only(config("standardize", []), gw.standardize, dim=-1),
            _rigl(config, record["mask"]) if kind == "rigl" else [],
            [] if ema is None else gw.ema(ema, start="zero"),
        ]
    )


def _rigl(config, masks):
    every, block, active = config("prune_every"), config("block_size", 1), config("active_blocks")
    masks = {name: torch.tensor(mask) for name, mask in masks.items()}
    if any(mask.sum() != active * block**2 for mask in masks.values()):
        raise Unsupported(f"a mask that does not have {active} active blocks")
    rounds, most = config("total_rounds"), math.ceil(config("prune_ratio") * active)
    shape = config.adopt(config("prune_schedule", {}))
    zero, phase, period = shape("zero_steps", 0), shape("phase_delay", 0), shape("period", 0.5)

    def drop(updates):
        turn = (updates + 1) // every
        if turn < zero:
            return 0.0
        angle = phase + 2 * math.pi * period * (turn - zero) / (rounds - zero)
        count = math.ceil((1 + math.cos(angle)) / 2 * most)
        # `sparse` rounds drop * active up, and half a block less is safe from rounding errors.
        return max(count - 0.5, 0) / active

    return gw.sparse(mask=masks, every=every, block=block, drop=drop)
