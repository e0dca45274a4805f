"""Parameters of realistic shapes, with gradients."""

from __future__ import annotations

import math

import torch

Shapes = dict[str, tuple[int, ...]]


def transformer(width: int, depth: int, vocabulary: int, context: int) -> Shapes:
    shapes: Shapes = {"wte": (vocabulary, width), "wpe": (context, width)}
    layers = {"qkv": (3, 1), "proj": (1, 1), "up": (4, 1), "down": (1, 4)}
    for i in range(depth):
        for name, (outputs, inputs) in layers.items():
            shapes[f"h.{i}.{name}.weight"] = (outputs * width, inputs * width)
            shapes[f"h.{i}.{name}.bias"] = (outputs * width,)
        shapes |= {f"h.{i}.ln{n}.{kind}": (width,) for n in (1, 2) for kind in ("weight", "bias")}
    return shapes | {"ln.weight": (width,), "ln.bias": (width,)}


GPT2 = transformer(768, 12, 50257, 1024)
SMALL = transformer(144, 4, 256, 128)
MANY: Shapes = {f"t.{i}": (32, 32) for i in range(2000)}
EXPERTS: Shapes = {f"t.{i}": (32, 32) for i in range(1000)}
NARROW = transformer(32, 12, 256, 128)
TINY: Shapes = {
    f"{i}.{kind}": shape for i in range(3) for kind, shape in [("w", (16, 16)), ("b", (16,))]
}


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def parameters(
    shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, torch.nn.Parameter]:
    # One block of noise, repeated: drawing a gigabyte of it would outlast the benchmark.
    noise = torch.randn(2, 2**20 + 1, generator=torch.Generator().manual_seed(0)).to(device)

    def filled(row: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        flat = torch.empty(math.prod(shape), dtype=dtype, device=device)
        for part in flat.split(len(row)):
            part.copy_(row[: len(part)])
        return flat.view(shape)

    weights, gradients = 0.02 * noise[0], 0.01 * noise[1]
    result = {name: torch.nn.Parameter(filled(weights, shape)) for name, shape in shapes.items()}
    for name, parameter in result.items():
        parameter.grad = filled(gradients, shapes[name])
    return result
