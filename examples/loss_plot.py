"""The demo's plot: held-out loss against time."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

_GREY, _BLUE = "#6b6b6b", "#1f6fb4"


class Point(NamedTuple):
    steps: int
    seconds: float
    loss: float


def draw(curves: dict[str, list[Point]], path: Path) -> None:
    """The first of the two curves is the rival's."""
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, points), colour in zip(curves.items(), (_GREY, _BLUE), strict=True):
        _, seconds, losses = zip(*points, strict=True)
        label = f"{name}: {losses[-1]:.2f} after {seconds[-1]:.1f} s"
        axes.plot(seconds, losses, "o-", color=colour, linewidth=2, markevery=[-1], label=label)
    rival = next(iter(curves.values()))
    axes.axhline(rival[-1].loss, color=_GREY, linewidth=0.8, linestyle=":")
    axes.set(xlabel="Seconds of training", ylabel="Held-out loss, nats per byte", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
