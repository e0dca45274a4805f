"""A weighted or scaled backward pass that reaches the parameters of another optimizer."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradweld as gw
from tests.gradients.parts import RATE, SCALES, Parts, clip, error, layers, rows, sgd
from tests.models import assert_identical, assert_same_change, flat


@pytest.mark.parametrize("order", [1, -1], ids=["owner first", "owner last"])
def test_both_get_the_whole_batchs_update(parts, order, clear):
    pairs = [(parts.first, parts.encoder), (parts.second, parts.decoder)][::order]
    for seed, sizes in enumerate([[32], [3, 12, 17], [1, 31]]):
        parts.backward(rows(seed, 32), sizes)
        for opt, module in pairs:
            opt.step()
            clear(opt, module)

    parts.assert_stepped_on(*(rows(seed, 32) for seed in range(3)))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_pass_that_the_host_runs(parts, weighted):
    for seed in range(2):
        for data in rows(seed).split([3, 5]):
            total = error(parts.model, data) * len(data)
            parts.first.scale(total if weighted else total / 8).backward()
            if weighted:
                parts.first.add_weight(len(data))
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1))


def test_one_pass_from_two_scaled_terms(parts):
    terms = [parts.first.scale(error(part, rows(0))) for part in parts.model]
    sum(terms).backward()
    parts.step()

    parts.step_twin(sum(error(part, rows(0)) for part in parts.twin))
    parts.assert_like_twin()


def test_a_term_that_was_not_scaled_is_left_as_it_is(parts):
    (parts.first.scale(error(parts.encoder, rows(0))) + error(parts.decoder, rows(0))).backward()
    parts.step()

    parts.step_twin(sum(error(part, rows(0)) for part in parts.twin))
    parts.assert_like_twin()


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_may_scale_its_own_term(reentrant):
    parts = Parts(None, loss_scale=1024)
    parts.second = sgd("gradweld", parts.decoder, loss_scale=16)
    data = rows(0).requires_grad_()
    losses = [checkpoint(error, part, data, use_reentrant=reentrant) for part in parts.model]
    (parts.first.scale(losses[0]) + parts.second.scale(losses[1])).backward()
    parts.step()

    parts.step_twin(sum(error(part, rows(0)) for part in parts.twin))
    parts.assert_like_twin()


@pytest.mark.parametrize("loss_scale", SCALES)
def test_the_second_may_declare_the_weight_itself(loss_scale):
    parts = Parts("gradweld", loss_scale=loss_scale)
    for seed in range(2):
        for data in rows(seed).split([3, 5]):
            parts.backward(data)
            parts.second.add_weight(len(data))
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_through_an_activation_checkpoint(parts, reentrant):
    def model(data):
        return checkpoint(parts.decoder, parts.encoder(data), use_reentrant=reentrant)

    for seed in range(2):
        for data in rows(seed).split([3, 5]):
            parts.first.backward(error(model, data), weight=len(data))
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1))


def test_average_false_gives_the_sum(kind):
    parts = Parts(None, average=False, loss_scale=64)
    parts.second = sgd(kind, parts.decoder, **{} if kind == "torch" else {"average": False})
    parts.backward(rows(0), [3, 5])
    parts.step()

    parts.step_twin(error(parts.twin, rows(0)) * 8)
    parts.assert_like_twin()


def test_the_seconds_clip_and_report_see_the_true_gradient():
    parts = Parts(None, loss_scale=1024)
    parts.second = gw.Optimizer(parts.decoder, [gw.clip_norm(0.01), gw.sgd(lr=RATE)])
    parts.backward(rows(0), [3, 5])
    parts.step()

    assert (parts.second.report.weight, parts.second.report.loss_scale) == (8, 1)
    parts.assert_stepped_on(rows(0), edit=lambda twin: clip(twin[1]))


def test_accumulate_weighs_the_calls_by_the_firsts_weights():
    parts = Parts(None, loss_scale=1024)
    parts.first = gw.Optimizer(parts.encoder, [gw.accumulate(2), gw.sgd(lr=RATE)], loss_scale=1024)
    parts.second = gw.Optimizer(parts.decoder, [gw.accumulate(2), gw.sgd(lr=RATE)])
    for data in rows(0).split([3, 5]):
        parts.backward(data)
        parts.step()

    parts.assert_stepped_on(rows(0))


def test_a_window_of_weight_zero_makes_no_update(kind):
    parts = Parts(kind)
    parts.second.param_groups[0]["weight_decay"] = 0.5
    parts.first.backward(error(parts.model, rows(0)), weight=0)
    parts.step()

    assert_identical(flat(parts.model), flat(parts.twin))


def test_a_micro_batch_that_passes_it_by_still_counts(parts):
    small, large = rows(0).split([3, 5])
    parts.first.backward(error(parts.encoder, small), weight=3)
    parts.backward(large)
    parts.step()

    parts.step_twin((3 * error(parts.twin[0], small) + 5 * error(parts.twin, large)) / 8)
    parts.assert_like_twin()


@pytest.mark.parametrize("reached", [False, True])
def test_a_second_that_clears_its_gradients_inside_a_window_gets_the_later_share(
    parts, reached, clear
):
    small, large = rows(0).split([3, 5])
    parts.first.backward(error(parts.model if reached else parts.encoder, small), weight=3)
    parts.second.step()
    clear(parts.second, parts.decoder)
    parts.backward(large)
    parts.second.step()

    for data, share in [(small, 1)] * reached + [(large, 5 / 8)]:
        parts.step_twin(error(parts.twin, data) * share, only=parts.twin[1])
    parts.assert_like_twin(1)


def test_a_second_that_steps_less_often_gets_the_sum_over_the_windows(parts):
    total = [0] * 4
    for seed, sizes in enumerate([[3, 5], [8], [1, 2, 5]]):
        parts.backward(rows(seed), sizes)
        parts.first.step()
        parts.first.zero_grad()

        parts.step_twin(error(parts.twin, rows(seed)), only=parts.twin[0])
        pairs = zip(total, parts.twin[1].parameters(), strict=True)
        total = [before + p.grad for before, p in pairs]
    parts.second.step()

    for p, gradient in zip(parts.twin[1].parameters(), total, strict=True):
        p.grad = gradient
    sgd("torch", parts.twin[1]).step()
    parts.assert_like_twin()


def test_weight_one_leaves_what_a_plain_pass_would(kind):
    parts = Parts(kind)
    error(parts.decoder, rows(1)).backward()
    parts.first.backward(error(parts.model, rows(0)))
    clip(parts.decoder)
    parts.step()

    loss = error(parts.twin, rows(0)) + error(parts.twin[1], rows(1))
    parts.step_twin(loss, edit=lambda twin: clip(twin[1]))
    parts.assert_like_twin()


def test_its_other_parameters_may_have_final_gradients(parts, kind):
    extra, twin = layers(2), layers(2)
    parts.second = sgd(kind, nn.ModuleList([parts.decoder, extra]))
    error(extra, rows(1)).backward()
    parts.backward(rows(0), [3, 5])
    parts.step()

    parts.assert_stepped_on(rows(0))
    parts.step_twin(error(twin, rows(1)), only=twin)
    assert_same_change(extra, twin, flat(layers(2)))


@pytest.mark.parametrize("again", [False, True], ids=["once", "for each step"])
def test_an_optimizer_that_is_built_after_the_pass(kind, again):
    parts = Parts(None, loss_scale=1024)
    for seed in range(3):
        parts.backward(rows(seed), [3, 5])
        parts.second = parts.second or sgd(kind, parts.decoder)
        parts.step()
        parts.second = None if again else parts.second

    parts.assert_stepped_on(rows(0), rows(1), rows(2))


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("old", ["gradweld", "torch"])
def test_an_unused_optimizer_of_the_whole_model_changes_nothing(kind, old, unscale):
    parts, extra = Parts(None, loss_scale=1024), layers(2)
    unused = sgd(old, nn.ModuleList([parts.model, extra]))
    parts.second = sgd(kind, parts.decoder)
    for seed in range(3):
        # The gradients of `extra` are never cleared.
        loss = error(parts.model, rows(seed)) + error(extra, rows(seed))
        parts.first.backward(loss, weight=seed + 2)
        if unscale:
            parts.first.unscale()
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1), rows(2))
    del unused


def test_two_that_hold_the_same_parameter_both_get_its_true_gradient(parts):
    third = sgd("torch", parts.decoder[2])
    parts.backward(rows(0), [3, 5])
    third.step()
    parts.step()

    parts.step_twin(error(parts.twin, rows(0)))
    sgd("torch", parts.twin[1][2]).step()
    parts.assert_like_twin()


def test_unscale_reaches_the_seconds_gradients_too(parts):
    for seed in range(2):
        parts.backward(rows(seed), [3, 5])
        parts.first.unscale()
        clip(parts.model)
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1), edit=clip)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("by_freezing", [False, True])
def test_unscale_on_both_divides_once(order, by_freezing):
    parts = Parts("gradweld", loss_scale=1024)
    if by_freezing:
        parts.first = gw.Optimizer(parts.model, [gw.freeze("1.*"), gw.sgd(RATE)], loss_scale=1024)
        parts.second = gw.Optimizer(parts.model, [gw.freeze("0.*"), gw.sgd(RATE)])
    for seed in range(2):
        parts.backward(rows(seed), [3, 5])
        for opt in [parts.first, parts.second][::order]:
            opt.unscale()
        clip(parts.model)
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1), edit=clip)


def test_inputs_keep_an_actors_pass_away_from_its_critic(parts):
    error(parts.decoder, rows(1)).backward()
    parts.first.backward(error(parts.model, rows(0)), 8, inputs=parts.encoder.parameters())
    parts.step()

    frozen = copy.deepcopy(parts.twin[1]).requires_grad_(False)
    actor = error(nn.Sequential(parts.twin[0], frozen), rows(0))
    parts.step_twin(actor + error(parts.twin[1], rows(1)))
    parts.assert_like_twin()


@pytest.mark.parametrize("loss_scale", [None, 1024])
def test_the_second_may_update_in_the_backward_pass(loss_scale):
    parts = Parts(None, loss_scale=loss_scale)
    parts.second = sgd("gradweld", parts.decoder, update_in_backward=True)
    for seed in range(2):
        parts.backward(rows(seed))
        parts.step()

    parts.assert_stepped_on(rows(0), rows(1))


@pytest.mark.parametrize("loss_scale", SCALES)
def test_a_step_from_a_hook_gets_the_true_gradient(loss_scale):
    parts = Parts(None, loss_scale=loss_scale)
    opts = {p: torch.optim.SGD([p], RATE) for p in parts.decoder.parameters()}

    def update(p):
        opts[p].step()
        opts[p].zero_grad()

    for p in opts:
        p.register_post_accumulate_grad_hook(update)
    parts.backward(rows(0))
    parts.first.step()
    parts.first.zero_grad()

    parts.assert_stepped_on(rows(0))


def test_another_threads_training_is_left_alone(kind):
    parts = Parts(kind, loss_scale=1024)

    def train_decoder():
        error(parts.decoder, rows(1)).backward()
        parts.second.step()

    def meanwhile(_):
        thread = threading.Thread(target=train_decoder)
        thread.start()
        thread.join()

    parts.encoder[0].bias.register_hook(meanwhile)
    parts.first.backward(error(parts.encoder, rows(0)), weight=8)
    parts.first.step()

    parts.step_twin(error(parts.twin[0], rows(0)) + error(parts.twin[1], rows(1)))
    parts.assert_like_twin()


def test_neither_keeps_the_other_alive(kind):
    parts = Parts(kind)
    parts.first = gw.Optimizer(parts.encoder, [gw.adamw()])
    parts.backward(rows(0))
    parts.first.step()
    state = weakref.ref(parts.first.state[parts.encoder[0].weight]["exp_avg"])
    second = weakref.ref(parts.second)

    gc.disable()
    try:
        parts.first = None
        assert state() is None
        parts.second = None
        assert second() is None
    finally:
        gc.enable()
    assert not any(p._backward_hooks for p in parts.model.parameters())


class Reversible(torch.autograd.Function):
    """It runs a pass of its own through a module that autograd's graph does not show."""

    @staticmethod
    def forward(ctx, values, module):
        ctx.module, ctx.values = module, values.detach()
        return module(values)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(values := ctx.values.requires_grad_()).backward(gradient)
        return values.grad, None


def test_through_a_function_that_runs_its_own_pass(parts):
    for data in rows(0).split([3, 5]):
        loss = error(lambda x: Reversible.apply(parts.encoder(x), parts.decoder), data)
        parts.first.backward(loss, weight=len(data))
    parts.step()

    parts.assert_stepped_on(rows(0))


@pytest.mark.parametrize("loss_scale", SCALES)
def test_an_input_that_needs_a_gradient_gets_the_whole_batchs_and_is_not_kept(loss_scale):
    parts = Parts(None, loss_scale=loss_scale)
    whole, inputs = rows(0).requires_grad_(), [x.requires_grad_() for x in rows(0).split([3, 5])]
    for data in inputs:
        parts.first.backward(error(parts.model, data), weight=len(data))
    error(parts.twin, whole).backward()

    torch.testing.assert_close(torch.cat([data.grad for data in inputs]), whole.grad)
    kept = weakref.ref(inputs[0])
    del inputs
    assert kept() is None


def test_a_sparse_gradient_from_before_the_window_is_not_rescaled():
    table, own = nn.Embedding(3, 1, sparse=True), nn.Parameter(torch.ones(()))
    opt = gw.Optimizer([own], [gw.sgd()], loss_scale=4)
    table(torch.tensor([0, 1])).sum().backward()
    for row, weight in (1, 1), (2, 3):
        opt.backward(table(torch.tensor(row)).sum() * own, weight)

    assert table.weight.grad.to_dense().flatten().tolist() == [1, 1.25, 0.75]
