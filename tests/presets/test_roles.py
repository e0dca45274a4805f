"""Which rule and which view each parameter gets."""

from itertools import pairwise

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradweld as gw
from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.recipe.parameters import collect
from gradweld.transforms.presets.roles import sort
from tests.presets import handmade, zoo
from tests.presets.cases import CASES, built, tokens
from tests.presets.reading import expected_roles, found_roles

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def roles_of(model, **keywords):
    return found_roles(model, gw.presets.pretrain(model, steps=100, **keywords))


@every_case
def test_every_parameter_has_its_role(case):
    model = case.make()
    assert roles_of(model) == expected_roles(case, model)


@every_case
def test_a_few_steps_lower_the_loss_and_leave_frozen_weights_alone(case):
    # Without dropout, the losses before and after can be compared.
    model = case.make().eval()
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=12), backend="torch")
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
    recipe = repr(gw.presets.pretrain(model, steps=100))
    with torch.device("meta"):
        empty = case.make()
    assert repr(gw.presets.pretrain(empty, steps=100)) == recipe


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

    stacks = views.split(View(rows=rows, transposed=transposed), weight.grad[None])
    live = [matrix.abs().amax(1) > 1e-4 * weight.grad.abs().max() for s in stacks for matrix in s]
    assert [each.float().mean().round().item() for each in live] == [i == place for i in range(3)]
    assert sum(each.any() for each in live) == 1


def hidden_of(model, **keywords):
    return {
        name.removesuffix(".weight")
        for name, role in roles_of(model, **keywords).items()
        if role[0] == "hidden"
    }


def chain(*sizes):
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(sizes)))


@pytest.mark.parametrize("sizes", [(784, 256, 128, 64, 10), (64,) * 5, (784, 64, 32, 64, 784)])
def test_all_layers_of_an_mlp_but_its_ends_are_hidden(sizes):
    assert hidden_of(chain(*sizes)) == {"1", "2"}


def test_twin_mlps_keep_their_ends():
    model = nn.ModuleDict({"one": chain(17, 64, 64, 6), "two": chain(17, 64, 64, 6)})
    assert hidden_of(model) == {"one.1", "two.1"}


def test_a_layer_that_reads_an_embedding_is_hidden():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), *chain(24, 16, 8, 9))
    assert hidden_of(model) == {"2", "3"}
    assert hidden_of(model, hidden="[03].*") == {"3"}


@pytest.mark.parametrize("channels", [1, 3])
def test_a_convolutional_net(channels):
    model = nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 64, 1),
        nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(64, 48, 3)),
        *chain(48 * 25, 128, 10),
    )
    assert hidden_of(model) == {"2", "3.parametrizations.weight.original1", "4"}


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(4, 4), lambda: chain(4, 8, 2), lambda: nn.LayerNorm(4)]
)
def test_a_model_without_a_hidden_matrix_gets_adamw(make):
    model = make()
    recipe = gw.presets.pretrain(model, steps=10)
    assert {entry.definition for entry in recipe[1:]} == {gw.adamw}
    opt = gw.Optimizer(model, recipe, backend="torch")
    model(torch.randn(3, 4)).square().sum().backward()
    opt.step()


def test_a_plain_matrix_is_hidden_only_if_selected():
    model = handmade.Language(handmade.Grouped)
    model.y.w[1].memory = handmade.matrix(5, 32)
    assert roles_of(model)["y.w.1.memory"] == "outer"
    assert roles_of(model, hidden="y.w.*")["y.w.1.memory"] == ("hidden", 1, False)


@pytest.mark.parametrize("hidden", [None, "backbone.layers.*"])
def test_mambas_decay_rates_and_depthwise_kernels_are_never_hidden(hidden):
    model = built(hf.MambaForCausalLM, num_hidden_layers=1, time_step_rank=8)()
    names = {name.rpartition(".")[2] for name in hidden_of(model, hidden=hidden)}
    assert names == {"in_proj", "x_proj", "dt_proj", "out_proj"}


def test_a_block_may_hold_an_embedding():
    model = handmade.Language(handmade.Grouped)
    expected = hidden_of(model)
    for block in model.y.w:
        block.classes = nn.Embedding(10, 32)
    assert hidden_of(model) == expected


def test_a_thin_gate_is_not_hidden_but_a_narrow_models_mlp_is():
    layer = nn.TransformerEncoderLayer(256, 4, 256)
    layer.gate = nn.Linear(256, 4)
    assert "gate" not in hidden_of(layer)
    assert "linear1" in hidden_of(nn.TransformerEncoderLayer(16, 4, 2048))


def test_weights_with_an_axis_for_the_heads_are_not_taken_for_experts():
    config = hf.XLNetConfig(vocab_size=50, d_model=32, n_layer=2, n_head=4, d_inner=64)
    assert {name.split(".")[2] for name in hidden_of(hf.XLNetModel(config))} == {"ff"}


@pytest.mark.parametrize(
    ("name", "weight", "rows"),
    [
        ("DeepseekV2ForCausalLM", "model.layers.0.self_attn.q_b_proj.weight", 1),
        ("Qwen3_5MoeForCausalLM", "model.layers.0.linear_attn.in_proj_qkv.weight", 1),
        ("MambaForCausalLM", "backbone.layers.0.mixer.in_proj.weight", 2),
        ("DbrxForCausalLM", "transformer.blocks.0.ffn.experts.mlp.w1", 4),
    ],
)
def test_a_weight_is_cut_only_where_it_is_several_matrices(name, weight, rows):
    assert roles_of(zoo.build(name))[weight] == ("hidden", rows, False)


@pytest.mark.parametrize(
    ("make", "heads"),
    [
        (built(hf.DistilBertForSequenceClassification), {"pre_classifier", "classifier"}),
        (CASES["bert classifier"].make, {"classifier"}),
        (built(hf.RobertaForSequenceClassification), {"classifier.dense", "classifier.out_proj"}),
        (built(hf.BertForQuestionAnswering), {"qa_outputs"}),
        (built(hf.BertForSequenceClassification, num_labels=32), {"classifier"}),
        (CASES["vit"].make, {"classifier"}),
        (CASES["llama"].make, {"lm_head"}),
        (CASES["llama classifier"].make, {"score"}),
        (lambda: zoo.build("ResNetForImageClassification"), {"classifier.1"}),
        (lambda: chain(8, 16, 16, 3), {"2"}),
        (CASES["gpt2"].make, set()),
        (CASES["bert"].make, set()),
        (CASES["llama backbone"].make, set()),
        (built(hf.BertModel), set()),
    ],
)
def test_the_heads_are_the_untied_layers_that_write_the_output(make, heads):
    model = make()
    found = sort(model, collect(model)[0].parameters, None).heads
    expected = {n for n, _ in model.named_parameters() if n.rpartition(".")[0] in heads}
    assert {parameter.name for parameter in found} == expected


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
