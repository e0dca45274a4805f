"""`low_memory=True`, and the updates in the backward pass that it makes where it can."""

import pickle

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, assert_same_change, flat
from tests.presets.test_finetune import encoder, loss_of


def start(preset, lora=None, dtype=torch.bfloat16, **options):
    model = encoder(lora).to(dtype)
    return model, gw.Optimizer(model, preset(model, steps=20, low_memory=True), **options)


def has_gradients(model):
    return any(p.grad is not None for p in model.parameters())


# One matrix rounds otherwise than a stack, and Muon magnifies that in a gradient of low rank.
@pytest.mark.parametrize(
    ("preset", "dtype"),
    [(gw.presets.pretrain, torch.float64), (gw.presets.finetune, torch.bfloat16)],
)
def test_one_pass_frees_its_gradients_and_gives_the_ordinary_update(preset, dtype):
    runs = {total: start(preset, dtype=dtype, seed=0) for total in (8, None)}
    for total, (model, opt) in runs.items():
        for _ in range(3):
            opt.backward(loss_of(model), weight=8, total=total)
            assert has_gradients(model) == (total is None)
            opt.step()
            opt.zero_grad()
        assert opt.report.updates == 3
    assert_same_change(
        *(flat(model) for model, _ in runs.values()), flat(encoder().to(dtype)), 1e-6
    )


@pytest.mark.parametrize("weights", [(0, 8), (8, 0)])
def test_an_empty_micro_batch_changes_nothing(weights):
    runs = [start(gw.presets.finetune, seed=0) for _ in range(2)]
    for (model, opt), each in zip(runs, (weights, [8]), strict=True):
        for weight in each:
            opt.backward(loss_of(model), weight=weight, total=8)
        opt.step()
    assert_identical(*(flat(model) for model, _ in runs))


def test_a_window_of_several_passes_waits_for_its_step():
    model, opt = start(gw.presets.finetune)
    before = flat(model)
    for weight in 3, 5:
        opt.backward(loss_of(model), weight=weight, total=8)
    assert flat(model).equal(before)
    opt.step()
    opt.zero_grad()
    opt.backward(loss_of(model), weight=8, total=8)
    assert not has_gradients(model)
    opt.step()
    assert opt.report.updates == 2


def test_a_plain_backward_pass_waits_for_its_step():
    model, opt = start(gw.presets.finetune)
    before = flat(model)
    loss_of(model).backward()
    assert flat(model).equal(before)
    opt.step()
    assert not flat(model).equal(before)


@pytest.mark.parametrize(
    "how", [{"lora": {}}, {"loss_scale": "dynamic"}, {"update_in_backward": False}]
)
def test_what_needs_all_gradients_takes_the_ordinary_step(how):
    model, opt = start(gw.presets.finetune, **how)
    opt.backward(loss_of(model), weight=8, total=8)
    assert has_gradients(model)
    opt.step()
    assert opt.report.updated


@pytest.mark.parametrize(("given", "dtype"), [(None, torch.int8), (torch.float32, torch.float32)])
def test_the_moments_are_narrow_unless_the_optimizer_is_told_otherwise(given, dtype):
    model, opt = pickle.loads(pickle.dumps(start(gw.presets.finetune, state_dtype=given)))
    assert opt.state[model.bert.pooler.dense.weight]["exp_avg_sq"].dtype == dtype
    assert "update_in_backward='auto'" in opt.explain()


def test_it_takes_a_bool():
    with pytest.raises(gw.RecipeError, match="low_memory must be True or False"):
        gw.presets.finetune(encoder(), steps=9, low_memory="no")
