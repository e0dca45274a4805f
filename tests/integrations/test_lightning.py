import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import gradweld as gw
from gradweld.integrations.lightning import LightningModule
from tests.integrations import ranks, task
from tests.integrations.task import CLIP, RULES, WINDOW, assert_near, assert_trained, plain_torch
from tests.models import flat, loss_on, make_net

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, *args, **kwargs): ...


def with_scheduler(opt):
    scheduler = {"scheduler": LambdaLR(opt, task.halving), "interval": "step"}
    return {"optimizer": opt, "lr_scheduler": scheduler}


class Module(LightningModule):
    def __init__(self, recipe=(), *, scheduled=False, poisoned=None, reduction="mean", **options):
        super().__init__()
        self.net, self.recipe, self.options = make_net(), recipe, options
        self.scheduled, self.poisoned, self.reduction = scheduled, poisoned, reduction
        self.evaluated, self.batches = None, 0

    def training_step(self, data, number):
        self.batches += 1
        loss = loss_on(self.net, data, self.reduction)
        if number == self.poisoned and ranks.rank() == 0:
            loss = loss * math.inf
        return self.weighted(loss, len(data[0]), summed=self.reduction == "sum")

    def validation_step(self, data, number):
        self.evaluated = flat(self)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        self.opt = gw.Optimizer(self, self.recipe, **self.options)
        return with_scheduler(self.opt) if self.scheduled else self.opt


def loader(batches=None):
    return DataLoader(task.micro_batches() if batches is None else batches, batch_size=None)


def strategy(**options):
    if ranks.size() == 1:
        return "auto"
    return DDPStrategy(cluster_environment=LightningEnvironment(), **options)


def make_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "devices": ranks.size(),
        "max_epochs": 1,
        "accumulate_grad_batches": WINDOW,
        "logger": Rows(),
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "strategy": strategy(),
    }
    return pl.Trainer(**defaults | options)


def fit(module, ckpt_path=None, batches=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(module, loader(batches), loader(task.micro_batches()[:1]), ckpt_path=ckpt_path)
    return module


def fp16(**scaler):
    # The string "16-mixed" means bf16 on a CPU.
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **scaler))]


@pytest.mark.parametrize(
    ("rule", "reduction"), [("sgd", "mean"), ("sgd", "sum"), ("adamw", "mean")]
)
def test_ragged_batches_and_a_short_last_window_give_the_big_batch(rule, reduction):
    assert_trained(fit(Module([RULES[rule].ours()], reduction=reduction)), plain_torch(rule))


def test_backward_may_retain_the_graph_and_a_hook_may_unscale():
    class Editing(Module):
        def backward(self, loss):
            super().backward(loss, retain_graph=True)
            assert torch.autograd.grad(loss, self.net.head.bias)[0].any()

        def on_before_optimizer_step(self, optimizer):
            self.opt.unscale()
            torch.nn.utils.clip_grad_norm_(self.parameters(), CLIP)

    module = fit(Editing([RULES["sgd"].ours()], loss_scale=1024))
    assert_trained(module, plain_torch("sgd", clip=task.by_norm))


def test_without_a_weight_a_short_window_divides_by_what_arrived():
    class Unweighted(Module):
        def training_step(self, data, number):
            return loss_on(self.net, data)

        def validation_step(self, data, number):
            self.weighted(loss_on(self.net, data), 0)

    batches = task.micro_batches()[:1]
    module = fit(Unweighted([RULES["sgd"].ours()]), batches=batches)
    assert_trained(module, plain_torch("sgd", batches))


def test_a_full_recipe_is_averaged_and_logged():
    module = fit(Module(task.full_recipe()), val_check_interval=3)
    expected = plain_torch("adamw", clip=task.by_norm, schedule=task.halving)
    assert_trained(module, expected)
    assert_near(module.evaluated, expected.averaged, expected.start)
    rows = [row for row in module.logger.rows if "gradweld/weight" in row]
    assert [row["gradweld/grad_norm"] for row in rows] == pytest.approx(expected.norms)
    assert [row["gradweld/weight"] for row in rows] == [len(x) for x, _ in task.whole_batches()]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_after_fitting_is_averaged_unless_turned_off(stage):
    module = fit(Module(task.full_recipe()))
    averaged, module.evaluated = module.evaluated, None
    getattr(module.trainer, stage)(module, loader())
    assert torch.equal(module.evaluated, averaged)
    module.use_averaged = False
    getattr(module.trainer, stage)(module, loader())
    assert torch.equal(module.evaluated, flat(module))
    assert not torch.equal(averaged, flat(module))


def test_an_error_in_validation_leaves_the_live_weights():
    class Failing(Module):
        def validation_step(self, data, number):
            raise KeyError

    module = Failing(task.full_recipe())
    with pytest.raises(KeyError):
        fit(module, num_sanity_val_steps=0)
    assert_trained(module, plain_torch("adamw", clip=task.by_norm, schedule=task.halving))


def test_resume_is_exact_and_checkpoints_export_the_average(tmp_path):
    def make():
        return Module(task.full_recipe(), loss_scale="dynamic")

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
    unbroken = fit(make(), max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    resumed = fit(make(), tmp_path / "epoch=0.ckpt", max_epochs=2)
    # A run from the start would end with the same weights.
    assert 2 * resumed.batches == unbroken.batches > 0
    assert torch.equal(flat(resumed), flat(unbroken))
    assert torch.equal(resumed.evaluated, unbroken.evaluated)

    unbroken.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    for name in ("epoch=1.ckpt", "weights.ckpt"):
        assert torch.equal(flat(Module.load_from_checkpoint(tmp_path / name)), unbroken.evaluated)

    # An earlier checkpoint is judged by its own average, not by the optimizer's last one.
    unbroken.trainer.test(unbroken, loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    first = plain_torch("adamw", clip=task.by_norm, schedule=task.halving)
    assert_near(unbroken.evaluated, first.averaged, first.start)


@pytest.mark.parametrize(
    ("algorithm", "limit", "torchs"),
    [("norm", CLIP, task.by_norm), ("value", CLIP / 10, task.by_value)],
)
def test_the_hosts_clip_acts_on_the_true_gradient(algorithm, limit, torchs):
    module = Module([RULES["sgd"].ours()], loss_scale="dynamic")
    fit(module, gradient_clip_val=limit, gradient_clip_algorithm=algorithm, plugins=fp16())
    assert_trained(module, plain_torch("sgd", clip=torchs))


def test_a_skipped_step_moves_neither_schedule_nor_average():
    recipe = [RULES["sgd"].ours(), gw.ema(0.5, debias=False)]
    module = fit(Module(recipe, scheduled=True, poisoned=1, loss_scale="dynamic"), plugins=fp16())
    expected = plain_torch("sgd", task.whole_batches()[1:], schedule=task.halving)
    assert_trained(module, expected)
    assert_near(module.evaluated, expected.averaged, expected.start)
    assert (module.opt.report.skips, module.opt.report.loss_scale) == (1, 2.0**15)


class OwnCallbacks(Module):
    def configure_callbacks(self):
        return []


class OwnBackward(Module):
    def backward(self, loss):
        loss.backward()


class OwnClip(Module):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.5)


@pytest.mark.parametrize(
    ("kind", "own", "options", "message"),
    [
        (Module, {}, {"gradient_clip_val": 1.0}, "gradient_clip_val=1.0 would clip again"),
        (OwnClip, {}, {}, "gradient_clip_val=0.5 would clip again"),
        (Module, {"scheduled": True}, {}, "has a schedule in the recipe"),
        (Module, {}, {"callbacks": [StochasticWeightAveraging(0.1)]}, "so would Stochastic"),
        (Module, {}, {"plugins": fp16()}, 'loss_scale="dynamic"'),
        (Module, {"loss_scale": 4}, {"plugins": fp16(init_scale=8)}, "so has a GradScaler"),
        (OwnCallbacks, {}, {}, r"super\(\).configure_callbacks"),
        (OwnBackward, {}, {}, r"super\(\).backward"),
    ],
)
def test_refusals(kind, own, options, message):
    module = kind(task.full_recipe(), **own)
    with pytest.raises(gw.RecipeError, match=message):
        fit(module, **options)
    assert torch.equal(flat(module), flat(make_net()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "fp16"])
def test_without_the_adapter_the_result_is_torchs(precision):
    class Plain(pl.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.net, self.make = make_net(torch.float32), make

        def training_step(self, data, number):
            return loss_on(self.net, data)

        def validation_step(self, data, number): ...

        def configure_optimizers(self):
            return with_scheduler(self.make(self.parameters(), lr=0.1, eps=1e-3))

    def train(make):
        how = {"plugins": fp16(init_scale=64)} if precision == "fp16" else {"precision": precision}
        # One update, since 16-bit rounding would magnify the last bit in which the weights differ.
        batches = task.micro_batches()[: None if precision == "32-true" else WINDOW]
        return flat(fit(Plain(make), batches=batches, gradient_clip_val=CLIP, **how))

    start = flat(make_net(torch.float32))
    assert_near(train(gw.optim.AdamW), train(torch.optim.AdamW), start, 2e-5)


@pytest.mark.parametrize("automatic", [True, False])
def test_a_further_loss_of_a_batch_adds_to_the_first(automatic):
    class Twice(Module):
        automatic_optimization = automatic

        def training_step(self, data, number):
            loss = super().training_step(data, number)
            if automatic:
                return loss
            self.manual_backward(loss)
            if number % WINDOW == WINDOW - 1 or number == len(task.SIZES) - 1:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def backward(self, loss):
            super().backward(loss / 4, retain_graph=True)
            super().backward(loss * 0.75)

    module = fit(Twice([RULES["sgd"].ours()]), accumulate_grad_batches=WINDOW if automatic else 1)
    assert_trained(module, plain_torch("sgd"))


def test_a_resume_takes_the_keywords_of_load_state_dict(tmp_path):
    fit(Module([RULES["sgd"].ours()], scheduled=True)).trainer.save_checkpoint(tmp_path / "a.ckpt")
    module = Module([RULES["sgd"].ours(0.01), gw.ema(0.5)], scheduled=True)
    with pytest.raises(gw.CheckpointError, match=r"load_options = dict\(strict=False\)"):
        fit(module, tmp_path / "a.ckpt", max_epochs=2)
    module.load_options = {"strict": False, "hyperparameters": False}
    fit(module, tmp_path / "a.ckpt", max_epochs=2)

    def schedule(updates):
        return task.halving(updates) / (10 if updates > 2 else 1)

    assert_trained(module, plain_torch("sgd", task.whole_batches() * 2, schedule=schedule))


def on_each_rank(folder):
    test_ragged_batches_and_a_short_last_window_give_the_big_batch("sgd", "mean")
    test_a_full_recipe_is_averaged_and_logged()
    test_the_hosts_clip_acts_on_the_true_gradient("norm", CLIP, task.by_norm)
    test_a_skipped_step_moves_neither_schedule_nor_average()
    test_resume_is_exact_and_checkpoints_export_the_average(folder / "saved")
    test_without_the_adapter_the_result_is_torchs("32-true")
    with pytest.raises(gw.RecipeError, match="comes too late"):
        fit(Module([gw.freeze("*.bias", stop_gradient=True), gw.sgd(0.1)]))


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_clip_has_the_true_gradient_when_the_last_batch_gives_no_loss():
    class Skipping(Module):
        def training_step(self, data, number):
            return None if number == WINDOW - 1 else super().training_step(data, number)

    batches = task.micro_batches()[:WINDOW]
    module = fit(Skipping([RULES["sgd"].ours()]), batches=batches, gradient_clip_val=CLIP)

    whole = tuple(map(torch.cat, zip(*batches[:-1], strict=True)))
    assert_trained(module, plain_torch("sgd", [whole], clip=task.by_norm))
