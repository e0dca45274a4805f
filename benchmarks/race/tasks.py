"""What is raced: a model, its data, and the length of AdamW's run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    # The length of Muon's run, at which it ends at about AdamW's loss.
    muon_steps: int
    # The tuned task from whose best settings the rivals' search starts.
    like: str | None = None

    @property
    def size(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in SIZES}

    def length(self, rival: str) -> int:
        return self.muon_steps if rival == "muon" else self.steps

    def resized(self, **sizes: int) -> "Task":
        share = self.muon_steps / self.steps
        return replace(self, **sizes, muon_steps=round(share * sizes.get("steps", self.steps)))


SIZES = "width", "depth", "batch", "steps"

_LLAMA = Task(
    "llama",
    partial(models.Llama, vocabulary=256, context=64),
    partial(data.python_source, context=64),
    width=64,
    depth=3,
    batch=32,
    steps=500,
    muon_steps=301,
)
_DIGITS = partial(data.digits, side=28)

_LANGUAGE = (
    _LLAMA,
    Task(
        "gpt2",
        partial(models.GPT2, vocabulary=1024, context=32),
        partial(data.torch_docstrings, context=32, vocabulary=1024),
        width=96,
        depth=2,
        batch=64,
        steps=300,
        muon_steps=195,
    ),
    # The preset's numbers are never chosen on `encoder`, `llama-wide`, `resnet` or `llama-gpu`.
    Task(
        "encoder",
        partial(models.Encoder, vocabulary=512, context=32),
        partial(data.torch_headers, context=32, vocabulary=512),
        width=64,
        depth=2,
        batch=64,
        steps=250,
        muon_steps=146,
    ),
    replace(_LLAMA, name="llama-batch", batch=128, steps=200, muon_steps=110, like="llama"),
    replace(
        _LLAMA, name="llama-long", depth=2, batch=16, steps=5000, muon_steps=3500, like="llama"
    ),
    replace(_LLAMA, name="llama-wide", width=192, depth=4, steps=160, muon_steps=95, like="llama"),
)
_IMAGES = (
    Task(
        "vit",
        partial(models.ViT, classes=10, side=28, patch=7),
        _DIGITS,
        width=64,
        depth=3,
        batch=128,
        steps=200,
        muon_steps=94,
    ),
    Task(
        "resnet",
        partial(models.ResNet, classes=10),
        _DIGITS,
        width=64,
        depth=2,
        batch=128,
        steps=150,
        muon_steps=100,
        like="vit",
    ),
    Task(
        "mlp",
        partial(models.MLP, classes=10, inputs=28 * 28),
        _DIGITS,
        width=128,
        depth=3,
        batch=256,
        steps=300,
        muon_steps=200,
        like="vit",
    ),
    Task(
        "diffusion",
        models.UNet,
        partial(data.noisy_digits, side=16),
        width=32,
        depth=2,
        batch=64,
        steps=300,
        muon_steps=180,
        like="resnet",
    ),
)
_OTHERS = (
    # Here so that the rival in `make demo` is tuned as the others are.
    Task("demo", demo.model, demo.data, width=128, depth=3, batch=24, steps=200, muon_steps=120),
    Task(
        "llama-gpu",
        partial(models.Llama, vocabulary=256, context=512),
        partial(data.torch_source, context=512),
        width=640,
        depth=6,
        batch=32,
        steps=300,
        muon_steps=180,
        like="llama-wide",
    ),
)
TASKS = {task.name: task for task in (*_LANGUAGE, *_IMAGES, *_OTHERS)}
LANGUAGE = [task.name for task in _LANGUAGE]


def usual(device: str) -> list[str]:
    return [task.name for task in (*_LANGUAGE, *_IMAGES)] if device == "cpu" else ["llama-gpu"]
