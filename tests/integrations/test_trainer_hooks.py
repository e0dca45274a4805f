"""Trainer's callbacks and subclasses, each against the stock Trainer on whole batches."""

import pytest
import torch
import transformers as hf

import gradweld as gw
from gradweld.integrations.transformers import Trainer
from tests.integrations import task
from tests.integrations.task import CLIP, RULES, assert_trained
from tests.integrations.test_trainer_building import ADAMW, assert_alike, stock_on_whole_batches
from tests.integrations.test_transformers import BARE, TOLERANCE, build, expect, logged, train


def norm_of(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return float(torch.nn.utils.get_total_norm(gradients))


class Editing(hf.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(norm_of(model))
        model.transformer.wpe.weight.grad.mul_(30)
        model.transformer.ln_f.bias.grad = None


class Reading(hf.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(norm_of(model))


@pytest.mark.parametrize("limit", [0, CLIP])
@pytest.mark.parametrize("kind", [Editing, Reading])
def test_a_callback_has_the_true_gradient_after_the_clip(kind, limit, tmp_path):
    ours, theirs, arguments = kind(), kind(), ADAMW | {"max_grad_norm": limit}
    given = {"callbacks": [ours], "optimizer_kwargs": {"loss_scale": 64}}
    trainer = train(tmp_path, None, given=given, **arguments)
    stock = stock_on_whole_batches(tmp_path, given={"callbacks": [theirs]}, **arguments)
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-5)
    assert_alike(trainer, stock)


def test_a_callback_may_drop_a_gradient_inside_the_window(tmp_path):
    class Dropping(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            model.transformer.ln_f.bias.grad = None

        on_pre_optimizer_step = on_substep_end

    given = {"callbacks": [Dropping()]}
    trainer = train(tmp_path, None, given=given, **ADAMW | BARE)
    assert_alike(trainer, stock_on_whole_batches(tmp_path, given=given, **ADAMW | BARE))


def test_a_callback_may_unfreeze_a_layer_and_add_its_group(tmp_path):
    class Unfreezing(hf.TrainerCallback):
        def on_init_end(self, args, state, control, model, **_):
            model.transformer.wpe.requires_grad_(False)

        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
            if state.global_step == 1:
                optimizer.add_param_group({"params": [model.transformer.wpe.weight], "lr": 0.2})
                model.transformer.wpe.requires_grad_(True)
                lr_scheduler.base_lrs.append(0.2)
                lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])

    given = {"callbacks": [Unfreezing()]}
    trainer = train(tmp_path, None, given=given, **ADAMW)
    assert_alike(trainer, stock_on_whole_batches(tmp_path, given=given, **ADAMW))


def test_a_scheduler_that_follows_the_metric(tmp_path):
    arguments = ADAMW | {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
        "warmup_steps": 0,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    trainer = train(tmp_path, None, **arguments)
    assert logged(trainer, "learning_rate") == pytest.approx([0.05, 0.05, 0.005])
    assert_alike(trainer, stock_on_whole_batches(tmp_path, **arguments))


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_subclasss_training_step_runs_and_may_add_a_loss(ours_first, tmp_path):
    class Theirs(hf.Trainer):
        def compute_loss(self, model, inputs, **keywords):
            self.accelerator.backward(super().compute_loss(model, inputs, **keywords) / 4)
            return super().compute_loss(model, inputs, **keywords) * 0.75

        def training_step(self, *args, **keywords):
            steps.append(1)
            return super().training_step(*args, **keywords)

    steps = []
    host = type("Mixed", (Trainer, Theirs) if ours_first else (Theirs, Trainer), {})
    trainer = train(tmp_path, [RULES["sgd"].ours()], host=host, options={"loss_scale": 8}, **BARE)
    assert len(steps) == 10
    assert_trained(trainer.model, expect("sgd"), TOLERANCE)


class OwnStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch):
        loss = model(**inputs).loss / 4
        self.accelerator.backward(loss)
        return loss.detach()


class OwnShare(hf.Trainer):
    loss_is_scaled_for_ga = True

    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss * len(inputs["labels"][0]) / 50


@pytest.mark.parametrize("theirs", [OwnStep, OwnShare])
def test_a_subclass_that_divides_the_loss_itself_gets_the_stock_result(theirs, tmp_path):
    host = type("Mixed", (theirs, Trainer), {})
    options = {"loss_scale": 8}
    trainer = train(tmp_path, [RULES["sgd"].ours()], host=host, options=options, max_grad_norm=2)
    make = lambda model: RULES["sgd"].torchs(model.parameters())  # noqa: E731
    assert_alike(trainer, train(tmp_path, make, host=theirs, max_grad_norm=2))


def test_training_step_weights_a_batch_outside_train(tmp_path):
    trainer = build(tmp_path, [RULES["sgd"].ours()], **BARE)
    ids = torch.ones(2, 5, dtype=torch.long)
    trainer.training_step(trainer.model, {"input_ids": ids, "labels": ids})
    trainer.optimizer.step()
    assert trainer.optimizer.report.weight == 8


def test_a_subclass_may_create_the_optimizer(tmp_path):
    class Creating(Trainer):
        def create_optimizer(self):
            self.optimizer = gw.Optimizer(self.model, [gw.clip_norm(CLIP), RULES["sgd"].ours()])

    trainer = train(tmp_path, None, host=Creating, lr_scheduler_type="constant")
    assert_trained(trainer.model, expect("sgd", clip=task.by_norm), TOLERANCE)


def test_between_two_logs_nothing_asks_for_a_steps_outcome(tmp_path, monkeypatch):
    """On a GPU, that would wait for the step."""
    trainer = build(tmp_path, task.full_recipe(), logging_strategy="no")
    monkeypatch.setattr(gw.Optimizer, "report", property(lambda _: pytest.fail("it was read")))
    trainer.train()
    assert trainer.state.global_step == 3


def test_weighting_a_batch_reads_no_value_from_its_device(tmp_path, monkeypatch):
    """The meta device has none to give."""
    trainer = build(tmp_path, task.full_recipe())
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    monkeypatch.setattr(hf.Trainer, "training_step", lambda *_: torch.ones((), device="meta"))
    batches = [{"labels": torch.ones(2, 5, dtype=torch.long, device="meta")}] * 2
    _, count = trainer.get_batch_samples(iter(batches), 2, trainer.args.device)
    assert trainer.training_step(trainer.model, batches[0], count).is_meta


def test_a_callback_may_discard_the_start_of_a_window(tmp_path):
    class Discarding(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            model.zero_grad()

    class Noting(Trainer):
        def get_batch_samples(self, *args):
            batches, _ = hf.Trainer.get_batch_samples(self, *args)
            lasts.append(batches[-1])
            return super().get_batch_samples(iter(batches), *args[1:])

    lasts, given = [], {"callbacks": [Discarding()]}
    trainer = train(tmp_path, [RULES["sgd"].ours()], host=Noting, given=given, **BARE)

    model, loss = build(tmp_path, None).model, lambda model, data: model(**data).loss
    assert_trained(trainer.model, task.plain_torch("sgd", lasts, model=model, loss=loss), TOLERANCE)
