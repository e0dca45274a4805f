"""Dion2, KL-SOAP, Muon's whitening and `gw.linalg`, against their formulas."""

import math

import pytest
import torch

import gradweld as gw
from tests.compose.plain import adam, check, polar
from tests.models import assert_same_change, flat, make_parameters, randn, set_gradients

LR = 0.05
EXACT = {"coefficients": "polar_express", "precision": "float64"}
under_views = pytest.mark.parametrize("blocks", [1, 2], ids=["whole", "under a view"])


@under_views
def test_dion2(blocks, backend):
    def formula(w, g, s, t):
        s["m"], axis = s.get("m", 0) + g, int(w.shape[0] > w.shape[1])
        sizes = s["m"].abs().sum(1 - axis, keepdim=True)
        chosen = sizes >= sizes.flatten().sort().values[-math.ceil(0.25 * sizes.numel())]
        step = polar(s["m"] * chosen, 1e-8) * (w.shape[0] / w.shape[1]) ** 0.5
        s["m"] = s["m"].where(~chosen, 0.95 * s["m"])
        return (1 - LR * 0.01) * w - LR * step

    check([gw.dion2(lr=LR, **EXACT)], formula, backend, blocks=blocks)


@under_views
@pytest.mark.parametrize("max_dim", [4096, 10])
def test_muon_with_whitening_and_two_momenta(blocks, max_dim, backend):
    def formula(w, g, s, t):
        m, n = w.shape
        s["fast"] = 0.85 * s.get("fast", 0) + 0.15 * g
        s["slow"] = 0.98 * s.get("slow", 0) + 0.02 * g
        u = 0.15 * g + 0.85 * (0.44 * s["fast"] + 0.56 * s["slow"])
        if t % 5 == 1:
            s["r"] = 0.9 * s.get("r", 0) + 0.1 * g.T @ g / g.square().sum()
            values, vectors = torch.linalg.eigh(s["r"] * n / s["r"].trace())
            s["p"] = vectors * (values + 0.03) ** (-0.25 * (n <= max_dim)) @ vectors.T
        plain = polar(u @ s["p"], 1e-7)
        step = plain @ s["p"] * plain.norm() / (plain @ s["p"]).norm()
        return w - LR * max(1, m / n) ** 0.5 * step

    options = {"whiten": 0.25, "whiten_max_dim": max_dim, "slow_momentum": 0.98, **EXACT}
    check([gw.muon(LR, momentum=0.85, weight_decay=0, **options)], formula, backend, blocks=blocks)


@pytest.mark.parametrize("max_dim", [4096, 4])
def test_whitened(max_dim, backend):
    def formula(w, g, s, t):
        n = w.shape[1]
        if t % 5 == 1:
            s["r"] = 0.9 * s.get("r", 0) + 0.1 * g.T @ g / g.square().sum()
            values, vectors = torch.linalg.eigh(s["r"] * n / s["r"].trace())
            s["p"] = vectors * (values + 0.03) ** (-0.25 * (n <= max_dim)) @ vectors.T
        d = adam(g @ s["p"], s, t)
        return (1 - LR * 0.3) * w - LR * d @ s["p"] * d.norm() / (d @ s["p"]).norm()

    check([gw.whitened(gw.adamw(LR, weight_decay=0.3), whiten_max_dim=max_dim)], formula, backend)


def kl_terms(g, inverses):
    return g @ inverses[1] @ g.T / g.shape[1], g.T @ inverses[0] @ g / g.shape[0]


def test_kl_soap_as_published(backend):
    """With a large eps, since the first rotated gradient is rounding noise beside its diagonal."""
    eps = 1e-2

    def formula(w, g, s, t):
        q = list(s.get("q", [torch.eye(size, dtype=w.dtype) for size in w.shape]))
        f, v = s.get("f", [0 * each for each in q]), s.get("v", 0 * w)
        inverses = [
            b / (b.T @ a @ b).diag().clamp(min=eps) @ b.T for a, b in zip(f, q, strict=True)
        ]
        f = [a.lerp(b, 0.05 / (1 - 0.95**t)) for a, b in zip(f, kl_terms(g, inverses), strict=True)]
        for k in range(2):
            order = (-(q[k].T @ f[k] @ q[k]).diag()).argsort()
            q[k], v = torch.linalg.qr(f[k] @ q[k][:, order])[0], v[:, order] if k else v[order]
            q[k] = q[k] if t > 1 else torch.linalg.eigh(f[k])[1].flip(1)
        m, v = 0.9 * s.get("m", 0) + 0.1 * g, 0.95 * v + 0.05 * (q[0].T @ g @ q[1]) ** 2
        s.update(f=f, q=q, m=m, v=v)
        rotated = q[0].T @ m @ q[1] / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + eps)
        return (1 - LR * 0.01) * w - LR * q[0] @ rotated @ q[1].T

    rule = gw.soap(LR, (0.9, 0.95), eps, every=1, kl=True, original=True)
    check([rule], formula, backend, [(5, 4), (5, 4), (4, 4)], tolerance=1e-8)


def test_the_factors_of_kl_soap_take_whitened_gradients(backend):
    weights = make_parameters([(6, 4)])
    opt = gw.Optimizer(weights, [gw.soap(LR, start=2, every=2, kl=True)], backend=backend)
    for t in range(4):
        set_gradients(weights, t)
        opt.step()

    def read(key):
        left, right = opt.state[weights["p0"]][key].flatten().clone().split([36, 16])
        return left.view(6, 6), right.view(4, 4)

    old, inverses = read("factors"), []
    for f, q in zip(old, read("bases"), strict=True):
        ties = 1e-3 * torch.linspace(2, 1, len(f), dtype=f.dtype).diag()
        values = (q.T @ (f / f.diag().mean() + ties) @ q).diag()
        inverses.append(q * (values.mean() / values) @ q.T)
    set_gradients(weights, 4)
    opt.step()
    terms = kl_terms(weights["p0"].grad, inverses)
    expected = tuple(a.lerp(b, 0.05) for a, b in zip(old, terms, strict=True))
    torch.testing.assert_close(read("factors"), expected)


def test_kl_soap_in_fp32_follows_fp64():
    runs = [make_parameters([(24, 8)], dtype) for dtype in (torch.float32, torch.float64)]
    start = flat(runs[0])
    for weights in runs:
        opt = gw.Optimizer(weights, [gw.soap(LR, kl=True)])
        for t in range(25):
            set_gradients(weights, t)
            opt.step()
    assert_same_change(*runs, start, 1e-2)


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (2, 3, 9, 5)])
def test_the_public_polar_leaves_its_argument_alone(shape):
    x = randn(shape, 0)
    found = gw.linalg.polar(x)
    assert torch.equal(x, randn(shape, 0))
    expected = torch.stack([polar(each, 1e-7) for each in x.reshape(-1, *shape[-2:])])
    torch.testing.assert_close(found, expected.view(shape))


def test_a_failed_decomposition_is_tried_again_in_fp64(monkeypatch):
    real = torch.linalg.eigh

    def fragile(x):
        if x.dtype is torch.float32:
            raise torch.linalg.LinAlgError("it did not converge")
        return real(x)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    x = randn((4, 6), 0, torch.float32)
    root = gw.linalg.power(x @ x.T, -0.5)
    torch.testing.assert_close(root @ x @ x.T @ root, torch.eye(4), atol=1e-4, rtol=0)
