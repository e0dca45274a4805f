"""Random transforms on each back end, against the same formulas in eager fp64 torch."""

import math

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch import nn

import gradweld as gw
from tests.generated.bounds import Arithmetic
from tests.generated.budget import examples
from tests.generated.expressions import (
    ARITIES,
    REDUCTIONS,
    STATES,
    Body,
    Eager,
    Reduction,
    bodies,
    traced,
)
from tests.generated.shapes import shapes
from tests.models import open_window, randn
from tests.recipes import NO_FORMULAS

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in torch")

BACKENDS = ["torch", "llvm"]
RATE, DECAY = 0.5, 0.25
# The prefix of each stage's state.
PREFIXES = {"gradient": "before/", "rule": "", "constraint": "after/"}

stage_bodies = st.fixed_dictionaries(
    {"rule": bodies(["g", "p"])},
    optional={"gradient": bodies(["g", "p"]), "constraint": bodies(["p"])},
)
arguments = st.sampled_from([0.5, 2.0, 0.0, -1.0, 0.9, -0.3, 3.0])


def recipe_of(stages, xs, y):
    @gw.gradient(state=STATES)
    def before(g, p, s, x, y):
        return traced(stages["gradient"], s, g=g, p=p, x=x, y=y)

    @gw.rule(state=STATES, lr=RATE, weight_decay=DECAY)
    def during(g, p, s, x, y):
        return traced(stages["rule"], s, g=g, p=p, x=x, y=y)

    @gw.constraint(state=STATES)
    def after(p, s, x, y):
        return traced(stages["constraint"], s, p=p, x=x, y=y)

    known = {"gradient": before, "rule": during, "constraint": after}
    return [known[stage](x=lambda n: xs[n % 2], y=y) for stage in known if stage in stages]


def values(shape, seed, dtype):
    """Half of them quarters, where ties and zeros are common and arithmetic is exact."""
    x = randn(shape, seed)
    return (x if seed % 3 == 0 else x.where(x.frac().abs() < 0.2, (4 * x).round() / 4)).to(dtype)


def expected(stages, inputs, scale, **numbers):
    """For each parameter, the new weight and state."""
    ops = Arithmetic(inputs[0]["p"].dtype)
    eager = Eager(ops, [each["p"].shape for each in inputs])
    scopes = [{key: ops.number(x) for key, x in (each | numbers).items()} for each in inputs]
    for scope in scopes:
        scope["g"] = ops.apply("*", scope["g"], ops.number(1 / scale))
    for stage, prefix in PREFIXES.items():
        if stage not in stages:
            continue
        for scope in scopes:
            scope.update({key: scope["s." + prefix + key] for key in STATES})
        for scope, result in zip(scopes, eager.run(stages[stage], scopes), strict=True):
            scope.update({"s." + prefix + key: scope[key] for key in STATES})
            if stage == "rule":
                decayed = ops.apply("*", scope["p"], ops.number(1 - RATE * DECAY))
                result = ops.apply("-", decayed, ops.apply("*", ops.number(RATE), result))
            scope["g" if stage == "gradient" else "p"] = result
    return scopes


def stepped(opt, parameters, inputs):
    """For each parameter, the weight and the state after a step from `inputs`."""
    open_window(opt)
    held = []
    for p, given_values in zip(parameters, inputs, strict=True):
        state = {f"s.{key}": value for key, value in opt.state[p].items() if key != "step"}
        held.append({"p": p.detach(), **state})
        for key, tensor in held[-1].items():
            tensor.copy_(given_values[key])
        p.grad = given_values["g"].clone()
    opt.step()
    opt.zero_grad()
    return held


def check(stages, sizes, dtype, xs=(0.5, 0.9), y=2.0, scale=1, seed=0):
    """Gives the share of the new weights whose bound is tight."""
    keys = ["g", "p", *(f"s.{PREFIXES[stage]}{key}" for stage in stages for key in STATES)]
    runs = {}
    for backend in BACKENDS:
        parameters = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in sizes]
        opt = gw.Optimizer(parameters, recipe_of(stages, xs, y), backend=backend, loss_scale=scale)
        runs[backend] = opt, parameters
    # The second step reuses the first one's launches, with other numbers.
    for n, x in enumerate(xs):
        inputs = [
            {key: values(shape, seed + 100 * n + 10 * i + j, dtype) for j, key in enumerate(keys)}
            for i, shape in enumerate(sizes)
        ]
        wanted = expected(stages, inputs, scale, x=x, y=y, step=n + 1)
        for backend, run in runs.items():
            for i, held in enumerate(stepped(*run, inputs)):
                for key, actual in held.items():
                    bounded = wanted[i][key].expand(actual.shape)
                    wrong = ~bounded.admits(actual)
                    assert not wrong.any(), (
                        f"{backend}, step {n}: {key} of parameter {i} is {actual[wrong][0]}, not "
                        f"{bounded.value[wrong][0]} within {bounded.radius[wrong][0]:.1e}"
                    )
    value, radius = (torch.cat([w["p"][part].flatten() for w in wanted]) for part in (0, 1))
    tight = radius <= 1000 * torch.finfo(dtype).eps * value.abs().nan_to_num(0).clamp(min=1)
    return tight.double().mean().item()


@examples(30)
@given(
    stages=stage_bodies,
    sizes=st.lists(shapes(large_in=40), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float64, torch.float32]),
    xs=st.tuples(arguments, arguments),
    y=arguments,
    scale=st.sampled_from([1, 4, 3]),
    seed=st.integers(0, 99),
)
def test_random_transforms_give_what_torch_does(stages, sizes, dtype, xs, y, scale, seed):
    tight = check(stages, sizes, dtype, xs, y, scale, seed)
    event("most bounds are tight", "empty" if math.isnan(tight) else tight > 0.5)


@pytest.mark.parametrize("op", ARITIES)
def test_the_bound_of_each_op_is_tight(op):
    formula = (op, *["p", "g", "a"][: ARITIES[op]])

    assert check({"rule": Body([], formula)}, [(100,)], torch.float32, xs=[0.5], seed=1) > 0.8


@pytest.mark.parametrize("over", ["unit", "tensor", "global"])
def test_factors_that_the_planner_moves_out_of_a_sum(over):
    """Few random formulas have the shape that it looks for."""
    of_gradient, of_weight = (Reduction("norm", ("*", x, "y"), over, 0) for x in ("g", "p"))
    body = Body([("a", of_gradient)], ("+", of_weight, Reduction("amax", ("*", "a", -1), over, 0)))

    assert check({"rule": body}, [(5, 19)], torch.float64, y=-0.3, scale=3) == 1


def test_every_op_can_be_drawn():
    assert set(gw.ops.__all__) - NO_FORMULAS <= {*ARITIES, *REDUCTIONS}
