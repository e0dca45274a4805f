"""Every layout against one process that runs plain torch on the whole batch."""

import pytest
import torch

from tests.distributed.language import (
    ROWS,
    assert_same_change,
    batch,
    make_model,
    recipe,
    tokens,
    train_with_torch,
    weights,
)
from tests.distributed.layouts import LAYOUTS, in_layouts, spread
from tests.distributed.worlds import slow

MAIN = ("accumulation", "ddp", "fsdp", "fsdp_tensor_parallel", "1f1b", "pipeline_fsdp")
TOLERANCES = {torch.float64: (1e-10, 1e-10), torch.float32: (2e-6, 2e-5)}


def check(layout, batches, rule="sgd", clip=True, dtype=torch.float64, tied=False, **keywords):
    reference, summed = make_model(dtype, tied), keywords.get("average") is False
    norms = train_with_torch(reference, batches, rule, clip, summed)
    split = spread(layout, dtype, tied)

    reports = split.train(split.optimizer(recipe(rule, clip), **keywords), batches)

    of_gradient, of_change = TOLERANCES[dtype]
    start = make_model(dtype, tied).state_dict()
    assert_same_change(weights(split.model), reference.state_dict(), start, of_change)
    assert [report.weight for report in reports] == list(map(tokens, batches))
    if clip:
        assert [report.grad_norm for report in reports] == pytest.approx(norms, rel=of_gradient)


def steps(count, **options):
    return [batch(step, **options) for step in range(count)]


@pytest.mark.sampled
@pytest.mark.parametrize("clip", [True, False], ids=["clipped", "unclipped"])
@pytest.mark.parametrize("rule", ["sgd", "adamw"])
@in_layouts(*MAIN)
def test_20_steps_are_those_of_one_process(layout, rule, clip):
    check(layout, steps(20), rule, clip)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "clip"), [("sgd", False), ("adamw", True)])
@in_layouts(*(name for name in LAYOUTS if name not in MAIN))
def test_so_are_those_of_the_variants(layout, rule, clip):
    check(layout, steps(20), rule, clip)


@pytest.mark.sampled
@pytest.mark.parametrize("rule", ["sgd", slow("adamw")])
@in_layouts(*MAIN)
def test_in_fp32(layout, rule):
    check(layout, steps(20), rule, dtype=torch.float32)


@in_layouts("ddp", "fsdp", "1f1b", "1f1b_4", "gpipe_two_calls", "pipeline_ddp", "pipeline_fsdp")
def test_a_tied_weight_is_summed_and_counts_once_in_the_norm(layout):
    check(layout, steps(5), tied=True)


@pytest.mark.sampled
@in_layouts(*MAIN, "hsdp", "tensor_parallel", "pipeline_ddp")
def test_average_false_gives_the_sum(layout):
    check(layout, steps(2), clip=False, average=False)


@in_layouts("ddp", "fsdp", "hsdp", "fsdp_tensor_parallel", "pipeline_fsdp")
def test_a_rank_without_tokens_joins_with_weight_0(layout):
    check(layout, steps(2, blank=slice(ROWS // 2)))


@in_layouts("ddp", "fsdp", "gpipe_two_calls", "pipeline_fsdp")
def test_a_loss_scale_is_taken_out_before_the_clip(layout):
    check(layout, steps(2), loss_scale=65536.0)


@in_layouts("ddp", "fsdp", "1f1b")
def test_without_guard_or_clip(layout):
    check(layout, steps(3), clip=False, nonfinite="ignore")


@in_layouts("fsdp", "tensor_parallel", "1f1b")
def test_on_the_torch_back_end(layout):
    check(layout, steps(3), backend="torch")


@in_layouts("ddp", "fsdp", "pipeline_fsdp")
def test_a_window_without_tokens_on_any_rank_makes_no_update(layout):
    split = spread(layout)
    opt, before = split.optimizer(recipe()), weights(split.model)

    (report,) = split.train(opt, steps(1, blank=slice(None)))

    assert (report.updated, report.skipped, report.weight) == (False, False, 0)
    torch.testing.assert_close(weights(split.model), before, rtol=0, atol=0)
