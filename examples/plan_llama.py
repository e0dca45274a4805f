"""Plans the update of a 7B and a 70B Llama on 8 to 1,024 ranks, with no memory and no ranks."""

import torch
from torch import nn

import gradweld as gw

# The width, the width of the keys, that of the MLP, and the depth. They are those of Llama 2.
SIZES = {"7B": (4096, 4096, 11008, 32), "70B": (8192, 1024, 28672, 80)}
VOCABULARY = 32_000


def weights(width: int, keys: int, hidden: int, depth: int) -> dict[str, nn.Parameter]:
    block = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
    block |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    block |= {"attention_norm": (width,), "mlp_norm": (width,)}
    shapes = {f"blocks.{i}.{name}": shape for i in range(depth) for name, shape in block.items()}
    shapes |= {"embed": (VOCABULARY, width), "norm": (width,), "head": (VOCABULARY, width)}
    # A weight that needs no gradient gets no state, so it may be on the meta device.
    return {
        name: nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
        for name, shape in shapes.items()
    }


if __name__ == "__main__":
    muon = gw.muon(precision="bfloat16", on=gw.matrices & gw.select("blocks.*"))
    recipe = [gw.clip_norm(1.0), muon, gw.adamw()]
    for name, size in SIZES.items():
        opt = gw.Optimizer(weights(*size), recipe)
        for ranks in 8, 64, 1024:
            print(name, opt.explain(ranks=ranks).split("\n\n")[-1], end="\n\n")
