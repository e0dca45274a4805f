"""Trains the demo's model under fp16 autocast with a monitor, plots the run and diagnoses it.

The loss scale starts too high and tries to grow every 30 steps, so that a short run has skips.
"""

import argparse
from itertools import islice
from pathlib import Path

import corpus
import torch
from byte_model import ByteModel, summed_loss

import gradweld as gw


def train(steps: int) -> gw.Optimizer:
    torch.manual_seed(0)
    # Small, since 16-bit matrix products are slow on most CPUs.
    model = ByteModel(width=32, depth=2, context=32, heads=2)
    training, _ = corpus.split(corpus.read_text(), model.context)

    recipe = [
        gw.monitor(),
        gw.clip_norm(1.0),
        gw.adamw(lr=gw.schedules.warmup_cosine(1e-2, warmup=steps // 10, total=steps)),
        gw.override(lr_scale=0.3, on="embed.*"),
    ]
    # The scale starts too high and grows often, so that the plot has skips to show.
    opt = gw.Optimizer(model, recipe, loss_scale=gw.DynamicScale(2.0**22, growth_interval=30))

    for window in islice(corpus.windows(training, seed=0, micro_batches=2), steps):
        for batch in window:
            with torch.autocast("cpu", torch.float16):
                loss, tokens = summed_loss(model, batch)
            opt.backward(loss, weight=tokens, summed=True)
        opt.step()
        opt.zero_grad()
    return opt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="run.png", help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.out.parent.is_dir():
        parser.error(f"there is no folder {args.out.parent}")

    opt = train(args.steps)
    gw.plot(opt, args.out)
    print(f"{opt.report.updates} updates and {opt.report.skips} skips, drawn in {args.out}")
    print(opt.diagnose() or "diagnose() finds nothing wrong")


if __name__ == "__main__":
    main()
