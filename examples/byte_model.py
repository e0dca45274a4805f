"""A small causal transformer over bytes, with its loss and its evaluation."""

from collections.abc import Iterable

import torch
from corpus import IGNORED, Batch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 256


class Embedding(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.byte = nn.Embedding(VOCABULARY, width)
        self.position = nn.Embedding(context, width)
        # torch's default of 1 would drown out the blocks for most of a short run.
        for table in (self.byte, self.position):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        return self.byte(inputs) + self.position(positions)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Padding comes last, so the causal mask already hides it.
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    """`embed`, `blocks` and `head` each map one tensor to one, so they shard and pipeline as is.

    There is no dropout, so the gradient does not depend on how a batch is split.
    """

    def __init__(self, width: int = 128, depth: int = 3, context: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.context = context
        self.embed = Embedding(width, context)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # A sum over many tokens needs at least fp32, whatever the model computes in.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def count_tokens(targets: torch.Tensor) -> int:
    return int((targets != IGNORED).sum())


def summed_loss(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, int]:
    """The loss summed over the batch's tokens, and their number."""
    return summed_cross_entropy(model(batch.inputs), batch.targets), count_tokens(batch.targets)


@torch.no_grad()
def evaluate(model: nn.Module, held_out: Iterable[Batch]) -> float:
    """The mean loss in nats per byte. Guessing gives ln 256 = 5.55."""
    losses, tokens = zip(*(summed_loss(model, batch) for batch in held_out), strict=True)
    return float(sum(losses)) / sum(tokens)
