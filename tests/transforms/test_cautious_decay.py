"""Cautious decay reaches the elements that the step moves towards 0, in the rule's own way."""

import pytest
import torch

import gradweld as gw
from tests.models import make_parameters, set_gradients
from tests.recipes import unit_momentum

RULES = ["adamw", "adam", "sgd", "lion", "muon", "soap", "prodigy", "schedule_free_adamw", "user"]


@pytest.mark.parametrize("name", RULES)
def test_each_element_takes_the_step_with_decay_or_the_one_without(name, backend):
    rule = unit_momentum if name == "user" else getattr(gw, name)

    def stepped(**options):
        weights = make_parameters([(6, 5)])
        opt = gw.Optimizer(weights, [rule(lr=0.1, weight_decay=0)], backend=backend)
        for step in range(3):
            before = weights["p0"].detach().clone()
            opt.param_groups[0].update(options if step == 2 else {})
            set_gradients(weights, step)
            opt.step()
        return before, weights["p0"].detach()

    (before, without), (_, decayed) = stepped(), stepped(weight_decay=0.5)
    shrinks = (before - without) * before >= 0

    _, found = stepped(weight_decay=0.5, cautious_decay=True)

    assert 0 < shrinks.sum() < shrinks.numel()
    assert (decayed != without).all()
    torch.testing.assert_close(found, torch.where(shrinks, decayed, without), rtol=0, atol=1e-14)


def test_a_drop_in_ignores_the_key_as_torch_does():
    results = []
    for library in gw.optim, torch.optim:
        weights = make_parameters([(6, 5)])
        opt = library.AdamW([{"params": weights.values(), "cautious_decay": True}], weight_decay=1)
        set_gradients(weights, 0)
        opt.step()
        results.append(weights["p0"])

    torch.testing.assert_close(*results)


def test_on_some_parameters_it_leaves_a_rules_global_sums_whole():
    results = []
    for overrides in [], [gw.override(cautious_decay=True, on=gw.vectors)]:
        weights = make_parameters([(6, 5), (4,)])
        opt = gw.Optimizer(weights, [gw.prodigy(d0=0.01), *overrides])
        for _ in range(8):
            set_gradients(weights, 0)
            opt.step()
        results.append([state["d"] for state in opt.state.values()])

    assert results[0][0] > 0.01
    torch.testing.assert_close(*results)


def test_it_is_refused_where_a_global_sum_depends_on_the_decay():
    @gw.rule
    def normalised(g, p, s, weight_decay=0.1):
        return g / gw.ops.norm(g + weight_decay * p, "global")

    with pytest.raises(gw.RecipeError, match="depends on the decay"):
        gw.Optimizer(make_parameters([(3,)]), [normalised(lr=0.1, cautious_decay=True)])
