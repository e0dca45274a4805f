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
