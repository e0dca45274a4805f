"""Transformers as users write them, with names that no library has."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, VOCABULARY = 32, 50


def matrix(*shape):
    return nn.Parameter(0.1 * torch.randn(shape))


def attend(q, k, v):
    q, k, v = (x.unflatten(-1, (-1, 8)).transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


class Grouped(nn.Module):
    """Grouped queries and a gated MLP in one module. Both fused layers are twice as wide as the
    layer after them."""

    def __init__(self):
        super().__init__()
        self.n_heads = 4
        self.d, self.c = nn.Linear(40, WIDTH), nn.Linear(WIDTH, 80)
        self.b, self.a = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64)

    def forward(self, x):
        x = x + self.b(attend(*self.a(F.rms_norm(x, [WIDTH])).split([32, 16, 16], -1)))
        gate, up = self.c(F.rms_norm(x, [WIDTH])).chunk(2, -1)
        return x + self.d(F.silu(gate) * up)


class Mixture(nn.Module):
    """Its experts are modules in a list, and its router is a plain layer."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.c = nn.Linear(WIDTH, 3)
        self.d = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)) for _ in range(3)
        )

    def forward(self, x):
        x = x + self.b(attend(*self.a(x).chunk(3, -1)))
        outputs = torch.stack([expert(x) for expert in self.d], -1)
        return x + (outputs * self.c(x).softmax(-1)[..., None, :]).sum(-1)


class Stacked(nn.Module):
    """Its experts and its router are plain parameters with the inputs first."""

    def __init__(self):
        super().__init__()
        self.mix = nn.MultiheadAttention(WIDTH, 4, batch_first=True, add_bias_kv=True)
        self.a, self.b, self.c = matrix(WIDTH, 3), matrix(3, WIDTH, 48), matrix(3, 24, WIDTH)

    def forward(self, x):
        x = x + self.mix(x, x, x)[0]
        gate, up = (x[:, None] @ self.b).chunk(2, -1)
        shares = (x @ self.a).softmax(-1).mT[..., None]
        return x + (shares * ((F.silu(gate) * up) @ self.c)).sum(1)


class Language(nn.Module):
    """The head comes first, has two layers, and is as wide as the blocks."""

    def __init__(self, block, depth=2):
        super().__init__()
        self.z = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.y = nn.ModuleDict(
            {"x": nn.Embedding(WIDTH, WIDTH), "w": nn.Sequential(*(block() for _ in range(depth)))}
        )
        self.v = matrix(16, WIDTH)

    def forward(self, tokens):
        return self.z(self.y.w(self.y.x(tokens) + self.v[: tokens.shape[1]]))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))
        self.core = nn.Transformer(WIDTH, 4, 1, 1, 3 * WIDTH, dropout=0.0, batch_first=True)
        self.generator = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.generator(self.core(self.source(tokens), self.target(tokens)))


class PlainLora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.inner = base
        self.u = matrix(base.in_features, 3)
        self.w = nn.Parameter(torch.zeros(3, base.out_features))

    def forward(self, x):
        return self.inner(x) + x @ self.u @ self.w


class LayeredLora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.u = nn.Linear(base.in_features, 3, bias=False)
        self.w = nn.Linear(3, base.out_features, bias=False)
        self.inner = base
        nn.init.zeros_(self.w.weight)

    def forward(self, x):
        return self.inner(x) + self.w(self.u(x))


class SubclassLora(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.weight, self.bias = base.weight, base.bias
        self.u = matrix(3, base.in_features)
        self.w = nn.Parameter(torch.zeros(base.out_features, 3))

    def forward(self, x):
        return super().forward(x) + x @ self.u.T @ self.w.T


def adapted(lora):
    """The rank equals the number of experts, so a factor has the shape of the router."""
    model = Language(Mixture).requires_grad_(False)
    for block in model.y.w:
        block.a = lora(block.a)
        for expert in block.d:
            expert[0], expert[2] = lora(expert[0]), lora(expert[2])
    return model
