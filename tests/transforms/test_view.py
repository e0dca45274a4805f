"""A tensor under a view moves as its matrices would if each were a parameter."""

import pytest
from torch import nn

import gradweld as gw
from tests.models import assert_same_change, flat, make_parameters, randn


@gw.rule(state={"rows": gw.State(lambda m, n: (m, 1), start=1.0)})
def by_rows(g, p, s):
    """Its reductions and sizes are outside its call, and must still follow the view."""
    ops, (m, n) = gw.ops, gw.ops.shape()
    s.rows = 0.5 * s.rows + ops.call(lambda x: x.abs().mean(1, keepdim=True), g)
    columns = ops.sum(ops.norm(p, "unit", 1)) + ops.amin(g) + ops.mean(g * p, "unit", -2)
    return g / s.rows * (m / n) / ops.norm(g) + 0.01 * columns


RULES = {
    "muon": lambda: gw.muon(lr=0.1, normuon=0.9, adjust_lr_fn="spectral_unclamped"),
    "soap": lambda: gw.soap(lr=0.1, start=2, every=2, eps=1e-3),
    "shampoo": lambda: gw.shampoo(lr=0.1, start=2, every=2, block=3, relative_eps=1e-3),
    "galore": lambda: gw.galore(lr=0.1, rank=2, every=2),
    "by rows": lambda: by_rows(lr=0.1),
}
# The stored shape, the view's arguments, and the matrices by plain indexing.
VIEWS = {
    "equal": ((12, 5), {"rows": 3}, lambda x: x.chunk(3)),
    "unequal": ((11, 5), {"rows": (5, 3, 3)}, lambda x: x.split([5, 3, 3])),
    "interleaved": ((9, 4), {"rows": [2, 1]}, lambda x: [x[[0, 1, 3, 4, 6, 7]], x[2::3]]),
    "columns": ((4, 6), {"columns": 2}, lambda x: x.chunk(2, 1)),
    "both": (
        (6, 7),
        {"rows": 2, "columns": (3, 4)},
        lambda x: [x[:3, :3], x[3:, :3], x[:3, 3:], x[3:, 3:]],
    ),
    "transposed": ((4, 7), {"transposed": True}, lambda x: [x.T]),
    "Conv1D": ((4, 9), {"transposed": True, "rows": 3}, lambda x: x.T.chunk(3)),
    "experts": ((3, 5, 4), None, list),
    "fused experts": (
        (2, 3, 8),
        {"transposed": True, "rows": 2},
        lambda x: [half for expert in x for half in expert.T.chunk(2)],
    ),
    "convolution": ((6, 2, 2, 2), {"rows": 2}, lambda x: x.flatten(1).chunk(2)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("view", VIEWS)
def test_each_matrix_is_treated_alone(view, rule, backend, device):
    shape, arguments, matrices = VIEWS[view]
    stored = nn.Parameter(randn(shape, 0, device=device))
    apart = [nn.Parameter(matrix.clone()) for matrix in matrices(stored.detach())]
    start = flat(apart)
    views = [] if arguments is None else [gw.view(**arguments)]
    opts = (
        gw.Optimizer([stored], [RULES[rule](), *views], backend=backend),
        gw.Optimizer(apart, [RULES[rule]()], backend=backend),
    )

    for step in range(5):
        stored.grad = randn(shape, step + 1, device=device)
        for p, gradient in zip(apart, matrices(stored.grad), strict=True):
            p.grad = gradient.clone()
        for opt in opts:
            opt.step()

    assert_same_change(matrices(stored.detach()), apart, start)


def test_a_later_view_wins_and_other_transforms_see_the_stored_tensor():
    weights, reference = (make_parameters([(6, 4), (6, 4), (6,)]) for _ in range(2))
    start = flat(weights)
    shared = [gw.clip_norm(0.5, per="tensor"), gw.muon(lr=0.1, on="p0"), gw.lamb(lr=0.1)]
    views = [gw.view(rows=3, on="*"), gw.view(rows=2, on="p0")]

    for each, recipe in (weights, [*views, *shared]), (reference, [views[1], *shared]):
        for p in each.values():
            p.grad = p.detach().cos()
        gw.Optimizer(each, recipe).step()

    assert_same_change(weights, reference, start, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 4}, "view, on p0: its 6 rows do not divide into rows=4"),
        ({"columns": (2, 1)}, r"its 4 columns do not divide into columns=\(2, 1\)"),
        ({"rows": 0}, "rows is a number of equal blocks"),
        ({"rows": 1.5}, "rows is a number of equal blocks"),
        ({"rows": 2, "on": "q*"}, "matches no parameter"),
    ],
    ids=str,
)
def test_a_view_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(make_parameters([(6, 4)]), [gw.view(**arguments), gw.muon()])
