"""Composed recipes in every layout, with 16-bit weights, from a config file and in `explain()`."""

import re

import pytest
import torch
import yaml

import gradweld as gw
from tests import models
from tests.distributed import language
from tests.distributed.language import assert_same_change, make_model, train_alone, weights
from tests.distributed.layouts import in_layouts, spread
from tests.distributed.worlds import slow
from tests.recipes import RECIPES


def recipe():
    return [
        gw.skip_spikes(sigmas=0.3, window=6),
        gw.clip_history(warmup=2, max_norm=0.05),
        gw.polora(lr=0.02, pair=("first.up.weight", "first.down.weight"), damping=0.1),
        gw.graft(gw.muon(whiten=0.25, eps=0.1), gw.adamw(lr=0.01, eps=1e-4), on="second.up.weight"),
        gw.dion2(eps=0.1, on="second.down.weight"),
        gw.adamw(lr=0.01, eps=1e-4),
        gw.cautious(on="*.weight"),
        gw.hyperball(),
        gw.lookahead(2, momentum=0.5),
    ]


def check(split, **options):
    reference, batches = make_model(), [language.batch(step) for step in range(10)]
    opt = split.optimizer(recipe(), **options)
    reference_opt = gw.Optimizer(reference, recipe(), group="local")

    split.train(opt, batches)
    train_alone(reference, reference_opt, batches)

    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())
    assert opt.report.skips == reference_opt.report.skips > 0


@in_layouts(
    "ddp", "fsdp", "1f1b", *map(slow, ("hsdp", "fsdp_4", "fsdp_tensor_parallel", "pipeline_fsdp"))
)
def test_a_layout_gives_the_update_of_one_process(layout):
    check(spread(layout))


@in_layouts("ddp")
def test_so_does_sharded_state(layout):
    check(spread(layout), shard_state=True)


@pytest.mark.parametrize(
    "name", ["updates", "skip_and_graft", "dion2_and_whitening", "polora_and_kl_soap"]
)
def test_bf16_weights_with_exact_rounding_follow_fp32(name):
    narrow = models.make_net(torch.bfloat16)
    wide = models.make_net(torch.bfloat16).float()
    start = models.flat(wide)
    opts = (
        gw.Optimizer(narrow, RECIPES[name](), rounding="exact"),
        gw.Optimizer(wide, RECIPES[name]()),
    )
    for step in range(7):
        models.set_gradients(narrow, step)
        for p, q in zip(narrow.parameters(), wide.parameters(), strict=True):
            q.grad = p.grad.float()
        for opt in opts:
            opt.step()
    models.assert_same_change(narrow, wide.bfloat16(), start, 2e-3)


def test_a_config_file_gives_the_same_recipe():
    config = yaml.safe_load("""
    - skip_spikes: {sigmas: 0.3, window: 6}
    - clip_history: {warmup: 2, max_norm: 0.05}
    - polora: {lr: 0.02, pair: [first.up.weight, first.down.weight], damping: 0.1}
    - graft:
        direction: {muon: {whiten: 0.25, eps: 0.1}}
        size: {AdamW: {lr: 1e-2, eps: 1e-4}}
        on: second.up.weight
    - dion2: {eps: 0.1, on: second.down.weight}
    - adamw: {lr: 0.01, eps: 1e-4}
    - cautious: {on: "*.weight"}
    - hyperball
    - lookahead: {every: 2, momentum: 0.5}
    """)
    assert repr(gw.from_config(config)) == repr(recipe())


@gw.update
def doubled(u, g, p, s):
    return 2 * u


@pytest.mark.parametrize(
    ("update", "passes"), [(doubled, 1), (gw.lookahead, 1), (gw.cautious, 2), (gw.hyperball, 2)]
)
def test_an_update_adds_a_pass_only_for_its_norms(update, passes):
    opt = gw.Optimizer(models.make_parameters([(8, 8)]), [gw.adamw(), update()], nonfinite="ignore")
    assert re.search(rf"update +{passes} pass", opt.explain())
    assert f"{update.__name__}()" in opt.explain()


def test_clip_history_serves_updates_in_the_backward_pass():
    model, reference = models.twins()
    start = models.flat(model)
    opt = gw.Optimizer(model, RECIPES["updates"](), update_in_backward=True)
    models.train(model, opt, 5)
    models.train(reference, gw.Optimizer(reference, RECIPES["updates"]()), 5)
    models.assert_same_change(model, reference, start)


def test_a_skip_is_refused_with_updates_in_the_backward_pass():
    with pytest.raises(gw.RecipeError, match="skip_spikes"):
        gw.Optimizer(models.make_net(), [gw.skip_spikes(), gw.sgd()], update_in_backward=True)
