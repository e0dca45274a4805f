"""Moments in bf16 and int8."""

import math

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import assert_identical, assert_same_change, flat, make_parameters, randn
from tests.plan.probes import Probe, decoded, detours, drive

SHAPES = [(3, 16), (5, 63), (4, 64), (3, 65), (1, 129), (2, 1000), (4096,), (70_001,), (6, 3, 3, 3)]
SHAPES += [(3, 8, 4, 4), (2, 1, 100), (1, 1, 17), (700, 100)]

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1) if t.ndim > 2 else t,
    "transposed": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
}


def spread(shape, device):
    """Values of both signs over six decades."""
    return (randn(shape, 0).sign() * 10 ** (1.5 * randn(shape, 1).clamp(-2, 2))).float().to(device)


def block_maxima(values):
    rows = values.abs().flatten(1) if values.ndim > 1 else values.abs()
    return torch.stack([block.amax(-1) for block in rows.split(64, -1)], -1)


@detours
@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_holds_a_neighbouring_level_under_each_blocks_largest_value(layout, backend, device):
    for shape in SHAPES:
        values = spread(shape, device)
        keywords = {"lay_out": LAYOUTS[layout], "state_dtype": torch.int8, "backend": backend}

        (found,) = Probe(values, torch.float32, **keywords).step()

        assert_identical(found["first:scale"], block_maxima(values), str(shape))
        scales = decoded(found | {"first": torch.full_like(found["first"], 127)}, "first")
        level = 127 * values.sign() * (values.abs() / scales) ** 0.25
        assert (found["first"] - level).abs().max() < 1.0001, shape


@detours
@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_codes_are_the_same_on_every_back_end_and_in_every_layout(layout, backend, device):
    for shape in [(5, 63), (6, 3, 3, 3), (3, 8, 4, 4), (70_001,)]:
        # Codes on a level's very edge may differ in the last bit of a product; none here do.
        values = spread(shape, device)
        ours = {"lay_out": LAYOUTS[layout], "backend": backend}

        found = Probe(values, torch.float32, state_dtype=torch.int8, **ours).step()

        expected = Probe(values, torch.float32, state_dtype=torch.int8, backend="torch").step()
        assert_identical(found, expected)


def test_int8_keeps_zeros_and_nothing_else_becomes_zero(backend, device):
    values = torch.zeros(3, 64, device=device)
    values[1, :4] = torch.tensor([1.0, 1e-30, -1e-30, 1e-9])
    values[2, :2] = torch.tensor([1e-40, -1e-44])

    (found,) = Probe(values, torch.float32, state_dtype=torch.int8, backend=backend).step()

    assert torch.equal(decoded(found, "first").sign(), values.sign().double())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_kept_and_stays_in_its_block(
    bad, state_dtype, backend, device
):
    values = torch.ones(2, 128, device=device)
    values[0, 70] = bad

    (found,) = Probe(values, torch.float32, state_dtype=state_dtype, backend=backend).step()

    kept = decoded(found, "first")
    assert_identical(kept[0, 70], values[0, 70].double())
    assert (kept[0, :64] == 1).all()
    assert (kept[1] == 1).all()


def test_small_tensors_stay_bf16_and_buffers_stay_fp32(device):
    shapes = [(4, 16), (4096,), (4, 15), (4095,), (), (0, 64)]
    weights = make_parameters(shapes, torch.bfloat16, device)
    recipe = [gw.accumulate(2), gw.adamw(lr=0.01), gw.ema(0.9)]

    opt = gw.Optimizer(weights, recipe, state_dtype=torch.int8)
    drive(weights, opt, 2)

    states = [opt.state[p] for p in weights.values()]
    for key in ("exp_avg", "exp_avg_sq"):
        assert [state[key].dtype for state in states] == [torch.int8] * 2 + [torch.bfloat16] * 4
    assert {state[key].dtype for state in states for key in ("accumulated", "ema")} == {
        torch.float32
    }


@pytest.mark.parametrize(("state_dtype", "size"), [(torch.bfloat16, 4), (torch.int8, 2.125)])
def test_the_bytes_of_adamws_state(state_dtype, size, device):
    p = nn.Parameter(torch.zeros(8, 768, dtype=torch.bfloat16, device=device))

    opt = gw.Optimizer([p], [gw.adamw(lr=0.01)], state_dtype=state_dtype)

    assert sum(t.nbytes for t in opt.state[p].values() if t.ndim) == size * p.numel()
    assert f"{size:.3g} bytes of state per parameter" in opt.explain()


# One rounding step relative to a typical value: 2^-7, and 4 / 100 at level 100 of a fourth power.
STEP = {torch.bfloat16: 2**-7, torch.int8: 0.04}


def test_adamw_follows_torchs_within_a_rounding_step(state_dtype, dtype, backend, device):
    weights, reference = (make_parameters(SHAPES, dtype, device) for _ in range(2))
    start = flat(weights)

    opt = gw.Optimizer(weights, [gw.adamw(lr=0.01)], state_dtype=state_dtype, backend=backend)
    drive(weights, opt, 8)
    drive(reference, torch.optim.AdamW(reference.values(), lr=0.01), 8)

    for name in weights:
        assert (weights[name] - reference[name]).abs().max() < 0.01, name
    assert_same_change(weights, reference, start, STEP[state_dtype])


@gw.rule(state=["velocity"])
def normalized(g, p, s, *, dim=0):
    s.velocity = 0.5 * s.velocity + g
    return s.velocity / gw.ops.norm(s.velocity, over="unit", dim=dim)


@detours
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_unit_reductions_work_beside_narrow_state(layout, dim, state_dtype, backend, device):
    shapes = [(5, 63), (7, 128), (6, 3, 3, 3), (3, 8, 4, 4), (4, 2, 64), (3, 4200)]
    weights, reference = (make_parameters(shapes, torch.float32, device) for _ in range(2))
    for p in weights.values():
        p.data = LAYOUTS[layout](p.data)
    starts = {name: flat([p]) for name, p in weights.items()}

    for each, narrow in [(weights, state_dtype), (reference, None)]:
        recipe = [gw.centralize(dim=dim), normalized(lr=0.1, dim=dim)]
        drive(each, gw.Optimizer(each, recipe, state_dtype=narrow, backend=backend), 4)

    for name, start in starts.items():
        assert_same_change([weights[name]], [reference[name]], start, STEP[state_dtype])


def largest_step(rule, gradient_at, steps, **keywords):
    p = nn.Parameter(torch.zeros_like(gradient_at(0)))
    opt, largest = gw.Optimizer([p], [rule], **keywords), 0.0
    for step in range(steps):
        p.data.zero_()
        p.grad = gradient_at(step)
        opt.step()
        # Python's max would pass over a NaN.
        assert p.isfinite().all(), step
        largest = max(largest, p.abs().max().item())
    return largest


def test_a_small_second_moment_never_makes_a_huge_step(state_dtype, backend, device):
    """Each block spans twelve decades, and most gradients then stop, which leaves m / sqrt(v)."""
    sizes = torch.logspace(0, -12, 64, device=device)

    def gradient_at(step):
        return randn((32, 64), step, torch.float32, device) * sizes * (step % 20 < 3)

    rule = gw.adam(lr=1.0, eps=1e-30)
    found = largest_step(rule, gradient_at, 100, state_dtype=state_dtype, backend=backend)

    # What Cauchy-Schwarz allows Adam itself: (1 - b1) / sqrt((1 - b2) (1 - b1^2 / b2)).
    assert found < 0.1 / math.sqrt(0.001 * (1 - 0.81 / 0.999))


def test_a_variance_that_is_a_difference_never_makes_a_huge_step(state_dtype, backend, device):
    def gradient_at(step):
        return 1 + 0.05 * randn((4, 64), step, torch.float32, device)

    rule = gw.rmsprop(lr=1.0, alpha=0.9, centered=True)
    found = largest_step(rule, gradient_at, 100, state_dtype=state_dtype, backend=backend)

    assert found < 2 * largest_step(rule, gradient_at, 100, backend=backend)


@pytest.mark.filterwarnings("ignore:the rate of")
def test_a_second_moment_decays_though_each_change_is_below_a_step(state_dtype, backend, device):
    p = nn.Parameter(torch.zeros(64, 64, device=device))
    opt = gw.Optimizer([p], [gw.adam(lr=0.0)], state_dtype=state_dtype, backend=backend)
    p.grad = torch.ones_like(p)
    opt.step()
    # One element keeps the block's scale where it is.
    p.grad[:, 1:] = 0
    p.grad[:, 0] = 0.001**0.5

    for _ in range(100):
        opt.step()

    found = decoded(opt.state[p], "exp_avg_sq")[:, 1:].mean().item()
    assert found == pytest.approx(0.001 * 0.999**100, rel=0.01)


@pytest.mark.parametrize("rounding", ["stochastic", "exact"])
def test_nothing_outside_a_tensor_is_written(rounding, state_dtype, backend, device):
    fences = []

    def fenced(tensor):
        buffer = tensor.new_full((tensor.numel() + 2 * 67,), 77)
        fences.extend([buffer[:67], buffer[-67:]])
        return buffer[67:-67].view(tensor.shape).copy_(tensor)

    shapes = [*SHAPES, (1,), (7,), (3, 5)]
    weights, plain = (make_parameters(shapes, torch.bfloat16, device) for _ in range(2))
    for p in weights.values():
        p.data = fenced(p.data)
    keywords = {"rounding": rounding, "state_dtype": state_dtype, "backend": backend}
    opt, plain_opt = (gw.Optimizer(w, [gw.adamw(lr=0.01)], **keywords) for w in (weights, plain))
    for state in opt.state.values():
        state.update({key: fenced(t) for key, t in state.items() if t.ndim})
    given = [t.data_ptr() for state in opt.state.values() for t in state.values() if t.ndim]

    drive(weights, opt, 2)
    drive(plain, plain_opt, 2)

    assert given == [t.data_ptr() for state in opt.state.values() for t in state.values() if t.ndim]
    assert (torch.cat([fence.float() for fence in fences]) == 77).all()
    # A neighbour that was read into a block's scale would show here.
    assert_identical(opt.state_dict()["state"], plain_opt.state_dict()["state"])
    assert_identical(weights, plain)


def test_a_rule_may_set_its_state_to_a_number(state_dtype, backend):
    @gw.rule(state=["last"])
    def forgetful(g, p, s):
        direction, s.last = g + s.last, 0
        return direction

    weight = torch.nn.Parameter(torch.zeros(4096))
    opt = gw.Optimizer([weight], [forgetful(lr=1.0)], state_dtype=state_dtype, backend=backend)

    for _ in range(2):
        weight.grad = torch.ones(4096)
        opt.step()

    assert weight.unique().tolist() == [-2]
