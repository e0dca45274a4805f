"""In-place code in a user's transform means what it does in torch, or is refused."""

import copy
import textwrap
from types import SimpleNamespace

import pytest
import torch

import gradweld as gw
from tests.models import assert_same_change, flat, make_parameters, set_gradients, unchanged

AS_IN_TORCH = [
    "s.m *= beta; s.m += g; return s.m",
    "m = s.m; m *= beta; m += g; s.m = m; return m",
    "m = s.m; m *= beta; s.m = m + g; return s.m",
    "m = s.m; m += g; s.m = m; s.m *= beta; return s.m",
    "g += beta * p; g *= 2; s.m -= g; return s.m",
    "d = g * g; d += 1; d **= 0.5; d /= 2; d //= 0.01; d %= 7; return d",
    "old = s.m; s.m = s.m + g; return s.m - beta * old",
    "keep = g > 0; keep &= p > 0; keep |= g < -1; keep ^= p > 1; return g * keep",
    "rate = beta; rate *= 2; return g * rate + beta",
    "t = s.step; t += 1; return g / t / s.step",
    "m = s.m; m *= beta; m += g; return m",
    "m = s.m; m += g; return s.m",
    "m = s.m; m *= beta; s.m += g; return s.m",
    "for x in s.m, s.v:\n    x += g\nreturn s.m + s.v * s.v",
    "both = [s.m, s.v]; both[1] += g; return both[1]",
    "def move(x):\n    x += g\nmove(s.m)\nreturn s.m",
    "old = s.m; s.m = s.m + g; old *= beta; return s.m - old",
    "m = copy.deepcopy(s.m); m += g; return m + s.m",
    *(f"m = s.m; m += g * g + 1; m {op}= 1.25; return m" for op in ["-", "/", "//", "%", "**"]),
]
# Each means one thing for tensors and another for numbers, or has no traced form.
REFUSED = {
    "s.m = beta * s.m + g; m = s.m; m /= 2; return m": r"s\.m is both",
    "m = s.m; m *= beta; s.m = m; m += g; return m": r"s\.m is both",
    "m = s.m; m += g; s.m = beta * s.m + g; return m": r"s\.m is both",
    "m = s.m; s.m += g; return m": "another name",
    "a = s.m; b = s.m; a += g; s.m = a; return b": "another name",
    "def decay(x):\n    x += beta * p\ndecay(g)\nreturn g": "another name",
    "d = g * 2; e = d; e += p; return d": "another name",
    "d = g > 0; e = d; e &= p > 0; return gw.ops.where(d, g, 0)": "another name",
    "p *= beta; return g": "the weight",
    "w = p; w -= g; return w": "the weight",
    **{
        f"{target}.{call}; return g": "assign the result"
        for target in ("s.m", "g", "p")
        for call in ("mul_(beta)", "add_(g)", "lerp_(g, beta)", "copy_(g)", "zero_()", "data")
    },
    "s.m[...] = g; return g": "assign the result",
    "s.m.data = g; return g": "data",
    "del s.m; return g": "deleted",
    "torch.add(s.m, g, out=s.m); return g": r"gw\.ops",
    "torch._foreach_add_([s.m], [g]); return g": r"gw\.ops",
    "gw.ops.sqrt(g, out=s.m); return g": "out",
    "s.step += 1; return g": r"s\.step",
}


def function(body, leading="g, p, s"):
    scope = {"copy": copy, "torch": torch, "gw": gw}
    exec(f"def written({leading}, beta=0.5):\n{textwrap.indent(body, '    ')}", scope)
    return scope["written"]


def assert_steps(recipe, by_hand):
    """`by_hand(g, p, s)` gives the new weight."""
    ours, theirs = make_parameters([(5, 7)]), make_parameters([(5, 7)])
    start, p = flat(ours), theirs["p0"]
    opt = gw.Optimizer(ours, recipe)
    s = SimpleNamespace(m=torch.zeros_like(p), v=torch.zeros_like(p))
    for s.step in range(1, 4):
        set_gradients(ours, s.step)
        set_gradients(theirs, s.step)
        opt.step()
        p.data = by_hand(p.grad, p.data, s)
    assert_same_change(ours, theirs, start)


@pytest.mark.parametrize("body", AS_IN_TORCH)
def test_the_same_code_on_tensors_gives_the_same_steps(body):
    written = function(body)

    assert_steps(
        [gw.rule(state=["m", "v"])(written)(lr=0.1)], lambda g, p, s: p - 0.1 * written(g, p, s)
    )


def test_a_constraint_may_change_the_weight_that_it_returns():
    written = function("p *= beta; s.m += p; p += s.m; return p", "p, s")
    recipe = [gw.sgd(lr=0.1), gw.constraint(state=["m"])(written)()]

    assert_steps(recipe, lambda g, p, s: written(p - 0.1 * g, s))


def test_assigning_to_state_copies():
    rule = gw.rule(state=["m"])(function("s.m = m = s.m + g; m *= beta; return m"))

    assert_steps([rule(lr=0.1)], lambda g, p, s: p - 0.05 * s.m.add_(g))


@pytest.mark.parametrize("body", REFUSED)
@pytest.mark.parametrize("stage", ["rule", "gradient"])
def test_a_change_that_would_be_lost_is_refused(stage, body):
    made = getattr(gw, stage)(state=["m", "v"])(function(body))
    recipe = [made(lr=0.1)] if stage == "rule" else [made(), gw.sgd()]

    with pytest.raises(gw.RecipeError, match=f"written, on p0: .*{REFUSED[body]}"):
        gw.Optimizer(make_parameters([(3,)]), recipe)


@pytest.mark.parametrize("body", ["m = s.m; s.m += p; return m", "w = p; w *= beta; return p"])
def test_a_constraint_is_refused_likewise(body):
    made = gw.constraint(state=["m"])(function(body, "p, s"))

    with pytest.raises(gw.RecipeError, match="another name"):
        gw.Optimizer(make_parameters([(3,)]), [gw.sgd(), made()])


def test_looking_at_the_averaged_weights_changes_no_state():
    rule = gw.rule(state=["m"])(function("s.m += g; return g"))
    rule.evaluated_as(
        function("m = s.m; m *= beta; return m", "p, s, lr, weight_decay, lr_scale, cautious_decay")
    )
    weights = make_parameters([(3,)])
    opt = gw.Optimizer(weights, [rule(lr=0.1)])
    set_gradients(weights, 0)
    opt.step()

    with unchanged(weights, opt), opt.averaged():
        assert weights["p0"].equal(0.5 * weights["p0"].grad)
