"""The cost of calls on matrices follows their shapes, and neither the depth nor the ranks."""

import pytest
import torch

import gradweld as gw
from tests.models import assert_same_change, flat, make_parameters, set_gradients

pytest.importorskip("triton")
pytest.importorskip("transformers")
from benchmarks import launches


def cost(model, layout, ranks=8, recipe=launches.pretrain):
    with launches.rehearsing(ranks) as counts:
        return launches.Rehearsal(counts, model, recipe, layout).cost()


def assert_no_more(found, limit):
    """It may be less, where the first rank owns no matrix of some shape."""
    assert all(ours <= theirs for ours, theirs in zip(found, limit, strict=True)), (found, limit)


@pytest.mark.parametrize("layout", launches.LAYOUTS)
@pytest.mark.parametrize(("make", "depth"), [(launches.gpt2, 12), (launches.llama, 32)])
def test_a_step_never_waits_and_a_deeper_model_costs_no_more(make, depth, layout):
    deep = cost(make(depth), layout)

    assert deep.waits == 0
    assert_no_more(deep, cost(make(8), layout))


@pytest.mark.parametrize("layout", launches.LAYOUTS[1:])
def test_more_ranks_cost_no_more(layout):
    assert_no_more(cost(launches.gpt2(), layout, ranks=8), cost(launches.gpt2(), layout, ranks=2))


def test_a_lora_on_more_layers_costs_no_more(monkeypatch):
    # No kernel fills the arguments, and a decomposition must not meet NaN.
    empty = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: empty(*a, **k).zero_())
    peft = pytest.importorskip("peft")

    def of(depth):
        config = peft.LoraConfig(target_modules="all-linear")
        model = peft.get_peft_model(launches.llama(depth), config)
        return cost(model, "alone", recipe=lambda model: gw.presets.finetune(model, steps=100))

    assert of(2) == of(6)


def test_a_later_call_finds_its_results_in_stacks_that_were_divided_otherwise():
    @gw.rule
    def twice(g, p, s):
        doubled = gw.ops.call(lambda x: 2 * x, g, batched=True)
        # Parameters whose counts differ are in separate stacks for this call alone.
        return gw.ops.call(lambda x, n: x / n, doubled, s.step, batched=True)

    weights = make_parameters([(3, 4)] * 3)
    start, opt = flat(weights), gw.Optimizer(weights, [twice(lr=1.0)])
    expected, counts = [w.detach().clone() for w in weights.values()], [0, 0, 0]
    for t in range(3):
        set_gradients(weights, t)
        if t == 0:
            weights["p1"].grad = None
        for i, weight in enumerate(weights.values()):
            if weight.grad is not None:
                counts[i] += 1
                expected[i] -= 2 * weight.grad / counts[i]
        opt.step()
    assert_same_change(flat(weights), flat(expected), start, 1e-6)
