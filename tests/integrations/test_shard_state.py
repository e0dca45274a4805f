"""`shard_state=True` under each host's DDP, whose checkpoints only rank 0 writes."""

import pytest
import torch

import gradweld as gw
from tests.integrations import ranks, task, test_lightning, test_transformers
from tests.integrations.task import WINDOW, assert_near
from tests.integrations.test_accelerate import Loop
from tests.models import flat, make_net


def recipe():
    return [
        gw.shampoo(lr=0.01, on=gw.matrices),
        task.RULES["adamw"].ours(0.01),
        gw.ema(0.5, debias=False),
    ]


def assert_is_sharded(opt):
    shares = [state["exp_avg"] for state in opt.state.values() if "exp_avg" in state]
    assert any(hasattr(share, "to_local") for share in shares)


def in_accelerate(folder):
    first = Loop(recipe(), shard_state=True).run(range(WINDOW))
    first.accelerator.save_state(folder)
    first.accelerator.wait_for_everyone()
    resumed = Loop(recipe(), shard_state=True)
    resumed.accelerator.load_state(folder)
    resumed.run(range(WINDOW, len(task.SIZES)))
    assert_is_sharded(resumed.opt)
    assert_near(flat(resumed.model), flat(Loop(recipe()).run().model), flat(make_net()), 1e-6)


def in_lightning(folder):
    def fit(*args, epochs, **options):
        module = test_lightning.Module(recipe(), **options)
        return test_lightning.fit(module, *args, max_epochs=epochs)

    fit(epochs=1, shard_state=True).trainer.save_checkpoint(folder / "saved.ckpt")
    resumed, plain = fit(folder / "saved.ckpt", epochs=2, shard_state=True), fit(epochs=2)
    assert_is_sharded(resumed.opt)
    assert_near(flat(resumed), flat(plain), flat(make_net()), 1e-6)
    assert_near(resumed.evaluated, plain.evaluated, flat(make_net()), 1e-6)


def in_trainer(folder):
    given = {"recipe": recipe(), "optimizer_kwargs": {"shard_state": True}}
    unbroken = test_transformers.train(
        folder, None, given=given, save_steps=1, save_strategy="steps"
    )
    unbroken.accelerator.wait_for_everyone()
    resumed = test_transformers.train(folder, None, given=given, resume=folder / "checkpoint-1")
    assert_is_sharded(resumed.optimizer)
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


def on_each_rank(folder):
    for check in in_accelerate, in_lightning, in_trainer:
        check(folder / check.__name__)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
