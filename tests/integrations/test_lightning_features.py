"""Lightning's hooks, callbacks and finders, each against Lightning's own class with torch's SGD."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

import gradweld as gw
from gradweld.integrations.lightning import LightningModule
from tests.integrations import task
from tests.integrations.task import CLIP, WINDOW, assert_near
from tests.integrations.test_lightning import Module, Rows, fit, fp16, make_trainer
from tests.models import batch, flat, loss_on, make_net

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def slowing(updates):
    return 1 / (1 + updates)


class Stock(pl.LightningModule):
    """Its subclasses' hooks run under both optimizers."""

    def __init__(self, scheduled=False):
        super().__init__()
        self.net, self.scheduled, self.lr, self.seen = make_net(), scheduled, 0.1, []

    def training_step(self, data, number):
        loss = loss_on(self.net, data)
        return self.weighted(loss, len(data[0])) if isinstance(self, LightningModule) else loss

    def validation_step(self, data, number): ...

    def trained(self):
        return [p for p in self.parameters() if p.requires_grad]

    def configure_optimizers(self):
        if isinstance(self, LightningModule):
            rate = (lambda updates: self.lr * slowing(updates)) if self.scheduled else self.lr
            return gw.Optimizer(self.trained(), gw.sgd(rate, momentum=0.9), loss_scale=64)
        opt = torch.optim.SGD(self.trained(), self.lr, momentum=0.9)
        schedulers = [{"scheduler": LambdaLR(opt, slowing), "interval": "step"}]
        return [opt], schedulers * self.scheduled


def ours(kind=Stock, **how):
    return type("Ours", (kind, LightningModule), {})(**how)


def both(kind=Stock, make_options=dict, **how):
    """Ours trains on ragged micro-batches, and the stock module on whole batches."""
    whole = {"batches": task.whole_batches(), "accumulate_grad_batches": 1}
    return fit(ours(kind, **how), **make_options()), fit(kind(**how), **whole, **make_options())


def assert_alike(module, stock):
    assert_near(flat(module), flat(stock), flat(type(stock)()))
    assert module.seen == pytest.approx(stock.seen, rel=1e-6)


def note_norm(module, *_):
    module.seen.append(float(grad_norm(module, 2).get("grad_2.0_norm_total", 0)))


def edit(module, *_, **__):
    note_norm(module)
    nn.utils.clip_grad_norm_(module.parameters(), CLIP)
    module.net.norm.bias.grad = None


@pytest.mark.parametrize(
    ("hook", "action"),
    [
        ("on_before_optimizer_step", edit),
        ("configure_gradient_clipping", edit),
        ("on_after_backward", edit),
        ("on_train_batch_end", note_norm),
        ("on_before_zero_grad", note_norm),
    ],
)
def test_a_hook_has_the_true_gradient(hook, action):
    def at_the_end_of_a_window(self, *args, **kwargs):
        if hook == "on_before_zero_grad" or not self.trainer.fit_loop._should_accumulate():
            action(self)

    module, stock = both(type("Hooked", (Stock,), {hook: at_the_end_of_a_window}))
    assert len(stock.seen) == 3
    assert_alike(module, stock)


def test_so_has_a_callback():
    def options():
        hook = lambda trainer, module, optimizer: edit(module)  # noqa: E731
        return {"callbacks": [callbacks.LambdaCallback(on_before_optimizer_step=hook)]}

    assert_alike(*both(make_options=options))


def test_without_a_hook_no_pass_is_spent_on_unscaling(monkeypatch):
    monkeypatch.setattr(gw.Optimizer, "unscale", lambda _: pytest.fail("it was called"))
    fit(ours(), gradient_clip_val=CLIP, enable_progress_bar=True)


def test_a_hook_may_drop_a_gradient_after_each_backward_pass():
    class Dropping(Stock):
        def on_after_backward(self):
            self.net.head.bias.grad = None
            self.net.norm.bias.grad.zero_()

    assert_alike(*both(Dropping))


def test_optimizer_step_may_set_the_rate():
    class WarmingUp(Stock):
        def optimizer_step(self, epoch, number, optimizer, closure):
            optimizer.step(closure=closure)
            note_norm(self)
            for group in self.optimizers().param_groups:
                group["lr"] /= 2

    assert_alike(*both(WarmingUp))


def even_batches():
    """A finder counts batches, so both modules get the same ones."""
    return [batch(seed, 6) for seed in range(8)]


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("as_callback", [False, True])
def test_the_rate_finder(as_callback, scheduled, tmp_path):
    def run(module):
        search = {"min_lr": 1e-3, "max_lr": 0.5, "update_attr": not (scheduled and as_callback)}
        finder = callbacks.LearningRateFinder(num_training_steps=14, **search)
        options = {"default_root_dir": tmp_path, "accumulate_grad_batches": 2, "max_epochs": 4}
        trainer = make_trainer(callbacks=[finder] * as_callback, **options)
        data = DataLoader(even_batches(), batch_size=None)
        found = as_callback or Tuner(trainer).lr_find(module, data, num_training=14, **search)
        trainer.fit(module, data)
        results = (finder.optimal_lr if as_callback else found).results
        module.seen = [*results["lr"], *results["loss"], module.lr]
        return module

    stock = run(Stock(scheduled))
    assert len(stock.seen) == 29
    assert_alike(run(ours(scheduled=scheduled)), stock)


def test_a_finder_in_the_middle_of_a_run_leaves_the_average_in_use(tmp_path):
    class Finder(callbacks.LearningRateFinder):
        def on_fit_start(self, *_): ...

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch < 2:
                self.lr_find(trainer, module)

    finder = Finder(num_training_steps=2, update_attr=False)
    options = {"callbacks": [finder], "default_root_dir": tmp_path, "max_epochs": 3}
    module = fit(Module(task.full_recipe(), loss_scale=8), plugins=fp16(), **options)
    assert not torch.equal(module.evaluated, flat(module))
    with module.opt.averaged():
        assert torch.equal(module.evaluated, flat(module))


def test_the_batch_size_finder(tmp_path):
    class Hungry(Stock):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(TensorDataset(*batch(0, 48)), batch_size=self.batch_size)

        val_dataloader = train_dataloader

        def on_after_backward(self):
            if self.batch_size > 8:
                raise RuntimeError("CUDA out of memory.")

    def run(module):
        trainer = make_trainer(default_root_dir=tmp_path, accumulate_grad_batches=1)
        module.seen.append(Tuner(trainer).scale_batch_size(module))
        trainer.fit(module)
        return module

    assert_alike(run(ours(Hungry)), run(Hungry()))


class WithBackbone(Stock):
    @property
    def backbone(self):
        return self.net.hidden


class Freezing(WithBackbone):
    def configure_optimizers(self):
        return gw.Optimizer(self, [gw.freeze("net.hidden.*"), gw.sgd(0.1, momentum=0.9)])


class Unfreezing(callbacks.BackboneFinetuning):
    def on_train_start(self, trainer, module):
        # After a restart, Lightning restores the groups but leaves the layers frozen.
        if trainer.current_epoch > 1:
            self.make_trainable(module.backbone)


@pytest.mark.parametrize("kind", [WithBackbone, Freezing])
def test_a_fine_tuning_schedule_and_its_restart(kind, tmp_path):
    def options(epochs=3):
        return {"callbacks": [Unfreezing(1)], "max_epochs": epochs}

    module = fit(ours(kind), **options())
    assert len(module.trainer.optimizers[0].param_groups) == 2
    whole = {"batches": task.whole_batches(), "accumulate_grad_batches": 1}
    assert_alike(module, fit(WithBackbone(), **whole, **options()))

    fit(ours(kind), **options(2)).trainer.save_checkpoint(tmp_path / "saved")
    assert torch.equal(flat(fit(ours(kind), tmp_path / "saved", **options())), flat(module))


def pruning(**how):
    return callbacks.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"], **how)


CALLBACKS = {
    "pruning": pruning,
    "swa": lambda: callbacks.StochasticWeightAveraging(0.02, 2, annealing_epochs=2),
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.5),
}


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks_that_change_the_weights(name, scheduled):
    if name == "ema" and not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("it came with Lightning 2.6")

    def options():
        return {"callbacks": [CALLBACKS[name]()], "max_epochs": 4}

    module, stock = both(make_options=options, scheduled=scheduled)
    assert_alike(module, stock)


def test_swa_recomputes_the_statistics_of_batch_norm():
    class Normed(Stock):
        def __init__(self):
            super().__init__()
            self.net.norm = nn.BatchNorm1d(19).double()

    def run(module):
        options = {"callbacks": [CALLBACKS["swa"]()], "max_epochs": 3, "accumulate_grad_batches": 2}
        module.seen = fit(module, batches=even_batches(), **options).net.norm.running_var.tolist()
        return module

    assert_alike(run(ours(Normed)), run(Normed()))


def test_an_optimizer_with_nothing_to_train_is_refused():
    class Misplaced(Stock):
        def trained(self):
            return list(self.net.head.requires_grad_(False).parameters())

    with pytest.raises(gw.RecipeError, match="owns none of the trainable parameters"):
        fit(ours(Misplaced))


def test_pruning_beside_an_average_must_keep_its_masks():
    with pytest.raises(gw.RecipeError, match="make_pruning_permanent=False"):
        fit(Module(task.full_recipe()), callbacks=[pruning()])
    masks = pruning(make_pruning_permanent=False)
    module = fit(Module(task.full_recipe()), callbacks=[masks], max_epochs=2)
    with module.opt.averaged():
        loss_on(module.net, batch(0))
        assert module.net.hidden.weight.eq(0).double().mean() > 0.2


def test_the_rate_monitor_shows_a_recipes_schedule_in_time():
    def options():
        return {"callbacks": [callbacks.LearningRateMonitor("step")], "logger": Rows()}

    module, stock = both(make_options=options, scheduled=True)
    for each in module, stock:
        rates = {v for row in each.logger.rows for key, v in row.items() if key.startswith("lr-")}
        assert sorted(rates) == pytest.approx([0.1 / 3, 0.05, 0.1])


def test_the_accumulation_scheduler():
    schedule = callbacks.GradientAccumulationScheduler({0: WINDOW, 1: 1})
    module = fit(ours(), callbacks=[schedule], accumulate_grad_batches=1, max_epochs=2)
    expected = task.plain_torch("sgd", task.whole_batches() + task.micro_batches())
    task.assert_trained(module, expected)


def test_a_batch_may_be_left_out():
    class Skipping(Stock):
        def training_step(self, data, number):
            return None if number == WINDOW - 1 else super().training_step(data, number)

        on_before_optimizer_step = note_norm

    first = tuple(map(torch.cat, zip(*task.micro_batches()[: WINDOW - 1], strict=True)))
    expected = task.plain_torch("sgd", [first, *task.whole_batches()[1:]])
    module = fit(ours(Skipping))
    task.assert_trained(module, expected)
    assert module.seen == pytest.approx(expected.norms)
