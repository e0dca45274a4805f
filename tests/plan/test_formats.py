"""Reading 16-bit numbers, and rounding to the nearest, against torch's casts."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.plan.probes import assert_same_bits, every_value, written


@gw.gradient(state=["gradient", "value"])
def look(g, p, s):
    s.gradient, s.value = g, p
    return g


def test_every_bit_pattern_is_read_as_torch_reads_it(narrow, backend, device):
    values = every_value(narrow, device)
    p = nn.Parameter(values.clone())
    p.grad = values.flip(0)
    opt = gw.Optimizer([p], [look(), gw.sgd(lr=0.1)], nonfinite="ignore", backend=backend)

    opt.step()

    assert_same_bits(opt.state[p]["look/value"], values.float())
    assert_same_bits(opt.state[p]["look/gradient"], values.flip(0).float())


def hard_cases(dtype, device):
    """Every value, every tie, their fp32 neighbours, and random bits."""
    values = every_value(dtype, device).double()
    overflow = 2.0**128 - 2.0**119 if dtype is torch.bfloat16 else 65520.0
    ties = torch.cat([(values[1:] + values[:-1]) / 2, values.new_tensor([overflow, -overflow])])
    bits = torch.cat([values, ties]).float().view(torch.int32)
    anything = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).to(device)
    return torch.cat([bits - 1, bits, bits + 1, anything]).view(torch.float32)


def test_nearest_rounding_is_torchs(narrow, backend, device):
    values = hard_cases(narrow, device)

    found = written(values, narrow, rounding="nearest", backend=backend)

    assert_same_bits(found, values.to(narrow))


def test_exact_rounding_shows_the_nearest_value_but_for_ties(narrow, backend, device):
    values = hard_cases(narrow, device)

    found = written(values, narrow, rounding="exact", backend=backend)

    tie = (values.view(torch.int32) & 0xFFFF == 0x8000) & (narrow is torch.bfloat16)
    assert_same_bits(found[~tie], values.to(narrow)[~tie])
    ours, torchs = ((t.double() - values)[tie].abs() for t in (found, values.to(narrow)))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0, equal_nan=True)


def test_stochastic_rounding_gives_one_of_the_two_neighbours(narrow, backend, device):
    values = hard_cases(narrow, device)
    nearest = values.to(narrow)
    towards = torch.where(values > nearest, torch.inf, -torch.inf).to(narrow)

    found = written(values, narrow, backend=backend)

    neighbour = (found == nearest) | (found == torch.nextafter(nearest, towards))
    assert torch.equal(neighbour, ~values.isnan())
    assert torch.equal(found.isnan(), values.isnan())


@pytest.mark.parametrize("rounding", ["stochastic", "nearest", "exact"])
def test_representable_values_inf_and_nan_are_kept(rounding, narrow, backend, device):
    values = every_value(narrow, device).repeat(4)

    found = written(values.float(), narrow, rounding=rounding, backend=backend)

    assert_same_bits(found, values)


def test_decay_update_and_constraint_share_one_rounding(narrow, backend, device):
    # All of this is exact in fp32, and none of it in 16 bits.
    start = (1 + torch.arange(128, device=device) / 128).to(narrow)
    p = nn.Parameter(start.clone())
    p.grad = torch.linspace(-1, 1, 129, device=device)[1:].to(narrow)
    recipe = [gw.sgd(lr=2**-7, weight_decay=2**-3), gw.clamp(1.9)]

    gw.Optimizer([p], recipe, rounding="nearest", backend=backend).step()

    expected = (start.float() * (1 - 2**-10) - p.grad.float() / 128).clamp(max=1.9)
    assert_same_bits(p.detach(), expected.to(narrow))
