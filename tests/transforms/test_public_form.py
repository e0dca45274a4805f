"""The built-in rules' formulas use only what a user's can."""

import dis
import inspect
import itertools
import types

import pytest
import torch

import gradweld as gw
from gradweld.recipe.transform import Stage
from tests.models import assert_same_change, flat, make_parameters, set_gradients

RULES = {
    name: each
    for module in (gw, gw.compat)
    for name, each in vars(module).items()
    if getattr(each, "stage", None) in (Stage.RULE, Stage.UPDATE)
} | {"skip_spikes": gw.skip_spikes, "clip_history": gw.clip_history}
INTERNAL = {
    # One weight is rounded earlier than `ops.lerp` would, to have torch's last bit.
    "muon": {"ir", "real", "Value"},
}
FORMULAS = (
    "gradweld.transforms.",
    "gradweld.compat",
    "gradweld.linalg",
    "gradweld.compiler.products",
)
PUBLIC = [getattr(gw, name) for name in gw.__all__ if name != "Value"]


def instructions(code):
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)


def internal_names(function, seen):
    """What it and its helpers take from gradweld beyond the public names and other formulas."""
    code, found = list(instructions(function.__code__)), set()
    for this, following in itertools.pairwise(code):
        if this.argval == "node" and this.opname == "LOAD_ATTR":
            found.add(".node")
        if this.opname != "LOAD_GLOBAL" or this.argval not in function.__globals__:
            continue
        thing = function.__globals__[this.argval]
        home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", "")
        if thing is gw.ops:
            found |= {following.argval} - {*gw.ops.__all__}
        elif home.startswith(FORMULAS):
            thing = getattr(thing, following.argval) if inspect.ismodule(thing) else thing
            if inspect.isfunction(helper := inspect.unwrap(thing)) and helper not in seen:
                found |= internal_names(helper, seen | {helper})
        elif home.startswith("gradweld") and not any(thing is each for each in PUBLIC):
            found.add(this.argval)
    return found


@pytest.mark.parametrize("name", RULES)
def test_a_rules_formula_uses_public_names_only(name):
    assert internal_names(RULES[name].function, set()) == INTERNAL.get(name, set())


def test_adafactors_formula_as_a_users_rule_is_torchs(backend):
    state = {"variance": None, "row_var": gw.State(reduced=-1), "col_var": gw.State(reduced=-2)}
    own = gw.rule(state=state, lr=1e-2)(gw.adafactor.function)
    weights, reference = (make_parameters([(5,), (4, 6), (3, 4, 5)]) for _ in range(2))
    start = flat(weights)

    for params, opt in [
        (weights, gw.Optimizer(weights, [own()], backend=backend)),
        (reference, torch.optim.Adafactor(reference.values())),
    ]:
        for step in range(4):
            set_gradients(params, step)
            opt.step()

    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("in_matrices", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean", "norm", "amax", "amin"])
@pytest.mark.parametrize("dim", [0, -1])
def test_a_reduction_over_an_axis_is_torchs(name, dim, in_matrices, backend):
    @gw.rule(lr=1.0)
    def reduce(g, p, s):
        if in_matrices:
            gw.ops.shape()
        return getattr(gw.ops, name)(g, over="axis", dim=dim)

    weights = make_parameters([(5,), (4, 6), (3, 4, 5)])
    set_gradients(weights, 0)
    start, theirs = flat(weights), getattr(torch, name)
    expected = [
        p - theirs(p.grad, dim=dim + (in_matrices and p.ndim == 3 and dim == 0), keepdim=True)
        for p in weights.values()
    ]

    gw.Optimizer(weights, [reduce()], backend=backend).step()

    assert_same_change(weights, expected, start)


def test_reduced_state_takes_only_a_reduced_value():
    @gw.rule(state={"rows": gw.State(reduced=-1)}, lr=1.0)
    def mistaken(g, p, s):
        s.rows = gw.ops.mean(g, over="axis", dim=0)
        return g

    with pytest.raises(gw.RecipeError, match='Reduce it with over="axis", dim=-1'):
        gw.Optimizer(make_parameters([(4, 6)]), [mistaken()])
