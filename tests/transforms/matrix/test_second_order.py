"""SOAP, Shampoo and GaLore at their defaults. The authors' variants have recorded runs."""

from functools import partial

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import assert_same_change, flat, make_parameters, randn, set_gradients

RULES = {
    "soap": lambda **options: gw.soap(lr=0.01, **options),
    "shampoo": lambda **options: gw.shampoo(lr=0.01, **options),
    "galore": lambda **options: gw.galore(lr=0.01, **{"rank": 3, "every": 7} | options),
}


@pytest.fixture(params=RULES)
def rule(request):
    return RULES[request.param]


def drive(weights, recipe, steps, change=None, **options):
    opt = gw.Optimizer(weights, recipe, **options)
    for step in range(steps):
        set_gradients(weights, step)
        for p in weights.values() if change else ():
            p.grad = change(p.grad, step)
        opt.step()
    return opt


@pytest.mark.parametrize(
    ("rule", "steps"), [(gw.soap, 5), (gw.shampoo, 4)], ids=["soap", "shampoo"]
)
def test_it_is_adamw_until_its_first_decomposition(rule, steps):
    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}
    weights, reference = (make_parameters([(7, 3), (2, 3, 2, 2), (5,), ()]) for _ in range(2))
    start = flat(weights)
    ours = gw.Optimizer(weights, [rule(**options, on="*")])
    theirs = torch.optim.AdamW(reference.values(), **options)

    for step in range(steps + 1):
        if step == steps:
            assert_same_change(weights, reference, start)
        for each, opt in (weights, ours), (reference, theirs):
            set_gradients(each, step)
            opt.step()

    assert not torch.allclose(weights["p0"], reference["p0"])


def test_soap_is_adam_in_the_eigenbasis():
    """Gradients that are diagonal in fixed bases. Adam on the diagonal is then the reference."""
    left, right = (torch.linalg.qr(randn((4, 4), seed)).Q for seed in (0, 1))
    sizes = torch.tensor([8.0, 6.0, 4.0, 2.0], dtype=torch.float64)
    weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.float64))
    opt = gw.Optimizer([weight], [gw.soap(lr=1.0, weight_decay=0, eps=1.0, every=1)])
    for _ in range(200):
        before, weight.grad = weight.detach().clone(), left * sizes @ right.T
        opt.step()

    expected = left * (sizes / (sizes + 1)) @ right.T
    torch.testing.assert_close(before - weight.detach(), expected, atol=0.01, rtol=0)


def test_shampoo_steps_along_the_polar_factor_of_a_steady_gradient():
    gradient, weight = randn((4, 4), 0), nn.Parameter(torch.zeros(4, 4, dtype=torch.float64))
    opt = gw.Optimizer([weight], [gw.shampoo(lr=1.0, relative_eps=1e-12)])
    for _ in range(6):
        before, weight.grad = weight.detach().clone(), gradient
        opt.step()

    u, _, v = torch.linalg.svd(gradient)
    # Adam's step is ±1 in each of the 16 elements, and an orthogonal matrix has the norm 2.
    torch.testing.assert_close(before - weight.detach(), 2 * u @ v, atol=1e-6, rtol=0)


def test_galore_carries_its_moments_to_a_new_basis():
    """The gradients keep one subspace, in which they swap their singular vectors' order."""
    basis = torch.eye(4, 2, dtype=torch.float64)

    def run(every):
        weights = make_parameters([(4, 6)])

        def change(g, step):
            sizes = torch.tensor([[1.0, 9.0], [9.0, 1.0]])[step % 2].double()
            return basis * sizes @ torch.linalg.qr(g[:2].T).Q.T

        drive(weights, [gw.galore(lr=0.1, rank=2, every=every)], 6, change)
        return weights

    assert_same_change(run(1), run(100), flat(make_parameters([(4, 6)])), 1e-9)


def low_rank(g, step):
    return g[:, :1] * g[:1]


@pytest.mark.parametrize("change", [None, low_rank], ids=["full rank", "rank 1"])
def test_a_last_bit_in_the_gradients_does_not_grow(rule, change):
    shapes = [(64, 4), (16, 64), (12, 12)]
    weights, reference = make_parameters(shapes), make_parameters(shapes)
    start = flat(weights)

    def nudged(g, step):
        g = change(g, step) if change else g
        return g * (1 + 1e-15 * randn(g.shape, step))

    drive(weights, [rule()], 30, nudged)
    drive(reference, [rule()], 30, change)

    assert_same_change(weights, reference, start, 1e-8)


def test_fp32_stays_near_fp64_on_the_shapes_of_an_mlp(rule):
    weights, reference = (
        make_parameters([(64, 16), (16, 64)], dtype) for dtype in (torch.float32, torch.float64)
    )
    start = flat(weights)

    drive(weights, [rule()], 30)
    drive(reference, [rule()], 30)

    assert_same_change(weights, reference, start, 1e-3)


def test_soap_in_fp32_stays_near_fp64_on_a_spectrum_that_falls_as_1_over_k():
    left, right = (torch.linalg.qr(randn((128, 128), seed)).Q for seed in (0, 1))
    weights, reference = (
        make_parameters([(128, 128)], dtype) for dtype in (torch.float32, torch.float64)
    )
    start = flat(weights)

    def falling(g, step):
        sizes = randn(128, step + 2) / torch.arange(1, 129)
        return (left * sizes @ right.T).float().to(g.dtype)

    for each in weights, reference:
        drive(each, [gw.soap(weight_decay=0)], 25, falling)

    assert_same_change(weights, reference, start, 0.02)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e25], ids=["zero", "tiny", "huge"])
@pytest.mark.parametrize("odd", [range(20), [4, 5, 7]], ids=["always", "sometimes"])
def test_extreme_gradients_write_no_nan(rule, size, odd):
    weights = make_parameters([(6, 4)], torch.float32)

    opt = drive(weights, [rule()], 20, lambda g, step: g * (size if step in odd else 1))

    assert flat(weights).isfinite().all()
    assert not any(value.isnan().any() for value in opt.state[weights["p0"]].values())


@pytest.mark.parametrize("size", [1e37, 3e38])
@pytest.mark.parametrize("at", [0, 4, 6])
@pytest.mark.filterwarnings("ignore:.*last good result")
def test_a_gradient_that_overflows_in_a_product_writes_no_nan(rule, size, at):
    weights = make_parameters([(24, 16)], torch.float32)

    def change(g, step):
        return torch.full_like(g, size) if step == at else 1e-3 * (g + 1)

    # With the guard, the gradient would be bounded first.
    drive(weights, [rule()], 16, change, nonfinite="ignore")

    assert flat(weights).isfinite().all()


@pytest.mark.parametrize("rule", [gw.soap, gw.shampoo], ids=["soap", "shampoo"])
def test_a_factor_that_is_computed_in_panels_is_the_gram_matrix(rule):
    weights = make_parameters([(270, 300)])

    opt = drive(weights, [rule(factor_beta=0.75)], 1)

    g = weights["p0"].grad
    expected = torch.cat([(g @ g.T).flatten(), (g.T @ g).flatten()]) / 4
    torch.testing.assert_close(opt.state[weights["p0"]]["factors"], expected, rtol=0, atol=1e-11)


def failing(monkeypatch, dtypes):
    def decompose(original, x):
        if x.dtype in dtypes:
            raise torch.linalg.LinAlgError("it did not converge")
        return original(x)

    for name in "eigh", "qr":
        monkeypatch.setattr(torch.linalg, name, partial(decompose, getattr(torch.linalg, name)))


def test_a_decomposition_that_fails_is_made_in_fp64(rule, monkeypatch):
    weights, reference = (make_parameters([(5, 4), (5, 4)], torch.float32) for _ in range(2))
    start = flat(weights)
    drive(reference, [rule()], 16)
    failing(monkeypatch, [torch.float32])

    drive(weights, [rule()], 16)

    assert_same_change(weights, reference, start, 1e-4)


def test_one_that_fails_again_keeps_the_last_and_warns(rule, monkeypatch):
    weights, reference = (make_parameters([(5, 4)], torch.float32) for _ in range(2))
    start = flat(weights)
    drive(reference, [rule(every=1000)], 16)

    def break_later(g, step):
        if step == 6:
            failing(monkeypatch, [torch.float32, torch.float64])
        return g

    with pytest.warns(RuntimeWarning, match="failed on p0, also in fp64"):
        drive(weights, [rule()], 16, break_later)

    assert_same_change(weights, reference, start)


def test_a_skipped_step_reaches_no_decomposition(rule, monkeypatch, backend):
    weights = make_parameters([(5, 4)])
    opt = drive(weights, [rule(every=1)], 6, backend=backend)
    failing(monkeypatch, [torch.float64])
    weights["p0"].grad[0, 0] = torch.nan

    with pytest.warns(RuntimeWarning, match="step skipped") as caught:
        opt.step()

    assert len(caught) == 1


def test_after_accumulate_it_counts_updates_and_not_calls(rule):
    weights, reference = (make_parameters([(5, 4), (0, 3)]) for _ in range(2))
    start = flat(weights)
    opt = gw.Optimizer(weights, [gw.accumulate(2, average=False), rule()])
    for call in range(23):
        set_gradients(weights, call // 2)
        weights["p0"].grad *= 1 if call == 22 else 0.5
        opt.step()
    opt.flush()

    drive(reference, [rule()], 12)

    assert_same_change(weights, reference, start)


def test_a_parameter_that_misses_gradients_follows_its_own_count(rule):
    weights, alone = make_parameters([(5, 4), (5, 4)]), make_parameters([(5, 4)])
    start = flat(alone)
    opt = gw.Optimizer(weights, [rule()])
    for step in range(-3, 12):
        set_gradients(weights, max(step, 0))
        weights["p0"].grad = weights["p0"].grad if step >= 0 else None
        opt.step()

    drive(alone, [rule()], 12)

    assert_same_change([weights["p0"]], alone, start)
