"""Trains the demo's model on text with a few corrupt batches, with and without `gw.skip_spikes`.

A corrupt batch is one byte over and over, as a damaged file gives.
"""

import argparse
from itertools import islice

import corpus
import torch
from byte_model import ByteModel, evaluate, summed_loss

import gradweld as gw

# The shares of the run after which a corrupt batch comes.
CORRUPT_AT = 0.45, 0.6, 0.75


def train(steps: int, is_corrupt: bool, skips: bool) -> tuple[float, list[str]]:
    """The held-out loss, and a line for each skipped step."""
    torch.manual_seed(0)
    model = ByteModel(width=64, depth=2)
    training, held_out = corpus.split(corpus.read_text(), model.context)
    schedule = gw.schedules.warmup_linear(6e-3, warmup=steps // 20, total=steps)
    opt = gw.Optimizer(model, [gw.skip_spikes()] * skips + [gw.adamw(lr=schedule)])
    corrupt_steps = [int(share * steps) for share in CORRUPT_AT] * is_corrupt

    skipped = []
    for step, (batch,) in enumerate(islice(corpus.windows(training, 0, 1, 16), steps)):
        if step in corrupt_steps:
            batch = corpus.pad([bytes([0xFF - step % 64]) * model.context] * 16)
        loss, tokens = summed_loss(model, batch)
        opt.backward(loss / tokens)
        opt.step()
        opt.zero_grad()
        if (report := opt.report).skipped:
            skipped.append(
                f"step {step}: a norm of {report.grad_norm:.1f}, most in {report.culprit}"
            )
    return evaluate(model, corpus.batches(held_out, 32)), skipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="default: %(default)s")
    if (steps := parser.parse_args().steps) < 150:
        parser.error("--steps must be at least 150, since skip_spikes first watches 64 steps")

    print(f"Held-out loss in nats per byte after {steps} steps")
    for name, is_corrupt, skips in (
        ("clean text", False, False),
        ("corrupt batches", True, False),
        ("corrupt batches, with skip_spikes", True, True),
    ):
        loss, skipped = train(steps, is_corrupt, skips)
        print(f"{name:<36}{loss:.3f}", *(f"  skipped {line}" for line in skipped), sep="\n")


if __name__ == "__main__":
    main()
