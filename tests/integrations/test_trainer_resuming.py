"""Trainer's second runs and resumes, also from the checkpoints of the stock Trainer."""

import pytest
import torch
import transformers as hf
from torch.distributed import checkpoint

import gradweld as gw
from gradweld.integrations._building import has_wide_moments
from gradweld.integrations.transformers import Trainer
from tests.integrations.task import RULES, assert_near
from tests.integrations.test_trainer_building import ADAMW, SAVING, assert_alike
from tests.integrations.test_transformers import TOLERANCE, build, logged, make_model, train
from tests.models import flat


def falling(steps):
    return RULES["adamw"].ours(lambda update: 0.1 * (1 - update / steps))


def torchs(model):
    return RULES["adamw"].torchs(model.parameters())


class Hungry(hf.TrainerCallback):
    has_failed = False

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == 2 and not self.has_failed:
            self.has_failed = True
            raise RuntimeError("CUDA out of memory.")


@pytest.mark.parametrize("again", ["train", "finder"])
@pytest.mark.parametrize("form", ["optimizer", "recipe", "function"])
def test_the_schedule_starts_anew_and_the_moments_stay(form, again, tmp_path):
    def run(host, optimizer=None, **given):
        how = {"max_grad_norm": 0, "max_steps": -1 if form == "function" else 3}
        if again == "finder":
            given["callbacks"], how["auto_find_batch_size"] = [Hungry()], True
        trainer = train(tmp_path, optimizer, "llama", host=host, given=given, **how)
        if again == "train":
            trainer.args.num_train_epochs = 2
            trainer.train()
        return trainer

    recipe = (lambda model, steps: falling(steps)) if form == "function" else [falling(3)]
    ours = run(Trainer, recipe) if form == "optimizer" else run(Trainer, recipe=recipe)
    stock = run(hf.Trainer, torchs)
    assert logged(ours, "learning_rate") == pytest.approx(logged(stock, "learning_rate"))
    assert_alike(ours, stock, "llama")


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_a_recipe_without_a_rule_joins_the_arguments_optimizer(optim, tmp_path):
    class Averaging(hf.TrainerCallback):
        average = flat(make_model("llama"))

        def on_step_end(self, args, state, control, model, **_):
            self.average = self.average.lerp(flat(model), 0.5)

    how, theirs = ADAMW | {"optim": optim}, Averaging()
    stock = train(tmp_path, None, "llama", host=hf.Trainer, given={"callbacks": [theirs]}, **how)
    given = {"recipe": [gw.monitor(), gw.ema(0.5, debias=False)]}
    ours = train(tmp_path, None, "llama", given=given, **how)

    assert_alike(ours, stock, "llama")
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-5)
    averaged = ours.optimizer.averaged_state_dict()
    assert averaged.keys() == ours.model.state_dict().keys()
    averaged = torch.cat([value.flatten() for value in averaged.values()])
    assert_near(averaged, theirs.average, Averaging.average, TOLERANCE)


@pytest.mark.parametrize(
    "recipe",
    [
        [gw.ema(0.9)],
        [gw.monitor()],
        [{"ema": 0.9}],
        lambda model, steps: gw.ema(0.9, on=torch.nn.Linear),
        [gw.scale_grad(1.0)],
    ],
    ids=["ema", "monitor", "config", "function", "gradient"],
)
def test_the_stock_trainers_checkpoint_resumes_into_it(recipe, tmp_path):
    stock = train(tmp_path, None, "llama", host=hf.Trainer, **ADAMW, **SAVING)
    given, saved = {"recipe": recipe}, tmp_path / "checkpoint-2"
    ours = train(tmp_path / "b", None, "llama", given=given, resume=saved, **ADAMW)
    assert ours.optimizer.report.updates == 3
    assert_alike(ours, stock, "llama")


def test_that_of_another_rule_does_not(tmp_path):
    train(tmp_path, None, host=hf.Trainer, optim="sgd", **SAVING)
    with pytest.raises(gw.CheckpointError, match="where this recipe has adamw"):
        train(tmp_path, None, given={"recipe": gw.ema(0.9)}, resume=tmp_path / "checkpoint-2")


def test_it_is_refused_beside_an_optimizer_that_gradweld_lacks(tmp_path):
    with pytest.raises(gw.RecipeError, match=r"without a rule .* ask for transformers"):
        train(tmp_path, None, given={"recipe": gw.ema(0.9)}, optim="adafactor")


def test_the_stock_trainers_loss_scale_goes_on(tmp_path):
    def run(host, resume=None):
        trainer = build(tmp_path, None, host=host, **SAVING)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**16 if resume else 64.0)
        trainer.train(resume)
        return trainer

    run(hf.Trainer)
    assert run(Trainer, tmp_path / "checkpoint-2").optimizer.report.loss_scale == 64


def test_strict_can_be_turned_off(tmp_path):
    unbroken = train(tmp_path, None, given={"recipe": falling(3)}, **SAVING)
    resumed = build(tmp_path / "b", None, given={"recipe": [falling(3), gw.ema(0.5)]})
    with pytest.raises(gw.CheckpointError, match=r"Write trainer.train\(.*, strict=False\)"):
        resumed.train(tmp_path / "checkpoint-2")
    resumed.train(tmp_path / "checkpoint-2", strict=False)
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


def test_a_new_rate_can_replace_the_saved_one(tmp_path):
    train(tmp_path, None, learning_rate=0.4, max_steps=4, **SAVING)
    resumed = build(tmp_path / "b", None, learning_rate=0.04, max_steps=4)
    resumed.train(tmp_path / "checkpoint-2", hyperparameters=False)
    assert logged(resumed, "learning_rate") == pytest.approx([0.4, 0.3, 0.02, 0.01])


def narrow(dtype=torch.bfloat16):
    """Its norms stay in fp32."""
    model = make_model("llama").to(dtype)
    model.model.norm.float().register_forward_hook(lambda _, __, out: out.to(dtype))
    return model


def moments(trainer):
    state = trainer.optimizer.state
    return [state[p][key] for p in trainer.model.parameters() for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize(
    ("dtype", "recipe", "limit"),
    [
        (torch.bfloat16, None, 1),
        (torch.bfloat16, None, 0),
        (torch.bfloat16, [gw.monitor()], 1),
        (torch.float16, None, 1),
    ],
)
def test_each_moment_is_as_large_as_the_stock_trainers(dtype, recipe, limit, tmp_path):
    how = {"max_grad_norm": limit, "max_steps": 1}
    ours = train(tmp_path, None, given={"model": narrow(dtype), "recipe": recipe}, **how)
    stock = train(tmp_path, None, host=hf.Trainer, given={"model": narrow(dtype)}, **how)
    assert [m.nbytes for m in moments(ours)] == [m.nbytes for m in moments(stock)]


@pytest.mark.parametrize("options", [{}, {"state_dtype": None}], ids=["narrow", "wide"])
def test_a_resumed_run_keeps_the_type_of_its_moments(options, tmp_path):
    given = {"model": narrow(), "optimizer_kwargs": options | {"seed": 0}}
    unbroken = train(tmp_path, None, given=given, **ADAMW, **SAVING)
    given = {"model": narrow(), "optimizer_kwargs": {"seed": 0}}
    resumed = train(tmp_path / "b", None, given=given, resume=tmp_path / "checkpoint-2", **ADAMW)
    torch.testing.assert_close(moments(resumed), moments(unbroken), rtol=0, atol=0)
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


@pytest.mark.parametrize("state_dtype", [None, "match"])
def test_a_sharded_checkpoint_shows_the_type_of_its_moments(state_dtype, tmp_path):
    opt = gw.Optimizer(narrow(), gw.adamw(), state_dtype=state_dtype, rounding="exact")
    saved = {"optimizer": opt.state_dict()}
    checkpoint.save(saved, checkpoint_id=tmp_path / "optimizer_0", no_dist=True)
    assert has_wide_moments(tmp_path) == (state_dtype is None)


def test_a_second_run_does_not_replay_the_rounding_noise(tmp_path):
    recipe, how = [falling(3)], {"max_grad_norm": 0, "max_steps": 3}
    given = {"recipe": recipe, "optimizer_kwargs": {"state_dtype": torch.bfloat16}}
    trainer = train(tmp_path, None, "llama", given=given, **how)
    table = trainer.optimizer.optimizer._engine.table
    first = table.seed

    trainer.train()

    assert table.seed not in (first, None)
