"""The fine-tuning preset as one keyword of Trainer."""

from importlib import import_module

import peft
import pytest
import torch
import transformers as hf

import gradweld as gw
from tests.integrations.task import assert_near
from tests.integrations.test_transformers import (
    ROWS,
    SMALL,
    build,
    examples,
    logged,
    make_model,
    own_loss,
    train,
    whole_batches,
)
from tests.models import flat


@pytest.mark.parametrize(
    ("recipe", "keywords"),
    [
        (gw.presets.finetune, {}),
        ("finetune", {}),
        ({"finetune": {"layer_decay": 0.5}}, {"layer_decay": 0.5}),
        ({"finetune": {"steps": None}}, {"steps": None}),
    ],
)
def test_it_gives_the_run_of_a_plain_loop(recipe, keywords, tmp_path):
    trainer = train(tmp_path, None, "llama", given={"recipe": recipe})
    model = make_model("llama")
    opt = gw.Optimizer(model, gw.presets.finetune(model, **{"steps": 3} | keywords))
    for batch in whole_batches(examples("llama")):
        own_loss(model, batch).backward()
        opt.step()
        opt.zero_grad()
    assert_near(flat(trainer.model), flat(model), flat(make_model("llama")), 1e-3)


def test_a_mistake_in_a_presets_config_is_refused_at_once(tmp_path):
    with pytest.raises(gw.RecipeError, match="unknown argument"):
        build(tmp_path, None, given={"recipe": {"finetune": {"decay": 0.5}}})


class Reader(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(
    ("passes", "callbacks", "frees"), [(1, [], True), (2, [], False), (1, [Reader], False)]
)
def test_low_memory_frees_the_gradients_of_a_window_of_one_pass(passes, callbacks, frees, tmp_path):
    model, held = make_model("llama").bfloat16(), []
    given = {"model": model, "recipe": {"finetune": {"low_memory": True}}, "callbacks": callbacks}
    trainer = build(tmp_path, None, "llama", given=given, gradient_accumulation_steps=passes)
    step = trainer.training_step

    def training_step(*args):
        loss = step(*args)
        held.append(model.lm_head.weight.grad is not None)
        return loss

    trainer.training_step = training_step
    trainer.train()

    assert set(held) == {not frees}
    assert trainer.optimizer.report.updates == trainer.state.max_steps
    assert not flat(model).equal(flat(make_model("llama").bfloat16()))


def test_qlora_learns_at_the_rate_of_the_layers_that_were_quantised(tmp_path):
    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SMALL | {"hidden_size": 64}, intermediate_size=128)
    (whole := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    quantised = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    model = peft.get_peft_model(quantised, peft.LoraConfig(r=4, target_modules=["up_proj"]))
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    assert isinstance(layer.base_layer, import_module("bitsandbytes").nn.Linear4bit)
    given = {"model": model, "recipe": "finetune", "train_dataset": examples()[:ROWS] * 24}

    trainer = train(tmp_path, None, given=given, gradient_accumulation_steps=1)

    losses = logged(trainer, "loss")
    assert losses[-1] < losses[0] - 0.01
    state = trainer.optimizer.state[layer.lora_B["default"].weight]
    size = whole.model.layers[0].mlp.up_proj.weight.detach().square().mean().sqrt()
    assert float(state["relative/size"]) == pytest.approx(float(size), rel=0.1)
