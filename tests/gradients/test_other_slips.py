"""Another optimizer's gradients that cannot be used: refusals, overflows, and clearing them."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.gradients.parts import Dies, Parts, clip, error, layers, rows, sgd
from tests.models import assert_same_change, flat


def drop_last_layer_and_clip(model):
    model[1][2].zero_grad()
    clip(model[1])


EDITS = {
    "a clip": lambda model: clip(model[1]),
    "one scaled": lambda model: model[1][0].bias.grad.mul_(2),
    "a plain pass": lambda model: error(model[1], rows(9)).backward(),
    "a clip of what is left": drop_last_layer_and_clip,
}
# No version counter shows these.
HIDDEN_EDITS = {
    "all replaced": lambda model: [
        setattr(p, "grad", p.grad.clamp(-0.1, 0.1)) for p in model[1].parameters()
    ],
    "all through .data": lambda model: [p.grad.data.mul_(2) for p in model[1].parameters()],
}


@pytest.mark.parametrize("edit", EDITS | HIDDEN_EDITS)
def test_an_edit_after_the_last_pass_acts_on_the_true_gradient(parts, edit):
    parts.backward(rows(0), [3, 5])
    (EDITS | HIDDEN_EDITS)[edit](parts.model)
    parts.step()

    parts.assert_stepped_on(rows(0), edit=(EDITS | HIDDEN_EDITS)[edit])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_passes_is_refused_until_the_gradients_are_cleared(kind, edit, clear):
    parts = Parts(kind)
    parts.backward(rows(9))
    EDITS[edit](parts.model)
    parts.assert_refused(lambda: parts.backward(rows(8)), "changed inside a window")

    parts.first.zero_grad()
    clear(parts.second, parts.decoder)
    parts.backward(rows(0))
    parts.step()
    parts.assert_stepped_on(rows(0))


def test_dropping_some_gradients_is_no_edit(parts):
    parts.backward(rows(0), [3, 5])
    parts.decoder[2].zero_grad()
    parts.step()

    parts.assert_stepped_on(rows(0), edit=lambda twin: twin[1][2].zero_grad())


def test_what_a_leaf_held_before_the_window_is_added_to(parts):
    error(parts.decoder[0], rows(9)).backward()
    parts.backward(rows(0), [1, 2, 5])
    parts.step()

    parts.step_twin(error(parts.twin[1][0], rows(9)) + error(parts.twin, rows(0)))
    parts.assert_like_twin()


def test_the_windows_of_two_optimizers_add_up(parts):
    head = layers(2)
    third = sgd("gradweld", head, loss_scale=8)
    parts.backward(rows(0), [3, 5])
    for data in rows(1).split([6, 2]):
        third.backward(error(nn.Sequential(head, parts.decoder), data), weight=len(data))
    parts.step()

    other = error(nn.Sequential(layers(2), parts.twin[1]), rows(1))
    parts.step_twin(error(parts.twin, rows(0)) + other)
    parts.assert_like_twin()


@pytest.mark.parametrize("kind", ["gradweld", "drop-in"])
def test_a_forgotten_zero_grad_is_refused(parts):
    parts.backward(rows(0))
    parts.first.step()
    parts.second.step()
    parts.first.zero_grad()
    parts.backward(rows(1))

    parts.assert_refused(parts.second.step, "zero_grad")


@pytest.mark.parametrize("kind", ["gradweld", "drop-in"])
@pytest.mark.parametrize("by_host", [False, True])
def test_a_failed_pass_is_refused_until_the_gradients_are_cleared(kind, by_host, clear):
    parts = Parts(kind)
    loss = error(lambda data: parts.decoder(Dies.apply(parts.encoder(data))), rows(9))
    with pytest.raises(torch.OutOfMemoryError):
        parts.first.scale(loss).backward() if by_host else parts.first.backward(loss, 4096)
    parts.assert_refused(parts.second.step, "failed.*zero_grad")

    clear(parts.second, parts.decoder)
    error(parts.model, rows(0)).backward()
    parts.step()
    parts.assert_stepped_on(rows(0))


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("overflowing", [(0,), (1,), (0, 1)], ids=str)
def test_an_overflow_is_treated_as_under_a_grad_scaler(kind, overflowing, unscale, order):
    parts = Parts(kind, loss_scale=gw.DynamicScale(growth_interval=1))
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    twins = [sgd("torch", part) for part in parts.twin]

    def loss(model, seed):
        spikes = sum(model[i][0].bias[0] * torch.inf for i in overflowing if seed == 1)
        return error(model, rows(seed)) + spikes

    for seed in range(4):
        parts.first.backward(loss(parts.model, seed), weight=8)
        if unscale:
            parts.first.unscale()
        for opt in [parts.first, parts.second][::order]:
            opt.step()
        parts.model.zero_grad()

        assert parts.first.report.loss_scale == scaler.get_scale()
        scaler.scale(loss(parts.twin, seed)).backward()
        for opt in twins:
            scaler.step(opt)
        scaler.update()
        parts.twin.zero_grad()

    parts.assert_like_twin()


def test_one_outside_grad_scaler_for_both(kind):
    parts = Parts(kind)
    twins = [sgd("torch", part) for part in parts.twin]
    for model, opts in (parts.model, [parts.first, parts.second]), (parts.twin, twins):
        scaler = torch.amp.GradScaler("cpu")
        for seed in range(3):
            spike = model[1][0].bias[0] * torch.inf if seed == 1 else 0
            scaler.scale(error(model, rows(seed)) + spike).backward()
            for opt in opts:
                scaler.step(opt)
                opt.zero_grad()
            scaler.update()

    parts.assert_like_twin()


@pytest.mark.filterwarnings("ignore:step skipped")
def test_an_overflow_under_the_seconds_own_weight_lowers_the_firsts_scale():
    parts = Parts("gradweld", loss_scale="dynamic")
    parts.first.backward(error(parts.model, rows(0)) + parts.decoder[0].bias[0] * torch.inf, 8)
    parts.second.add_weight(8)
    parts.step()

    assert parts.first.scale(torch.ones(())) == 2**15


@pytest.mark.filterwarnings("ignore:step skipped")
def test_the_seconds_overflow_does_not_end_the_firsts_window(kind):
    parts = Parts(kind, loss_scale="dynamic")
    small, large = rows(0).split([3, 5])
    parts.first.backward(error(parts.model, small) + parts.decoder[0].bias[0] * torch.inf, 3)
    parts.second.step()
    parts.second.zero_grad()
    parts.backward(large)
    parts.first.step()
    parts.first.zero_grad()

    parts.step_twin(error(parts.twin, rows(0)))
    parts.assert_like_twin(0)
    assert parts.first.scale(torch.ones(())) == 2**15


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize(
    ("generators", "critics"),
    [("gradweld", "gradweld"), ("gradweld", "torch"), ("torch", "gradweld"), ("plain", "gradweld")],
)
def test_a_gan(generators, critics, detach, clear):
    def train(kinds):
        generator, critic = modules = layers(0), layers(1)
        opts = [
            sgd("gradweld", module, loss_scale=scale)
            if kind == "gradweld"
            else sgd("drop-in" if kind == "plain" else "torch", module)
            for kind, module, scale in zip(kinds, modules, (64, 1024), strict=True)
        ]

        def update(number, loss_of, seed):
            clear(opts[number], modules[number])
            for noise in rows(seed).split([3, 5]):
                if kinds[number] == "gradweld":
                    opts[number].backward(loss_of(noise), weight=len(noise))
                else:
                    (loss_of(noise) * len(noise) / 8).backward()
            opts[number].step()

        def critic_loss(noise):
            fake = generator(noise).detach() if detach else generator(noise)
            return critic(fake).sigmoid().mean() - critic(noise.sin()).sigmoid().mean()

        for seed in range(0, 9, 3):
            update(1, critic_loss, seed)
            update(1, critic_loss, seed + 1)
            update(0, lambda noise: -critic(generator(noise)).sigmoid().mean(), seed + 2)
        return modules

    results = zip(train([generators, critics]), train(["torch", "torch"]), strict=True)
    for seed, (actual, expected) in enumerate(results):
        assert_same_change(actual, expected, flat(layers(seed)))


def test_a_plain_pass_after_clearing_may_reach_fewer_parameters(parts, clear):
    parts.backward(rows(9))
    clear(parts.second, parts.decoder)
    error(parts.decoder[0], rows(0)).backward()
    parts.second.step()

    parts.step_twin(error(parts.twin[1][0], rows(0)))
    parts.assert_like_twin(1)


@pytest.mark.parametrize("cleared_first", [False, True])
def test_gradients_from_autograd_grad_may_take_their_place(parts, cleared_first):
    parts.backward(rows(9))
    if cleared_first:
        parts.second.zero_grad()
    tensors = list(parts.decoder.parameters())
    gradients = torch.autograd.grad(error(parts.decoder, rows(0)), tensors)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient
    parts.second.step()

    parts.step_twin(error(parts.twin[1], rows(0)))
    parts.assert_like_twin(1)
