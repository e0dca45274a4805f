"""Random recipes and calls in fp64, against an evaluator that shares no code with gradweld."""

import contextlib
import functools
from typing import NamedTuple

import pytest
import torch
from hypothesis import Phase, event, given, note
from hypothesis import strategies as st
from torch import nn

import gradweld as gw
from tests.generated import catalogue, formulas, scenarios
from tests.generated.budget import examples
from tests.generated.evaluator import Batch, Entry, Evaluator
from tests.generated.scenarios import Among, Scenario

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in torch", "ignore:step skipped")

# Of the largest change in a tensor. It holds for Muon too, whose bf16 steps are the same on both
# sides.
BOUND = 1e-10
# A change is a difference of two weights, and is no more exact than they are. This is of the
# largest weight, and matters only where the change is below a thousandth of that.
FLOOR = 1e-13


class Seen(NamedTuple):
    """What a user can see after a call."""

    weights: dict[str, torch.Tensor]
    averaged: dict[str, torch.Tensor]
    steps: dict[str, int]
    report: dict


def built(entry):
    on = {} if entry.on is None else {"on": entry.on}
    return getattr(gw, entry.name)(**entry.arguments, **on)


def backward(opt, parameters, batch, declared):
    loss = sum((parameters[name] * g).sum() for name, g in batch.gradients.items())
    if batch.weight is None:
        opt.scale(loss).backward()
    elif declared == "late":
        opt.scale(loss * batch.weight).backward()
        opt.add_weight(batch.weight)
    elif declared == "sum":
        opt.backward(loss * batch.weight, weight=batch.weight, summed=True)
    else:
        opt.backward(loss, weight=batch.weight)


def run(scenario, backend):
    """What is seen at the start and after each call, and the trained parameters' names in order."""
    parameters = {name: nn.Parameter(w.clone()) for name, w in scenario.weights.items()}
    options = dict(scenario.options)
    if isinstance(options.get("loss_scale"), dict):
        options["loss_scale"] = gw.DynamicScale(**options["loss_scale"])
    opt = gw.Optimizer(parameters, list(map(built, scenario.recipe)), backend=backend, **options)
    trained = {name for group in opt.param_groups for name in group["param_names"]}
    order = [name for name in parameters if name in trained]
    averages = any(entry.name in ("ema", "schedule_free_adamw") for entry in scenario.recipe)

    def copies():
        return {name: p.detach().clone() for name, p in parameters.items()}

    def look(raised=False):
        with opt.averaged() if averages else contextlib.nullcontext():
            averaged = copies()
        steps = {name: int(opt.state[parameters[name]]["step"]) for name in order}
        keys = ("updated", "skipped", "culprit", "grad_norm", "loss_scale", "updates", "skips")
        report = {key: getattr(opt.report, key) for key in keys}
        return Seen(copies(), averaged, steps, report | {"raised": raised})

    history = [look()]
    for call in scenario.calls:
        for batch in call or ():
            backward(opt, parameters, batch, scenario.declared)
        try:
            opt.flush() if call is None else opt.step()
            raised = False
        except gw.NonFiniteError:
            raised = True
        opt.zero_grad()
        history.append(look(raised))
    return history, order


def evaluate(scenario, order, jitter=None):
    evaluator = Evaluator(scenario.weights, scenario.recipe, **scenario.options, jitter=jitter)

    def look(action):
        loss_scale, outcome = evaluator.loss_scale, action()
        report = {
            "updated": outcome.updated,
            "skipped": bool(outcome.culprits),
            "culprit": next((name for name in order[::-1] if name in outcome.culprits), None),
            "grad_norm": outcome.grad_norm,
            "loss_scale": loss_scale,
            "updates": evaluator.updates,
            "skips": evaluator.skips,
            "raised": bool(outcome.culprits) and evaluator.nonfinite == "raise",
        }
        return Seen(dict(evaluator.weights), evaluator.averaged(), dict(evaluator.steps), report)

    def run_passes(call):
        """`opt.backward` runs no pass of weight 0."""
        is_run = scenario.declared == "late"
        return evaluator.step([b if is_run or b.weight != 0 else Batch({}, 0) for b in call])

    # With nothing held, a flush changes nothing, and so shows the start.
    return [
        look(evaluator.flush if call is None else functools.partial(run_passes, call))
        for call in [None, *scenario.calls]
    ]


def largest(x):
    return x.abs().nan_to_num(torch.inf, torch.inf).max().item() if x.numel() else 0.0


def excess(history, expected, n, name):
    """The error of one parameter in the n-th look, as a multiple of what is allowed."""
    was, now = history[max(n - 1, 0)], history[n]
    before, after = expected[max(n - 1, 0)], expected[n]
    size = max(largest(before.weights[name]), largest(after.weights[name]), 1e-3)
    change = after.weights[name] - before.weights[name]
    error = largest(now.weights[name] - was.weights[name] - change)
    drift = max(
        largest(now.weights[name] - after.weights[name]),
        largest(now.averaged[name] - after.averaged[name]),
    )
    return max(error / (BOUND * largest(change) + FLOOR * size), drift / (BOUND * size))


def check(scenario, backend):
    """Returns whether all values could be compared to the end."""
    history, order = run(scenario, backend)
    expected = evaluate(scenario, order)
    jittered = functools.cache(lambda seed: evaluate(scenario, order, seed))
    # Tensors whose values rounding has decided, as with the sign of a sum that cancels, or a tie
    # between two weights to drop. No bound holds for them from then on.
    lost = set()
    for n, (seen, wanted) in enumerate(zip(history, expected, strict=True)):
        where = f"after call {n - 1}" if n else "at the start"
        report, norm = dict(wanted.report), seen.report["grad_norm"]
        # The docs promise no norm for a skipped step, nor without the guard.
        if report["skipped"] or (scenario.options.get("nonfinite") == "ignore" and norm is None):
            report["grad_norm"] = norm
        elif report["grad_norm"] is not None:
            report["grad_norm"] = pytest.approx(report["grad_norm"], rel=1e-12, abs=0)
        assert seen.report == report, where
        assert seen.steps == wanted.steps, where

        for name in scenario.weights:
            if n and wanted.steps.get(name) == expected[n - 1].steps.get(name):
                for field in ("weights",) if report["updated"] else ("weights", "averaged"):
                    now, was = (getattr(each, field)[name] for each in (seen, history[n - 1]))
                    assert torch.equal(now, was), f"{name} sat out, but its {field} moved {where}"
            if name not in lost and (times := excess(history, expected, n, name)) > 1:
                # It is excused only if the evaluator's own last bits can do a tenth as much.
                reaches = (excess(jittered(seed), expected, n, name) for seed in range(12))
                excused = any(10 * reach > times for reach in reaches)
                assert excused, f"{name} is off by {times:.1e} times the bound {where}"
                lost.add(name)
    return not lost


@pytest.mark.parametrize("theme", scenarios.THEMES)
# A smaller seed is no simpler scenario, so there is nothing to shrink.
@examples(8, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_gradweld_gives_what_the_evaluator_does(backend, theme, seed):
    scenario = scenarios.scenario(theme, seed)
    note(repr(scenario))

    event("all values were compared to the end", check(scenario, backend))


@pytest.mark.parametrize("covered", [True, False], ids=["in the sum", "in a global clip"])
def test_a_last_call_of_weight_zero_adds_nothing(covered):
    ones = {name: torch.ones(2, dtype=torch.float64) for name in "ab"}
    accumulate = Entry("accumulate", {"k": 2, "average": False}, None if covered else Among(("a",)))
    clip = [] if covered else [Entry("clip_norm", {"max_norm": 1.0})]
    recipe = [Entry("l2", {"coefficient": 0.5}, Among(("b",))), accumulate, *clip, Entry("sgd", {})]

    check(Scenario(ones, recipe, {}, "mean", [[Batch(ones, 1)], [Batch(ones, 0)]]), "torch")


def test_a_step_that_cancels_the_weight_leaves_lamb_to_rounding(backend):
    """At a rate of 1 it takes a single weight to 0, or to 1e-16, and its trust ratio jumps at 0."""
    scenario = scenarios.scenario("accumulate", 696689299)
    history, order = run(scenario, backend)
    (ours, theirs) = (each[2].weights["p1"] for each in (history, evaluate(scenario, order)))

    assert theirs == 0
    assert abs(ours) < 1e-15
    assert check(scenario, backend) == (ours == 0)


def test_every_transform_is_evaluated_and_drawn():
    built_in = {name for name in gw.__all__ if hasattr(getattr(gw, name), "stage")}
    # It refuses the dense gradients of these scenarios. tests/optim compares it with torch's.
    built_in.remove("sparse_adam")
    # tests/transforms/test_sparse_rows.py has references for these.
    built_in -= {"lazy", "rowwise_adagrad"}
    # These have references of their own in tests/transforms, and recorded runs.
    built_in -= {"soap", "shampoo", "galore", "view", "prodigy", "gradient_ema", "power_ema"}
    built_in -= catalogue.COMPOSING
    special = {"clip_norm", "accumulate", "sparse", "ema"}
    drawn = {entry.name for seed in range(200) for entry in scenarios.scenario("", seed).recipe}

    assert built_in == {*formulas.GRADIENTS, *formulas.RULES, *formulas.CONSTRAINTS, *special}
    assert drawn == built_in | {"freeze", "override"}
