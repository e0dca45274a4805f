"""Transforms that carry chosen fp32 values to a codec and back, through the public interface."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import randn, tensors

# A named back end warns when int8 blocks do not suit a tensor's layout, and torch takes over.
detours = pytest.mark.filterwarnings("ignore:backend=.*so it runs in torch")


@gw.gradient(state=["source"])
def from_source(g, p, s):
    return s.source


@gw.rule(state=["first", "second"])
def keep_twice(g, p, s):
    s.first = s.second = g
    return g


@gw.constraint(state=["target"])
def become(p, s):
    return s.target


class Probe:
    """Each step rounds `values` afresh: into every weight, and into its two moments."""

    def __init__(self, values, dtype, names=("w",), lay_out=lambda t: t, **keywords):
        zeros = torch.zeros_like(values, dtype=dtype)
        self.weights = {name: nn.Parameter(lay_out(zeros.clone())) for name in names}
        recipe = [from_source(), keep_twice(lr=1.0), become()]
        self.opt = gw.Optimizer(self.weights, recipe, **keywords)
        for p in self.weights.values():
            p.grad = torch.zeros_like(p)
            for key in ("from_source/source", "become/target"):
                self.opt.state[p][key].copy_(values)

    def step(self):
        """Copies of each parameter's weight and state."""
        self.opt.step()
        return [
            {key: t.detach().clone() for key, t in {"weight": p, **self.opt.state[p]}.items()}
            for p in self.weights.values()
        ]


def written(values, dtype, **keywords):
    return Probe(values, dtype, **keywords).step()[0]["weight"]


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def assert_same_bits(actual, expected):
    """Tells the two zeros apart, but not one NaN from another."""
    assert actual.dtype == expected.dtype
    nan, bits = expected.isnan(), {2: torch.int16, 4: torch.int32}[expected.itemsize]
    assert torch.equal(actual.isnan(), nan)
    assert torch.equal(actual[~nan].view(bits), expected[~nan].view(bits))


def decoded(state, key):
    """A moment in fp64. For int8 this is the manual's formula, written apart from the library's."""
    value = state[key].double()
    if state[key].dtype is not torch.int8:
        return value
    rows = value.flatten(1) if value.ndim > 1 else value
    scales = state[f"{key}:scale"].double().repeat_interleave(64, -1)[..., : rows.shape[-1]]
    return (scales * rows.sign() * (rows / 127) ** 4).reshape(value.shape)


def master(p, state):
    """The fp32 weight that `rounding="exact"` stands for."""
    if p.dtype is torch.float16:
        return state["weight_fp32"]
    low = state["weight_low"].view(torch.int16)
    return (p.detach().float().view(torch.int32) + low).view(torch.float32)


def drive(model, opt, steps, through=torch.bfloat16):
    """Steps on seeded gradients that `through` holds exactly, so all dtypes get the same ones."""
    for step in range(steps) if isinstance(steps, int) else steps:
        for i, p in enumerate(tensors(model)):
            p.grad = torch.empty_like(p).copy_(randn(p.shape, 100 * step + i, through) / 8)
        opt.step()
        opt.zero_grad()
