import copy
import math
from contextlib import nullcontext

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

import gradweld as gw
from gradweld.integrations.accelerate import Accelerator
from tests.integrations import ranks, task
from tests.integrations.task import CLIP, RULES, WINDOW, assert_near, assert_trained, plain_torch
from tests.models import flat, loss_on, make_net


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append(values)


def numbers_of_batches(numbers=None):
    """A prepared loader ends the last window. It must not deal these batches out again."""
    numbers = numbers or range(len(task.SIZES))
    return accelerate.data_loader.DataLoaderShard(numbers, batch_size=None)


class Loop:
    """The loop of Accelerate's own guide, with a weight."""

    def __init__(self, recipe, *, scheduled=False, scaler=None, **options):
        task.reset_accelerate()
        self.tracker = Tracker()
        self.accelerator = accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=WINDOW,
            log_with=[self.tracker],
        )
        accelerator.init_trackers("test")
        # Accelerate makes a scaler only for a GPU.
        accelerator.scaler = scaler
        model = make_net()
        opt = gw.Optimizer(model, recipe, **options)
        # A prepared scheduler moves once for each process.
        scheduler = LambdaLR(opt, lambda n: task.halving(n // ranks.size())) if scheduled else None
        self.model, self.opt, self.scheduler = accelerator.prepare(model, opt, scheduler)

    def run(self, numbers=None, *, clip=None, poisoned=None):
        accelerator, batches = self.accelerator, task.micro_batches()
        for number in numbers_of_batches(numbers):
            data = batches[number]
            with accelerator.accumulate(self.model):
                loss = loss_on(self.model, data)
                if number == poisoned and ranks.rank() == 0:
                    loss = loss * math.inf
                accelerator.backward(loss, weight=len(data[0]))
                if clip is not None:
                    clip(accelerator, self.model.parameters())
                self.opt.step()
                if self.scheduler is not None:
                    self.scheduler.step()
                self.opt.zero_grad()
            if accelerator.sync_gradients:
                accelerator.log({"loss": loss.item()})
        return self


def clip_norm(accelerator, parameters):
    accelerator.clip_grad_norm_(parameters, CLIP)


def clip_value(accelerator, parameters):
    accelerator.clip_grad_value_(parameters, CLIP / 10)


@pytest.mark.parametrize("rule", RULES)
def test_ragged_batches_and_a_short_last_window_give_the_big_batch(rule):
    assert_trained(Loop([RULES[rule].ours()]).run().model, plain_torch(rule))


def test_a_full_recipe_is_averaged_and_logged():
    loop = Loop(task.full_recipe()).run()
    expected = plain_torch("adamw", clip=task.by_norm, schedule=task.halving)
    with loop.opt.averaged():
        assert_near(flat(loop.model), expected.averaged, expected.start)
    assert_trained(loop.model, expected)
    if ranks.rank() == 0:
        rows = loop.tracker.rows
        assert [row["gradweld/grad_norm"] for row in rows] == pytest.approx(expected.norms)
        assert [row["gradweld/weight"] for row in rows] == [len(x) for x, _ in task.whole_batches()]
        assert all("loss" in row for row in rows)


@pytest.mark.parametrize(
    ("ours", "torchs"), [(clip_norm, task.by_norm), (clip_value, task.by_value)]
)
def test_the_hosts_clip_acts_on_the_true_gradient(ours, torchs):
    loop = Loop([RULES["sgd"].ours()], loss_scale=1024).run(clip=ours)
    assert_trained(loop.model, plain_torch("sgd", clip=torchs))


@pytest.mark.parametrize("clip", [clip_norm, lambda _, tensors: clip_grad_norm_(tensors, CLIP)])
def test_any_clip_may_follow_unscale(clip):
    loop = Loop([RULES["sgd"].ours()], loss_scale=1024)

    def unscale_and_clip(accelerator, parameters):
        if accelerator.sync_gradients:
            loop.opt.unscale()
            clip(accelerator, parameters)

    assert_trained(loop.run(clip=unscale_and_clip).model, plain_torch("sgd", clip=task.by_norm))


def test_unscale_gradients_waits_for_the_end_of_the_window():
    def unscale_and_clip(accelerator, parameters):
        accelerator.unscale_gradients()
        if accelerator.sync_gradients:
            clip_grad_norm_(parameters, CLIP)

    loop = Loop([RULES["sgd"].ours()], loss_scale=1024).run(clip=unscale_and_clip)
    assert_trained(loop.model, plain_torch("sgd", clip=task.by_norm))


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hook_has_the_true_gradient(when):
    loop, norms = Loop([RULES["sgd"].ours()], loss_scale=1024), []
    register = getattr(loop.opt, f"register_step_{when}_hook")
    register(lambda *_: norms.append(float(clip_grad_norm_(loop.model.parameters(), math.inf))))
    loop.run()
    assert norms == pytest.approx(plain_torch("sgd").norms)


def test_a_gradient_may_be_dropped_anywhere_in_the_window():
    def drop(parameters):
        next(parameters).grad = None

    loop = Loop([RULES["sgd"].ours()]).run(clip=lambda _, parameters: drop(parameters))
    assert_trained(loop.model, plain_torch("sgd", clip=drop))


def test_an_optimizer_with_nothing_to_train_is_refused():
    loop = Loop([gw.sgd(0.1)])
    loop.model.requires_grad_(False)
    with pytest.raises(gw.RecipeError, match="owns none of the trainable parameters"):
        loop.accelerator.backward(torch.ones((), requires_grad=True))


def test_backward_takes_the_keywords_of_torchs():
    loop = Loop([RULES["sgd"].ours()])
    loss = loss_on(loop.model, task.micro_batches()[0])
    loop.accelerator.backward(loss, weight=3, create_graph=False, retain_graph=True)

    assert torch.autograd.grad(loss, next(loop.model.parameters()))[0].any()


def test_the_norm_can_be_read_beside_a_recipe_that_clips():
    norms = []

    def measure(accelerator, parameters):
        if accelerator.sync_gradients:
            norms.append(float(accelerator.clip_grad_norm_(parameters, math.inf)))

    Loop([gw.clip_norm(CLIP), RULES["sgd"].ours()]).run(clip=measure)
    assert norms == pytest.approx(plain_torch("sgd", clip=task.by_norm).norms)


def test_a_skipped_step_moves_neither_schedule_nor_average():
    scaler = torch.amp.GradScaler("cpu")
    loop = Loop(
        [RULES["sgd"].ours(), gw.ema(0.5, debias=False)],
        scheduled=True,
        scaler=scaler,
        loss_scale="dynamic",
    )
    loop.run(poisoned=1)
    expected = plain_torch("sgd", task.whole_batches()[1:], schedule=task.halving)
    assert_trained(loop.model, expected)
    with loop.opt.averaged():
        assert_near(flat(loop.model), expected.averaged, expected.start)
    assert (loop.opt.report.skips, loop.opt.report.loss_scale) == (1, 2.0**15)
    assert loop.accelerator.scaler is None


def test_clipping_by_value_does_not_hide_an_overflow():
    loop = Loop([RULES["sgd"].ours()], loss_scale="dynamic")
    for parameter in loop.model.parameters():
        parameter.register_hook(lambda gradient: torch.full_like(gradient, math.inf))
    assert loop.run(range(WINDOW), clip=clip_value).opt.report.skipped


def test_resume_is_exact(tmp_path):
    unbroken = Loop(task.full_recipe(), loss_scale="dynamic").run()
    first = Loop(task.full_recipe(), loss_scale="dynamic").run(range(WINDOW))
    first.accelerator.save_state(tmp_path / "saved")
    first.accelerator.wait_for_everyone()
    resumed = Loop(task.full_recipe(), loss_scale="dynamic")
    resumed.accelerator.load_state(tmp_path / "saved")
    resumed.run(range(WINDOW, len(task.SIZES)))
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    with resumed.opt.averaged(), unbroken.opt.averaged():
        assert torch.equal(flat(resumed.model), flat(unbroken.model))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Loop(task.full_recipe()).run(clip=clip_norm), "clip_grad_norm_ would clip again"),
        (lambda: Loop(task.full_recipe()).run(clip=clip_value), "would clip again"),
        (lambda: Loop(task.full_recipe(), scheduled=True).run(), "has a schedule in the recipe"),
        (lambda: Loop([gw.sgd(0.1)], scaler=torch.amp.GradScaler("cpu")), 'loss_scale="dynamic"'),
        (
            lambda: Loop([gw.sgd(0.1)], scaler=torch.amp.GradScaler("cpu", 8.0), loss_scale=4),
            "so has a GradScaler",
        ),
        (
            lambda: Accelerator(cpu=True).prepare(torch.optim.SGD(make_net().parameters())),
            "must be a gw.Optimizer",
        ),
        (lambda: Accelerator(cpu=True).backward(torch.ones(())), "no optimizer yet"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(gw.RecipeError, match=message):
        attempt()


def test_a_prepared_optimizer_prints_the_table_of_its_groups():
    opt = Loop([gw.sgd(0.1)]).opt

    assert str(opt) == str(opt.optimizer)


def test_a_prepared_optimizer_can_be_copied():
    assert copy.deepcopy(Loop([gw.sgd(0.1)]).run().opt).report.updates == 3


@pytest.mark.parametrize("scaled", [False, True])
def test_without_the_adapter_the_result_is_torchs(scaled):
    def train(make):
        task.reset_accelerate()
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        if scaled:
            accelerator.scaler = torch.amp.GradScaler("cpu")
        model = make_net()
        opt = make(model.parameters(), lr=0.1, eps=1e-3)
        model, opt, scheduler = accelerator.prepare(model, opt, LambdaLR(opt, task.halving))
        for number, data in enumerate(task.micro_batches()):
            with accelerator.accumulate(model):
                factor = math.inf if scaled and number == 2 else 1
                accelerator.backward(loss_on(model, data) * factor)
                opt.step()
                scheduler.step()
                opt.zero_grad()
        return flat(model)

    assert_near(train(gw.optim.AdamW), train(torch.optim.AdamW), flat(make_net()))


@pytest.mark.parametrize("in_block", [True, False])
@pytest.mark.parametrize("window", [1, 2])
def test_losses_without_a_weight_add_up_as_in_accelerate(window, in_block):
    def train(kind):
        task.reset_accelerate()
        accelerator, model = kind(cpu=True, gradient_accumulation_steps=window), make_net()
        model, opt = accelerator.prepare(model, gw.Optimizer(model, [RULES["sgd"].ours()]))
        for number, data in enumerate(task.micro_batches()[:4], 1):
            with accelerator.accumulate(model) if in_block else nullcontext():
                accelerator.backward(loss_on(model, data))
                accelerator.backward(model(data[0]).square().mean())
                if number % window == 0:
                    opt.step()
                    model.zero_grad()
        return flat(model)

    assert_near(train(Accelerator), train(accelerate.Accelerator), flat(make_net()))


def test_a_further_loss_has_the_weight_of_its_batch():
    loop, batches = Loop([RULES["sgd"].ours()], loss_scale=8), task.micro_batches()
    for number in numbers_of_batches():
        with loop.accelerator.accumulate(loop.model):
            data = batches[number]
            loop.accelerator.backward(loss_on(loop.model, data) / 4, len(data[0]))
            loop.accelerator.backward(loss_on(loop.model, data) * 0.75)
            loop.opt.step()
            loop.opt.zero_grad()
    assert_trained(loop.model, plain_torch("sgd"))


def test_a_loss_whose_gradients_were_cleared_is_forgotten():
    loop, (first, second, *_) = Loop([RULES["sgd"].ours()]), task.micro_batches()
    loop.accelerator.backward(loss_on(loop.model, first))
    loop.model.zero_grad()
    loop.accelerator.backward(loss_on(loop.model, second) * WINDOW)
    loop.opt.step()
    assert_trained(loop.model, plain_torch("sgd", [second]))
    assert loop.opt.report.weight == 1


def test_a_resume_takes_the_keywords_of_load_state_dict(tmp_path):
    Loop([RULES["sgd"].ours()], scheduled=True).run(range(WINDOW)).accelerator.save_state(tmp_path)
    resumed = Loop([RULES["sgd"].ours(0.01), gw.ema(0.5)], scheduled=True)
    with pytest.raises(gw.CheckpointError, match=r"load_state\(\.\.\., strict=False\)"):
        resumed.accelerator.load_state(tmp_path)
    resumed.accelerator.load_state(tmp_path, strict=False, hyperparameters=False)
    resumed.run(range(WINDOW, len(task.SIZES)))
    expected = plain_torch("sgd", schedule=lambda n: task.halving(n) / (10 if n else 1))
    assert_trained(resumed.model, expected)


def test_a_resume_says_what_it_has_left_out(tmp_path):
    Loop([RULES["sgd"].ours(), gw.ema(0.5)]).run().accelerator.save_state(tmp_path)
    with pytest.warns(UserWarning, match="strict=False has left out .*: ema"):
        Loop([RULES["sgd"].ours()]).accelerator.load_state(tmp_path, strict=False)


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hook_has_the_true_gradient_of_fp16_weights(when):
    accelerator, weight, seen = Accelerator(cpu=True), torch.nn.Parameter(torch.zeros(2).half()), []
    opt = accelerator.prepare(gw.Optimizer([weight], gw.adamw(0.1, eps=1e-20), loss_scale=2**15))
    getattr(opt, f"register_step_{when}_hook")(lambda *_: seen.append(weight.grad[0].item()))
    for _ in range(2):
        # Without the scale, fp16 cannot hold the second gradient.
        accelerator.backward(weight.float() @ torch.tensor([0.5, 2**-30]))
        opt.step()
        assert weight.grad.dtype is torch.float16
        opt.zero_grad(set_to_none=False)
    assert seen == [0.5, 0.5]
    assert weight.tolist() == pytest.approx([-0.2, -0.2], rel=0.01)


def on_each_rank(folder):
    test_losses_without_a_weight_add_up_as_in_accelerate(2, True)
    test_a_further_loss_has_the_weight_of_its_batch()
    test_ragged_batches_and_a_short_last_window_give_the_big_batch("sgd")
    test_a_full_recipe_is_averaged_and_logged()
    test_the_hosts_clip_acts_on_the_true_gradient(clip_norm, task.by_norm)
    test_a_skipped_step_moves_neither_schedule_nor_average()
    test_resume_is_exact(folder)
    test_without_the_adapter_the_result_is_torchs(False)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)


def test_a_torch_optimizer_gets_the_true_gradient_when_the_last_pass_is_left_out():
    task.reset_accelerate()
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW), make_net()
    head, *rest = model.head, model.conv, model.hidden, model.norm
    ours = gw.Optimizer(torch.nn.ModuleList(rest), [RULES["sgd"].ours()])
    _, *optimizers = accelerator.prepare(model, ours, RULES["sgd"].torchs(head.parameters()))
    used = task.micro_batches()[: WINDOW - 1]

    for data in [*used, None]:
        with accelerator.accumulate(model):
            if data is not None:
                accelerator.backward(loss_on(model, data), weight=len(data[0]))
            for opt in reversed(optimizers):
                opt.step()

    assert_trained(model, plain_torch("sgd", [tuple(map(torch.cat, zip(*used, strict=True)))]))
