"""Running a recipe beside its formula in plain torch."""

import torch

import gradweld as gw
from gradweld.linalg.iteration import TABLES
from tests.models import assert_same_change, flat, make_parameters, set_gradients

SHAPES = [(12, 9), (12, 9), (10, 16)]


def polar(x, eps):
    """Polar Express, on the singular values."""
    u, values, v = torch.linalg.svd(x, full_matrices=False)
    values = values / (1.02 * values.norm() + eps).clamp(min=1e-300)
    for a, b, c in TABLES["polar_express"].steps:
        values = a * values + b * values**3 + c * values**5
    return u * values @ v


def adam(g, s, t, betas=(0.9, 0.999), eps=1e-8):
    s["m"] = betas[0] * s.get("m", 0) + (1 - betas[0]) * g
    s["v"] = betas[1] * s.get("v", 0) + (1 - betas[1]) * g * g
    return s["m"] / (1 - betas[0] ** t) / ((s["v"] / (1 - betas[1] ** t)).sqrt() + eps)


def check(recipe, formula, backend, shapes=SHAPES, steps=7, blocks=1, tolerance=None):
    """`formula(w, g, state, t)` gives the new weight, of each of a tensor's `blocks` of rows."""
    weights = make_parameters(shapes)
    start = flat(weights)
    expected = [w.detach().clone() for p in weights.values() for w in p.chunk(blocks)]
    states = [{} for _ in expected]
    opt = gw.Optimizer(weights, [gw.view(rows=blocks)] * (blocks > 1) + recipe, backend=backend)

    for t in range(1, steps + 1):
        set_gradients(weights, t)
        gradients = [g for p in weights.values() for g in p.grad.chunk(blocks)]
        opt.step()
        expected = [formula(*each, t) for each in zip(expected, gradients, states, strict=True)]

    assert_same_change(weights, expected, start, tolerance)
    return opt
