"""A complex parameter is trained as a real one that holds its pairs."""

import copy

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import assert_identical, randn, through_disk

RECIPES = {
    "adamw": lambda: [gw.clip_norm(0.5), gw.monitor(histograms=1), gw.adamw(0.1), gw.ema(0.9)],
    "lamb": lambda: [gw.accumulate(2), gw.lamb(0.1, weight_decay=0.1), gw.ema(0.9)],
}


def pair(dtype=torch.float64, device="cpu"):
    """Two models with the same numbers. In the first they are complex, and one is transposed."""
    real = [randn(shape, i, dtype, device) for i, shape in enumerate([(5, 3, 2), (2,), (4, 2)])]
    first, second, third = (torch.view_as_complex(each.clone()) for each in real)
    complex_ = [first.T.contiguous().T, second, third]
    return [nn.ParameterDict(dict(zip("abc", each, strict=True))) for each in (complex_, real)]


def train(model, opt, steps):
    for step in steps:
        values = [p if p.is_complex() else torch.view_as_complex(p) for p in model.values()]
        opt.backward(sum((z.conj() * (step + 2j)).sin().real.sum() for z in values), weight=3)
        opt.step()
        opt.zero_grad()


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_moves_as_its_pairs_do(recipe, dtype, backend, device):
    models = pair(dtype, device)
    opts = [gw.Optimizer(model, RECIPES[recipe](), backend=backend) for model in models]
    for model, opt in zip(models, opts, strict=True):
        train(model, opt, range(2))

    averages = [opt.averaged_state_dict() for opt in opts]
    with opts[0].averaged():
        assert_identical(models[0].state_dict(), averages[0])

    for name, z in models[0].items():
        torch.testing.assert_close(torch.view_as_real(z), models[1][name])
        torch.testing.assert_close(torch.view_as_real(averages[0][name]), averages[1][name])
        assert (state := opts[0].state[z]["exp_avg"]).dtype == z.dtype
        assert state.shape == z.shape
    assert opts[0].report.grad_norm == pytest.approx(opts[1].report.grad_norm, 1e-5)
    assert "3 tensors" in opts[0].explain()


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8}], ids=str)
def test_it_resumes_exactly(options):
    models = pair(torch.float32)[0], pair(torch.float32)[0]
    unbroken, opt = (gw.Optimizer(model, RECIPES["adamw"](), **options) for model in models)
    train(models[0], unbroken, range(2))
    models[1].load_state_dict(models[0].state_dict())
    opt.load_state_dict(through_disk(unbroken.state_dict()))

    for model, each in zip(models, (unbroken, opt), strict=True):
        train(model, each, range(2, 4))

    assert_identical(models[1].state_dict(), models[0].state_dict())


def test_new_memory_and_a_lazily_conjugated_gradient_are_followed():
    ours = nn.Parameter(torch.view_as_complex(randn((3, 2), 0)))
    theirs = copy.deepcopy(ours)
    for p, opt in (ours, gw.optim.Adam([ours])), (theirs, torch.optim.Adam([theirs])):
        for step in range(3):
            gradient = torch.view_as_complex(randn((3, 2), step + 1)).conj()
            p.grad = gradient if p is ours else gradient.resolve_conj()
            opt.step()
            p.data = p.data * 2
            opt.state[p]["exp_avg"].data = opt.state[p]["exp_avg"] * 1j

    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "recipe",
    [[gw.sgd(), gw.max_norm(1.0)], [gw.centralize(), gw.sgd()], [gw.sgd(), gw.sparse(0.5)]],
    ids=["max_norm", "centralize", "sparse"],
)
def test_work_on_units_is_refused(recipe):
    with pytest.raises(gw.RecipeError, match="a is complex, but one of its transforms"):
        gw.Optimizer(pair()[0], recipe)
