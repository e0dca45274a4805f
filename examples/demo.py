"""Trains a small byte-level transformer with clip + AdamW + EMA, and times torch beside it."""

import argparse
import copy
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import corpus
import torch
from byte_model import ByteModel, evaluate, summed_loss
from tqdm import tqdm

import gradweld as gw

MAX_NORM, PEAK_LR, WEIGHT_DECAY, EMA_DECAY = 1.0, 3e-3, 0.1, 0.95


def train(model: ByteModel, text: str, steps: int, seed: int) -> None:
    training, held_out = corpus.split(text, model.context)
    windows, held_out_batches = corpus.windows(training, seed), corpus.batches(held_out, 32)
    print(f"Text: {len(training):,} passages to train on, {len(held_out):,} held out\n")

    schedule = gw.schedules.warmup_cosine(PEAK_LR, warmup=steps // 10, total=steps)
    opt = gw.Optimizer(
        model,
        [
            gw.clip_norm(MAX_NORM),
            gw.adamw(lr=schedule, weight_decay=WEIGHT_DECAY),
            gw.override(weight_decay=0.0, on=gw.vectors),
            gw.ema(EMA_DECAY),
        ],
    )
    print(opt.explain())

    def show_loss(step: int) -> None:
        live = evaluate(model, held_out_batches)
        with opt.averaged():
            averaged = evaluate(model, held_out_batches)
        tqdm.write(f"{step:8} {live:9.3f} {averaged:9.3f}")

    print(f"\nHeld-out loss, nats per byte\n{'step':>8} {'live':>9} {'averaged':>9}")
    show_loss(0)
    race = Race(model)
    for step in tqdm(range(1, steps + 1), unit="step", leave=False, disable=None):
        began = perf_counter()
        for batch in next(windows):
            loss, tokens = summed_loss(model, batch)
            # Every token counts the same, however unequal the micro-batches are.
            opt.backward(loss, weight=tokens, summed=True)
        ready = perf_counter()
        opt.step()
        race.record(ready - began, perf_counter() - ready, opt.report.weight, schedule(step - 1))
        opt.zero_grad()

        if step % max(steps // 8, 1) == 0 or step == steps:
            show_loss(step)
    print(race.summary())


class Race:
    """torch's fastest way to make the same update, on a copy of the model. Only for comparison."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.originals = list(model.parameters())
        self.weights = copy.deepcopy(self.originals)
        self.averages = [p.detach().clone() for p in self.weights]
        matrices = {"params": [p for p in self.weights if p.ndim >= 2]}
        vectors = {"params": [p for p in self.weights if p.ndim < 2], "weight_decay": 0.0}
        self.adamw = torch.optim.AdamW([matrices, vectors], weight_decay=WEIGHT_DECAY, fused=True)
        self.seconds: list[tuple[float, float, float]] = []

    @torch.no_grad()
    def record(self, passes: float, update: float, tokens: float, lr: float) -> None:
        """Takes gradweld's times for one step, and times torch on the same gradients."""
        for p, original in zip(self.weights, self.originals, strict=True):
            p.grad = original.grad / tokens
        for group in self.adamw.param_groups:
            group["lr"] = lr
        began = perf_counter()
        torch.nn.utils.clip_grad_norm_(self.weights, MAX_NORM)
        self.adamw.step()
        torch._foreach_lerp_(self.averages, self.weights, 1 - EMA_DECAY)
        self.seconds.append((passes, update, perf_counter() - began))

    @torch.no_grad()
    def summary(self) -> str:
        passes, ours, torchs = (1e3 * median(times) for times in zip(*self.seconds, strict=True))
        gap = max((p - q).abs().max() for p, q in zip(self.weights, self.originals, strict=True))

        def row(name: str, ours: float, torchs: float) -> str:
            return f"  {name:<28}{ours:9.2f} ms{torchs:9.2f} ms{torchs / ours:10.2f}x"

        lines = [
            f"\n{'Median time per step':<30}{'gradweld':>12}{'torch':>12}{'speed-up':>11}",
            row("the update alone", ours, torchs),
            row("with forward and backward", passes + ours, passes + torchs),
            "\ntorch ran clip_grad_norm_ + AdamW(fused=True) + _foreach_lerp_ on a copy of the",
            f"model, with the same gradients. The final weights differ by at most {gap:.0e}.",
        ]
        return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="your own UTF-8 text")
    parser.add_argument("--steps", type=int, default=400, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 <= args.seed < 2**64:
        parser.error("--seed must be from 0 to 2**64 - 1")

    torch.manual_seed(args.seed)
    try:
        train(ByteModel(), corpus.read_text(args.text), args.steps, args.seed)
    except corpus.TextError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
