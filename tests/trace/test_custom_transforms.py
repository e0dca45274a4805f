"""`@gw.rule`, `@gw.gradient` and `@gw.constraint`, against the same steps written in torch."""

import math

import pytest
import torch

import gradweld as gw
from tests.models import assert_same_change, flat, make_net, make_parameters, set_gradients


@gw.rule(state=["exp_avg"])
def lion(g, p, s, *, betas=(0.9, 0.99)):
    direction = gw.ops.sign(gw.ops.lerp(g, s.exp_avg, betas[0]))
    s.exp_avg = gw.ops.lerp(g, s.exp_avg, betas[1])
    return direction


@pytest.fixture
def check(backend, device):
    """Compares a recipe with `by_hand(g, p, state, step)`, which returns one new weight."""

    def check(recipe, by_hand):
        shapes = [(), (21,), (17, 33)]
        parameters, reference = (make_parameters(shapes, device=device) for _ in range(2))
        start = flat(parameters)
        opt = gw.Optimizer(parameters, recipe, backend=backend)
        states = {p: torch.zeros_like(p) for p in reference.values()}
        for step in range(1, 5):
            set_gradients(parameters, step)
            set_gradients(reference, step)
            opt.step()
            for p, state in states.items():
                p.data = by_hand(p.grad, p.data, state, step)
        assert_same_change(parameters, reference, start)

    return check


def test_the_engine_applies_lr_and_decay_to_a_direction(check):
    def by_hand(g, p, average, step):
        direction = (0.9 * average + 0.1 * g).sign()
        average.mul_(0.99).add_(g, alpha=0.01)
        return p - 0.05 * (direction + 0.2 * p)

    check([lion(lr=0.1, weight_decay=0.2), gw.override(lr_scale=0.5)], by_hand)


def test_a_rule_that_names_lr_returns_the_whole_step(check):
    @gw.rule
    def squashed(g, p, s, lr):
        return gw.ops.tanh(lr * g)

    def by_hand(g, p, _, step):
        lr = 0.5 / step
        return p - (lr * g).tanh() - lr * 0.2 * p

    check([squashed(lr=lambda n: 1 / (n + 1), lr_scale=0.5, weight_decay=0.2)], by_hand)


def test_a_rule_that_names_weight_decay_gets_none_from_the_engine(check):
    @gw.rule
    def lasso(g, p, s, weight_decay=0.0):
        return g + weight_decay * gw.ops.sign(p)

    check([lasso(lr=0.1, weight_decay=0.3)], lambda g, p, *_: p - 0.1 * (g + 0.3 * p.sign()))


def test_step_counts_from_one_and_there_is_no_decay_by_default(check):
    @gw.rule
    def harmonic(g, p, s):
        return g / s.step

    check([harmonic(lr=0.1)], lambda g, p, _, step: p - 0.1 * g / step)


def test_bools_strings_and_none_are_static(check):
    @gw.rule
    def switched(g, p, s, flip=False, mode="plain", bound=None):
        g = -g if flip else g
        g = gw.ops.sign(g) if mode == "sign" else g
        return g if bound is None else gw.ops.clamp(g, -bound, bound)

    check([switched(lr=1.0, flip=True, mode="sign")], lambda g, p, *_: p + g.sign())
    check([switched(lr=1.0, bound=0.5)], lambda g, p, *_: p - g.clamp(-0.5, 0.5))


def test_state_that_feeds_a_reduction_moves_once(check):
    @gw.rule(state=["total"])
    def trust(g, p, s):
        s.total += g
        return s.total * gw.ops.norm(p) / gw.ops.norm(s.total)

    def by_hand(g, p, total, step):
        total += g
        return p - 0.1 * total * p.norm() / total.norm()

    check([trust(lr=0.1)], by_hand)


def test_each_use_of_a_gradient_transform_has_its_own_state(check):
    @gw.gradient(state=["previous"])
    def delay(g, p, s):
        previous, s.previous = s.previous, g
        return previous

    queues = {}

    def by_hand(g, p, _, step):
        queue = queues.setdefault(p.shape, [0, 0])
        queue.append(g)
        return p - 0.1 * queue.pop(0)

    check([delay(), delay(), gw.sgd(lr=0.1)], by_hand)


def test_gradient_transforms_see_the_weight_and_run_in_order(check):
    @gw.gradient
    def pull(g, p, s, strength):
        return g + strength * p

    def by_hand(g, p, *_):
        return p - 0.1 * (g + 2 * p).clamp(-1, 1)

    check([pull(2.0), gw.clip_value(1.0), gw.sgd(lr=0.1)], by_hand)


def test_constraints_see_the_updated_weight_and_run_in_order(check):
    @gw.constraint
    def on_sphere(p, s, radius=1.0):
        return p * radius / gw.ops.norm(p)

    @gw.constraint(state=["peak"])
    def near_peak(p, s):
        s.peak = gw.ops.maximum(s.peak, p)
        return (p + s.peak) / 2

    def by_hand(g, p, peak, step):
        p = p - 0.1 * g
        p = p * 3 / p.norm()
        return (p + peak.copy_(peak.maximum(p))) / 2

    check([gw.sgd(lr=0.1), on_sphere(3.0), near_peak()], by_hand)


def test_the_average_follows_the_constrained_weight(backend, device):
    @gw.constraint
    def pinned(p, s):
        return 3.0

    p = torch.nn.Parameter(torch.ones(5, device=device))
    opt = gw.Optimizer({"p": p}, [gw.sgd(), pinned(), gw.ema(0.5, "weights")], backend=backend)
    set_gradients([p], 0)

    opt.step()

    assert opt.averaged_state_dict()["p"].tolist() == [2] * 5


def test_a_global_reduction_spans_the_selected_parameters_that_have_a_gradient(backend, device):
    @gw.gradient
    def global_mean(g, p, s):
        return gw.ops.mean(g, over="global")

    parameters = {name: torch.zeros(n, device=device) for n, name in enumerate("abcd", start=1)}
    for name, value in {"a": 3.0, "b": 6.0, "d": 100.0}.items():
        parameters[name].grad = torch.full_like(parameters[name], value)
    for p in parameters.values():
        p.requires_grad_()

    gw.Optimizer(parameters, [global_mean(on="[abc]"), gw.sgd(lr=1.0)], backend=backend).step()

    assert flat(parameters).tolist() == [-5] * 3 + [0] * 3 + [-100] * 4


def test_a_rule_needs_lr():
    with pytest.raises(gw.RecipeError, match=r"lion.*lr"):
        lion()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda g, s, x: g if g > 0 else -g, "where"),
        (lambda g, s, x: g if x else -g, "where"),
        (lambda g, s, x: max(g, 0), "where"),
        (lambda g, s, x: torch.sqrt(g), r"gw\.ops"),
        (lambda g, s, x: math.sqrt(x) * g, r"gw\.ops"),
        (lambda g, s, x: None, "return"),
        (lambda g, s, x: s.undeclared, "undeclared"),
        (lambda g, s, x: gw.ops.sum(g, over="row"), "unit"),
        (lambda g, s, x: gw.ops.sum(g, over="unit", dim=2), r"dim=2"),
    ],
    ids=["if", "if on a number", "max", "torch", "math", "no result", "state", "scope", "dim"],
)
def test_a_function_that_cannot_be_traced_is_named_in_the_constructor(formula, message):
    @gw.rule
    def faulty(g, p, s, x=1.0):
        return formula(g, s, x)

    with pytest.raises(gw.RecipeError, match=f"faulty.*{message}"):
        gw.Optimizer(make_net(), [faulty(lr=0.1)])


@pytest.mark.parametrize("decoupled", [True, False])
def test_no_flag_makes_the_engine_decay_a_rule_that_names_weight_decay(check, decoupled):
    @gw.rule
    def direction(g, p, s, weight_decay=0.3, decoupled_weight_decay=decoupled):
        return g + weight_decay * p

    @gw.rule
    def whole(g, p, s, lr, weight_decay=0.3, decoupled_weight_decay=False):
        return lr * (g + weight_decay * p)

    overridden = [whole(lr=0.1), gw.override(decoupled_weight_decay=decoupled)]
    for recipe in [direction(lr=0.1)], overridden:
        check(recipe, lambda g, p, *_: p - 0.1 * (g + 0.3 * p))


def test_no_flag_keeps_the_engine_from_decaying_a_rule_that_does_not(check):
    @gw.rule
    def plain(g, p, s, decoupled_weight_decay=False):
        return g

    check([plain(lr=0.1, weight_decay=0.3)], lambda g, p, *_: p - 0.1 * (g + 0.3 * p))
