"""The refusal of weights that are trained already."""

import copy
import functools
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import gradweld as gw
from gradweld.integrations.transformers import Trainer
from gradweld.transforms.presets import trained as values
from tests.models import assert_identical, flat
from tests.presets.cases import built

TEXT = torch.tensor(list(b"the quick brown fox jumps over the lazy dog, and five wizards box. "))
ROWS = TEXT.unfold(0, 12, 3)
fresh = built(hf.LlamaForCausalLM, vocab_size=128, hidden_size=64, intermediate_size=128)


def refused():
    return pytest.raises(gw.RecipeError, match=r"trained already.*gw\.presets\.finetune")


def loss_of(model):
    return model(input_ids=ROWS, labels=ROWS).loss


def optimizer(model, *, before=(), after=(), **keywords):
    clip, *rest = gw.presets.pretrain(model, steps=30, **keywords)
    return gw.Optimizer(model, [clip, *before, *rest, *after], backend="torch")


def step(model, opt):
    """With any gradient, since the verdict does not depend on it."""
    sum(p.sum() for p in model.parameters() if p.requires_grad).backward()
    opt.step()
    opt.zero_grad()


def fit(model, opt, loss, steps=30):
    for _ in range(steps):
        loss(model).backward()
        opt.step()
        opt.zero_grad()
    return model


@functools.cache
def _trained():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = fresh()
    return fit(model, torch.optim.AdamW(model.parameters(), 3e-3), loss_of)


def trained():
    return copy.deepcopy(_trained())


def mlp(width=64):
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.ReLU())))


@pytest.mark.parametrize("preset", [gw.presets.pretrain, gw.presets.transformer])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_step_is_refused_and_writes_nothing(preset, dtype):
    model = trained().to(dtype)
    opt, before = gw.Optimizer(model, preset(model, steps=30)[1:]), flat(model).clone()
    state = copy.deepcopy(opt.state_dict()["state"])
    for _ in range(2):
        opt.zero_grad()
        with refused():
            step(model, opt)
    assert_identical(flat(model), before)
    assert_identical(opt.state_dict()["state"], state)


def test_the_recipe_does_not_depend_on_the_values():
    one, other = (gw.presets.pretrain(make(), steps=30) for make in (fresh, trained))
    assert repr(one) == repr(other)


def test_weights_that_are_loaded_after_the_optimizer_is_built_count():
    opt = optimizer(model := fresh())
    model.load_state_dict(trained().state_dict())
    with refused():
        step(model, opt)


def test_the_matrices_alone_tell():
    model, inputs = mlp(), torch.randn(32, 64)
    adam = torch.optim.AdamW(model.parameters(), 3e-3)
    fit(model, adam, lambda m: F.cross_entropy(m(inputs), torch.arange(32) % 4), 60)
    with refused():
        step(model, optimizer(model))


def test_the_gains_alone_tell():
    model = fresh()
    gains = {name: p for name, p in trained().named_parameters() if "norm" in name}
    model.load_state_dict(gains, strict=False)
    with refused():
        step(model, optimizer(model))


def test_an_lr_scale_lifts_it():
    step(model := trained(), optimizer(model, lr_scale=1.0))


def test_a_run_resumes_but_does_not_start_again():
    opt = optimizer(model := fresh())
    untouched = copy.deepcopy(opt.state_dict())
    fit(model, opt, loss_of, 25)
    step(*pickle.loads(pickle.dumps((model, opt))))

    # Accelerate loads an optimizer's own state into it, which is no resume.
    (again := optimizer(model)).load_state_dict(untouched)
    with refused():
        step(model, again)
    again.zero_grad()
    again.load_state_dict(opt.state_dict())
    step(model, again)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_refuses_too(copied):
    model, opt = copied((original := trained(), optimizer(original)))
    with refused():
        step(model, opt)


def test_an_update_in_the_backward_pass_is_refused():
    model = trained()
    recipe, before = gw.presets.pretrain(model, steps=30)[1:], flat(model).clone()
    opt = gw.Optimizer(model, recipe, update_in_backward=True)
    with refused():
        opt.backward(loss_of(model))
    assert_identical(flat(model), before)


def test_trainer_refuses(tmp_path):
    args = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[])
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    with refused():
        Trainer(trained(), args, train_dataset=rows, recipe=gw.presets.pretrain).train()


@pytest.mark.parametrize("readable", [True, False], ids=["float", "quantised"])
def test_adapters_on_a_trained_base_are_refused(readable):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(fresh(), config)
    step(model, optimizer(model))

    model = peft.get_peft_model(trained(), config)
    for name, tensor in model.named_parameters():
        if "base_layer" in name and not readable:
            tensor.data = tensor.data.sign().to(torch.int8)
    with refused():
        step(model, optimizer(model))


@pytest.mark.parametrize("how", ["requires_grad", "freeze", "own rule", "override", None])
def test_a_trained_part_counts_only_if_the_preset_sets_its_rate(how):
    model = nn.ModuleDict({"encoder": trained(), "new": fresh()})
    model.encoder.requires_grad_(how != "requires_grad")
    before = [gw.adamw(1e-5, on="encoder.*")] * (how == "own rule")
    after = [gw.freeze("encoder.*")] * (how == "freeze")
    after += [gw.override(lr_scale=0.01, on="encoder.*")] * (how == "override")
    opt = optimizer(model, before=before, after=after)
    with nullcontext() if how else refused():
        step(model, opt)


def sinusoids(weight):
    rows, columns = weight.shape
    angles = torch.arange(rows)[:, None] * 1e4 ** -torch.linspace(0, 1, columns)
    return weight.copy_(angles.sin())


def copied_rows(weight):
    return weight.copy_(weight[::4].repeat_interleave(4, 0))


INITIALISERS = {
    "default": lambda w: w,
    "xavier": nn.init.xavier_uniform_,
    "kaiming": nn.init.kaiming_normal_,
    "orthogonal": nn.init.orthogonal_,
    "zero": nn.init.zeros_,
    "constant": lambda w: w.fill_(0.01),
    "identity": nn.init.eye_,
    "noisy identity": lambda w: nn.init.eye_(w).add_(0.01 * torch.randn_like(w)),
    "truncated": functools.partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "positive": nn.init.uniform_,
    "sparse": functools.partial(nn.init.sparse_, sparsity=0.9),
    "heavy tails": torch.Tensor.cauchy_,
    "scaled columns": lambda w: w.mul_(torch.randn(w.shape[1]).exp()),
    "copied rows": copied_rows,
}


@pytest.mark.parametrize("initialise", INITIALISERS.values(), ids=INITIALISERS)
@pytest.mark.parametrize("random_gains", [False, True])
def test_a_fresh_model_is_never_refused(initialise, random_gains):
    for make in fresh, mlp, lambda: mlp(16):
        with torch.no_grad():
            for module in (model := make()).modules():
                if isinstance(module, nn.Linear):
                    initialise(module.weight)
                elif isinstance(module, nn.Embedding):
                    sinusoids(module.weight)
                elif random_gains and "Norm" in type(module).__name__:
                    module.weight.normal_(1, 0.02)
        step(model, optimizer(model))


def test_a_few_layers_with_a_structured_start_are_not_refused():
    model = mlp()
    with torch.no_grad():
        sinusoids(model[0].weight)
        sinusoids(model[2].weight)
    step(model, optimizer(model))


def test_fresh_convolutions_are_not_refused():
    model = nn.Sequential(*(nn.Conv2d(16 * n, 32 * n, 3) for n in (1, 2, 4)))
    for layer in model:
        nn.init.dirac_(layer.weight)
    step(model, optimizer(model))


def test_it_reads_a_bounded_sample_once(monkeypatch):
    model = nn.Sequential(nn.Linear(1024, 1024), *(nn.Linear(32, 32) for _ in range(100)))
    opt, sizes, corner = optimizer(model), [], values._corner
    monkeypatch.setattr(values, "_corner", lambda t: sizes.append(corner(t).numel()) or corner(t))
    for _ in range(2):
        step(model, opt)
    assert len(sizes) == 64
    assert max(sizes) == 128 * 512
