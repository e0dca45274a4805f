"""Trains a small MLP on scikit-learn's digits: dense, and at 90% sparsity in three ways.

A static mask stays as it was drawn. SET and RigL drop the smallest weights now and then, and grow
as many others: SET at random, RigL where the dense gradient is largest. All four share the
settings below, and for each seed the same initial weights and batches.
"""

import argparse
from statistics import mean, stdev
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F

import gradweld as gw

DENSITY, WIDTH, BATCH, PEAK_LR, ROUND_EVERY = 0.1, 64, 64, 1e-2, 50
METHODS = ("dense", "static", "SET", "RigL")


class Digits(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor


def load() -> tuple[Digits, Digits]:
    """Three quarters of the 8x8 images to train on, and a quarter to test on."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    training, test = train_test_split(range(len(digits)), stratify=digits, random_state=0)
    return Digits(images[training], labels[training]), Digits(images[test], labels[test])


def train(method: str, data: Digits, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)
    )

    recipe = [gw.adamw(lr=gw.schedules.warmup_cosine(PEAK_LR, warmup=steps // 20, total=steps))]
    if method != "dense":
        # The masks settle three quarters of the way through, as in the RigL paper.
        recipe.append(gw.sparse(DENSITY, method.lower(), ROUND_EVERY, until=steps * 3 // 4))
    opt = gw.Optimizer(model, recipe, seed=seed)

    for batch in torch.randint(len(data.labels), (steps, BATCH)):
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        opt.step()
        opt.zero_grad()
    return model


@torch.no_grad()
def percent_correct(model: nn.Module, data: Digits) -> float:
    return 100 * float((model(data.images).argmax(1) == data.labels).float().mean())


def nonzero_weights(model: nn.Module) -> int:
    return sum(int(p.count_nonzero()) for p in model.parameters() if p.ndim > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 2:
        parser.error("--steps and --seeds must be at least 2")

    # On a model this small, a second thread would only wait.
    torch.set_num_threads(1)
    training, test = load()
    print(f"Digits: {len(training.labels):,} images to train on, {len(test.labels):,} to test on")
    print(f"{args.steps:,} updates; mean ± standard deviation over {args.seeds} seeds\n")
    print(f"{'method':<8}{'nonzero weights':>15}   test accuracy")
    for method in METHODS:
        models = [train(method, training, args.steps, seed) for seed in range(args.seeds)]
        scores = [percent_correct(model, test) for model in models]
        weights = max(map(nonzero_weights, models))
        print(f"{method:<8}{weights:>15,}   {mean(scores):.1f}% ± {stdev(scores):.1f}", flush=True)


if __name__ == "__main__":
    main()
