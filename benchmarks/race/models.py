"""Small transformers in plain torch. Each has `embed`, `blocks`, `norm` and `head`."""

import torch
from torch import nn
from torch.nn import functional as F


class Llama(nn.Module):
    """Rotary positions, RMSNorm, SwiGLU, a matrix for each projection, and no biases."""

    causal = True

    def __init__(self, width: int, depth: int, vocabulary: int, context: int) -> None:
        super().__init__()
        head_size = 64 if width >= 256 else 32
        heads = width // head_size
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, self.causal) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = nn.Linear(width, vocabulary, bias=False)
        angles = torch.arange(context)[:, None] * 1e4 ** -torch.arange(0, 1, 2 / head_size)
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], -1)[:, None])
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1)[:, None])
        _initialise(self)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


class Encoder(Llama):
    """The same blocks without the mask, as in recent BERTs, and a head tied to the embedding."""

    causal = False

    def __init__(self, width: int, depth: int, vocabulary: int, context: int) -> None:
        super().__init__(width, depth, vocabulary, context)
        self.head.weight = self.embed.weight


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        inner = 32 * round(width / 12)
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, eps=1e-6) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h = self.attention_norm(x)
        q, k, v = (layer(h).unflatten(-1, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        cos, sin = cos.to(q.dtype), sin.to(q.dtype)
        q, k = (torch.addcmul(t * cos, t.roll(t.shape[-1] // 2, -1), sin) for t in (q, k))
        x = x + self.out(_attend(q, k, v, self.causal))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class GPT2(nn.Module):
    """Learnt positions, LayerNorm, GELU, fused QKV, biases, and a head tied to the embedding."""

    def __init__(self, width: int, depth: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, causal=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        _initialise(self)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position.weight)))


class ViT(nn.Module):
    """GPT-2's blocks without the mask, on the patches of a grey image, with a class token."""

    def __init__(self, width: int, depth: int, classes: int, side: int, patch: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, patch, stride=patch)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.position = nn.Embedding((side // patch) ** 2 + 1, width)
        self.blocks = nn.Sequential(*(Block(width, causal=False) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)
        _initialise(self)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.embed(images).flatten(2).mT
        x = torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.position.weight
        return self.head(self.norm(self.blocks(x)[:, 0]))


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = width // 16, causal
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(_attend(q, k, v, self.causal))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def _initialise(model: nn.Module) -> None:
    """The usual 0.02 at width 768. Left at that, a narrow model would start far too small."""
    std = 0.02 * (768 / model.norm.weight.numel()) ** 0.5
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
