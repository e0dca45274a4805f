"""Trains the demo's model with bf16 weights and narrow state, and compares the loss with fp32's.

16-bit matrix products are slow on most CPUs, so forward and backward run in fp32 on the rounded
weights. The optimizer sees what it would in a bf16 model: bf16 weights and bf16 gradients.
"""

import argparse
import copy
from itertools import islice
from statistics import mean
from typing import Any

import corpus
import torch
from byte_model import ByteModel, evaluate, summed_loss

import gradweld as gw

MAX_NORM, PEAK_LR, WEIGHT_DECAY, MICRO_BATCHES = 1.0, 3e-3, 0.1, 2

# The weights' dtype and the optimizer's keywords. The first is the one to compare with.
VARIANTS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "bf16, nearest": (torch.bfloat16, {"rounding": "nearest"}),
    "bf16, stochastic": (torch.bfloat16, {}),
    "bf16, exact": (torch.bfloat16, {"rounding": "exact"}),
    "bf16, stochastic, bf16 state": (torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "bf16, stochastic, int8 state": (torch.bfloat16, {"state_dtype": torch.int8}),
}


def held_out_loss(dtype: torch.dtype, keywords: dict[str, Any], steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    wide = ByteModel()
    model = copy.deepcopy(wide).to(dtype)
    wide.load_state_dict(model.state_dict())
    training, held_out = corpus.split(corpus.read_text(), model.context)

    schedule = gw.schedules.warmup_cosine(PEAK_LR, warmup=steps // 10, total=steps)
    recipe = [
        gw.clip_norm(MAX_NORM),
        gw.adamw(lr=schedule, weight_decay=WEIGHT_DECAY),
        gw.override(weight_decay=0.0, on=gw.vectors),
    ]
    opt = gw.Optimizer(model, recipe, seed=seed, **keywords)

    for window in islice(corpus.windows(training, seed, MICRO_BATCHES), steps):
        losses, tokens = zip(*(summed_loss(wide, batch) for batch in window), strict=True)
        gradients = torch.autograd.grad(sum(losses) / sum(tokens), list(wide.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad = gradient.to(dtype)
        opt.step()
        wide.load_state_dict(model.state_dict())
    return evaluate(wide, corpus.batches(held_out, 32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")

    print(f"Held-out loss in nats per byte after {args.steps} steps")
    print("Forward and backward run in fp32 on the rounded weights; bf16 runs get bf16 gradients\n")
    seeds = "".join(f"{f'seed {seed}':>9}" for seed in range(args.seeds))
    print(f"{'':<28}{seeds}{'mean':>9}{'vs fp32':>9}")
    means = []
    for name, variant in VARIANTS.items():
        losses = [held_out_loss(*variant, args.steps, seed) for seed in range(args.seeds)]
        means.append(mean(losses))
        cells = "".join(f"{loss:9.4f}" for loss in [*losses, means[-1]])
        print(f"{name:<28}{cells}{means[-1] / means[0] - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
