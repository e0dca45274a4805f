"""`clamp`, `max_norm` and `standardize`, against plain torch."""

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, assert_same_change, flat, make_parameters, set_gradients
from tests.transforms.references import assert_trains_like, by_unit


def standardized(unit):
    return (unit - unit.mean()) / (unit - unit.mean()).norm()


def constrained(values, constraint, backend, device):
    p = torch.nn.Parameter(torch.tensor(values, device=device))
    p.grad = torch.zeros_like(p)
    gw.Optimizer([p], [gw.sgd(), constraint], backend=backend).step()
    return p.detach().cpu()


def test_clamp_comes_after_the_rule_and_leaves_its_momentum(backend, dtype, device):
    def update(p, g, s, t):
        s["v"] = 0.9 * s["v"] + g
        return (p - 0.1 * s["v"]).clamp(-0.15, 0.15)

    recipe = [gw.sgd(lr=0.1, momentum=0.9), gw.clamp(0.15)]
    assert_trains_like(recipe, update, backend, dtype, device)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_max_norm_limits_the_units_of_matrices(dim, backend, dtype, device):
    def update(p, g, s, t):
        p = p - 0.1 * g
        return p if p.ndim < 2 else by_unit(lambda u: u * min(1, 0.55 / u.norm()), dim, p)

    assert_trains_like([gw.sgd(lr=0.1), gw.max_norm(0.55, dim)], update, backend, dtype, device)


def test_a_unit_inside_the_limit_is_untouched(backend, device):
    values = [[0.1, 0.7], [3.0, 4.0], [0.0, 0.0], [6.0, 8.0]]

    result = constrained(values, gw.max_norm(5.0), backend, device)

    assert_identical(result, torch.tensor([*values[:3], [3.0, 4.0]]))


def test_a_selected_vector_is_one_unit(backend, device):
    result = constrained([6.0, 8.0], gw.max_norm(5.0, on=gw.vectors), backend, device)

    assert result.tolist() == [3.0, 4.0]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_standardize(dim, backend, dtype, device):
    def update(p, g, s, t):
        p = p - 0.1 * g
        return p if p.ndim < 2 else by_unit(standardized, dim, p)

    assert_trains_like([gw.sgd(lr=0.1), gw.standardize(dim)], update, backend, dtype, device)


@pytest.mark.parametrize("value", [0.0, 2.0, 0.1, 0.3])
@pytest.mark.parametrize("size", [7, 37])
def test_a_unit_of_equal_weights_is_standardized_to_zero(value, size, backend, device):
    assert not constrained([[value] * size] * 2, gw.standardize(), backend, device).any()


def test_constraints_run_in_order_and_the_average_sees_the_result(backend, device):
    weights = make_parameters([(4, 9)], device=device)
    p, start = weights["p0"], flat(weights)
    set_gradients(weights, 0)
    expected = by_unit(standardized, 0, (p - p.grad).clamp(-1, 1))
    expected = by_unit(lambda unit: unit * min(1, 0.5 / unit.norm()), 1, expected)
    recipe = [gw.sgd(lr=1), gw.clamp(1), gw.standardize(), gw.max_norm(0.5, dim=1)]
    recipe.append(gw.ema(0.5, "weights"))
    opt = gw.Optimizer(weights, recipe, backend=backend)

    opt.step()

    assert_same_change(weights, [expected], start)
    assert_same_change(opt.averaged_state_dict(), [(start + flat(weights)) / 2], start)
