"""Small models in plain torch. Each keeps its hidden layers in `blocks`."""

from itertools import pairwise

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


class MLP(nn.Module):
    """Plain layers with ReLU, as torch initialises them."""

    def __init__(self, width: int, depth: int, classes: int, inputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.first(images.flatten(1)).relu()
        for layer in self.blocks:
            x = layer(x).relu()
        return self.head(x)


class ResNet(nn.Module):
    """Basic blocks with batch norm. Each halves the image and doubles the channels."""

    def __init__(self, width: int, depth: int, classes: int) -> None:
        super().__init__()
        widths = [width >> i for i in range(depth, -1, -1)]
        self.stem = nn.Sequential(*_normed(1, widths[0], 3, stride=2), nn.ReLU())
        self.blocks = nn.Sequential(*(Downwards(*pair) for pair in pairwise(widths)))
        self.head = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class Downwards(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first, second = _normed(inputs, outputs, 3, stride=2), _normed(outputs, outputs, 3)
        self.branch = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Sequential(*_normed(inputs, outputs, 1, stride=2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class UNet(nn.Module):
    """Predicts the noise in an image, whose second channel holds the level of that noise."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.conv_in = nn.Conv2d(1, width, 4, stride=2, padding=1)
        self.time_embed = nn.Linear(16, width)
        self.blocks = nn.ModuleList(Denoising(width) for _ in range(2 * depth - 1))
        self.norm = nn.GroupNorm(8, width)
        self.conv_out = nn.Conv2d(width, 4, 3, padding=1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        angles = noisy[:, 1, 0, :1] * 2 ** torch.arange(0, 4, 0.5, device=noisy.device)
        time = F.silu(self.time_embed(torch.cat([angles.sin(), angles.cos()], 1)))
        x, skips, middle = self.conv_in(noisy[:, :1]), [], len(self.blocks) // 2
        for block in self.blocks[:middle]:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.blocks[middle](x, time)
        for block in self.blocks[middle + 1 :]:
            x = block(F.interpolate(x, scale_factor=2) + skips.pop(), time)
        return F.pixel_shuffle(self.conv_out(F.silu(self.norm(x))), 2)


class Denoising(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(8, width), nn.GroupNorm(8, width)
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.shift = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.shift(time)[..., None, None]
        return x + self.conv2(F.silu(self.norm2(h)))


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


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
