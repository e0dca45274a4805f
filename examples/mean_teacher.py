"""Trains a convolutional net on scikit-learn's digits from a few labels, with a mean teacher.

The teacher (Tarvainen and Valpola, 2017) is a moving average of the student, batch norm's
statistics included. The student learns from the labelled images, and from the teacher's answers
for all the others. The baseline is the same run without that second loss.
"""

import argparse
import copy
from statistics import mean, stdev

import torch
from sparse_digits import Digits, load, percent_correct
from torch import nn
from torch.nn import functional as F

import gradweld as gw

LABELLED_BATCH, UNLABELLED_BATCH, CONSISTENCY = 32, 96, 3.0


def make_net() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *features, *head)


def distorted(images: torch.Tensor) -> torch.Tensor:
    """Each image slightly turned, stretched and shifted, with noise."""
    maps = torch.eye(2, 3) + 0.1 * torch.randn(len(images), 2, 3)
    squares = images.view(-1, 1, 8, 8)
    grid = F.affine_grid(maps, list(squares.shape), align_corners=False)
    moved = F.grid_sample(squares, grid, align_corners=False).flatten(1)
    return moved + 0.1 * torch.randn_like(moved)


def train(
    data: Digits, labels: int, steps: int, consistency: float, seed: int
) -> tuple[nn.Module, nn.Module]:
    """The student and the teacher. Only `labels` images of each digit show their label."""
    torch.manual_seed(seed)
    by_digit = ((data.labels == digit).nonzero()[:, 0] for digit in range(10))
    labelled = torch.cat([own[torch.randperm(len(own))[:labels]] for own in by_digit])

    student = make_net()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    recipe = [
        gw.clip_norm(1.0),
        gw.adamw(lr=gw.schedules.warmup_cosine(1e-2, steps // 20, steps, end=3e-3)),
        # It forgets quickly at first, while the student's past is of little worth.
        gw.ema(lambda n: min(0.98, n / (n + 10)), buffers=True, into=teacher),
    ]
    opt = gw.Optimizer(student, recipe)

    for step in range(steps):
        known = labelled[torch.randint(len(labelled), (LABELLED_BATCH,))]
        others = data.images[torch.randint(len(data.images), (UNLABELLED_BATCH,))]
        logits = student(distorted(torch.cat([data.images[known], others])))
        loss = F.cross_entropy(logits[:LABELLED_BATCH], data.labels[known])
        gaps = logits[LABELLED_BATCH:].softmax(1) - teacher(others).softmax(1)
        ramp = min(1.0, 3 * step / steps)
        opt.backward(loss + consistency * ramp * gaps.square().sum(1).mean())
        opt.step()
        opt.zero_grad()
    return student.eval(), teacher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--labels", type=int, default=3, help="for each digit; default: %(default)s"
    )
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 2 or not 1 <= args.labels <= 100:
        parser.error("--steps and --seeds must be at least 2, and --labels from 1 to 100")

    # On a model this small, a second thread would only wait.
    torch.set_num_threads(1)
    training, test = load()
    print(f"Digits: {len(training.labels):,} images to train on, {10 * args.labels} with labels")
    print(f"Test accuracy after {args.steps:,} updates; mean ± deviation over {args.seeds} seeds\n")
    print(f"{'':<14}{'student':>14}{'teacher':>14}")
    for method, consistency in ("labels alone", 0.0), ("mean teacher", CONSISTENCY):
        runs = [train(training, args.labels, args.steps, consistency, s) for s in range(args.seeds)]
        scores = ([percent_correct(net, test) for net in nets] for nets in zip(*runs, strict=True))
        cells = (f"{mean(each):.1f}% ± {stdev(each):.1f}" for each in scores)
        print(f"{method:<14}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
