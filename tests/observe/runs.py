"""Small tasks that really train, for the tests of `diagnose`."""

import torch
from torch import nn
from torch.nn import functional as F

import gradweld as gw

WIDTH, VOCABULARY = 32, 40


class Language(nn.Module):
    """A transformer that continues a noisy sequence. Some of its biases start at zero."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def loss(self):
        x = self.embed(tokens := torch.randint(VOCABULARY, (8, 8)))
        for block in self.blocks:
            x = block(x)
        targets = (3 * tokens + torch.randint(3, tokens.shape)) % VOCABULARY
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


class Classifier(nn.Sequential):
    """Finds the quarter of an image that is brightest."""

    def loss(self):
        images = torch.randn(16, 1, 6, 6)
        return F.cross_entropy(self(images), F.avg_pool2d(images, 3).flatten(1).argmax(1))


def convolutions():
    """Before a batch norm, a bias has no true gradient."""
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return Classifier(*layers, nn.Flatten(), nn.Linear(32, 4))


def perceptron(depth=2, activation=nn.ReLU):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(36, 36), activation())]
    return Classifier(nn.Flatten(), *hidden, nn.Linear(36, 4))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


def adapted():
    model = Language().requires_grad_(False)
    for block in model.blocks:
        block.linear1, block.linear2 = Lora(block.linear1), Lora(block.linear2)
    return model


def train(model, opt, steps, extra=lambda step: 0):
    """`extra` is added to the loss of each step, from 1 on."""
    for step in range(1, steps + 1):
        opt.backward(model.loss() + extra(step))
        opt.step()
        opt.zero_grad()


def trained(model, recipe, steps=60, extra=lambda step: 0, **options):
    train(model, opt := gw.Optimizer(model, recipe, **options), steps, extra)
    return opt
