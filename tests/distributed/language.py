"""A tiny language model, its ragged batches, and the references that run in one process."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import gradweld as gw
from tests.models import flat

VOCABULARY, WIDTH, LENGTH, ROWS = 13, 6, 8, 16
IGNORED = -100
TIE = ["embed.weight", "head.weight"]
# Below the norm of every gradient here, so that the clip always acts.
LIMIT = 0.05

RULES = {
    "sgd": (gw.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adamw": (gw.adamw, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 10)
        self.down = nn.Linear(10, WIDTH)
        # One element, so all ranks but one hold an empty shard of it.
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


def make_model(dtype=torch.float64, tied=False, seed=0):
    """No true gradient here is zero. A slice of the model keeps the names."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        model = nn.Sequential(OrderedDict(embed=embed, first=Block(), second=Block(), head=head))
    if tied:
        head.weight = embed.weight
    return model.to(dtype)


def batch(step, blank=slice(0)):
    """Rows of 1 to LENGTH targets, the short ones first. The rows in `blank` have none."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (ROWS, 1), generator=generator).sort(0).values
    lengths[blank] = 0
    return inputs, ((3 * inputs + 1) % VOCABULARY).where(torch.arange(LENGTH) < lengths, IGNORED)


def parts(data, count):
    return list(zip(*(tensor.chunk(count) for tensor in data), strict=True))


def tokens(data):
    return int((data[1] != IGNORED).sum())


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def mean_loss(model, data):
    """NaN for a batch without tokens, as cross-entropy gives it."""
    return F.cross_entropy(model(data[0]).flatten(0, 1), data[1].flatten())


def recipe(rule="adamw", clip=True):
    ours, _, values = RULES[rule]
    return [gw.clip_norm(LIMIT)] * clip + [ours(**values)]


def train_with_torch(model, batches, rule="adamw", clip=True, summed=False):
    """One process, plain torch, whole batches. Gives the norms of the gradients."""
    _, theirs, values = RULES[rule]
    opt, norms = theirs(model.parameters(), **values), []
    for data in batches:
        (summed_loss(model(data[0]), data[1]) if summed else mean_loss(model, data)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), LIMIT if clip else torch.inf)
        assert norm > LIMIT
        norms.append(float(norm))
        opt.step()
        opt.zero_grad()
    return norms


def train_alone(model, opt, batches):
    """One process with gradweld, for the recipes that torch does not have."""
    for data in batches:
        opt.backward(mean_loss(model, data), weight=tokens(data))
        opt.step()
        opt.zero_grad()


def gathered(thing):
    things = [None] * dist.get_world_size()
    dist.all_gather_object(things, thing)
    return things


def whole(tensors):
    """Named tensors, each in full and under the name that it has without wrappers."""
    return {
        name.removeprefix("module."): (t.full_tensor() if hasattr(t, "full_tensor") else t)
        .detach()
        .clone()
        for name, t in tensors.items()
    }


def weights(model):
    """All of the model's weights, from all stages. Replicas must agree bit for bit."""
    own = whole(model.state_dict())
    result = {}
    for theirs in gathered(own) if dist.is_initialized() else [own]:
        for name, value in theirs.items():
            assert torch.equal(result.setdefault(name, value), value), f"{name} differs by rank"
    return result


def assert_same_change(found, wanted, start, tolerance=1e-10):
    """Each is a mapping of names to whole tensors."""
    assert found.keys() == wanted.keys()
    found, wanted, start = (
        flat([each[name] for name in wanted]) for each in (found, wanted, start)
    )
    error = float((found - wanted).norm() / (wanted - start).norm())
    assert error <= tolerance, f"the change is off by {error:.2e}, more than {tolerance:.0e}"
