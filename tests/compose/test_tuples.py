"""Rules on several parameters."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.compose.plain import polar
from tests.models import assert_same_change, flat, randn, set_gradients, unchanged


def adapters(shapes, rank=3, dtype=torch.float64):
    """As peft names and starts them."""
    found = {}
    for i, (m, n) in enumerate(shapes):
        found[f"layers.{i}.lora_A.default.weight"] = nn.Parameter(randn((rank, n), i, dtype) / n)
        found[f"layers.{i}.lora_B.default.weight"] = nn.Parameter(torch.zeros(m, rank, dtype=dtype))
    return found


def plain_polora(a, b, g_a, g_b, s, lr):
    def powered(c, exponent):
        values, vectors = torch.linalg.eigh(c)
        return vectors * (values + max(1e-4 * values.max(), 1e-12)) ** exponent @ vectors.T

    def orthogonal(x):
        return polar(x, 0)

    def unit(d):
        return d / torch.linalg.matrix_norm(d, 2) if d.any() else d

    h_p, h_q = s.get(
        "h", [torch.full((size,), 1e-12, dtype=a.dtype) for size in (len(b), len(a.T))]
    )
    p, q = ((h / h.max() + 1e-4).diag() for h in (h_p, h_q))
    p_root, q_root = (x.diag().rsqrt().diag() for x in (p, q))
    c_a, c_b = a @ q @ a.T, b.T @ p @ b
    s["m"] = [0.9 * m + 0.1 * g for m, g in zip(s.get("m", (0, 0)), (g_a, g_b), strict=True)]
    u_a, u_b = (0.9 * m + 0.1 * g for m, g in zip(s["m"], (g_a, g_b), strict=True))
    d_a = powered(c_b, -0.5) @ orthogonal(powered(c_b, -0.5) @ u_a @ q_root) @ q_root
    d_b = p_root @ orthogonal(p_root @ u_b @ powered(c_a, -0.5)) @ powered(c_a, -0.5)
    rate = lr / (torch.linalg.matrix_norm(a, 2) + torch.linalg.matrix_norm(b, 2))
    s["h"] = (
        h_p.lerp((g_b @ powered(c_a, -1) @ g_b.T).diag() / len(a), 0.01),
        h_q.lerp((g_a.T @ powered(c_b, -1) @ g_a).diag() / len(a), 0.01),
    )
    return a - rate * unit(d_a), b - rate * unit(d_b)


def test_polora(backend):
    weights = adapters([(8, 6), (5, 9), (8, 6)])
    start, live = flat(weights), list(weights.values())
    expected, states = [p.detach().clone() for p in live], [{}, {}, {}]
    opt = gw.Optimizer(weights, [gw.polora(lr=0.05)], backend=backend)

    for t in range(6):
        for i, state in enumerate(states):
            pair, whole = (
                slice(2 * i, 2 * i + 2),
                randn((len(live[2 * i + 1]), 6 + i % 2 * 3), t + i),
            )
            (a, b), (own_a, own_b) = expected[pair], live[pair]
            own_a.grad, own_b.grad = own_b.detach().T @ whole, whole @ own_a.detach().T
            expected[pair] = plain_polora(a, b, b.T @ whole, whole @ a.T, state, 0.05)
        opt.step()

    assert_same_change(weights, expected, start, 1e-9)


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_polora_stays_finite(size):
    weights = adapters([(8, 6)], dtype=torch.float32)
    opt = gw.Optimizer(weights, [gw.polora()])
    for t in range(3):
        set_gradients(weights, t)
        for p in weights.values():
            p.grad *= size
        opt.step()
    tensors = [*weights.values(), *(x for state in opt.state.values() for x in state.values())]
    assert all(x.isfinite().all() for x in tensors)
    assert weights["layers.0.lora_B.default.weight"].any() == bool(size)


def test_pairs_of_one_shape_share_a_call():
    seen = []

    def swapped(gradients):
        seen.append(len(gradients[0]))
        return gradients[1].mT, gradients[0].mT

    @gw.rule(tuples=lambda: [("*lora_A*", "*lora_B*")])
    def crossed(g, p, s):
        return gw.ops.together(swapped, g)

    weights = adapters([(6, 6)] * 20 + [(4, 4)])
    opt = gw.Optimizer(weights, [crossed(lr=1.0)])
    set_gradients(weights, 0)
    opt.step()

    assert sorted(seen) == [1, 20]
    a, b = (weights[f"layers.7.lora_{x}.default.weight"] for x in "AB")
    assert torch.equal(b, -a.grad.T)


def test_a_member_without_a_gradient_stays_and_the_other_moves():
    weights = adapters([(8, 6), (8, 6)])
    opt = gw.Optimizer(weights, [gw.polora()])
    set_gradients(weights, 0)
    a, b, *_ = weights.values()
    a.grad, before = None, a.detach().clone()
    opt.step()
    assert torch.equal(a, before)
    assert b.any()


def test_a_factor_without_its_other_is_refused():
    weights = adapters([(8, 6), (8, 6)])
    del weights["layers.1.lora_B.default.weight"]
    with pytest.raises(gw.RecipeError, match=r"layers\.1\.lora_A.* goes with layers\.1\.lora_B"):
        gw.Optimizer(weights, [gw.polora()])


def test_members_with_different_rules_are_refused():
    with pytest.raises(gw.RecipeError, match="which has another rule"):
        gw.Optimizer(adapters([(8, 6)]), [gw.adamw(on="*lora_B*"), gw.polora()])


def test_factors_in_the_wrong_order_are_refused_before_a_write():
    weights = adapters([(8, 6)])
    opt = gw.Optimizer(weights, [gw.polora(pair=("*lora_B*", "*lora_A*"))])
    set_gradients(weights, 0)
    with unchanged(weights, opt), pytest.raises(gw.RecipeError, match=r"\(rank, inputs\)"):
        opt.step()


def test_a_fast_weight_decays_by_a_slow_one_that_has_no_decay(backend):
    weights = {name: nn.Parameter(torch.ones(2, dtype=torch.float64)) for name in ("fast", "slow")}
    rule = gw.fast_weights(lr=0.5, pairs={"fast": "slow"}, weight_decay=1.0, decay=1.0)
    opt = gw.Optimizer(weights, [rule, gw.override(weight_decay=0, on="slow")], backend=backend)
    for p in weights.values():
        p.grad = torch.ones_like(p)
    opt.step()
    assert flat(weights).tolist() == [0.25, 0.25, 0.5, 0.5]


def test_a_call_that_no_member_reads_is_not_made():
    rule = gw.fast_weights(lr=0.5, pairs={"fast": "slow"})
    opt = gw.Optimizer({name: nn.Parameter(torch.ones(2)) for name in ("fast", "slow")}, [rule])
    assert "Call" not in opt.explain(program=True)


def test_members_that_make_different_calls_are_refused():
    @gw.rule(tuples=lambda: [("*lora_A*", "*lora_B*")])
    def one_sided(g, p, s):
        return gw.ops.together(lambda gradients: gradients, g) if gw.ops.role() else g

    with pytest.raises(gw.RecipeError, match="does not make the same calls"):
        gw.Optimizer(adapters([(8, 6)]), [one_sided(lr=1.0)])
