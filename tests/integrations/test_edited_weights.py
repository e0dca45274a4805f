"""Weights that were loaded or edited after the last update are the ones to evaluate and save."""

import pytest
import torch
import transformers as hf
from lightning.pytorch import Callback

import gradweld as gw
from tests.integrations import ranks, task
from tests.integrations import test_lightning as lightning
from tests.integrations import test_transformers as trainer
from tests.integrations.task import RULES, assert_near
from tests.integrations.test_transformers import BARE, TOLERANCE, exported
from tests.models import flat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def last(model):
    return list(model.parameters())[-1]


EDITS = {
    "load": lambda model: model.load_state_dict({k: v / 2 for k, v in model.state_dict().items()}),
    "load the same": lambda model: model.load_state_dict(model.state_dict()),
    "in place": lambda model: last(model).detach().mul_(2),
    "through data": lambda model: last(model).data.neg_(),
    "new data": lambda model: setattr(last(model), "data", last(model).data.flip(0)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_trainer_keeps_them(edit, tmp_path):
    run = trainer.train(tmp_path, task.full_recipe())
    EDITS[edit](run.model)
    weights = flat(run.model)
    with run.optimizer.averaged():
        pass

    run.save_model(tmp_path / "saved")

    assert torch.equal(exported(tmp_path / "saved"), weights)
    loss = trainer.loss_at(weights, trainer.collate(trainer.examples()[:2]))
    assert run.evaluate()["eval_loss"] == pytest.approx(loss)


def test_a_look_at_the_average_and_a_cast_are_no_edits(tmp_path):
    run, expected = trainer.train(tmp_path, task.full_recipe()), trainer.expect_full()
    with run.optimizer.averaged():
        pass
    run.evaluate()
    run.model.float()

    run.save_model(tmp_path / "saved")

    assert_near(exported(tmp_path / "saved"), expected.averaged, expected.start, TOLERANCE)


def test_a_hook_that_edits_one_weight_leaves_the_others_averaged(tmp_path):
    class Clamping(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            last(model).detach().clamp_(-1e9, 1e9)

    run = trainer.train(tmp_path, task.full_recipe(), given={"callbacks": [Clamping()]})
    run.save_model(tmp_path / "saved")

    expected, size = trainer.expect_full(), last(run.model).numel()
    mixed = torch.cat([expected.averaged[:-size], expected.live[-size:]])
    assert_near(exported(tmp_path / "saved"), mixed, expected.start, TOLERANCE)


def test_a_second_run_from_loaded_weights_averages_only_itself(tmp_path):
    recipe = [gw.sgd(0.1), gw.ema(0.5, debias=False)]
    run = trainer.train(tmp_path, recipe, **BARE)
    run.save_model(tmp_path / "first")
    run.model.load_state_dict(trainer.make_model().state_dict())

    run.train()

    run.save_model(tmp_path / "second")
    run.accelerator.wait_for_everyone()
    first, second = exported(tmp_path / "first"), exported(tmp_path / "second")
    assert_near(second, first, flat(trainer.make_model()), TOLERANCE)
    assert not torch.equal(second, flat(run.model))


@pytest.mark.parametrize("edit", EDITS)
def test_lightning_keeps_them(edit, tmp_path):
    module = lightning.fit(lightning.Module(task.full_recipe()))
    EDITS[edit](module)
    weights = flat(module)
    for stage in ("validate", "test", "predict"):
        module.evaluated = None
        getattr(module.trainer, stage)(module, lightning.loader())
        assert torch.equal(module.evaluated, weights)
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt")
    saved = lightning.Module.load_from_checkpoint(tmp_path / "saved.ckpt")
    assert torch.equal(flat(saved), weights)


def test_lightning_validates_what_a_callback_has_loaded():
    class Loading(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, number):
            if number == len(task.SIZES) - 1:
                EDITS["load"](module)

    module = lightning.fit(
        lightning.Module([RULES["sgd"].ours(), gw.ema(0.5)]), callbacks=[Loading()]
    )
    assert torch.equal(module.evaluated, flat(module))


def on_each_rank(folder):
    # DDP writes into the weights whenever it wraps them.
    lightning.test_evaluation_after_fitting_is_averaged_unless_turned_off("test")
    test_lightning_keeps_them("load the same", folder)
    test_a_second_run_from_loaded_weights_averages_only_itself(folder)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
