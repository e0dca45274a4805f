"""Each host's FSDP2 on two CPU processes, against plain torch in one on the whole batches."""

import functools
from contextlib import contextmanager
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers as hf
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import gradweld as gw
from gradweld.integrations.accelerate import Accelerator
from tests.integrations import ranks, task
from tests.integrations import test_lightning as lightning
from tests.integrations import test_several_optimizers as several
from tests.integrations import test_transformers as trainer
from tests.integrations.task import CLIP, RULES, WINDOW, assert_near, plain_torch
from tests.integrations.test_accelerate import numbers_of_batches
from tests.integrations.test_trainer_building import ADAMW
from tests.models import flat, loss_on, make_net


def gathered(model):
    """The weights, which must be sharded."""
    values = list(model.state_dict(keep_vars=True).values())
    assert all(isinstance(value, DTensor) for value in values)
    return torch.cat([value.detach().full_tensor().flatten() for value in dict.fromkeys(values)])


def expect_full():
    return plain_torch("adamw", clip=task.by_norm, schedule=task.halving)


@contextmanager
def fsdp2_on_a_cpu():
    """Accelerate turns FSDP on only for accelerators. Nothing else in its FSDP2 needs one."""
    start = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    patch = mock.patch.object(accelerate.state.AcceleratorState, "__init__", with_fsdp)
    with patch, mock.patch.dict("os.environ"):
        yield
    task.reset_accelerate()


def sharding_accelerator(**plugin):
    task.reset_accelerate()
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=90, **plugin
    )
    return Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, fsdp_plugin=plugin)


def run(accelerator, model, opts, numbers=None, clips=False):
    batches = task.micro_batches()
    for number in numbers_of_batches(numbers):
        with accelerator.accumulate(model):
            accelerator.backward(loss_on(model, batches[number]), len(batches[number][0]))
            if clips and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            for opt in opts:
                opt.step()
                opt.zero_grad()


def in_accelerate(folder):
    def prepared(recipe, **plugin):
        accelerator, net = sharding_accelerator(**plugin), make_net()
        return accelerator, *accelerator.prepare(net, gw.Optimizer(net, recipe, loss_scale=8))

    expected = expect_full()
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        accelerator, model, opt = prepared(task.full_recipe(), state_dict_type=kind)
        run(accelerator, model, [opt], range(WINDOW))
        accelerator.save_state(folder / kind)
        accelerator, model, opt = prepared(task.full_recipe(), state_dict_type=kind)
        accelerator.load_state(folder / kind)
        run(accelerator, model, [opt], range(WINDOW, len(task.SIZES)))
        assert_near(gathered(model), expected.live, expected.start)
        with opt.averaged():
            assert_near(gathered(model), expected.averaged, expected.start)

    accelerator, model, opt = prepared([RULES["sgd"].ours()])
    run(accelerator, model, [opt], clips=True)
    assert_near(gathered(model), plain_torch("sgd", clip=task.by_norm).live, expected.start)

    accelerator, model, opt = prepared([gw.freeze("head.*"), RULES["sgd"].ours()])
    opt.unfreeze("head.*")
    run(accelerator, model, [opt])
    assert_near(gathered(model), plain_torch("sgd").live, expected.start)

    accelerator = sharding_accelerator()
    model = accelerator.prepare(make_net())
    run(
        accelerator, model, [accelerator.prepare_optimizer(gw.Optimizer(model, task.full_recipe()))]
    )
    assert_near(gathered(model), expected.live, expected.start)

    for clip in ("none", "all"):
        accelerator, net = sharding_accelerator(), make_net()
        opts = several.optimizers_for(several.halves(net), ("gw", "gw"))
        model, *opts = accelerator.prepare(net, *opts)
        run(accelerator, model, opts, clips=clip == "all")
        assert_near(
            gathered(model), several.one_loss_in_torch(several.CLIPPED[clip]), expected.start
        )


def in_trainer(folder):
    config = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
    train = functools.partial(trainer.train, recipe=None, fsdp=True, fsdp_config=config)
    close = functools.partial(assert_near, tolerance=trainer.TOLERANCE)
    expected, ranking = trainer.expect_full(), iter([1, 3, 2])
    given = {"recipe": task.full_recipe()}

    unbroken = train(folder / "a", given=given, save_strategy="steps", save_steps=1)
    close(gathered(unbroken.model), expected.live, expected.start)
    unbroken.save_model(folder / "averaged")
    unbroken.accelerator.wait_for_everyone()
    close(trainer.exported(folder / "averaged"), expected.averaged, expected.start)
    resumed = train(folder / "b", given=given, resume=folder / "a/checkpoint-1")
    assert torch.equal(gathered(resumed.model), gathered(unbroken.model))

    best = train(
        folder / "c",
        given=given | {"compute_metrics": lambda _: {"score": next(ranking)}},
        **dict.fromkeys(("eval_strategy", "save_strategy"), "steps"),
        **dict.fromkeys(("eval_steps", "save_steps"), 1),
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    batches = trainer.whole_batches(trainer.examples())[:2]
    second = trainer.expect("adamw", batches=batches, clip=task.by_norm, schedule=task.halving)
    close(gathered(best.model), second.averaged, second.start)

    ours, stock = (
        train(folder, kind="llama", host=h, **ADAMW) for h in (trainer.Trainer, hf.Trainer)
    )
    assert ours.optimizer.report.updates == 3
    close(gathered(ours.model), gathered(stock.model), flat(trainer.make_model("llama")))


def with_adapters():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(trainer.make_model("llama"), config).double()


def adapters_beside_a_model_that_was_sharded_at_load(folder):
    """As `from_pretrained(distributed_config=...)` leaves it, which needs an accelerator."""
    batches = trainer.whole_batches(trainer.examples("llama"))
    expected = plain_torch("sgd", batches, model=with_adapters(), loss=trainer.own_loss)
    model = with_adapters()
    adapters = {p for p in model.parameters() if p.requires_grad}
    fully_shard(base := model.get_base_model(), ignored_params=adapters)
    model.is_distributed_loading_by_transformers = True
    base.config.distributed_config = mock.Mock(dp_replicate_size=1)
    model.set_requires_gradient_sync = base.set_requires_gradient_sync
    arguments = hf.TrainingArguments(**trainer.settings(folder, max_grad_norm=0))
    arguments.lr_scheduler_type = "constant"
    data = {"train_dataset": trainer.examples("llama"), "data_collator": trainer.collate}

    trainer.Trainer(model, arguments, recipe=[RULES["sgd"].ours()], **data).train()

    found = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    assert_near(flat(found), expected.live, expected.start, tolerance=trainer.TOLERANCE)


def sharded(kind):
    class Sharded(kind):
        def configure_model(self):
            if not isinstance(self.net.head.weight, DTensor):
                for module in self.net.hidden, self.net:
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def validation_step(self, data, number):
            self.evaluated = gathered(self)
            loss_on(self.net, data)

    return Sharded


def in_lightning(folder):
    def fit(module, *args, distributed=True, **options):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
        strategy.cluster_environment = lightning.LightningEnvironment()
        return lightning.fit(module, *args, strategy=strategy, **options)

    kind, expected = sharded(lightning.Module), expect_full()
    unbroken = fit(kind(task.full_recipe()), max_epochs=2)
    for distributed in (True, False):
        module = fit(kind(task.full_recipe()), distributed=distributed)
        assert_near(gathered(module), expected.live, expected.start)
        assert_near(module.evaluated, expected.averaged, expected.start)
        module.trainer.save_checkpoint(path := folder / f"{distributed}.ckpt")
        resumed = fit(kind(task.full_recipe()), path, distributed=distributed, max_epochs=2)
        assert 2 * resumed.batches == unbroken.batches
        assert torch.equal(gathered(resumed), gathered(unbroken))
        assert torch.equal(resumed.evaluated, unbroken.evaluated)
    module.trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    exported = lightning.Module.load_from_checkpoint(folder / "weights.ckpt")
    assert_near(flat(exported), expected.averaged, expected.start)

    module = fit(kind([RULES["sgd"].ours()], loss_scale=8), gradient_clip_val=CLIP)
    assert_near(gathered(module), plain_torch("sgd", clip=task.by_norm).live, expected.start)
    module = fit(sharded(several.Manual)(), accumulate_grad_batches=1)
    assert_near(gathered(module), several.one_loss_in_torch(None), expected.start)


def on_each_rank(folder):
    adapters_beside_a_model_that_was_sharded_at_load(folder)
    task.reset_accelerate()
    in_lightning(folder)
    with fsdp2_on_a_cpu():
        in_accelerate(folder)
        in_trainer(folder)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
