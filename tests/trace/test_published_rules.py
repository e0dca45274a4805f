"""Two published rules, written as the docs tell a user to, against their formulas in torch."""

import math

import pytest
import torch

import gradweld as gw
from tests.models import assert_same_change, flat, make_parameters, set_gradients


def orthogonal(x):
    u, _, v = torch.linalg.svd(x, full_matrices=False)
    return u @ v


def strongest(momentum, share, decay):
    """The polar factor of the largest rows, and the momentum with those rows decayed."""
    tall = momentum.shape[0] > momentum.shape[1]
    m = momentum.T if tall else momentum
    rows = m.abs().sum(1).topk(math.ceil(share * len(m))).indices
    direction = torch.zeros_like(m)
    direction[rows] = orthogonal(m[rows])
    m[rows] *= decay
    return (direction.T if tall else direction), momentum


@gw.rule(on=gw.matrices, state=["momentum"], lr=0.01, weight_decay=0.01)
def dion2(g, p, s, *, share=0.25, decay=0.95):
    direction, s.momentum = gw.ops.call(strongest, s.momentum + g, share, decay, results=2)
    m, n = gw.ops.shape()
    return direction * gw.ops.sqrt(m / n)


def plain_dion2(w, g, s, t, lr):
    s["m"] = s.get("m", 0) + g
    axis = int(w.shape[0] > w.shape[1])
    sizes = s["m"].abs().sum(1 - axis, keepdim=True)
    chosen = sizes >= sizes.flatten().sort().values[-math.ceil(0.25 * sizes.numel())]
    u, values, v = torch.linalg.svd(s["m"] * chosen, full_matrices=False)
    s["m"] = s["m"].where(~chosen, 0.95 * s["m"])
    step = u * (values > 1e-9) @ v * (w.shape[0] / w.shape[1]) ** 0.5
    return (1 - lr * 0.01) * w - lr * step


def inverse(factor, basis, eps):
    return basis / (basis * (factor @ basis)).sum(0).clamp(min=eps) @ basis.T


def with_gradient(g, left, right, q_left, q_right, share, eps):
    m, n = g.shape
    return (
        left.lerp(g @ inverse(right, q_right, eps) @ g.T / n, share),
        right.lerp(g.T @ inverse(left, q_left, eps) @ g / m, share),
    )


def refreshed(factor, basis, squares, axis):
    order = (basis * (factor @ basis)).sum(0).argsort(descending=True)
    return torch.linalg.qr(factor @ basis[:, order]).Q, squares.index_select(axis, order)


def sandwich(left, x, right, back):
    return left @ x @ right.T if back else left.T @ x @ right


ROWS = gw.State(lambda m, n: (m, m), start=torch.eye)
COLUMNS = gw.State(lambda m, n: (n, n), start=torch.eye)
FACTORS = {"left": ROWS, "q_left": ROWS, "right": COLUMNS, "q_right": COLUMNS}


@gw.rule(on=gw.matrices, state={"m": gw.State(), "v": gw.State(), **FACTORS})
def kl_soap(g, p, s, *, betas=(0.9, 0.95), eps=1e-8, every: int = 2):
    call, kept = gw.ops.call, (s.left, s.right, s.q_left, s.q_right)
    s.left, s.right = call(with_gradient, g, *kept, 1 - betas[1], eps, results=2)
    if s.due(every):
        old = s.q_left, s.v
        s.q_left, s.v = call(refreshed, s.left, *old, 0, results=2, otherwise=old)
        old = s.q_right, s.v
        s.q_right, s.v = call(refreshed, s.right, *old, 1, results=2, otherwise=old)
    s.m = gw.ops.lerp(g, s.m, betas[0])
    s.v = gw.ops.lerp(call(sandwich, s.q_left, g, s.q_right, False) ** 2, s.v, betas[1])
    first = call(sandwich, s.q_left, s.m, s.q_right, False) / (1 - betas[0] ** s.step)
    root = gw.ops.sqrt(s.v / (1 - betas[1] ** s.step))
    return call(sandwich, s.q_left, first / (root + eps), s.q_right, True)


def plain_kl_soap(w, g, s, t, lr):
    eyes = [torch.eye(size, dtype=w.dtype) for size in w.shape]
    f, q, v = s.get("f", eyes), list(s.get("q", eyes)), s.get("v", 0 * w)
    inverses = [b @ (1 / (b.T @ a @ b).diag()).diag() @ b.T for a, b in zip(f, q, strict=True)]
    new = g @ inverses[1] @ g.T / w.shape[1], g.T @ inverses[0] @ g / w.shape[0]
    f = [0.95 * a + 0.05 * b for a, b in zip(f, new, strict=True)]
    for k in range(2 * (t % 2)):
        order = (-(q[k].T @ f[k] @ q[k]).diag()).argsort()
        q[k], v = torch.linalg.qr(f[k] @ q[k][:, order])[0], v[:, order] if k else v[order]
    m, v = 0.9 * s.get("m", 0) + 0.1 * g, 0.95 * v + 0.05 * (q[0].T @ g @ q[1]) ** 2
    s.update(f=f, q=q, m=m, v=v)
    rotated = q[0].T @ m @ q[1] / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-8)
    return w - lr * q[0] @ rotated @ q[1].T


@pytest.mark.parametrize("blocks", [1, 2], ids=["whole", "under a view"])
@pytest.mark.parametrize(
    ("rule", "plain"), [(dion2, plain_dion2), (kl_soap, plain_kl_soap)], ids=["Dion2", "KL-SOAP"]
)
def test_it_is_its_formula(rule, plain, blocks, backend):
    weights = make_parameters([(12, 9), (12, 9), (10, 16)])
    start = flat(weights)
    expected = [w.detach().clone() for p in weights.values() for w in p.chunk(blocks)]
    states = [{} for _ in expected]
    opt = gw.Optimizer(weights, [gw.view(rows=blocks), rule(lr=0.05)], backend=backend)

    for t in range(1, 7):
        set_gradients(weights, t)
        gradients = [g for p in weights.values() for g in p.grad.chunk(blocks)]
        opt.step()
        expected = [plain(*each, t, 0.05) for each in zip(expected, gradients, states, strict=True)]

    assert_same_change(weights, expected, start)
