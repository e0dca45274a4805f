"""A small language model for the checks to train, and how far two of its runs are apart."""

import torch
from torch import nn
from torch.nn import functional as F

from gradweld.interop.tensors import dtensor

_WORDS, _WIDTH = 96, 64


class _Block(nn.Module):
    num_heads = 2

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.out = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.up = nn.Linear(_WIDTH, 4 * _WIDTH, bias=False)
        self.down = nn.Linear(4 * _WIDTH, _WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.first(x)).unflatten(2, (3, self.num_heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.down(F.gelu(self.up(self.second(x))))
        return result


class Model(nn.Module):
    """Gives the mean loss of predicting each next token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.blocks = nn.Sequential(_Block(), _Block())
        self.norm, self.head = nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, _WORDS, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.embed(tokens[:, :-1]))))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make(device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    """Always with the same weights."""
    torch.manual_seed(0)
    return Model().to(device, dtype)


def batch(step: int, device: torch.device) -> torch.Tensor:
    """Rows that count upwards, which there is something to learn from."""
    starts = torch.randint(_WORDS, (8, 1), generator=torch.Generator().manual_seed(step))
    return ((starts + torch.arange(33)) % _WORDS).to(device)


def weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([dtensor.whole(p).cpu().double().flatten() for p in model.parameters()])


def error(found: torch.Tensor, wanted: torch.Tensor, start: torch.Tensor) -> float:
    """Relative to the change that the weights should have made."""
    return float((found - wanted).norm() / (wanted - start).norm())
