"""Users' transforms with calls on matrices, state of other kinds, branches and noise."""

import math

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    set_gradients,
    through_disk,
    unchanged,
)

ops = gw.ops
SQUARE = gw.State(lambda m, n: (m, m))


def drive(weights, opt, steps):
    for step in range(steps) if isinstance(steps, int) else steps:
        set_gradients(weights, step)
        opt.step()
    return opt


def change(rule, shapes=((4, 3),), steps=1, **options):
    weights = make_parameters(shapes)
    start = flat(weights)
    drive(weights, gw.Optimizer(weights, [rule], **options), steps)
    return start - flat(weights)


def solved(factor, g, shift):
    return torch.linalg.solve(factor + shift * torch.eye(len(g), dtype=g.dtype), g)


def solved_with_a_branch(factor, g, shift):
    """`torch.vmap` cannot run this, and fails only after the factor has been changed in place."""
    factor.diagonal().add_(shift)
    return torch.linalg.solve(factor, g) if g.sum().isfinite() else g


@pytest.mark.parametrize("function", [solved, solved_with_a_branch])
def test_a_rule_with_a_factor_is_its_plain_torch(function, dtype, backend, device):
    @gw.rule(state={"factor": SQUARE, "m": gw.State()})
    def rule(g, p, s, beta=0.5):
        s.m = beta * s.m + g
        s.factor *= beta
        s.factor += ops.call(lambda x: x @ x.T, g)
        return ops.call(function, s.factor, s.m, s.step) * ops.shape()[1]

    shapes = [(4, 3), (4, 3), (2, 5), (3, 1, 2, 2)]
    weights, reference = (make_parameters(shapes, dtype, device) for _ in range(2))
    start = flat(weights)

    drive(weights, gw.Optimizer(weights, [rule(lr=0.1)], backend=backend), 3)

    state = dict.fromkeys(reference.values(), (0, 0))
    for step in range(3):
        set_gradients(reference, step)
        for p, (m, factor) in state.items():
            g = p.grad.flatten(1)
            state[p] = m, factor = 0.5 * m + g, 0.5 * factor + g @ g.T
            eye = torch.eye(len(g), dtype=dtype, device=device)
            p.data -= 0.1 * g.shape[1] * ((factor + (step + 1) * eye).inverse() @ m).view_as(p)
    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("batched", [False, True])
def test_matrices_of_one_shape_are_one_call_of_bounded_size(batched, monkeypatch):
    seen = []

    def double(x):
        seen.append(tuple(x.shape))
        return 2 * x

    rule = gw.rule(lambda g, p, s: ops.call(double, g, batched=batched))(lr=1.0)
    shapes = [(4, 3), (2, 2), (4, 3), (4, 3), (5, 2, 3)]
    expected = change(gw.sgd(lr=2.0), shapes)
    monkeypatch.setattr("gradweld.runtime.execute.stacks._ON_CPU", 24)

    torch.testing.assert_close(change(rule, shapes), expected)

    stacks = [(2, 4, 3), (1, 4, 3), (1, 2, 2), (4, 2, 3), (1, 2, 3)]
    assert seen == [shape if batched else shape[1:] for shape in stacks]


def test_a_function_gets_numbers_and_constants_as_they_are():
    seen = []

    @gw.rule(flatten=False)
    def rule(g, p, s, betas=(0.5, 0.25), kind="plain", rank: int = 2):
        def note(x, *rest):
            seen.append((x.shape, x.dtype, *rest))
            return x

        return ops.call(note, g, betas, kind, rank, s.step, ops.shape(), None)

    weights = make_parameters([(2, 3, 1, 4)], torch.bfloat16)
    drive(weights, gw.Optimizer(weights, [rule(lr=0.1)]), 1)

    assert seen == [((2, 3, 1, 4), torch.float32, (0.5, 0.25), "plain", 2, 1.0, (2, 3, 1, 4), None)]


def test_state_starts_where_it_says_and_two_can_swap():
    @gw.rule(
        state={
            "a": gw.State(lambda m, n, *, rank: (rank, rank), start=torch.eye),
            "b": gw.State((2, 2), start=3.0),
            "listed": gw.State(lambda *shape: [(size,) for size in shape], start=1.0),
            "like": gw.State(start=0.5),
            "count": gw.State((), start=-2.0),
        }
    )
    def rule(g, p, s, rank: int = 2):
        s.a, s.b, s.listed, s.count = s.b, s.a, 7, s.count - 1
        return s.like

    weights = make_parameters([(4, 3)])
    state = drive(weights, gw.Optimizer(weights, [rule(lr=1.0)]), 1).state[weights["p0"]]

    assert {key: value.tolist() for key, value in state.items()} == {
        "step": 1,
        "a": [[3, 3], [3, 3]],
        "b": [[1, 0], [0, 1]],
        "listed": [7] * 7,
        "count": -3,
        "like": [[0.5] * 3] * 4,
    }


@gw.rule(state={"seen": gw.State((), shared=True, start=1.0)})
def counting(g, p, s):
    s.seen = s.seen + ops.sum(g * 0 + 1, "global")
    return s.seen


def test_shared_state_reaches_parameters_that_sit_out_or_join_later(backend):
    a, b, c = make_parameters([(2,), (3, 1), (4,)]).values()
    opt = gw.Optimizer([a, b], [counting(lr=1.0)], backend=backend)
    for present in [a], [b], [], [a, b]:
        opt.zero_grad()
        drive(present, opt, 1)
    opt.add_param_group({"params": [c]})
    opt.zero_grad()
    before = c.detach().clone()

    drive([c], opt, 1)

    assert [opt.state[p]["seen"].item() for p in (a, b, c)] == [1 + 2 + 3 + 5 + 4] * 3
    torch.testing.assert_close(c.detach(), before - 15)


def test_only_the_branch_that_is_due_runs(backend):
    ran = []

    def note(x, step):
        ran.append(step)
        return x

    @gw.rule
    def rule(g, p, s, every=3.0):
        if s.when(s.step < 2):
            return 100.0
        return ops.call(note, g * 0 + 10, s.step) if s.due(every, start=3) else 1.0

    found = change(rule(lr=1.0), steps=8, backend=backend)

    assert ran == [3, 6]
    torch.testing.assert_close(found, torch.full_like(found, 100 + 2 * 10 + 5))


@pytest.mark.parametrize("name", ["due", "when"])
def test_state_cannot_be_named_after_a_method_of_s(name):
    with pytest.raises(gw.RecipeError, match=f"cannot be named '{name}'.*Rename the state"):
        gw.rule(state=[name])(lambda g, p, s: g)


@gw.rule(lr=1.0)
def noisy(g, p, s, normal=True):
    return ops.randn() if normal else ops.rand()


@pytest.mark.parametrize("normal", [True, False])
def test_noise_has_its_distribution_on_every_back_end(normal, compiled_backend):
    found, expected = (
        change(noisy(normal=normal), [(400, 500)], backend=backend)
        for backend in (compiled_backend, "torch")
    )
    torch.testing.assert_close(found, expected)

    uniform = torch.special.ndtr(found) if normal else found
    distance = (uniform.sort().values - torch.linspace(0, 1, len(found))).abs().max()
    # The Kolmogorov-Smirnov bound at 0.1%.
    assert distance < 1.95 / math.sqrt(len(found))


def drawn(x, seed):
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(int(seed)), dtype=x.dtype)


@pytest.mark.parametrize(
    "draw", [ops.randn, lambda g: ops.call(drawn, g, ops.seed())], ids=["randn", "seed"]
)
def test_noise_differs_by_draw_parameter_update_and_seed_and_resumes(draw):
    @gw.rule(state=["first", "second"])
    def rule(g, p, s):
        s.first, s.second = (draw() if draw is ops.randn else draw(g) for _ in range(2))
        return g

    def noise(opt):
        return [state[key].clone() for state in opt.state.values() for key in ("first", "second")]

    weights = make_parameters([(3, 2), (3, 2)])
    opt, resumed, other = (gw.Optimizer(weights, [rule(lr=0.1)], seed=seed) for seed in (0, 0, 1))
    early = noise(drive(weights, opt, 1))
    resumed.load_state_dict(through_disk(opt.state_dict()))
    late = noise(drive(weights, opt, 1))

    assert_identical(noise(drive(weights, resumed, 1)), late)
    everything = torch.stack([*early, *late, *noise(drive(weights, other, 1))])
    assert everything.unique().numel() == everything.numel()


def assigning(value):
    def rule(g, p, s):
        s.x = value(g, s)
        return g

    return rule


def two(x):
    return x, x


@pytest.mark.parametrize(
    ("state", "function", "message"),
    [
        ({}, lambda g, p, s: sum(ops.call(two, g)), r"results=2"),
        ({}, lambda g, p, s: g @ g, "run by gw.ops.call"),
        ({}, lambda g, p, s: ops.call(two, torch.ones(2)), "got a Tensor"),
        ({}, lambda g, p, s: g if s.when(ops.norm(g) > 1) else p, "condition on s.step"),
        ({}, lambda g, p, s: ops.norm(g, "global") if s.due(2) else g, "inside a branch"),
        ({}, lambda g, p, s: sum(s.due(n) for n in range(2, 8)), "more than 16"),
        ({"x": gw.State(())}, assigning(lambda g, s: g), "x is one number for the parameter"),
        ({"x": gw.State((), shared=True)}, assigning(lambda g, s: s.step), "differs between"),
        ({"x": gw.State(lambda n: (n,))}, assigning(lambda g, s: 0), r"cannot take \(4, 3\)"),
        ({"x": gw.State(lambda m, n: m)}, assigning(lambda g, s: 0), "a tuple of sizes"),
        ({"x": gw.State(lambda m, n, *, lr: (m,))}, assigning(lambda g, s: 0), "needs lr"),
    ],
)
def test_a_mistake_is_refused_when_the_optimizer_is_built(state, function, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer(make_parameters([(4, 3)]), [gw.rule(state=state)(function)(lr=0.1)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            assigning(lambda g, s: ops.call(lambda x: x.T @ x, g)),
            r"x of p0 is \(4, 4\), but .* \(3, 3\)",
        ),
        (lambda g, p, s: g + s.x, r"shape \(4, 4\) .* elementwise with p0"),
        (lambda g, p, s: ops.call(two, g), "For several, pass results="),
        (lambda g, p, s: ops.call(torch.neg, g, results=2)[0], "must return 2 results"),
    ],
)
def test_a_wrong_result_is_refused_before_any_write(function, message, backend):
    weights = make_parameters([(4, 3), (4, 3), (5,)])
    recipe = [gw.rule(state={"x": SQUARE}, on=gw.matrices)(function)(lr=0.1), gw.adam()]
    opt = gw.Optimizer(weights, recipe, backend=backend)

    with unchanged(weights, opt), pytest.raises(gw.RecipeError, match=message):
        drive(weights, opt, 1)


def test_only_the_matrix_that_fails_keeps_its_last_result():
    @gw.rule(state={"root": gw.State(lambda m, n: (m, n), start=5.0)})
    def rule(g, p, s):
        s.root = ops.call(torch.linalg.cholesky, g, otherwise=s.root)
        return s.root

    good, bad = (nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
    good.grad, bad.grad = 4 * torch.eye(2), -torch.eye(2)

    with pytest.warns(RuntimeWarning, match="cholesky failed on bad, also in fp64"):
        gw.Optimizer({"good": good, "bad": bad}, [rule(lr=1.0)]).step()

    assert (good.tolist(), bad.tolist()) == ([[-2, 0], [0, -2]], [[-5, -5], [-5, -5]])


def test_a_constraint_and_a_gradient_transform_can_call():
    whiten = gw.gradient(lambda g, p, s: ops.call(lambda x: torch.linalg.qr(x).Q, g))
    orthogonal = gw.constraint(lambda p, s: ops.call(lambda x: torch.linalg.qr(x).Q, p))
    weights = make_parameters([(5, 3)])
    set_gradients(weights, 0)
    (p,) = weights.values()
    expected = torch.linalg.qr(p.detach() - 0.5 * torch.linalg.qr(p.grad).Q).Q

    gw.Optimizer(weights, [whiten(), gw.sgd(lr=0.5), orthogonal()]).step()

    torch.testing.assert_close(p.detach(), expected)


@pytest.mark.parametrize("view", [[], [gw.view(rows=2)]], ids=["whole", "under a view"])
def test_a_reduction_of_a_small_value_counts_each_entry_once(view):
    @gw.rule(state={"rows": gw.State(lambda m, n: (m, 1), start=1.0), "left": SQUARE}, lr=1.0)
    def rule(g, p, s):
        s.left = 2
        three = ops.call(lambda x: x.new_ones(3), g)
        return (ops.sum(s.rows) + ops.norm(s.left)) / ops.shape()[0] + ops.sum(three)

    assert change([rule(), *view], [(4, 6)]).tolist() == pytest.approx([1 + 2 + 3] * 24)


def test_equal_arguments_are_separate_copies_and_constants_keep_their_types():
    @gw.rule(lr=1.0)
    def rule(g, p, s):
        kinds = [ops.call(lambda x, c: x * 0 + len(repr(c)), g, c) for c in (1, 1.0, True)]
        return ops.call(lambda a, b: a.fill_(100) + b, kinds[0], kinds[0]) + kinds[1] + kinds[2]

    assert change(rule()).tolist() == pytest.approx([100 + 1 + 3 + 4] * 12)


def test_global_reductions_that_differ_between_parameters_are_refused():
    @gw.rule
    def rule(g, p, s):
        extra = ops.sum(p, "global") if len(ops.shape()) > 1 else 0
        return g / (ops.sum(abs(g), "global") + extra)

    with pytest.raises(gw.RecipeError, match="more reductions"):
        change(rule(lr=0.1), [(4, 3), (3,)])


def test_an_override_cannot_split_shared_state():
    recipe = [gw.prodigy(), gw.override(d_coef=0.1, on=gw.vectors)]

    with pytest.raises(gw.RecipeError, match="one number for all its parameters from d_coef"):
        change(recipe, [(4, 3), (3,)])
