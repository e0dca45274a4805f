"""A weighted or scaled backward pass that reaches the parameters of another optimizer."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import gradweld as gw
from tests.gradients.parts import RATE, Dies, Parts, error, layers, rows, sgd
from tests.models import assert_identical, assert_same_change, flat

SCALES = [None, 1024, gw.DynamicScale(growth_interval=1)]


@pytest.fixture(params=["gradweld", "drop-in", "torch"])
def kind(request):
    return request.param


@pytest.fixture(params=SCALES, ids=["unscaled", "fixed", "growing"])
def parts(request, kind):
    return Parts(kind, loss_scale=request.param)


def zero_through_data(opt, module):
    for p in module.parameters():
        if p.grad is not None:
            p.grad.data.zero_()


CLEARINGS = {
    "opt.zero_grad()": lambda opt, module: opt.zero_grad(),
    "opt.zero_grad(False)": lambda opt, module: opt.zero_grad(set_to_none=False),
    "module.zero_grad()": lambda opt, module: module.zero_grad(),
    "module.zero_grad(False)": lambda opt, module: module.zero_grad(set_to_none=False),
    "grad.data.zero_()": zero_through_data,
}


@pytest.fixture(params=CLEARINGS)
def clear(request):
    return CLEARINGS[request.param]


def clip(model):
    assert clip_grad_norm_(model.parameters(), 0.01) > 0.01


@pytest.mark.parametrize("order", [1, -1], ids=["lender first", "lender last"])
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


@pytest.mark.parametrize(
    "divide",
    [
        lambda p: p.grad.div_(8),
        lambda p: p.grad.data.div_(8),
        lambda p: setattr(p, "grad", p.grad / 8),
    ],
    ids=["in place", "through .data", "replaced"],
)
def test_a_loop_that_divides_by_the_weight_itself_stays_right(kind, divide):
    parts = Parts(kind)
    for seed in range(2):
        parts.backward(rows(seed), [3, 5])
        for p in parts.decoder.parameters():
            divide(p)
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

    assert (parts.second.report.weight, parts.second.report.loss_scale) == (8, 1024)
    parts.assert_stepped_on(rows(0), edit=lambda twin: clip(twin[1]))


def test_accumulate_weighs_the_calls_by_the_lenders_weights():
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
def test_the_second_may_step_more_often(parts, reached):
    small, large = rows(0).split([3, 5])
    parts.first.backward(error(parts.model if reached else parts.encoder, small), weight=3)
    parts.second.step()
    parts.second.zero_grad()
    parts.backward(large)
    parts.second.step()

    for data in [small] * reached + [large]:
        parts.step_twin(error(parts.twin, data), only=parts.twin[1])
    parts.assert_like_twin(1)


@pytest.mark.parametrize("weights", [(3, 5, 2), (1, 1, 1)], ids=["mean", "sum as in torch"])
def test_the_second_may_step_less_often(parts, weights):
    total = [0] * 4
    for seed, weight in enumerate(weights):
        parts.first.backward(error(parts.model, rows(seed)), weight=weight)
        parts.first.step()
        parts.first.zero_grad()

        parts.step_twin(error(parts.twin, rows(seed)), only=parts.twin[0])
        pairs = zip(total, parts.twin[1].parameters(), strict=True)
        total = [before + weight * p.grad for before, p in pairs]
    parts.second.step()

    for p, gradient in zip(parts.twin[1].parameters(), total, strict=True):
        p.grad = gradient / (1 if weights[0] == 1 else sum(weights))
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


def drop_last_layer_and_clip(parts):
    parts.decoder[2].zero_grad()
    clip(parts.decoder)


SLIPS = {
    "a clip": lambda parts: clip(parts.decoder),
    "one scaled": lambda parts: parts.decoder[0].bias.grad.mul_(2),
    "one divided by the weight": lambda parts: parts.decoder[2].bias.grad.div_(8),
    "all replaced": lambda parts: [
        setattr(p, "grad", p.grad.clamp(-0.1, 0.1)) for p in parts.decoder.parameters()
    ],
    "all through .data": lambda parts: [p.grad.data.mul_(2) for p in parts.decoder.parameters()],
    "a plain pass": lambda parts: error(parts.decoder, rows(9)).backward(),
    "a clip of what is left": drop_last_layer_and_clip,
}


@pytest.mark.parametrize("slip", SLIPS)
def test_an_edit_is_refused_until_the_gradients_are_cleared(kind, slip, clear):
    parts = Parts(kind)
    parts.backward(rows(9))
    SLIPS[slip](parts)
    parts.assert_refused(parts.second.step, r"unscale\(\)")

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


def test_dropping_some_between_micro_batches_is_refused(parts):
    parts.backward(rows(0))
    parts.decoder[2].zero_grad()
    parts.backward(rows(1))

    parts.assert_refused(parts.second.step, "clear them all")


@pytest.mark.parametrize("zeroed", [False, True])
def test_a_pass_onto_a_plain_gradient_is_refused(parts, zeroed):
    if zeroed:
        error(parts.decoder, rows(8)).backward()
        parts.decoder.zero_grad(set_to_none=False)
    error(parts.decoder[0], rows(9)).backward()
    parts.backward(rows(0))

    parts.assert_refused(parts.second.step, "zero_grad")


def test_a_forgotten_zero_grad_is_refused(parts):
    parts.backward(rows(0))
    parts.first.step()
    parts.second.step()
    parts.first.zero_grad()
    parts.backward(rows(1))

    parts.assert_refused(parts.second.step, "zero_grad")


def test_the_passes_of_two_lenders_are_refused(parts):
    head = layers(2)
    third = sgd("gradweld", head)
    parts.backward(rows(0))
    third.backward(error(nn.Sequential(head, parts.decoder), rows(0)), weight=8)

    parts.assert_refused(parts.second.step, "one opt.backward call")


def test_a_weight_that_comes_after_the_seconds_step_raises(parts):
    parts.first.scale(error(parts.model, rows(0)) * 8).backward()
    parts.second.step()

    parts.assert_refused(lambda: parts.first.add_weight(8), "before any optimizer steps")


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
def test_an_overflow_under_the_seconds_own_weight_lowers_the_lenders_scale():
    parts = Parts("gradweld", loss_scale="dynamic")
    parts.first.backward(error(parts.model, rows(0)) + parts.decoder[0].bias[0] * torch.inf, 8)
    parts.second.add_weight(8)
    parts.step()

    assert parts.first.scale(torch.ones(())) == 2**15


@pytest.mark.filterwarnings("ignore:step skipped")
def test_the_seconds_overflow_does_not_end_the_lenders_window(kind):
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


def test_a_step_from_a_hook_is_refused_only_in_a_weighted_pass():
    parts = Parts(None)
    opts = {p: torch.optim.SGD([p], RATE) for p in parts.decoder.parameters()}

    def update(p):
        opts[p].step()
        opts[p].zero_grad()

    for p in opts:
        p.register_post_accumulate_grad_hook(update)
    parts.first.backward(error(parts.model, rows(0)))
    parts.first.step()
    parts.first.zero_grad()

    parts.assert_stepped_on(rows(0))
    parts.assert_refused(lambda: parts.backward(rows(1)), "still running")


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


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(9, 4, sparse=True).double()
        self.head = layers(0)

    def loss(self, seed):
        return error(self.head, self.embed((torch.arange(8) * (seed + 2)) % 9))


def with_sparse_adam(frozen):
    model = Lookup()
    dense = (
        gw.Optimizer(model, [gw.freeze("embed.*"), gw.sgd(lr=RATE)])
        if frozen
        else sgd("torch", model.head)
    )
    # A large eps, so that Adam does not hide a wrong factor.
    return model, dense, torch.optim.SparseAdam(model.embed.parameters(), lr=RATE, eps=0.1)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("order", ["step step zero zero", "sparse first", "zero first"])
def test_sparse_adam_trains_a_frozen_embedding(order, weighted):
    models = []
    for frozen in True, False:
        model, dense, sparse = with_sparse_adam(frozen)
        before, after = {
            "step step zero zero": (
                [],
                [dense.step, sparse.step, dense.zero_grad, sparse.zero_grad],
            ),
            "sparse first": ([], [sparse.step, sparse.zero_grad, dense.step, dense.zero_grad]),
            "zero first": ([dense.zero_grad, sparse.zero_grad], [dense.step, sparse.step]),
        }[order]
        for seed in range(4):
            for call in before:
                call()
            # One batch does not use the embedding.
            loss = error(model.head, rows(0)) if seed == 1 else model.loss(seed)
            dense.backward(loss, weight=8) if frozen and weighted else loss.backward()
            for call in after:
                call()
        models.append(model)

    assert_same_change(models[0].embed, models[1].embed, flat(Lookup().embed))
    assert_same_change(models[0].head, models[1].head, flat(Lookup().head))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_step_on_a_gradient_that_the_freezer_has_discarded_is_refused(weighted, set_to_none):
    model, dense, sparse = with_sparse_adam(frozen=True)
    dense.backward(model.loss(0), weight=8) if weighted else model.loss(0).backward()
    dense.step()
    dense.zero_grad(set_to_none)

    with pytest.raises(gw.RecipeError, match=r"embed\.weight is frozen.*step\(\) on both"):
        sparse.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_that_freeze_each_others_half_may_take_turns(set_to_none):
    parts = Parts(None)
    opts = [gw.Optimizer(parts.model, [gw.freeze(half), gw.sgd(RATE)]) for half in ("1.*", "0.*")]
    for seed in range(6):
        # A gradient that is truly zero was not discarded.
        factor = float(seed != 3)
        opts[seed % 2].backward(error(parts.model, rows(seed)) * factor, weight=8)
        opts[seed % 2].step()
        opts[seed % 2].zero_grad(set_to_none)
        parts.step_twin(error(parts.twin, rows(seed)) * factor, only=parts.twin[seed % 2])

    parts.assert_like_twin()


def test_a_later_stage_need_not_use_what_the_earlier_one_froze():
    model, dense, _ = with_sparse_adam(frozen=True)
    later = sgd("torch", model)
    model.loss(0).backward()
    dense.step()
    dense.zero_grad()
    start = flat(model.head)
    error(model.head, rows(0)).backward()
    later.step()

    expected = start - RATE * flat(p.grad for p in model.head.parameters())
    torch.testing.assert_close(flat(model.head), expected, rtol=1e-12, atol=0)


def test_a_batch_that_is_discarded_before_any_step_is_no_error():
    model, dense, sparse = with_sparse_adam(frozen=True)
    model.loss(0).backward()
    dense.zero_grad()
    sparse.step()

    assert_identical(flat(model), flat(Lookup()))


@pytest.mark.parametrize("new", ["gradweld", "torch", "in backward"])
def test_only_the_newer_optimizer_updates_in_the_backward_pass(new):
    parts = Parts(None)
    old = gw.Optimizer(parts.model, [gw.sgd(lr=1.0)], update_in_backward=True)
    scheduler = torch.optim.lr_scheduler.StepLR(old, 10)
    del old
    options = {"update_in_backward": True} if new == "in backward" else {}
    opt = sgd("torch" if new == "torch" else "gradweld", parts.model, **options)
    for seed in range(2):
        error(parts.model, rows(seed)).backward()
        opt.step()
        opt.zero_grad()

    parts.assert_stepped_on(rows(0), rows(1))
    assert scheduler.optimizer.report.updates == 0


def test_the_older_optimizer_leaves_alone_what_the_newer_one_freezes():
    parts = Parts(None)
    old = sgd("gradweld", parts.model, update_in_backward=True)
    opt = gw.Optimizer(parts.model, [gw.freeze("0.*"), gw.sgd(RATE)])
    for seed in range(2):
        opt.backward(error(parts.model, rows(seed)), weight=8)
        opt.step()
        opt.zero_grad()
        parts.step_twin(error(parts.twin, rows(seed)), only=parts.twin[1])

    parts.assert_like_twin(1)
    assert_identical(flat(parts.encoder), parts.starts[0])
    assert old.report.updates == 0


def test_the_older_optimizer_takes_its_parameters_back_if_it_is_still_in_use(kind):
    parts = Parts(None)
    opt = sgd("gradweld", parts.model, update_in_backward=True)
    sgd(kind, parts.decoder)
    for seed in range(3):
        opt.backward(error(parts.model, rows(seed)), weight=8)
        assert all(p.grad is None for p in parts.decoder.parameters()) == (seed > 0)
        opt.step()

    parts.assert_stepped_on(rows(0), rows(1), rows(2))
