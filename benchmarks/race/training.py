"""One training run on the clock. It can pause, so that several runs can take turns."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import functional as F

from benchmarks.race.contenders import Contender
from benchmarks.race.data import Data
from benchmarks.race.tasks import Task


class Run:
    """The seed sets the first weights and the order of the rows, alike for all contenders.

    The clock covers building the optimizer and every step, but not the evaluation.
    """

    def __init__(self, task: Task, data: Data, contender: Contender, steps: int, seed: int) -> None:
        self.data, self.steps, self.device = data, steps, data.train.inputs.device
        self.rows, self.done, self.seconds = task.batch, 0, 0.0
        torch.manual_seed(seed)
        with self.device:
            self.model = task.model(task.width, task.depth)
        rows, needed = len(data.train.inputs), steps * task.batch
        order = torch.cat([torch.randperm(rows) for _ in range(math.ceil(needed / rows))])
        self.batches = order[:needed].view(steps, task.batch).to(self.device)
        with self._timed():
            self.update = contender(self.model, steps)

    def advance(self, steps: int | None = None) -> "Run":
        """Trains for so many steps, or to the end."""
        (inputs, targets), batches = self.data.train, self.batches[self.done :][:steps]
        with self._timed():
            for rows in batches:
                self._loss(inputs[rows], targets[rows], "mean").backward()
                self.update()
        self.done += len(batches)
        return self

    def seconds_of(self, steps: int) -> float:
        before = self.seconds
        return self.advance(steps).seconds - before

    @torch.no_grad()
    def final_loss(self) -> float:
        """The held-out loss, or infinity if the run diverged."""
        assert self.done == self.steps, "a loss in mid-schedule says little about the final one"
        inputs, targets = self.data.held_out
        self.model.eval()
        pairs = zip(inputs.split(self.rows), targets.split(self.rows), strict=True)
        # Padding and unmasked words have a negative target.
        count = targets.numel() if targets.is_floating_point() else (targets >= 0).sum()
        loss = float(sum(self._loss(*pair, "sum") for pair in pairs) / count)
        return loss if math.isfinite(loss) else math.inf

    def _loss(self, inputs: torch.Tensor, targets: torch.Tensor, reduction: str) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type != "cpu"):
            outputs = self.model(inputs).float()
        if targets.is_floating_point():
            return F.mse_loss(outputs, targets, reduction=reduction)
        return F.cross_entropy(
            outputs.flatten(0, -2), targets.flatten().long(), reduction=reduction
        )

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._wait()
        start = time.perf_counter()
        yield
        self._wait()
        self.seconds += time.perf_counter() - start

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
