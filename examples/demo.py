"""Races one line of gradweld against tuned AdamW on real text, and plots loss against time."""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter

import corpus
import torch
from byte_model import ByteModel, evaluate, summed_loss
from loss_plot import Point, draw
from tqdm import tqdm
from tuned_adamw import TUNED_STEPS, tuned_adamw

import gradweld as gw

BATCH = 24  # Passages in a step.
SHARE = 0.5  # gradweld's steps, as a share of AdamW's.
TURNS = 15  # The runs take turns, so that the machine's load falls on both alike.

Update = Callable[[], None]


def one_line(model: ByteModel, steps: int) -> Update:
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=steps))

    def update() -> None:
        opt.step()
        opt.zero_grad()

    return update


def race(text: str, steps: int, seed: int) -> dict[str, list[Point]]:
    """Both start from the same weights, see the same batches, and finish their schedules."""
    torch.manual_seed(seed)
    model = ByteModel()
    training, held_out = corpus.split(text, model.context)
    rows, held_out_batches = corpus.pad(training, model.context), corpus.batches(held_out, 32)
    epochs = steps * BATCH // len(training) + 1
    order = torch.cat([torch.randperm(len(training)) for _ in range(epochs)]).split(BATCH)
    size = sum(p.numel() for p in model.parameters())
    print(f"A transformer of {size:,} parameters learns the bytes of {len(training):,} passages.")

    def train(build: Callable[[ByteModel, int], Update], steps: int) -> Iterator[Point]:
        own = copy.deepcopy(model)
        began = perf_counter()
        update, done, seconds = build(own, steps), 0, 0.0
        for turn in range(1, TURNS + 1):
            for chosen in order[done : (done := steps * turn // TURNS)]:
                loss, tokens = summed_loss(own, corpus.Batch(*(part[chosen] for part in rows)))
                (loss / tokens).backward()
                update()
                bar.update()
            # The clock stops for the evaluation, and for the other run's turn.
            seconds += perf_counter() - began
            yield Point(done, seconds, evaluate(own, held_out_batches))
            began = perf_counter()

    # torch's first optimizer imports much of torch, which should count against neither.
    tuned_adamw(copy.deepcopy(model), steps)()
    plans = {"tuned AdamW": (tuned_adamw, steps), "gradweld": (one_line, math.ceil(SHARE * steps))}
    total = sum(length for _, length in plans.values())
    with tqdm(total=total, unit="step", leave=False, disable=None) as bar:
        turns = list(zip(*(train(*plan) for plan in plans.values()), strict=True))
    return dict(zip(plans, map(list, zip(*turns, strict=True)), strict=True))


def summary(curves: dict[str, list[Point]]) -> str:
    lines = [f"\n{'':12}{'steps':>7}{'seconds':>9}{'held-out loss':>15}"]
    for name, (*_, end) in curves.items():
        lines.append(f"{name:12}{end.steps:7}{end.seconds:9.1f}{end.loss:15.3f}")
    theirs, ours = curves["tuned AdamW"][-1], curves["gradweld"][-1]
    verdict = "a lower" if ours.loss < theirs.loss else "no lower a"
    share = ours.seconds / theirs.seconds
    return "\n".join([*lines, f"\ngradweld ends at {verdict} loss, in {share:.0%} of the time."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="your own UTF-8 text")
    add("--steps", type=int, default=TUNED_STEPS, help="AdamW's; gradweld gets fewer")
    add("--seed", type=int, default=1, help="default: %(default)s")
    add("--plot", type=Path, default="build/demo.png", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 <= args.seed < 2**64:
        parser.error("--seed must be from 0 to 2**64 - 1")

    try:
        curves = race(corpus.read_text(args.text), args.steps, args.seed)
    except corpus.TextError as error:
        sys.exit(f"error: {error}")
    print(summary(curves))
    if args.text or args.steps != TUNED_STEPS:
        print(f"AdamW was tuned for the default text and {TUNED_STEPS} steps, not for this run.")
    try:
        draw(curves, args.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {args.plot}: {error}")
    print(f"The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
