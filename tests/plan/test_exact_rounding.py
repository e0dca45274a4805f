"""`rounding="exact"`, against the same run on fp32 weights."""

import copy

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, make_net, through_disk
from tests.plan.probes import Probe, assert_same_bits, drive, every_value, master
from tests.recipes import RECIPES


def pair(recipe, dtype, backend, device):
    model = make_net(dtype, device)
    wide = copy.deepcopy(model).float()
    opt = gw.Optimizer(model, RECIPES[recipe](), rounding="exact", backend=backend)
    return model, opt, wide, gw.Optimizer(wide, RECIPES[recipe](), backend=backend)


def assert_same_run(model, opt, wide, wide_opt):
    for p, q in zip(model.parameters(), wide.parameters(), strict=True):
        state, wide_state = opt.state.get(p, {}), wide_opt.state.get(q, {})
        assert_identical(master(p, state) if state else p.detach().float(), q.detach())
        assert_identical({key: state[key] for key in wide_state}, dict(wide_state))
        assert torch.equal((p - q).abs(), (q.to(p.dtype) - q).abs())


CASES = [(name, torch.bfloat16) for name in RECIPES]
CASES += [(name, torch.float16) for name in ("clip_adamw_ema", "fast_weights", "rigl")]


@pytest.mark.sampled
@pytest.mark.parametrize(("recipe", "narrow"), CASES, ids=str)
@pytest.mark.slow_in_torch
def test_it_is_bitwise_the_fp32_run(recipe, narrow, backend, device):
    model, opt, wide, wide_opt = pair(recipe, narrow, backend, device)

    for _ in range(6):
        for p, q in zip(model.parameters(), wide.parameters(), strict=True):
            p.grad = torch.randn_like(p) / 8
            q.grad = p.grad.float()
        opt.step()
        wide_opt.step()

    assert_same_run(model, opt, wide, wide_opt)


def test_it_costs_2_bytes_for_bf16_4_for_fp16_and_none_for_fp32(device):
    for dtype, extra in [(torch.bfloat16, 2), (torch.float16, 4), (torch.float32, 0)]:
        model = make_net(dtype, device)
        opt = gw.Optimizer(model, [gw.sgd(lr=0.1)], rounding="exact")
        for p in model.parameters():
            assert sum(t.nbytes for t in opt.state[p].values() if t.ndim) == extra * p.numel()


@gw.constraint(state=["seen"])
def look(p, s):
    s.seen = p
    return p


@pytest.mark.parametrize("stale", [1 + 2**-12, 1 - 2**-12, 1 + 2**-8, -1e-30, torch.nan, torch.inf])
def test_any_edited_weight_survives_any_stale_bits(stale, narrow, backend, device):
    values = every_value(narrow, device)
    probe = Probe(torch.full_like(values, stale, dtype=torch.float32), narrow, rounding="exact")
    probe.step()
    (p,) = probe.weights.values()
    opt = gw.Optimizer([p], [gw.sgd(lr=0.0), look()], rounding="exact", backend=backend)
    opt.state[p].update({k: v for k, v in probe.opt.state[p].items() if k.startswith("weight_")})

    p.data.copy_(values)
    opt.step()

    seen, finite = opt.state[p]["look/seen"], values.isfinite()
    assert torch.equal(p[finite], values[finite])
    assert seen[finite].isfinite().all()
    assert not p[~finite].isfinite().any()
    assert torch.equal(p.isnan() | values.isinf(), ~finite)


@pytest.mark.parametrize("recipe", ["adamw", "lamb_standardized"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_zeroed_weight_is_exactly_zero(sign, recipe, narrow, backend, device):
    """LAMB scales its step by the weight's norm, so leftover bits would hold it at zero."""
    model, opt, wide, wide_opt = pair(recipe, narrow, backend, device)

    for each, its_opt in [(model, opt), (wide, wide_opt)]:
        drive(each, its_opt, 2, through=narrow)
        for p in each.parameters():
            p.data.zero_().mul_(sign)
        drive(each, its_opt, range(2, 4), through=narrow)

    assert_same_run(model, opt, wide, wide_opt)


def test_loaded_weights_are_where_training_goes_on_from(narrow, backend, device):
    model, opt, _, _ = pair("sgd", narrow, backend, device)
    drive(model, opt, 2)
    other = make_net(narrow, device, seed=1).state_dict()

    model.load_state_dict(other)
    opt.param_groups[0]["lr"] = 0.0
    drive(model, opt, 1)

    assert_identical(model.state_dict(), other)


def test_the_low_bits_survive_a_checkpoint_and_averaged(narrow, backend, device):
    model, opt, wide, wide_opt = pair("clip_adamw_ema", narrow, backend, device)
    resumed, resumed_opt, _, _ = pair("clip_adamw_ema", narrow, backend, device)
    drive(model, opt, 2, through=narrow)
    drive(wide, wide_opt, 2, through=narrow)

    resumed_opt.load_state_dict(through_disk(opt.state_dict()))
    resumed.load_state_dict(model.state_dict())
    with resumed_opt.averaged():
        expected = wide_opt.averaged_state_dict()["head.weight"].to(narrow)
        assert_same_bits(resumed.head.weight.detach(), expected)
    drive(resumed, resumed_opt, range(2, 4), through=narrow)
    drive(wide, wide_opt, range(2, 4), through=narrow)

    assert_same_run(resumed, resumed_opt, wide, wide_opt)


def test_low_bits_may_be_missing_from_a_checkpoint_but_are_not_dropped_silently(device):
    model, exact, _, _ = pair("adamw", torch.bfloat16, "torch", device)
    stochastic = gw.Optimizer(model, RECIPES["adamw"]())
    drive(model, exact, 1)

    with pytest.raises(gw.CheckpointError, match="weight_low"):
        stochastic.load_state_dict(exact.state_dict())
    loaded = stochastic.load_state_dict(exact.state_dict(), strict=False)
    exact.load_state_dict(stochastic.state_dict())

    assert "head.bias: weight_low" in loaded.dropped
    assert not any(state["weight_low"].any() for state in exact.state.values())
