"""The preset's numbers, and its result as an ordinary recipe."""

import copy
import pickle
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.examples.test_demo import byte_model, corpus
from tests.models import assert_identical, flat, randn
from tests.presets.cases import CASES, plain


def demo():
    return CASES["demo"].make()


def train(model, opt, steps):
    for _ in range(steps):
        plain(model).backward()
        opt.step()
        opt.zero_grad()


def rules(width=32, depth=1, **keywords):
    """The arguments of Muon, and of AdamW for the head, the embeddings and the vectors."""
    with torch.device("meta"):
        model = byte_model.ByteModel(width, depth)
    return [e.arguments for e in gw.presets.pretrain(model, **keywords) if "lr=" in repr(e)]


def peaks(steps, **keywords):
    return [rule["lr"](steps // 4) for rule in rules(steps=steps, **keywords)]


def test_it_is_a_flat_list_whose_print_does_not_grow_with_the_depth():
    shallow, deep = (gw.presets.transformer(byte_model.ByteModel(8, n), steps=9) for n in (2, 12))
    assert type(deep) is list
    names = [repr(entry).partition("(")[0] for entry in deep]
    assert names == ["clip_norm", "view", "muon", "whitened", "adamw", "adamw", "relative"]
    assert repr(deep[1]) == "view(rows=3, on='blocks.*.qkv.weight')"
    assert repr(deep) == repr(shallow)


def test_it_can_be_sliced_and_extended():
    model = demo()
    recipe = gw.presets.transformer(model, steps=10)
    more = [gw.freeze("embed.*"), gw.override(lr_scale=0.0, on="blocks.0.*"), gw.ema(0.9)]
    opt = gw.Optimizer(model, [gw.clip_value(1.0), *recipe[1:], *more])
    before = copy.deepcopy(model)
    train(model, opt, 2)

    assert_identical(flat(model.embed), flat(before.embed))
    assert_identical(flat(model.blocks[0]), flat(before.blocks[0]))
    assert not torch.equal(flat(model.blocks[1]), flat(before.blocks[1]))


@pytest.mark.parametrize("how", ["pickle", "state_dict"])
def test_a_run_resumes_bit_for_bit(how):
    model = demo()
    opt = gw.Optimizer(model, gw.presets.transformer(model, steps=6))
    train(model, opt, 3)
    if how == "pickle":
        twin, resumed = pickle.loads(pickle.dumps((model, opt)))
    else:
        twin = copy.deepcopy(model)
        resumed = gw.Optimizer(twin, gw.presets.transformer(twin, steps=6))
        resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    train(model, opt, 3)
    train(twin, resumed, 3)
    assert_identical(flat(twin), flat(model))


@pytest.mark.parametrize("width", [32, 128])
def test_each_block_of_a_fused_weight_takes_a_step_as_large_as_the_rate(width):
    """Real gradients have a low rank, which is what makes an iteration in bf16 diverge."""
    model = byte_model.ByteModel(width, depth=2)
    recipe = gw.presets.transformer(model, steps=20)
    opt = gw.Optimizer(model, recipe)
    windows = corpus.windows(corpus.passages(corpus.read_text(), model.context), seed=0)
    for step in range(8):
        before = copy.deepcopy(model.blocks)
        byte_model.summed_loss(model, next(windows)[0])[0].backward()
        opt.step()
        opt.zero_grad()
        changes = []
        for new, old in zip(model.blocks, before, strict=True):
            changes += (new.qkv.weight - old.qkv.weight).chunk(3)
            changes.append(new.mlp[3].weight - old.mlp[3].weight)
        for change in changes:
            size = torch.linalg.matrix_norm(change, 2) / recipe[2].arguments["lr"](step)
            assert 0.3 < size < 4


@pytest.mark.parametrize("steps", [1, 2, 7, 150, 1000, 10**6])
def test_every_update_has_a_rate_and_the_schedules_end_at_steps(steps):
    for rule in rules(steps=steps):
        rate = rule["lr"]
        assert min(rate(0), rate(steps - 1)) > 0
        assert rate(steps - 1) <= 4 * rate(steps // 4) / steps
        assert rate(steps) == rate(steps + 5) == 0


def test_one_keyword_scales_all_rates():
    for usual, scaled in zip(rules(steps=1000), rules(steps=1000, lr_scale=0.25), strict=True):
        for n in 0, 5, 300, 999:
            assert scaled["lr"](n) == pytest.approx(usual["lr"](n) / 4, rel=0.01)
        assert {**scaled, "lr": 0} == {**usual, "lr": 0}


def test_the_heads_rate_and_the_decay_fall_with_the_width():
    (muon, head, *rest), wide = peaks(10**5, width=1024), peaks(10**5, width=4096)
    assert wide == pytest.approx([muon, head / 4, *rest], rel=0.01)
    decays = [rules(width, steps=10**5)[0]["weight_decay"] for width in (1024, 4096)]
    assert decays[1] == pytest.approx(decays[0] / 4, rel=0.01)


def test_each_outer_layer_has_the_rate_of_its_own_inputs():
    sizes = 3000, 256, 256, 512, 10
    model = nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in pairwise(sizes)))
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=200, warmup=0))
    rates = {name: group["lr"] for group in opt.param_groups for name in group["param_names"]}
    assert (rates["0.weight"], rates["3.weight"]) == pytest.approx((1.5 / 3000, 2 / 512), rel=0.01)


def test_every_rate_goes_on_falling_with_the_length_and_the_momentum_rises():
    lengths = 150, 1000, 5000, 50_000
    for shorter, longer in pairwise(map(peaks, lengths)):
        assert all(a > b for a, b in zip(shorter, longer, strict=True))
    momenta = [rules(steps=steps)[0]["momentum"] for steps in (10, *lengths)]
    assert 0.73 == momenta[0] == momenta[1] < momenta[2] < momenta[3] < momenta[4] == 0.95


@pytest.mark.parametrize(("width", "whitens"), [(1024, True), (2048, False)])
def test_a_wide_model_keeps_no_more_state_than_normuon(width, whitens):
    muon, head, *_ = rules(width, steps=1000)
    assert [muon["whiten"], muon["slow_momentum"], head.get("whiten")].count(None) == 3 * (
        not whitens
    )


def first_step(name, scale):
    """The root mean square of a weight, and of its change."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 32), *(nn.Linear(32, n) for n in (32, 32, 32, 40)))
    weight = model.get_parameter(name)
    before = weight.detach().mul_(scale).clone()
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=200, warmup=0, weight_decay=0))
    weight.grad = randn(weight.shape, 0).float()
    opt.step()
    return [float(x.square().mean().sqrt()) for x in (before, weight.detach() - before)]


@pytest.mark.parametrize(("scale", "size"), [(0.0, 0.4 / 32**0.5), (0.15, None), (1.0, 0.2)])
def test_an_embeddings_step_follows_its_size_within_limits(scale, size):
    own, step = first_step("0.weight", scale)
    assert step == pytest.approx(1.3 * (size or own), rel=1e-3)


@pytest.mark.parametrize("preset", [gw.presets.pretrain, gw.presets.finetune])
@pytest.mark.parametrize("how", ["rule", "override"])
def test_a_rate_of_the_users_is_not_multiplied_by_a_size(how, preset):
    model = demo()
    weight = nn.init.normal_(model.embed.byte.weight, std=0.1)
    clip, *rest = preset(model, steps=5)
    own = [gw.adamw(1e-3, weight_decay=0.0, on=nn.Embedding), *rest]
    recipe = own if how == "rule" else [*rest, gw.override(lr=1e-3, on=nn.Embedding)]
    before = weight.detach().clone()
    train(model, gw.Optimizer(model, [clip, *recipe]), 1)
    assert (weight - before).abs().max().item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(("width", "peak"), [(32, 0.05), (1024, 2.9 / 1024)])
def test_a_tied_head_has_a_rate_of_its_own(width, peak):
    with torch.device("meta"):
        model = byte_model.ByteModel(width, 1)
    model.head[-1].weight = model.embed.byte.weight
    tied = gw.presets.transformer(model, steps=200)[3]
    assert "on='embed.byte.weight'" in repr(tied)
    assert tied.arguments["lr"](25) == pytest.approx(peak, rel=0.01)


def test_a_rule_in_front_keeps_its_own_rate():
    model = demo()
    clip, *rest = gw.presets.transformer(model, steps=5)
    opt = gw.Optimizer(model, [clip, gw.adamw(1e-5, weight_decay=0.0, on=nn.LayerNorm), *rest])
    train(model, opt, 1)
    assert (model.head[0].weight - 1).abs().max().item() == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("part", [nn.Embedding, gw.vectors, "head.*"], ids=str)
def test_all_the_parameters_of_one_rule_can_be_frozen(part):
    model = demo()
    opt = gw.Optimizer(model, [*gw.presets.transformer(model, steps=5), gw.freeze(part)])
    before = copy.deepcopy(model)
    train(model, opt, 1)
    same = list(map(torch.equal, model.parameters(), before.parameters()))
    assert any(same)
    assert not all(same)


def test_a_printed_union_of_names_is_python():
    union = gw.select("a.*", "b")
    assert eval(repr(union)) == union


def test_only_muon_decays():
    muon, *others = rules(steps=100)
    assert muon["weight_decay"] > 0
    assert muon["cautious_decay"]
    assert [rule["weight_decay"] for rule in others] == [0, 0, 0]


def test_a_weight_that_is_unfrozen_later_is_trained():
    model = demo().requires_grad_(False)
    model.head.requires_grad_(True)
    opt = gw.Optimizer(model, gw.presets.transformer(model, steps=10))
    train(model, opt, 1)
    weight = model.blocks[0].qkv.weight.requires_grad_(True)
    train(model, opt, 1)
    assert opt.state[weight]["momentum_buffer"].any()


def test_it_runs_no_forward_pass_and_draws_no_random_number():
    model = demo()
    for module in model.modules():
        module.forward = None
    state = torch.get_rng_state()
    gw.presets.transformer(model, steps=10)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("key", "value"),
    [("steps", value) for value in (0, -1, 2.5, True, "10")]
    + [("lr_scale", value) for value in (0, -1.0, float("nan"), float("inf"), "1")],
)
def test_a_bad_number_is_refused(key, value):
    with pytest.raises(gw.RecipeError, match=f"{key} must be"):
        gw.presets.transformer(demo(), **{"steps": 10, key: value})


def test_what_has_no_structure_to_read_is_refused():
    with pytest.raises(gw.RecipeError, match="needs the model itself"):
        gw.presets.transformer(demo().parameters(), steps=10)
    with pytest.raises(gw.RecipeError, match="Run one batch first"):
        gw.presets.transformer(nn.Sequential(nn.LazyLinear(4)), steps=10)
    with pytest.raises(gw.RecipeError, match=r"presets\.pretrain: the model has no parameters"):
        gw.presets.pretrain(nn.GELU(), steps=10)


def test_transformer_gives_what_pretrain_gives():
    keywords = {"steps": 300, "lr_scale": 0.5, "hidden": "blocks.0.*"}
    assert repr(gw.presets.transformer(demo(), **keywords)) == repr(
        gw.presets.pretrain(demo(), **keywords)
    )


@pytest.mark.parametrize("part", ["*.c_attn.*", "*.lora_?.*", "*.h.*"])
def test_all_the_parameters_of_a_view_or_an_override_can_be_frozen_and_unfrozen(part):
    model = CASES["peft gpt2"].make().requires_grad_(True)
    recipe = gw.presets.pretrain(model, steps=5)
    opt = gw.Optimizer(model, [*recipe, gw.freeze(part)], backend="torch")
    opt.unfreeze(part)
    twin = copy.deepcopy(model)
    for each, own in (model, opt), (twin, gw.Optimizer(twin, recipe, backend="torch")):
        CASES["peft gpt2"].loss(each.eval()).backward()
        own.step()
    torch.testing.assert_close(flat(model), flat(twin))


def test_it_imports_no_model_library():
    code = (
        "import sys, torch, gradweld as gw\n"
        "gw.presets.transformer(torch.nn.TransformerEncoderLayer(8, 2), steps=9)\n"
        "assert not sys.modules.keys() & {'transformers', 'peft'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("preset", [gw.presets.pretrain, gw.presets.finetune])
def test_the_keywords_shape_every_schedule_and_set_the_decay(preset):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    recipe = preset(model, steps=200, warmup=0.25, cooldown=20, weight_decay=0.37)
    schedules = [entry.arguments["lr"] for entry in recipe if "lr=" in repr(entry)]
    assert schedules
    assert all(rate(49) < rate(50) == rate(180) > rate(181) for rate in schedules)
    assert 0.37 in {group["weight_decay"] for group in gw.Optimizer(model, recipe).param_groups}
