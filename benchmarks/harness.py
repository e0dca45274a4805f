"""Timing contenders in turn, so that the machine's drift falls on all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Step = Callable[[], object]


@dataclass
class Race:
    """The seconds that each contender took in each round."""

    seconds: dict[str, list[float]]

    def ratio(self, slow: str, fast: str) -> float:
        return statistics.median(self._ratios(slow, fast))

    def interval(self, slow: str, fast: str) -> tuple[float, float]:
        """Holds the true median of the ratio with 95% confidence, whatever its distribution."""
        ratios = sorted(self._ratios(slow, fast))
        outside = max(int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1, 0)
        return ratios[outside], ratios[-1 - outside]

    def times(self, *names: str) -> str:
        return " / ".join(f"{statistics.median(self.seconds[n]) * 1e3:.4g}" for n in names) + " ms"

    def _ratios(self, slow: str, fast: str) -> list[float]:
        return [a / b for a, b in zip(self.seconds[slow], self.seconds[fast], strict=True)]


def race(
    contenders: Mapping[str, Step], rounds: int, device: str = "cpu", before: Step = lambda: None
) -> Race:
    """`before` runs ahead of each round, and is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(-2, rounds):
        before()
        # Nobody runs twice in a row, so each starts on cold caches, as after a backward pass.
        for name in contenders:
            _wait(device)
            start = time.perf_counter()
            contenders[name]()
            _wait(device)
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
    return Race(seconds)


def _wait(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def report(
    work: str,
    figure: float,
    unit: str,
    detail: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    target = ""
    if at_least is not None:
        target = f">= {at_least:g} {'ok' if figure >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"<= {at_most:g} {'ok' if figure <= at_most else 'MISSED'}"
    print(f"{work:<58}{figure:7.3g} {unit:<3}{target:<15}{detail}".rstrip(), flush=True)


def report_speedup(work: str, result: Race, peer: str, at_least: float | None = None) -> None:
    speedup, detail = result.ratio(peer, "gradweld"), result.times("gradweld", peer)
    report(f"{work}: speed / {peer}", speedup, "x", detail, at_least=at_least)


def report_overhead(work: str, result: Race, at_most: float | None = None) -> None:
    ratio, detail = result.ratio("gradweld", "bytes"), result.times("gradweld", "bytes")
    report(f"{work}: time / moving its bytes", ratio, "x", detail, at_most=at_most)
