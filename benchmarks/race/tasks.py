"""What is raced: a model, its data, and the length of AdamW's run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from benchmarks.race import data, demo, models


@dataclass(frozen=True)
class Task:
    name: str
    # Takes the width and the depth.
    model: Callable[[int, int], nn.Module]
    data: Callable[[], data.Data]
    width: int
    depth: int
    # Rows in a step.
    batch: int
    steps: int

    @property
    def size(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in SIZES}


SIZES = "width", "depth", "batch", "steps"

_ALL = (
    Task(
        "llama",
        partial(models.Llama, vocabulary=256, context=64),
        partial(data.python_source, context=64),
        width=64,
        depth=3,
        batch=32,
        steps=500,
    ),
    Task(
        "gpt2",
        partial(models.GPT2, vocabulary=1024, context=32),
        partial(data.torch_docstrings, context=32, vocabulary=1024),
        width=96,
        depth=2,
        batch=64,
        steps=300,
    ),
    Task(
        "vit",
        partial(models.ViT, classes=10, side=28, patch=7),
        partial(data.digits, side=28),
        width=64,
        depth=3,
        batch=128,
        steps=200,
    ),
    # The preset's numbers are never chosen on this task, nor on the one for a GPU.
    Task(
        "encoder",
        partial(models.Encoder, vocabulary=512, context=32),
        partial(data.torch_headers, context=32, vocabulary=512),
        width=64,
        depth=2,
        batch=64,
        steps=250,
    ),
    # Here so that the rival in `make demo` is tuned as the others are.
    Task("demo", demo.model, demo.data, width=128, depth=3, batch=24, steps=200),
    Task(
        "llama-gpu",
        partial(models.Llama, vocabulary=256, context=512),
        partial(data.torch_source, context=512),
        width=640,
        depth=6,
        batch=32,
        steps=300,
    ),
)
TASKS = {task.name: task for task in _ALL}


def usual(device: str) -> list[str]:
    return ["llama", "gpt2", "vit", "encoder"] if device == "cpu" else ["llama-gpu"]
