"""Trainer with no optimizer: one that follows `TrainingArguments`, or one from `recipe=`."""

import peft
import pytest
import torch
import transformers as hf

import gradweld as gw
from gradweld.integrations.transformers import Trainer
from tests.integrations import ranks, task
from tests.integrations.task import CLIP, RULES, WINDOW, assert_near, assert_trained, plain_torch
from tests.integrations.test_transformers import (
    BARE,
    ROWS,
    TOLERANCE,
    build,
    examples,
    expect,
    expect_full,
    logged,
    make_model,
    own_loss,
    train,
    whole_batches,
)
from tests.models import flat

ADAMW = {
    "learning_rate": 0.05,
    "weight_decay": 0.3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-3,
    "max_grad_norm": CLIP,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def stock_on_whole_batches(folder, kind="gpt2", given=None, **arguments):
    """With one batch in each window, the stock Trainer has nothing to miscount but the shift."""
    model = make_model(kind)
    model.accepts_loss_kwargs = False
    whole = {"per_device_train_batch_size": ROWS * WINDOW, "gradient_accumulation_steps": 1}
    given = {"model": model} | (given or {})
    return train(folder, None, kind, host=hf.Trainer, given=given, **whole | arguments)


def assert_alike(ours, stock, kind="gpt2"):
    assert_near(flat(ours.model), flat(stock.model), flat(make_model(kind)), TOLERANCE)


@pytest.mark.parametrize(
    ("arguments", "is_ours"),
    [
        (ADAMW, True),
        (ADAMW | {"max_grad_norm": 0}, True),
        (ADAMW | {"optim": "sgd"}, True),
        # gradweld has no form of transformers' own Adafactor, which still gets the big batch.
        (ADAMW | {"optim": "adafactor"}, False),
    ],
)
def test_the_import_alone_gives_the_stock_trainers_big_batch(arguments, is_ours, tmp_path):
    ours = train(tmp_path, None, "regression", **arguments)
    stock = stock_on_whole_batches(tmp_path, "regression", **arguments)
    assert isinstance(ours.optimizer.optimizer, gw.Optimizer) == is_ours
    start = flat(make_model("regression"))
    # Adafactor turns the noise in the keys' biases, which have no true gradient, into full steps.
    kept = torch.cat(
        [
            torch.full_like(p, "key.bias" not in n).flatten()
            for n, p in ours.model.named_parameters()
        ]
    )
    assert_near(flat(ours.model) * kept, flat(stock.model) * kept, start * kept, TOLERANCE)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-5)


def test_where_the_stock_trainer_counts_rightly_the_update_is_the_same(tmp_path):
    ours = train(tmp_path, None, "llama", **ADAMW)
    assert_alike(ours, train(tmp_path, None, "llama", host=hf.Trainer, **ADAMW), "llama")
    assert "clip_norm" in ours.optimizer.explain()


def test_a_torch_optimizer_stays_and_gets_the_big_batch(tmp_path):
    trainer = train(tmp_path, lambda m: RULES["sgd"].torchs(m.parameters()), max_grad_norm=CLIP)
    expected = expect("sgd", clip=task.by_norm, schedule=lambda n: 1 - n / 3)
    assert_trained(trainer.model, expected, TOLERANCE)


def test_it_resumes_the_stock_trainers_checkpoint(tmp_path):
    stock = train(tmp_path, None, "llama", host=hf.Trainer, **ADAMW, **SAVING)
    ours = train(tmp_path / "b", None, "llama", resume=tmp_path / "checkpoint-2", **ADAMW)
    assert ours.optimizer.report.updates == 3
    assert_alike(ours, stock, "llama")


@pytest.mark.parametrize("recipe", [None, gw.presets.transformer])
def test_resume_is_exact(recipe, tmp_path):
    how = {"given": {"recipe": recipe}, **({} if recipe else ADAMW), **SAVING}
    unbroken = train(tmp_path, None, **how)
    unbroken.accelerator.wait_for_everyone()
    resumed = build(tmp_path / "b", None, **how)
    resumed.train_dataset[:ROWS] = resumed.train_dataset[-ROWS:]
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


def test_a_second_run_keeps_the_moments_as_the_stock_trainer_does(tmp_path):
    def twice(host):
        trainer = train(tmp_path, None, "llama", host=host, **ADAMW)
        trainer.train()
        return trainer

    assert_alike(twice(Trainer), twice(hf.Trainer), "llama")


@pytest.mark.parametrize("recipe", [None, task.full_recipe()])
def test_a_grad_scaler_becomes_the_optimizers_loss_scale(recipe, tmp_path):
    how = {"given": {"recipe": recipe}, **({} if recipe else ADAMW)}
    trainer = build(tmp_path, None, **how)
    # Accelerate makes one only for a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.train()
    assert trainer.optimizer.report.loss_scale == 2**16
    assert_alike(trainer, train(tmp_path, None, **how))


CONFIG = [{"clip_norm": CLIP}, {"sgd": {"lr": "1e-1", "momentum": 0.9}}]


@pytest.mark.parametrize(
    "recipe",
    [[gw.clip_norm(CLIP), RULES["sgd"].ours()], CONFIG, lambda model, updates: CONFIG],
    ids=["recipe", "config", "function"],
)
def test_the_forms_of_a_recipe(recipe, tmp_path):
    trainer = train(tmp_path, None, given={"recipe": recipe}, lr_scheduler_type="constant")
    assert_trained(trainer.model, expect("sgd", clip=task.by_norm), TOLERANCE)


def test_the_preset_gets_the_model_and_the_number_of_updates(tmp_path):
    trainer = train(tmp_path, None, given={"recipe": gw.presets.transformer}, num_train_epochs=2)
    model = make_model()
    opt = gw.Optimizer(model, gw.presets.transformer(model, steps=6))
    for batch in whole_batches(examples()) * 2:
        own_loss(model, batch).backward()
        opt.step()
        opt.zero_grad()
    # The keys' biases have no true gradient, and the preset's small eps magnifies their noise.
    for (name, ours), theirs, start in zip(
        trainer.model.named_parameters(), model.parameters(), make_model().parameters(), strict=True
    ):
        if "c_attn.bias" not in name:
            assert_near(ours, theirs, start, 1e-3)


def test_each_run_starts_the_recipes_schedule_anew(tmp_path):
    trainer = train(tmp_path, None, given={"recipe": task.full_recipe()})
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx([0.1, 0.05, 0.025])


def test_model_init_gets_a_new_optimizer_in_each_run(tmp_path):
    given = {"model": None, "model_init": lambda: make_model(), "recipe": task.full_recipe()}
    trainer = build(tmp_path, None, given=given)
    for _ in range(2):
        trainer.train()
        assert_trained(trainer.model, expect_full(), TOLERANCE)


def test_the_batch_size_finder_restarts_with_the_new_number_of_updates(tmp_path):
    class Hungry(Trainer):
        def compute_loss(self, model, inputs, **keywords):
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls == 2 and self.args.auto_find_batch_size:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **keywords)

    def recipe(model, steps):
        return RULES["sgd"].ours(lambda update: 0.1 * (1 - update / steps))

    finding = {"auto_find_batch_size": True, "per_device_train_batch_size": ROWS + 1}
    how = {"host": Hungry, "given": {"recipe": recipe}, "max_grad_norm": 0}
    found = train(tmp_path, None, **how, **finding)
    assert found._train_batch_size < ROWS + 1
    how |= {"per_device_train_batch_size": found._train_batch_size}
    assert torch.equal(flat(found.model), flat(train(tmp_path, None, **how).model))


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).double()


def test_peft_trains_and_resumes(tmp_path):
    def run(folder, resume=None):
        given = {"model": with_lora(make_model("llama")), "recipe": [RULES["sgd"].ours()]}
        return train(folder, None, given=given, resume=resume, **BARE, **SAVING).model

    model = with_lora(make_model("llama"))
    expected = plain_torch("sgd", whole_batches(examples()), model=model, loss=own_loss)
    assert_trained(run(tmp_path), expected, 1e-5)
    assert_trained(run(tmp_path / "b", tmp_path / "checkpoint-2"), expected, 1e-5)


def test_optimizer_kwargs_reach_the_optimizer(tmp_path):
    trainer = train(tmp_path, None, given={"optimizer_kwargs": {"loss_scale": 64}})
    assert trainer.optimizer.report.loss_scale == 64


@gw.gradient
def own_clip(g, p, s, limit: float):
    return g * gw.ops.minimum(limit / gw.ops.norm(g, over="global"), 1)


@pytest.mark.parametrize(
    ("transform", "gives_way"),
    [(gw.compat.tf_clip_norm(1e9), True), (own_clip(1e9), True), (gw.scale_grad(1.0), False)],
)
def test_the_default_clip_gives_way_to_any_norm_clip(transform, gives_way, tmp_path):
    given = {"recipe": [transform, RULES["sgd"].ours()]}
    trainer = train(tmp_path, None, "regression", given=given, lr_scheduler_type="constant")
    clip = None if gives_way else lambda tensors: torch.nn.utils.clip_grad_norm_(tensors, 1)
    expected = expect("sgd", "regression", clip=clip)
    assert max(expected.norms) > 1
    assert_trained(trainer.model, expected, TOLERANCE)


@pytest.mark.parametrize(
    "argument",
    [
        {"learning_rate": 0.3},
        # The schedule passes through this one.
        {"learning_rate": 0.05},
        {"weight_decay": 0.3},
        {"adam_beta2": 0.5},
        {"adam_epsilon": 0.5},
        {"optim": "sgd"},
        {"optim": "adamw_torch_4bit"},
        {"optim_args": "amsgrad=True"},
    ],
    ids=str,
)
def test_an_argument_that_would_do_nothing_is_refused(argument, tmp_path):
    (name,) = argument
    message = f"^{name}=.* would do nothing"
    for optimizer in task.full_recipe(), lambda model: RULES["adamw"].torchs(model.parameters()):
        with pytest.raises(gw.RecipeError, match=message):
            build(tmp_path, optimizer, **argument)
    trainer = build(tmp_path, None, given={"recipe": task.full_recipe()}, **argument)
    for _ in range(2):
        with pytest.raises(gw.RecipeError, match=message):
            trainer.train()


def test_so_it_is_beside_an_optimizers_class(tmp_path):
    given = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})}
    train(tmp_path, None, given=given, weight_decay=0.3, max_steps=1)
    with pytest.raises(gw.RecipeError, match=r"^learning_rate=0\.3"):
        train(tmp_path, None, given=given, learning_rate=0.3)


def test_the_check_takes_a_schedule_that_ends_with_the_run(tmp_path):
    with pytest.raises(gw.RecipeError, match="learning_rate="):
        build(tmp_path, [gw.sgd(lambda update: 0.1 * (1 - update / 3))], learning_rate=0.3)


def test_an_argument_may_agree_with_the_recipe(tmp_path):
    rule = gw.sgd(gw.schedules.warmup_cosine(0.3, 10, 20), weight_decay=0.2)
    trainer = train(tmp_path, [rule], learning_rate=0.3, weight_decay=0.2, optim="sgd")
    assert trainer.optimizer.report.updates == 3


@pytest.mark.parametrize(
    ("optimizer", "given", "message"),
    [
        ([gw.sgd(0.1)], {"recipe": [gw.sgd(0.1)]}, "optimizers= has one"),
        ([gw.sgd(0.1)], {"model": make_model()}, "owns none of the trainable parameters"),
        (None, {"recipe": [gw.sgd]}, "sgd is not called"),
        (None, {"recipe": [{"sdg": {}}]}, "sgd"),
        (
            None,
            {"recipe": gw.sgd(0.1), "optimizer_cls_and_kwargs": (torch.optim.SGD, {})},
            "both choose the optimizer",
        ),
    ],
)
def test_refusals(optimizer, given, message, tmp_path):
    with pytest.raises(gw.RecipeError, match=message):
        build(tmp_path, optimizer, given=given)


def on_each_rank(folder):
    test_where_the_stock_trainer_counts_rightly_the_update_is_the_same(folder)
    test_a_torch_optimizer_stays_and_gets_the_big_batch(folder)
    test_the_forms_of_a_recipe(CONFIG, folder)
    test_model_init_gets_a_new_optimizer_in_each_run(folder)
    test_each_run_starts_the_recipes_schedule_anew(folder)
    test_resume_is_exact(gw.presets.transformer, folder / "preset")


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)


def test_a_teachers_average_does_not_replace_the_saved_model(tmp_path):
    model, teacher = make_model("gpt2"), make_model("gpt2").requires_grad_(False)
    recipe = [gw.adamw(0.05), gw.ema(0.9, into=teacher)]
    trainer = small_run(tmp_path, model, recipe)

    trainer.save_model(tmp_path / "saved")

    saved = type(model).from_pretrained(tmp_path / "saved")
    assert flat(saved).equal(flat(model))
    assert not flat(saved).equal(flat(teacher))


def test_snapshots_and_plots_take_the_hosts_wrapper(tmp_path):
    recipe = [gw.monitor(), gw.adamw(0.05), gw.power_ema(0.1)]
    trainer = small_run(tmp_path, make_model("gpt2"), recipe)
    assert not isinstance(trainer.optimizer, gw.Optimizer)

    mixed = gw.posthoc.mix([gw.posthoc.snapshot(trainer.optimizer)], 0.1)

    torch.testing.assert_close(mixed, trainer.optimizer.averaged_state_dict())
    assert gw.plot(trainer.optimizer).axes


def small_run(folder, model, recipe):
    arguments = hf.TrainingArguments(folder, max_steps=2, use_cpu=True, save_strategy="no")
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    trainer = Trainer(model, arguments, train_dataset=rows, recipe=recipe)
    trainer.train()
    return trainer
