"""Several optimizers under Accelerate and Lightning, against plain torch on whole batches."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import gradweld as gw
from gradweld.integrations.accelerate import Accelerator
from gradweld.integrations.lightning import LightningModule
from tests.integrations import ranks, task
from tests.integrations.task import CLIP, RULES, SIZES, WINDOW, assert_near
from tests.integrations.test_accelerate import numbers_of_batches
from tests.integrations.test_lightning import fit, strategy
from tests.models import flat, loss_on, make_net

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def halves(net):
    return nn.ModuleList([net.conv, net.hidden]), nn.ModuleList([net.norm, net.head])


def optimizers_for(parts, kinds, **options):
    """Each of `kinds` is "gw" or "torch"."""
    return [
        gw.Optimizer(part, rule.ours(), **options)
        if kind == "gw"
        else rule.torchs(part.parameters())
        for part, kind, rule in zip(parts, kinds, RULES.values(), strict=True)
    ]


def one_loss_in_torch(clipped):
    net = make_net()
    opts = optimizers_for(halves(net), ("torch", "torch"))
    for data in task.whole_batches():
        loss_on(net, data).backward()
        if clipped is not None:
            task.by_norm(clipped(net).parameters())
        for opt in opts:
            opt.step()
            opt.zero_grad()
    return flat(net)


KINDS = [("gw", "gw"), ("gw", "torch"), ("torch", "gw")]
CLIPPED = {"none": None, "all": lambda net: net, "second": lambda net: halves(net)[1]}


@pytest.mark.parametrize("clip", CLIPPED)
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_accelerate_with_one_loss(kinds, clip):
    task.reset_accelerate()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    net, batches = make_net(), task.micro_batches()
    model, *opts = accelerator.prepare(net, *optimizers_for(halves(net), kinds, loss_scale=64))
    for number in numbers_of_batches():
        with accelerator.accumulate(model):
            accelerator.backward(loss_on(model, batches[number]), len(batches[number][0]))
            if CLIPPED[clip] and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(CLIPPED[clip](net).parameters(), CLIP)
            for opt in opts:
                opt.step()
                opt.zero_grad()
    assert_near(flat(net), one_loss_in_torch(CLIPPED[clip]), flat(make_net()))


def ends_window(number):
    return number % WINDOW == WINDOW - 1 or number == len(SIZES) - 1


class Manual(LightningModule):
    def __init__(self, kinds=("gw", "gw"), clips=False):
        super().__init__()
        self.net, self.kinds, self.clips = make_net(), kinds, clips
        self.automatic_optimization = False

    def training_step(self, data, number):
        self.manual_backward(self.weighted(loss_on(self.net, data), len(data[0])))
        if ends_window(number):
            if self.clips:
                self.clip_gradients(self.optimizers()[1], CLIP)
            for opt in self.optimizers():
                opt.step()
                opt.zero_grad()

    def validation_step(self, data, number): ...

    def configure_optimizers(self):
        return optimizers_for(halves(self.net), self.kinds, loss_scale=64)


@pytest.mark.parametrize("clip", ["none", "second"])
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_lightning_with_one_loss(kinds, clip):
    module = fit(Manual(kinds, clip == "second"), accumulate_grad_batches=1)
    assert_near(flat(module), one_loss_in_torch(CLIPPED[clip]), flat(make_net()))


def test_lightning_logs_and_averages_each_optimizer():
    class Averaging(Manual):
        def configure_optimizers(self):
            return [
                gw.Optimizer(h, [RULES["sgd"].ours(), gw.ema(0.5, debias=False)])
                for h in halves(self.net)
            ]

        def validation_step(self, data, number):
            self.evaluated = flat(self)

    module, expected = fit(Averaging(), accumulate_grad_batches=1), task.plain_torch("sgd")
    assert_near(module.evaluated, expected.averaged, expected.start)
    for key in ("gradweld/0/weight", "gradweld/1/weight"):
        weights = {row[key] for row in module.logger.rows if key in row}
        assert weights == {len(images) for images, _ in task.whole_batches()}


def test_manual_backward_without_a_weight_adds_up_as_in_lightning():
    class Summing(Manual):
        def training_step(self, data, number):
            for _ in range(2):
                self.manual_backward(loss_on(self.net, data) / 2)
            for opt in self.optimizers():
                opt.step()
                opt.zero_grad()

    module = fit(Summing(), batches=task.whole_batches(), accumulate_grad_batches=1)
    assert_near(flat(module), one_loss_in_torch(None), flat(make_net()))


def make_gan():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    return nn.ModuleList([critic, make_net()])


def critic_loss(critic, generator, data):
    with torch.no_grad():
        fake = generator(data[0])
    scores = critic(torch.cat([fake, data[0][:, 0, 0]])).chunk(2)
    return (softplus(scores[0]) + softplus(-scores[1])).mean()


def generator_loss(critic, generator, data):
    return softplus(-critic(generator(data[0]))).mean()


def gan_step(nets, opts, data, backward):
    """The generator's loss also reaches the critic, which still holds its last gradients."""
    for opt, loss in zip(opts, (critic_loss, generator_loss), strict=True):
        opt.zero_grad()
        for part in data:
            backward(loss(*nets, part), len(part[0]))
        opt.step()


def windows():
    batches = task.micro_batches()
    return [batches[start : start + WINDOW] for start in range(0, len(batches), WINDOW)]


def assert_is_torchs_gan(trained):
    nets = make_gan()
    opts = optimizers_for(nets, ("torch", "torch"))
    for data in task.whole_batches():
        gan_step(nets, opts, [data], lambda loss, _: loss.backward())
    for ours, theirs, start in zip(trained, nets, make_gan(), strict=True):
        assert_near(flat(ours), flat(theirs), flat(start))


def test_accelerate_with_a_gan():
    task.reset_accelerate()
    accelerator, nets = Accelerator(cpu=True), make_gan()
    *models, first, second = accelerator.prepare(*nets, *optimizers_for(nets, ("gw", "gw")))
    for window in windows():
        gan_step(models, (first, second), window, accelerator.backward)
    assert_is_torchs_gan(nets)


@pytest.mark.parametrize("toggles", [False, True])
def test_lightning_with_a_gan(toggles):
    class Gan(Manual):
        def training_step(self, window, number):
            def backward(loss, weight):
                self.manual_backward(self.weighted(loss, weight))

            if not toggles:
                return gan_step(self.net, self.optimizers(), window, backward)
            for opt, loss in zip(self.optimizers(), (critic_loss, generator_loss), strict=True):
                self.toggle_optimizer(opt)
                for part in window:
                    backward(loss(*self.net, part), len(part[0]))
                opt.step()
                opt.zero_grad()
                self.untoggle_optimizer(opt)
            return None

        def configure_optimizers(self):
            return optimizers_for(self.net, self.kinds)

    module = Gan()
    module.net = make_gan()
    unused = strategy(find_unused_parameters=True)
    fit(module, batches=windows(), accumulate_grad_batches=1, strategy=unused)
    assert_is_torchs_gan(module.net)


def test_a_weight_for_a_loss_that_reaches_only_torchs_optimizer_is_refused():
    accelerator, nets = Accelerator(cpu=True), make_gan()
    accelerator.prepare(*nets, *optimizers_for(nets, ("torch", "gw")))
    data = task.micro_batches()[0]
    with pytest.raises(gw.RecipeError, match=r"reaches no gw\.Optimizer"):
        accelerator.backward(critic_loss(*nets, data), weight=3)
    accelerator.backward(critic_loss(*nets, data))
    expected = torch.autograd.grad(critic_loss(*nets, data), nets[0][0].weight)
    assert torch.equal(nets[0][0].weight.grad, *expected)


def test_a_loss_whose_parameters_are_hidden_is_refused():
    accelerator, nets = Accelerator(cpu=True), make_gan()
    accelerator.prepare(*nets, *optimizers_for(nets, ("gw", "gw")))
    images = task.micro_batches()[0][0].requires_grad_()
    hidden = torch.utils.checkpoint.checkpoint(nets[1], images, use_reentrant=True)
    with pytest.raises(gw.RecipeError, match="use_reentrant=False"):
        accelerator.backward(hidden.mean())


def on_each_rank(folder):
    for kinds in KINDS:
        for clip in ("none", "second"):
            test_accelerate_with_one_loss(kinds, clip)
            test_lightning_with_one_loss(kinds, clip)
    test_accelerate_with_a_gan()
    test_lightning_with_a_gan(toggles=False)
    test_lightning_with_a_gan(toggles=True)
    test_lightning_logs_and_averages_each_optimizer()


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
