"""`gw.presets.finetune`, against plain torch and with peft."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradweld as gw
from tests.checkpoint.ways import carry
from tests.distributed import language
from tests.distributed.layouts import mesh
from tests.distributed.worlds import on_ranks
from tests.models import assert_identical, assert_same_change, flat, randn

TOKENS = torch.randint(40, (8, 6), generator=torch.Generator().manual_seed(0))


def encoder(lora=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=40, num_hidden_layers=3, num_labels=3, **sizes)
    model = transformers.BertForSequenceClassification(config).double().eval()
    if lora is None:
        return model
    options = {"r": 4, "target_modules": ["query", "value"], "modules_to_save": ["classifier"]}
    return peft.get_peft_model(model, peft.LoraConfig(**options | lora)).eval()


def loss_of(model):
    return model(input_ids=TOKENS, labels=TOKENS[:, 0] % 3).loss


def train(model, opt, steps):
    for _ in range(steps):
        loss_of(model).backward()
        opt.step()
        opt.zero_grad()


def optimizer(model, steps=20, **options):
    return gw.Optimizer(model, gw.presets.finetune(model, steps=steps, **options))


def group_of(opt, name):
    (group,) = (g for g in opt.param_groups if any(n.endswith(name) for n in g["param_names"]))
    return group


def test_in_full_it_is_adamw_at_rates_that_follow_the_weights():
    model, reference = encoder(), encoder()
    start = flat(model)
    opt = optimizer(model, warmup=0, cooldown=0)
    groups = []
    for name, p in reference.named_parameters():
        ours, size = group_of(opt, name), max(float(p.detach().square().mean().sqrt()), 0.01)
        is_head = name.startswith(("classifier", "bert.pooler")) and len(ours["params"]) <= 4
        groups.append({"params": [p], "lr": ours["lr"] * (1 if is_head else size)})
    adamw = torch.optim.AdamW(groups, betas=ours["betas"], weight_decay=0)

    train(model, opt, 4)
    for _ in range(4):
        loss_of(reference).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()

    assert_same_change(model, reference, start, 1e-6)
    assert "relative/size" not in opt.state[model.classifier.weight]


@pytest.mark.parametrize("lora", [None, {}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_it_trains_and_resumes(lora):
    model, before = encoder(lora), float(loss_of(encoder(lora)).detach())
    opt = optimizer(model)
    train(model, opt, 3)
    resumed = encoder(lora)
    resumed_opt = optimizer(resumed)
    resumed.load_state_dict(model.state_dict())
    carry("file", (model, opt), (resumed, resumed_opt))

    for pair in (model, opt), (resumed, resumed_opt):
        train(*pair, 17)

    assert_identical(flat(resumed), flat(model))
    assert loss_of(model) < before / 2


def first_change(model, prepare=lambda layer: None):
    """Of one adapted layer's matrix, as a spectral norm."""
    layer = model.base_model.model.bert.encoder.layer[0].attention.self.value
    opt = optimizer(model)
    prepare(layer)
    train(model, opt, 1)
    return float(torch.linalg.matrix_norm(layer.get_delta_weight("default").detach(), 2))


def test_a_loras_step_does_not_depend_on_its_scale():
    assert "polora(" in repr(gw.presets.finetune(encoder({}), steps=20))
    small, large = (first_change(encoder({"lora_alpha": alpha})) for alpha in (4, 32))
    assert small == pytest.approx(large, rel=0.01)


def test_a_loras_step_follows_the_base_weights_that_the_first_update_finds():
    larger = first_change(encoder({}), lambda layer: layer.base_layer.weight.data.mul_(3))
    assert larger == pytest.approx(3 * first_change(encoder({})), rel=0.1)


class Quantised(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.in_features, self.bias = weight.shape[1], nn.Parameter(torch.ones(len(weight)))
        self.weight = nn.Parameter((weight * 100).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight / 100).T + self.bias


def test_the_size_of_a_quantised_layer_comes_from_its_outputs():
    layer, w = Quantised(0.3 * randn((200, 100), 0, torch.float32)), nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer({"w": w}, [gw.sgd(lr=1.0), gw.relative(like={"w": layer})])
    w.grad = -torch.ones(3)
    opt.step()
    assert w.tolist() == pytest.approx([0.3] * 3, rel=0.05)


def test_a_pickled_run_goes_on():
    model = encoder({})
    opt = optimizer(model)
    train(model, opt, 2)
    copied = pickle.loads(pickle.dumps((model, opt)))
    for pair in (model, opt), copied:
        train(*pair, 2)
    assert_identical(flat(copied[0]), flat(model))


def test_a_lora_with_one_frozen_factor_trains_the_other():
    model = encoder({})
    for name, p in model.named_parameters():
        p.requires_grad &= "lora_A" not in name
    assert first_change(model) > 0


def test_layer_decay_lowers_the_rate_block_by_block():
    opt = optimizer(encoder(), layer_decay=0.5)
    names = (
        "word_embeddings.weight",
        "0.output.dense.bias",
        "2.output.dense.bias",
        "classifier.bias",
    )
    assert [group_of(opt, name)["lr_scale"] for name in names] == [0.125, 0.25, 1, 1]


def test_only_hidden_matrices_decay():
    opt = optimizer(encoder(), weight_decay=0.1)
    names = "1.output.dense.weight", "1.output.dense.bias", "word_embeddings.weight"
    assert [group_of(opt, name)["weight_decay"] for name in names] == [0.1, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup": 1.5}, "warmup is a whole number"),
        ({"warmup": 15, "cooldown": 0.5}, "together longer"),
        ({"layer_decay": 2}, "at most 1"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_a_bad_keyword_is_refused(options, message):
    with pytest.raises(gw.RecipeError, match=message):
        optimizer(encoder(), **options)


@on_ranks(2)
def test_a_sharded_lora_gives_the_update_of_one_process():
    reference = encoder({})
    model, start = copy.deepcopy(reference), copy.deepcopy(reference.state_dict())
    recipe = gw.presets.finetune(model, steps=20)
    fully_shard(model, mesh=mesh())

    train(model, gw.Optimizer(model, recipe), 3)
    local = gw.Optimizer(reference, gw.presets.finetune(reference, steps=20), group="local")
    train(reference, local, 3)

    language.assert_same_change(language.weights(model), reference.state_dict(), start, 1e-6)
