"""`update_in_backward=True`, against the ordinary step."""

import copy
import gc

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import (
    TiedNet,
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    snapshot,
    through_disk,
    train,
    unchanged,
)
from tests.recipes import RECIPES

NEED_ALL_GRADIENTS = {
    "clip_adamw_ema",
    "gradient_chain",
    "scheduled",
    "selective",
    "accumulate_between_clips",
    "accumulate_some",
    "classic_rules",
    "adafactor",
    "lamb_standardized",
    "fast_weights",
    "rigl",
    "soap_and_galore",
    "prodigy_and_ademamix",
    "torch_optimizer",
    "skip_and_graft",
    "polora_and_kl_soap",
}
FIT = {name: recipe for name, recipe in RECIPES.items() if name not in NEED_ALL_GRADIENTS} | {
    "per_tensor": lambda: [
        gw.freeze("conv.bias"),
        gw.clip_norm(0.1, per="tensor"),
        gw.lamb(lr=gw.schedules.warmup_linear(0.05, 1, 10, start=0.02)),
        gw.ema(0.9),
    ],
    "soap_and_galore_unclipped": lambda: RECIPES["soap_and_galore"]()[1:],
    "ademamix": lambda: [gw.gradient_ema(0.5), gw.ademamix(lr=0.01, alpha_warmup=3)],
    "accumulated": lambda: [gw.accumulate(3), gw.sgd(lr=0.1, momentum=0.5)],
    "partly_accumulated": lambda: [gw.accumulate(3, on="h*"), gw.sgd(lr=0.1, momentum=0.5)],
}


def build(recipe, backend, device, dtype=torch.float64, **keywords):
    model = make_net(dtype, device)
    keywords.setdefault("update_in_backward", True)
    return model, gw.Optimizer(model, FIT[recipe](), backend=backend, **keywords)


def both(*arguments, **keywords):
    return [build(*arguments, update_in_backward=each, **keywords) for each in (True, False)]


def train_weighted(model, opt, steps):
    for step in steps:
        opt.backward(loss_on(model, batch(step, 2 + step)), weight=2 + step)
        opt.step()
        opt.zero_grad()


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", FIT)
def test_it_is_the_ordinary_step(recipe, backend, device):
    early, ordinary = both(recipe, backend, device)

    train(*early, 4)
    train(*ordinary, 4)

    assert_identical(snapshot(*early), snapshot(*ordinary))
    assert early[1].report.updated == ordinary[1].report.updated
    assert early[1].report.grad_norm == pytest.approx(ordinary[1].report.grad_norm, rel=1e-12)


@pytest.mark.parametrize(
    "keywords", [{"state_dtype": torch.int8}, {"rounding": "exact", "loss_scale": 64}], ids=str
)
def test_it_is_the_ordinary_step_in_bf16_with_weights(keywords, backend, device):
    early, ordinary = both("adamw", backend, device, torch.bfloat16, **keywords)

    train_weighted(*early, range(3))
    train_weighted(*ordinary, range(3))

    assert_identical(snapshot(*early), snapshot(*ordinary))
    assert early[1].report.weight == 4


def test_accumulate_weighs_the_calls_and_flushes(backend, device):
    early, ordinary = both("accumulated", backend, device)

    for model, opt in (early, ordinary):
        train_weighted(model, opt, range(5))
        opt.flush()

    assert_identical(snapshot(*early), snapshot(*ordinary))
    assert early[1].report.updates == 2


def test_a_window_of_weight_0_makes_no_update(backend, device):
    model, opt = build("adamw", backend, device)

    with unchanged(model, opt):
        opt.backward(loss_on(model, batch(0)), weight=0)
        opt.step()


def test_each_gradient_is_freed_before_the_next_arrives(backend, device):
    model, opt = build("adamw", backend, device)
    alive = []
    for p in model.parameters():
        p.register_hook(lambda _: alive.extend(q for q in model.parameters() if q.grad is not None))
    start = flat(model)

    loss_on(model, batch(0)).backward()

    assert not alive
    assert all(p.grad is None for p in model.parameters())
    assert (flat(model) != start).all()
    opt.step()
    assert opt.report.updates == 1


def test_nothing_else_keeps_a_gradients_memory(backend, device):
    p = nn.Parameter(torch.ones(100, device=device))
    memory = []
    p.register_post_accumulate_grad_hook(
        lambda p: memory.append(
            torch.multiprocessing.reductions.StorageWeakRef(p.grad.untyped_storage())
        )
    )
    opt = gw.Optimizer([p], [gw.adamw(lr=0.1)], update_in_backward=True, backend=backend)

    opt.backward(p.square().sum())

    assert memory[0].expired()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_tied_weight_is_updated_once_with_its_whole_gradient(sparse, backend, device):
    model = TiedNet().to(device, torch.float64)
    if sparse:
        model.lm_head.weight = nn.Parameter(model.embed.weight.detach().clone())
    reference, start = copy.deepcopy(model), flat(model)
    model.embed.sparse = sparse
    tokens = torch.tensor([1, 2, 2, 7], device=device)
    ours = gw.Optimizer(model, [gw.adamw(lr=0.01)], update_in_backward=True, backend=backend)

    for each, opt in [(model, ours), (reference, torch.optim.AdamW(reference.parameters(), 0.01))]:
        for _ in range(3):
            each(tokens).square().mean().backward()
            opt.step()
            opt.zero_grad()

    assert_same_change(model, reference, start)


def test_a_parameter_that_is_unfrozen_later_is_trained(backend, device):
    runs = []
    for early in (True, False):
        model = make_net(device=device)
        model.conv.requires_grad_(False)
        opt = gw.Optimizer(model, FIT["adamw"](), update_in_backward=early, backend=backend)
        train_weighted(model, opt, range(1))
        model.conv.requires_grad_(True)
        train_weighted(model, opt, range(1, 3))
        runs.append(snapshot(model, opt))

    assert_identical(*runs)


def test_a_torch_scheduler_drives_it(backend, device):
    early, ordinary = both("sgd", backend, device)

    for model, opt in (early, ordinary):
        train(model, opt, 3, after_step=torch.optim.lr_scheduler.StepLR(opt, 1, 0.5).step)

    assert_identical(snapshot(*early), snapshot(*ordinary))


@pytest.mark.parametrize("recipe", sorted(NEED_ALL_GRADIENTS))
def test_a_recipe_that_needs_all_gradients_is_refused_with_the_reason(recipe):
    model = make_net()
    reason = r'clip_norm.*over all tensors. Give it per="tensor"'
    reason = {
        "prodigy_and_ademamix": "prodigy.*over all tensors$",
        "skip_and_graft": "skip_spikes.*decides for the whole step",
        "polora_and_kl_soap": "polora takes .* together with others",
    }.get(recipe, reason)

    with pytest.raises(gw.RecipeError, match=f"update_in_backward.*{reason}"):
        gw.Optimizer(model, RECIPES[recipe](), update_in_backward=True)

    loss_on(model, batch(0)).backward()
    assert all(p.grad is not None for p in model.parameters())


def test_pairs_and_a_dynamic_scale_are_refused_with_the_reason():
    paired = gw.fast_weights(lr=0.1, pairs={"hidden.bias": "norm.bias"}, weight_decay=0.1, on="*")

    with pytest.raises(gw.RecipeError, match=r"fast_weights takes \w+\.bias together with"):
        gw.Optimizer(make_net(), [paired], update_in_backward=True)
    with pytest.raises(gw.RecipeError, match="dynamic loss scale must skip the whole step"):
        gw.Optimizer(make_net(), [gw.sgd(lr=0.1)], update_in_backward=True, loss_scale="dynamic")


def test_what_comes_too_late_for_the_update_is_refused(device):
    model, opt = build("sgd", "torch", device)
    for late in (lambda: opt.add_weight(3), lambda: opt.scale(loss_on(model, batch(0)))):
        with pytest.raises(gw.RecipeError, match=r"Write opt\.backward"):
            late()

    opt.backward(loss_on(model, batch(0)))

    with unchanged(model, opt):
        with pytest.raises(gw.RecipeError, match="a window is one backward pass"):
            opt.backward(loss_on(model, batch(1)))
        with pytest.raises(gw.RecipeError, match="second gradient"):
            loss_on(model, batch(1)).backward()


def test_a_loss_scale_that_was_not_applied_is_refused(device):
    model, opt = build("sgd", "torch", device, loss_scale=64)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match="scale"):
        loss_on(model, batch(0)).backward()


def test_a_backward_pass_inside_averaged_is_refused(device):
    model, opt = build("debiased_ema", "torch", device)

    with unchanged(model, opt), opt.averaged(), pytest.raises(gw.RecipeError, match="averaged"):
        loss_on(model, batch(0)).backward()


def poisoned(model, step=0):
    """A loss whose gradient is NaN for `hidden.weight` alone."""
    return loss_on(model, batch(step)) + (model.hidden.weight[0, 0] * torch.nan)


def test_the_guard_leaves_out_the_one_parameter_and_names_it(backend, device):
    (model, opt), (reference, reference_opt) = both("adamw", backend, device)

    poisoned(model).backward()
    with pytest.warns(RuntimeWarning, match=r"hidden\.weight.*others were updated"):
        opt.step()

    train(reference, reference_opt, 1, before_step=lambda: delattr(reference.hidden.weight, "grad"))
    assert_identical(snapshot(model, opt), snapshot(reference, reference_opt))
    report = opt.report
    assert (report.updated, report.skipped, report.culprit) == (True, True, "hidden.weight")


@pytest.mark.parametrize("recipe", ["adamw", "accumulated"])
def test_a_nan_loss_changes_nothing(recipe, backend, device):
    model, opt = build(recipe, backend, device)
    train(model, opt, 2)

    with unchanged(model, opt):
        (loss_on(model, batch(0)) * torch.nan).backward()
        with pytest.warns(RuntimeWarning, match="Nothing changed"):
            opt.step()


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("bad", [1, 2])
@pytest.mark.waits
def test_under_accumulate_a_gradient_that_is_left_out_counts_as_zero(bad, backend, device):
    (model, opt), (reference, reference_opt) = both("accumulated", backend, device)
    start = flat(model)

    for step in range(6):
        (poisoned(model, step) if step == bad else loss_on(model, batch(step))).backward()
        opt.step()
        zero = (lambda: reference.hidden.weight.grad.zero_()) if step == bad else None
        train(reference, reference_opt, [step], before_step=zero)

    assert_same_change(model, reference, start)


@pytest.mark.filterwarnings("ignore:step skipped")
def test_a_streak_of_skips_raises(device):
    model, opt = build("sgd", "torch", device, max_skips=1)
    poisoned(model).backward()
    opt.step()
    poisoned(model).backward()

    with pytest.raises(gw.NonFiniteError, match="2 steps in a row"):
        opt.step()


@pytest.mark.waits
def test_raising_says_how_far_it_got_and_a_checkpoint_starts_afresh(backend, device):
    if backend == "triton":
        pytest.skip("a backward pass does not wait for a GPU, so the error comes after it")
    (model, opt), ordinary = both("adamw", backend, device, nonfinite="raise")
    saved = through_disk({"model": model.state_dict(), "opt": opt.state_dict()})

    with pytest.raises(gw.NonFiniteError, match=r"hidden\.weight.* \d parameters were already"):
        opt.backward(poisoned(model))

    assert_identical(model.hidden.weight.detach(), saved["model"]["hidden.weight"])
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["opt"])
    opt.zero_grad()
    train_weighted(model, opt, range(2))
    train_weighted(*ordinary, range(2))
    assert_identical(snapshot(model, opt), snapshot(*ordinary))


def test_saving_halfway_through_an_update_is_refused(device):
    model, opt = build("adamw", "torch", device)

    loss_on(model, batch(0)).backward()

    for save in (opt.state_dict, lambda: copy.deepcopy(opt)):
        with pytest.raises(gw.RecipeError, match=r"Call step\(\) first"):
            save()


def test_a_deep_copy_updates_its_own_model_and_no_other(backend, device):
    model, opt = build("adamw", backend, device)
    train(model, opt, 2)
    copied, copied_opt = copy.deepcopy((model, opt))

    with unchanged(model, opt):
        train(copied, copied_opt, range(2, 4), before_step=lambda: assert_freed(copied))
        loss_on(copy.deepcopy(model), batch(0)).backward()
    train(model, opt, range(2, 4))

    assert_identical(snapshot(copied, copied_opt), snapshot(model, opt))


def assert_freed(model):
    assert all(p.grad is None for p in model.parameters())


def test_the_hooks_end_with_the_optimizer(device):
    model, opt = build("adamw", "torch", device)
    train(model, opt, 1)
    start = flat(model)
    assert all(p._post_accumulate_grad_hooks for p in model.parameters())

    del opt
    gc.collect()
    # A hook that outlived its optimizer would move no weight either.
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    loss_on(model, batch(0)).backward()

    assert torch.equal(flat(model), start)


def test_a_new_optimizer_takes_over_from_one_that_is_still_alive(device):
    (model, old), ordinary = both("adamw", "torch", device)
    new = gw.Optimizer(model, FIT["adamw"](), update_in_backward=True, backend="torch")

    train(model, new, 2)
    train(*ordinary, 2)

    assert_identical(snapshot(model, new), snapshot(*ordinary))
    assert old.report.updates == 0
