"""Which rule and which view each parameter gets."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradweld as gw
from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from tests.presets import handmade
from tests.presets.cases import CASES, built, tokens
from tests.presets.reading import expected_roles, found_roles

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def roles_of(model, **keywords):
    return found_roles(model, gw.presets.transformer(model, steps=100, **keywords))


@every_case
def test_every_parameter_has_its_role(case):
    model = case.make()
    assert roles_of(model) == expected_roles(case, model)


@every_case
def test_a_few_steps_lower_the_loss_and_leave_frozen_weights_alone(case):
    # Without dropout, the losses before and after can be compared.
    model = case.make().eval()
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    opt = gw.Optimizer(model, gw.presets.transformer(model, steps=12), backend="torch")
    first = case.loss(model).item()
    for _ in range(12):
        case.loss(model).backward()
        opt.step()
        moving = {n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()}
        opt.zero_grad()

    assert case.loss(model).item() < 0.99 * first
    for name, tensor in model.named_parameters():
        if name in moving or not tensor.requires_grad:
            assert torch.equal(tensor, before[name]) != tensor.requires_grad, name


@every_case
def test_the_meta_device_gives_the_same_recipe(case):
    model = case.make()
    recipe = repr(gw.presets.transformer(model, steps=100))
    with torch.device("meta"):
        empty = case.make()
    assert repr(gw.presets.transformer(empty, steps=100)) == recipe


@pytest.mark.parametrize("name", ["gpt2", "qwen2 experts", "demo", "stacked experts"])
def test_frozen_parameters_keep_their_roles(name):
    model = CASES[name].make()
    for tensor in list(model.parameters())[::2]:
        tensor.requires_grad_(False)
    assert roles_of(model) == expected_roles(CASES[name], model)


def test_compiled_and_checkpointed_parts_keep_their_roles():
    model = CASES["demo"].make()
    expected = expected_roles(CASES["demo"], model)
    model.blocks[0] = torch.compile(model.blocks[0])
    model.blocks[1].qkv = checkpoint_wrapper(model.blocks[1].qkv)
    model.blocks[1].out = torch.compile(model.blocks[1].out)
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    assert roles_of(torch.compile(model)) == expected


def test_models_side_by_side_keep_their_heads():
    names = "demo", "nn.Transformer", "vit"
    models = nn.ModuleList(CASES[name].make() for name in names)
    assert roles_of(models) == {
        f"{i}.{parameter}": role
        for i, name in enumerate(names)
        for parameter, role in expected_roles(CASES[name], models[i]).items()
    }


def test_blocks_need_no_container():
    model = nn.Module()
    model.one, model.two = handmade.Grouped(), handmade.Grouped()
    model.inner = nn.Module()
    model.inner.alone = handmade.Grouped()
    model.inner.head = nn.Linear(32, 32)
    roles = roles_of(model)
    assert [roles[f"{block}.c.weight"] for block in ("one", "two", "inner.alone")] == [
        ("hidden", 2, False)
    ] * 3
    assert roles["inner.head.weight"] == "outer"


def test_convolutions_and_gains_in_a_block():
    model = handmade.Language(handmade.Grouped, depth=1)
    block = model.y.w[0]
    block.full, block.depthwise = nn.Conv1d(32, 32, 3), nn.Conv1d(32, 32, 3, groups=32)
    block.norm, block.gain = nn.LayerNorm((4, 32)), handmade.matrix(1, 1, 32)
    block.offsets = handmade.matrix(15, 4)
    roles = {name.removeprefix("y.w.0."): role for name, role in roles_of(model).items()}
    assert roles["full.weight"] == ("hidden", 1, False)
    assert roles["depthwise.weight"] == "outer"
    assert roles["norm.weight"] == roles["gain"] == roles["offsets"] == "rest"


def test_factors_beside_their_layer_are_adapters():
    model = handmade.Language(handmade.Grouped).requires_grad_(False)
    for block in model.y.w:
        block.u, block.w = handmade.matrix(2, 32), handmade.matrix(32, 2)
    roles = roles_of(model)
    assert roles["y.w.1.u"] == roles["y.w.1.w"] == "adapter"


INTERLEAVED = ["gpt-neox", "bloom", "falcon", "falcon grouped", "gpt-bigcode", "phi3", "gpt2"]


@pytest.mark.parametrize(
    ("make", "place"),
    [(CASES[name].make, 2) for name in INTERLEAVED] + [(built(hf.CodeGenModel, rotary_dim=4), 1)],
    ids=[*INTERLEAVED, "codegen"],
)
def test_the_view_isolates_the_rows_that_the_model_uses_as_values(make, place):
    """A single token attends only to itself, so only the values get a gradient."""
    model = make().eval()
    model(input_ids=tokens()[:, :1])[0][..., 0].sum().backward()
    marks = "qkv", "query_key_value", "c_attn"
    name, weight = next((n, p) for n, p in model.named_parameters() if any(m in n for m in marks))
    _, rows, transposed = roles_of(model)[name]

    stacks = views.split(View(rows=rows, transposed=transposed), weight.grad)
    live = [matrix.abs().amax(1) > 1e-4 * weight.grad.abs().max() for s in stacks for matrix in s]
    assert [each.float().mean().round().item() for each in live] == [i == place for i in range(3)]
    assert sum(each.any() for each in live) == 1


def test_a_model_without_blocks_needs_the_keyword():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 9))
    with pytest.raises(gw.RecipeError, match=r"no transformer blocks.*Pass hidden="):
        roles_of(model)

    roles = roles_of(model, hidden="[012].*")
    assert [roles[f"{i}.weight"] for i in range(4)] == [
        "rest",
        ("hidden", 1, False),
        ("hidden", 1, False),
        "outer",
    ]


def test_a_matrix_of_unclear_use_needs_the_keyword():
    model = handmade.Language(handmade.Grouped)
    model.y.w[1].memory = handmade.matrix(5, 32)
    with pytest.raises(gw.RecipeError, match=r"y\.w\.1\.memory, of shape \(5, 32\).*Pass hidden="):
        roles_of(model)

    assert roles_of(model, hidden="y.w.*")["y.w.1.memory"] == ("hidden", 1, False)
    roles = roles_of(model, hidden=gw.select("y.w.*") & ~gw.select("*.memory"))
    assert roles["y.w.1.memory"] == "outer"
    assert roles["y.w.1.c.weight"] == ("hidden", 2, False)


def test_weights_with_an_axis_for_the_heads_are_not_taken_for_experts():
    model = hf.XLNetModel(
        hf.XLNetConfig(vocab_size=50, d_model=32, n_layer=1, n_head=4, d_inner=64)
    )
    with pytest.raises(gw.RecipeError, match=r"rel_attn\.., of shape \(32, 4, 8\).*Pass hidden="):
        roles_of(model)


def test_gated_queries_beside_their_keys_and_values_stay_whole():
    model = CASES["llama"].make()
    model.model.layers[0].self_attn.q_proj = nn.Linear(32, 64)
    assert roles_of(model)["model.layers.0.self_attn.q_proj.weight"] == ("hidden", 1, False)


@pytest.mark.parametrize("hidden", ["block.*", ["blocks.*", "haed.*"], "embed.*"], ids=str)
def test_a_selector_that_misses_is_refused(hidden):
    with pytest.raises(gw.RecipeError, match=r"hidden=.*(matches no parameter|selects no layer)"):
        roles_of(CASES["demo"].make(), hidden=hidden)


def test_a_glob_is_not_used_where_it_would_select_too_much():
    model = handmade.Language(handmade.Mixture, depth=3)
    model.y.w[1] = handmade.Grouped()
    model.y.w[1].add_module("odd[0]", nn.Linear(32, 7))
    roles = roles_of(model)
    assert [roles[f"y.w.{i}.c.weight"] for i in range(3)] == [
        "outer",
        ("hidden", 2, False),
        "outer",
    ]
    assert roles["y.w.1.odd[0].weight"] == ("hidden", 1, False)
