"""The transforms of the gradient, against their formulas in plain torch."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    set_gradients,
    train,
    twins,
)
from tests.transforms.references import assert_trains_like, by_unit

CLIPS = {
    "per tensor": (
        [gw.clip_norm(0.3, per="tensor")],
        lambda net: [([p], 0.3) for p in net.parameters()],
    ),
    "subset": ([gw.clip_norm(0.3, on="head.*")], lambda net: [(net.head.parameters(), 0.3)]),
    "two subsets": (
        [gw.clip_norm(0.3, on="head.*"), gw.clip_norm(0.1, on="conv.*")],
        lambda net: [(net.head.parameters(), 0.3), (net.conv.parameters(), 0.1)],
    ),
    "a subset, then all": (
        [gw.clip_norm(0.1, on="hidden.*"), gw.clip_norm(0.4)],
        lambda net: [(net.hidden.parameters(), 0.1), (net.parameters(), 0.4)],
    ),
}


@pytest.mark.parametrize("case", CLIPS)
def test_clip_norm_spans_its_own_parameters(case, backend, dtype, device):
    clips, torch_clips = CLIPS[case]
    model, reference = twins(dtype, device)
    start = flat(model)
    clipped = []

    def clip():
        clipped.extend(clip_grad_norm_(ps, limit) > limit for ps, limit in torch_clips(reference))

    train(model, gw.Optimizer(model, [clips, gw.sgd(lr=0.5)], backend=backend), 6)
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.5), 6, before_step=clip)

    assert any(clipped)
    assert_same_change(model, reference, start)


@pytest.mark.parametrize(
    "options", [{}, {"eps": 0.7}, {"dim": 1}, {"dim": -1}], ids=["defaults", "eps", "1", "-1"]
)
def test_adaptive_clip(options, backend, dtype, device):
    clipped = set()

    def clip(g, p):
        limit = 0.2 * max(p.norm(), options.get("eps", 1e-3))
        clipped.add(bool(g.norm() > limit))
        return g * min(1, limit / g.norm())

    def update(p, g, state, t):
        return p - 0.3 * by_unit(clip, options.get("dim", 0), g, p)

    recipe = [gw.adaptive_clip(0.2, **options), gw.sgd(lr=0.3)]
    assert_trains_like(recipe, update, backend, dtype, device)
    assert clipped == {True, False}


@pytest.mark.parametrize("eps", [0, 1e-3])
def test_adaptive_clip_of_a_zero_gradient_at_a_zero_weight_is_zero(eps, backend, device):
    p = torch.nn.Parameter(torch.zeros(3, 4, device=device))
    p.grad = torch.zeros_like(p)

    gw.Optimizer([p], [gw.adaptive_clip(0.1, eps), gw.sgd()], backend=backend).step()

    assert not p.any()


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_centralize_leaves_vectors_alone(dim, backend, dtype, device):
    def update(p, g, state, t):
        return p - 0.1 * (g if g.ndim < 2 else by_unit(lambda g: g - g.mean(), dim, g))

    assert_trains_like([gw.centralize(dim), gw.sgd(lr=0.1)], update, backend, dtype, device)


def test_a_selected_vector_is_one_unit(backend, dtype, device):
    recipe = [gw.centralize(on=gw.vectors), gw.sgd(lr=0.1)]

    def update(p, g, state, t):
        return p - 0.1 * (g - g.mean() if g.ndim < 2 else g)

    assert_trains_like(recipe, update, backend, dtype, device)


def test_l2_is_a_term_of_the_loss_that_a_later_clip_sees(backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    recipe = [gw.l2(0.3, on=gw.matrices), gw.clip_norm(0.5), gw.sgd(lr=0.3)]

    def penalise_and_clip():
        sum(0.15 * p.square().sum() for p in reference.parameters() if p.ndim > 1).backward()
        clip_grad_norm_(reference.parameters(), 0.5)

    train(model, gw.Optimizer(model, recipe, backend=backend), 6)
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.3)
    train(reference, torch_opt, 6, before_step=penalise_and_clip)

    assert_same_change(model, reference, start)


def test_a_factor_of_zero_is_not_a_freeze():
    weights = make_parameters([(3, 4)])
    start = flat(weights)
    set_gradients(weights, 0)

    gw.Optimizer(weights, [gw.scale_grad(0), gw.sgd(lr=1, weight_decay=0.5)]).step()

    assert_identical(flat(weights), start / 2)
