"""TRL's trainers with gradweld's in front, against TRL's own on whole batches."""

from importlib import import_module

import peft
import pytest
import tokenizers
import torch
import transformers as hf

import gradweld as gw
from gradweld.integrations.transformers import Trainer
from tests.integrations import task
from tests.integrations.task import RULES, WINDOW, assert_near
from tests.integrations.test_trainer_building import ADAMW
from tests.integrations.test_transformers import BARE, ROWS, WORDS, logged, make_model, settings
from tests.models import flat

pytestmark = pytest.mark.slow

# TRL takes the logits in fp32.
TOLERANCE = 2e-5


def tokenizer():
    words = {f"w{number}": number for number in range(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="w0", pad_token="w1")


def texts(*columns):
    generator = torch.Generator().manual_seed(0)

    def text():
        length = int(torch.randint(1, 9, (), generator=generator))
        words = torch.randint(2, WORDS, (length,), generator=generator)
        return "".join(f" w{word}" for word in words) + " "

    # Two full windows, and one whose last micro-batch is short.
    count = ROWS * (2 * WINDOW + 2) - 1
    rows = {name: [text() for _ in range(count)] for name in columns}
    return import_module("datasets").Dataset.from_dict(rows)


KINDS = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected")}


def build(folder, kind, *, ours, lora, model=None, given=None, **arguments):
    task.reset_accelerate()
    # Only here, so that collecting the other tests does not pay for the import.
    theirs, config = (getattr(import_module("trl"), kind + end) for end in ("Trainer", "Config"))
    model, given = model or make_model("llama"), dict(given or {})
    if lora:
        given["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    elif kind == "DPO":
        given["ref_model"] = make_model("llama")
    if not ours:
        arguments |= {"per_device_train_batch_size": ROWS * WINDOW}
        arguments |= {"gradient_accumulation_steps": 1}
    torch.manual_seed(1)
    trainer = (type("Mixed", (Trainer, theirs), {}) if ours else theirs)(
        model=model,
        args=config(**settings(folder, bf16=False, **arguments)),
        train_dataset=texts(*KINDS[kind]),
        processing_class=tokenizer(),
        **given,
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def assert_alike(ours, stock):
    start = flat(stock.model)
    assert torch.equal(flat(ours.model), start)
    ours.train()
    stock.train()
    assert ours.optimizer.report.updates == 3
    assert_near(flat(ours.model), flat(stock.model), start, TOLERANCE)
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-5)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_class_alone_gives_trls_big_batch(kind, lora, tmp_path):
    assert_alike(*(build(tmp_path, kind, ours=ours, lora=lora, **ADAMW) for ours in (True, False)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_trains_the_adapters_that_trl_adds(kind, tmp_path):
    given = {"recipe": [RULES["adamw"].ours()]}
    ours = build(tmp_path, kind, ours=True, lora=True, given=given, **BARE)
    alike = {"learning_rate": 0.1, "adam_epsilon": 1e-3, "weight_decay": 0.01}
    assert_alike(ours, build(tmp_path, kind, ours=False, lora=True, **BARE, **alike))


@pytest.mark.parametrize("kind", KINDS)
def test_the_preset_learns_with_lora(kind, tmp_path):
    given = {"recipe": "finetune"}
    trainer = build(tmp_path, kind, ours=True, lora=True, given=given, num_train_epochs=4)
    trainer.train()
    losses = logged(trainer, "loss")
    assert sum(losses[-3:]) < sum(losses[:3])


def test_a_trainer_that_generates_keeps_its_own_weighting(tmp_path):
    def weights(*in_front):
        task.reset_accelerate()
        trl = import_module("trl")
        short = {"max_steps": 3, "num_generations": 2, "max_completion_length": 5, "bf16": False}
        trainer = type("Mixed", (*in_front, trl.GRPOTrainer), {})(
            model=make_model("llama").float(),
            reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
            args=trl.GRPOConfig(**settings(tmp_path, **short, **ADAMW)),
            train_dataset=texts("prompt"),
            processing_class=tokenizer(),
        )
        trainer.train()
        return flat(trainer.model)

    assert_near(weights(Trainer), weights(), flat(make_model("llama").float()), TOLERANCE)


def test_an_optimizer_from_before_peft_is_refused(tmp_path):
    model = make_model("llama")
    given = {"optimizers": (gw.Optimizer(model, gw.adamw()), None)}
    with pytest.raises(gw.RecipeError, match="owns none of the trainable parameters"):
        build(tmp_path, "SFT", ours=True, lora=True, model=model, given=given)
