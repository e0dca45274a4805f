"""Weighted micro-batches, and the slips that would silently give a wrong update."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import (
    assert_same_change,
    batch,
    flat,
    flat_gradient,
    loss_on,
    split,
    train,
    twins,
    unchanged,
)

SIZES = [4, 8, 16, 64]


def by_mean(opt, model, data):
    opt.backward(loss_on(model, data), weight=len(data[1]))


def by_sum(opt, model, data):
    opt.backward(loss_on(model, data, "sum"), torch.tensor(len(data[1])), summed=True)


def by_scale(opt, model, data):
    opt.scale(loss_on(model, data, "sum")).backward()
    opt.add_weight(len(data[1]))


def zero_through_data(opt, model):
    for p in model.parameters():
        p.grad.data.zero_()


CLEARINGS = {
    "opt.zero_grad()": lambda opt, model: opt.zero_grad(),
    "opt.zero_grad(False)": lambda opt, model: opt.zero_grad(set_to_none=False),
    "model.zero_grad()": lambda opt, model: model.zero_grad(),
    "model.zero_grad(False)": lambda opt, model: model.zero_grad(set_to_none=False),
    "grad.data.zero_()": zero_through_data,
}

TAMPERINGS = {
    "clip_grad_norm_": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "aux.backward()": lambda model: loss_on(model, batch(9)).backward(),
    "aux on one layer": lambda model: model.conv.weight.square().sum().backward(),
    "one grad scaled": lambda model: model.hidden.bias.grad.mul_(2),
    "one grad replaced": lambda model: setattr(model.norm.bias, "grad", model.norm.bias.grad * 2),
}


@pytest.fixture(params=[by_mean, by_sum, by_scale])
def feed(request):
    return request.param


@pytest.fixture(params=CLEARINGS)
def clear(request):
    return CLEARINGS[request.param]


class Pair:
    """A model under gradweld's SGD, which hides no wrong divisor, and its twin under torch's."""

    def __init__(self, **options):
        self.model, self.reference = twins()
        self.start = flat(self.model)
        self.opt = gw.Optimizer(self.model, [gw.sgd(lr=0.1)], **options)

    def feed(self, feed, data, sizes=None):
        for part in split(data, sizes or len(data[1])):
            feed(self.opt, self.model, part)

    def assert_stepped_on(self, *batches, reduction="mean"):
        torch_opt = torch.optim.SGD(self.reference.parameters(), lr=0.1)
        for data in batches:
            torch_opt.zero_grad()
            loss_on(self.reference, data, reduction).backward()
            torch_opt.step()
        assert_same_change(self.model, self.reference, self.start)

    def assert_refused(self, *actions, match):
        """The slip may be noticed by any call, as long as that is before a write."""
        with unchanged(self.model, self.opt), pytest.raises(gw.RecipeError, match=match):  # noqa: PT012
            for action in actions:
                action()
            self.opt.step()


@pytest.fixture
def pair():
    return Pair()


@pytest.mark.parametrize("clip", [None, 0.1], ids=["unclipped", "clipped"])
@pytest.mark.parametrize(
    ("rule", "torch_rule", "options"),
    [
        (gw.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
        (gw.adamw, torch.optim.AdamW, {"lr": 1e-3}),
    ],
    ids=["sgd", "adamw"],
)
def test_ragged_micro_batches_give_the_big_batchs_update(
    rule, torch_rule, options, clip, backend, dtype, device
):
    model, reference = twins(dtype, device)
    start = flat(model)
    recipe = [[gw.clip_norm(clip)] if clip else [], rule(**options)]
    opt = gw.Optimizer(model, recipe, backend=backend)
    torch_opt = torch_rule(reference.parameters(), **options)

    for step in range(20):
        # Windows of different lengths, so that no fixed divisor is right.
        sizes = SIZES[: 4 - step % 4]
        data = batch(step, sum(sizes))
        for part in split(data, sizes):
            by_mean(opt, model, part)
        opt.step()
        opt.zero_grad()

        loss_on(reference, data).backward()
        if clip:
            assert clip_grad_norm_(reference.parameters(), clip) > clip
        torch_opt.step()
        torch_opt.zero_grad()

    assert_same_change(model, reference, start, 2e-5 if dtype == torch.float32 else 1e-10)


def test_each_way_to_declare_a_weight_with_each_way_to_clear(pair, feed, clear):
    for seed, sizes in enumerate([[1, 7], [8], [5, 1, 2]]):
        pair.feed(feed, batch(seed), sizes)
        pair.opt.step()
        assert pair.opt.report.weight == 8
        clear(pair.opt, pair.model)

    pair.assert_stepped_on(batch(0), batch(1), batch(2))


def test_clearing_the_gradients_discards_their_weights(pair, feed, clear):
    pair.feed(feed, batch(9, 30), [10, 20])
    clear(pair.opt, pair.model)
    pair.feed(feed, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("stepped", [False, True], ids=["abandoned", "stepped"])
def test_a_plain_window_may_follow_a_cleared_weighted_one(pair, clear, stepped):
    pair.feed(by_mean, batch(0), [3, 5])
    if stepped:
        pair.opt.step()
    clear(pair.opt, pair.model)
    loss_on(pair.model, batch(1)).backward()
    pair.opt.step()

    assert pair.opt.report.weight is None
    pair.assert_stepped_on(*[batch(0)] * stepped, batch(1))


def test_the_default_weight_is_one(pair):
    for part in split(batch(0), [4, 4]):
        pair.opt.backward(loss_on(pair.model, part))
    pair.opt.step()

    # Any default cancels in the mean, so the update alone cannot tell.
    assert pair.opt.report.weight == 2
    pair.assert_stepped_on(batch(0))


def test_without_a_weight_grad_is_final(pair):
    for part in split(batch(0), [3, 5]):
        loss_on(pair.model, part, "sum").backward()
    pair.opt.step()

    pair.assert_stepped_on(batch(0), reduction="sum")


def test_average_false_gives_the_weighted_sum(feed):
    pair = Pair(average=False)
    pair.feed(feed, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0), reduction="sum")


@pytest.mark.parametrize("summed", [False, True])
def test_weight_zero_adds_nothing(pair, summed):
    pair.opt.backward(loss_on(pair.model, batch(8)), weight=0, summed=summed)
    pair.feed(by_mean, batch(0))
    pair.opt.backward(loss_on(pair.model, batch(9)), weight=0, summed=summed)
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_a_micro_batch_with_no_label_has_a_nan_loss_and_does_no_harm(pair):
    images, labels = batch(9)
    loss = loss_on(pair.model, (images, torch.full_like(labels, -100)))
    assert loss.isnan()

    pair.opt.backward(loss, weight=0)
    pair.feed(by_mean, batch(0))
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@pytest.mark.parametrize("average", [True, False])
def test_a_window_of_total_weight_zero_makes_no_update(average, nonfinite, backend, device):
    model, _ = twins(device=device)
    recipe = [gw.adamw(weight_decay=0.5), gw.ema(0.9)]
    opt = gw.Optimizer(model, recipe, average=average, nonfinite=nonfinite, backend=backend)
    train(model, opt, 1)

    with unchanged(model, opt):
        opt.backward(loss_on(model, batch(1)), weight=0)
        opt.step()

    assert (opt.report.updated, opt.report.skipped, opt.report.weight) == (False, False, 0)


def test_the_seed_of_the_backward_pass_is_formed_in_fp32():
    p = torch.nn.Parameter(torch.ones(()))
    opt = gw.Optimizer([p], [gw.sgd(lr=0.5)])

    # The product overflows fp16, though the gradient does not.
    opt.backward((p * 1000).half(), weight=1024)
    opt.step()

    assert p.item() == 1 - 500

    # No gradient depends on the product's value, so only `scale` can show its type.
    scaled = gw.Optimizer([p], [gw.sgd()], loss_scale=1024).scale(torch.tensor(1000.0).half())
    assert (scaled.dtype, scaled.item()) == (torch.float32, 1024 * 1000)


@pytest.mark.parametrize("slip", TAMPERINGS)
@pytest.mark.parametrize("feed", [by_mean, by_scale])
def test_a_gradient_changed_between_micro_batches_raises(pair, feed, slip):
    pair.feed(feed, batch(0))
    TAMPERINGS[slip](pair.model)

    pair.assert_refused(lambda: pair.feed(feed, batch(1)), match=r"(weight|bias) changed")


@pytest.mark.parametrize("feed", [by_mean, by_scale])
@pytest.mark.parametrize("after_a_step", [False, True], ids=["first window", "later window"])
def test_a_stray_gradient_before_the_first_weight_raises(pair, feed, clear, after_a_step):
    if after_a_step:
        pair.feed(feed, batch(0))
        pair.opt.step()
        clear(pair.opt, pair.model)
    loss_on(pair.model, batch(9)).backward()

    pair.assert_refused(lambda: pair.feed(feed, batch(1)), match="zero_grad|changed")


def test_stepping_twice_on_a_weighted_gradient_raises(pair, feed):
    pair.feed(feed, batch(0))
    pair.opt.step()

    pair.assert_refused(match="zero_grad")


def test_a_forgotten_zero_grad_raises(pair, feed):
    pair.feed(feed, batch(0))
    pair.opt.step()

    pair.assert_refused(lambda: pair.feed(feed, batch(1)), match="zero_grad")


def test_a_plain_backward_onto_a_used_weighted_gradient_raises(pair):
    pair.feed(by_mean, batch(0))
    pair.opt.step()

    pair.assert_refused(loss_on(pair.model, batch(1)).backward, match="zero_grad")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("layer", ["conv", "head"])
def test_clearing_only_one_layer_after_a_step_raises(pair, feed, layer, set_to_none):
    pair.feed(feed, batch(0))
    pair.opt.step()
    getattr(pair.model, layer).zero_grad(set_to_none)

    pair.assert_refused(lambda: pair.feed(feed, batch(1)), match="zero_grad")


def test_once_add_weight_is_used_a_window_without_it_raises(pair, clear):
    pair.feed(by_scale, batch(0))
    pair.opt.step()
    clear(pair.opt, pair.model)
    pair.opt.scale(loss_on(pair.model, batch(1), "sum")).backward()

    pair.assert_refused(match="add_weight")


def test_a_forgotten_last_add_weight_raises(pair):
    pair.feed(by_scale, batch(0))
    pair.opt.scale(loss_on(pair.model, batch(1), "sum")).backward()

    pair.assert_refused(match="weight")


def test_one_add_weight_may_cover_several_backward_passes(pair):
    for part in split(batch(0), [3, 5]):
        pair.opt.scale(loss_on(pair.model, part, "sum")).backward()
    pair.opt.add_weight(8)
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_zero_grad_between_scale_and_its_backward_pass_is_harmless(pair):
    # Lightning clears after the first forward pass of a window.
    for seed in range(2):
        scaled = pair.opt.scale(loss_on(pair.model, batch(seed), "sum"))
        pair.opt.zero_grad()
        scaled.backward()
        pair.opt.add_weight(8)
        pair.opt.step()
        pair.opt.zero_grad()

    pair.assert_stepped_on(batch(0), batch(1))


def test_a_refused_window_can_be_cleared_and_done_again(pair, feed, clear):
    pair.feed(feed, batch(9))
    clip_grad_norm_(pair.model.parameters(), 0.1)
    pair.assert_refused(lambda: pair.feed(feed, batch(8)), match="after the last micro-batch")
    pair.assert_refused(match="after the last micro-batch")

    clear(pair.opt, pair.model)
    pair.feed(feed, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_a_plain_window_may_follow_one_that_a_stray_pass_has_spoilt(pair, clear):
    pair.feed(by_mean, batch(9))
    loss_on(pair.model, batch(8)).backward()
    clear(pair.opt, pair.model)
    loss_on(pair.model, batch(0)).backward()
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_reading_the_gradients_is_no_slip(pair, feed):
    for part in split(batch(0), [3, 5]):
        pair.feed(feed, part)
        torch.nn.utils.get_total_norm([p.grad for p in pair.model.parameters()])
        torch.autograd.grad(loss_on(pair.model, batch(9)), list(pair.model.parameters()))
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "3", torch.ones(2)], ids=str)
def test_a_bad_weight_raises_before_the_backward_pass(pair, weight):
    with pytest.raises(gw.RecipeError, match="weight"):
        pair.opt.backward(loss_on(pair.model, batch(0)), weight=weight)
    with pytest.raises(gw.RecipeError, match="weight"):
        pair.opt.add_weight(weight)

    assert all(p.grad is None for p in pair.model.parameters())


def test_grad_holds_the_whole_batchs_gradient_before_and_after_the_step(pair, feed):
    loss_on(pair.reference, batch(0)).backward()
    pair.feed(feed, batch(0), [3, 5])
    torch.testing.assert_close(flat_gradient(pair.model), flat_gradient(pair.reference))
    pair.opt.step()

    torch.testing.assert_close(flat_gradient(pair.model), flat_gradient(pair.reference))


@pytest.mark.parametrize("edit", TAMPERINGS)
def test_the_step_uses_an_edit_after_the_last_pass(pair, feed, edit):
    pair.feed(feed, batch(0), [3, 5])
    loss_on(pair.reference, batch(0)).backward()
    for model in pair.model, pair.reference:
        TAMPERINGS[edit](model)
    pair.opt.step()

    torch.optim.SGD(pair.reference.parameters(), lr=0.1).step()
    assert_same_change(pair.model, pair.reference, pair.start)
    assert pair.opt.report.weight == 8


@pytest.mark.parametrize("edit", ["aux.backward()", "aux on one layer"])
def test_a_last_pass_without_the_loss_scale_raises(feed, edit):
    pair = Pair(loss_scale=1024)
    pair.feed(feed, batch(0), [3, 5])
    TAMPERINGS[edit](pair.model)

    pair.assert_refused(match="did not go through the loss scale")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_may_be_dropped_between_micro_batches(pair, feed, set_to_none):
    small, large = split(batch(0), [3, 5])
    for data in small, large:
        pair.model.head.zero_grad(set_to_none)
        pair.reference.head.zero_grad()
        pair.feed(feed, data)
        (loss_on(pair.reference, data, "sum") / 8).backward()

    torch.testing.assert_close(flat_gradient(pair.model), flat_gradient(pair.reference))


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_nan_gradient_of_weight_zero_adds_nothing(pair, place):
    mask = torch.zeros(8)
    masked_mean = (loss_on(pair.model, batch(9), "none") * mask).sum() / mask.sum()
    for i, data in enumerate([*split(batch(0), [3, 5]), None]):
        if i == place:
            pair.opt.backward(masked_mean, weight=mask.sum())
        if data is not None:
            pair.feed(by_mean, data)
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_weight_zero_adds_no_sparse_row():
    table = torch.nn.Embedding(5, 2, sparse=True)
    opt = gw.Optimizer(table, [gw.sparse_adam(lr=0.1)])
    opt.backward(table(torch.tensor([1])).sum(), weight=2)
    opt.backward(table(torch.tensor([3])).sum(), weight=0)

    assert table.weight.grad.coalesce().indices().tolist() == [[1]]


@pytest.mark.parametrize("earlier", [[], [3]])
def test_add_weight_after_a_plain_pass_is_refused_with_the_line_that_mends_it(pair, earlier):
    for size in earlier:
        pair.feed(by_scale, batch(0, size))
    loss_on(pair.model, batch(1), "sum").backward()

    pair.assert_refused(lambda: pair.opt.add_weight(8), match=r"opt\.scale\(total\)\.backward\(\)")


def test_autograd_grad_of_a_scaled_loss_has_only_the_loss_scale():
    pair = Pair(loss_scale=4)
    small, large = split(batch(0), [3, 5])
    pair.feed(by_scale, small)
    found = torch.autograd.grad(
        pair.opt.scale(loss_on(pair.model, batch(9))), list(pair.model.parameters())
    )
    pair.feed(by_scale, large)
    pair.opt.step()

    loss_on(pair.reference, batch(9)).backward()
    torch.testing.assert_close(flat(found), 4 * flat_gradient(pair.reference))
    pair.assert_stepped_on(batch(0))


def test_a_step_may_follow_a_pass_inside_no_sync(pair, feed):
    with pair.opt.no_sync():
        pair.feed(feed, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def with_total(pair, *totals, weights=(3, 5), device="cpu"):
    for data, total in zip(split(batch(0), list(weights)), totals, strict=False):
        weight = torch.tensor(len(data[1]), device=device)
        pair.opt.backward(loss_on(pair.model, data), weight, total=total)


@pytest.mark.parametrize("average", [True, False])
def test_a_total_given_in_advance(average):
    pair = Pair(average=average, loss_scale=16)
    with_total(pair, 8, torch.tensor(8))
    pair.opt.step()

    assert pair.opt.report.weight == 8
    pair.assert_stepped_on(batch(0), reduction="mean" if average else "sum")


@pytest.mark.parametrize(
    ("totals", "match"),
    [
        ((9, 9), "total=9 .* add up to 8"),
        ((8,), "total=8 .* add up to 3"),
        ((7, 7), "total=7 .* add up to 8"),
        ((8, 9), "the same in each call"),
        ((8, None), "the same in each call"),
        ((None, 8), "the same in each call"),
        ((-1,), "total must be one finite number"),
    ],
)
def test_a_wrong_total_raises(pair, totals, match):
    pair.assert_refused(lambda: with_total(pair, *totals), match=match)


def test_a_wrong_total_on_a_device_makes_no_update(backend, device):
    model, _ = twins(device=device)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1)], backend=backend)
    train(model, opt, 1)
    weight, total = torch.tensor([3.0, 4.0], device=device)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match="total="):  # noqa: PT012
        opt.backward(loss_on(model, batch(0)), weight, total=total)
        opt.step()
        _ = opt.report


@pytest.mark.parametrize("total", [None, 8])
@pytest.mark.parametrize("loss_scale", [None, 16])
def test_gradients_that_share_their_memory_are_added_to_once(total, loss_scale):
    p, q, r = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(3))
    opt = gw.Optimizer([p, q], [gw.sgd()], loss_scale=loss_scale)
    for weight, slope in (2, 1.0), (6, 5.0):
        both = p.view(-1) + q.view(-1) + r.view(-1)
        opt.backward((both * torch.full((4,), slope)).sum(), weight, total=total)
    opt.unscale()

    assert flat_gradient([p, q, r]).tolist() == [4] * 12


def test_zeroing_one_view_of_a_buffer_is_no_edit_of_the_others():
    p, q = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    opt = gw.Optimizer([p, q], [gw.sgd()])
    for weight, slope in (2, 1.0), (6, 5.0):
        if q.grad is not None:
            q.grad.zero_()
        opt.backward((torch.cat([p, q]) * torch.full((4, 2), slope)).sum(), weight)

    assert flat_gradient([p, q]).tolist() == [4] * 4 + [3.75] * 4


@pytest.mark.parametrize("passes", [16, 17, 512])
@pytest.mark.parametrize("way", ["mean", "total", "scale"])
def test_16_bit_gradients_do_not_depend_on_the_split(narrow, passes, way, device):
    own, other = (torch.zeros(256, dtype=narrow, device=device, requires_grad=True) for _ in "ab")
    opt, other.grad = gw.Optimizer([own], [gw.sgd()]), torch.ones_like(other)
    slopes = ((torch.rand(256) + 0.5) * (1 + 0.1 * torch.randn(passes, 256))).to(device)
    for slope in slopes:
        loss = ((own.float() + other.float()) * slope).sum()
        if way == "scale":
            opt.scale(loss).backward()
            opt.add_weight(1)
        else:
            opt.backward(loss, total=passes if way == "total" else None)

    for found, wanted in (own.grad, slopes.mean(0)), (other.grad, 1 + slopes.mean(0)):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_a_parameter_may_be_unfrozen_inside_a_scaled_window(pair, feed):
    pair.opt = gw.Optimizer(pair.model, [gw.freeze("conv.*"), gw.sgd(lr=0.1)], loss_scale=1024)
    small, large = split(batch(0), [3, 5])
    pair.feed(feed, small)
    pair.opt.unfreeze("conv.*")
    pair.feed(feed, large)
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("total", [None, 1045])
def test_small_passes_after_a_large_one_are_not_lost_in_16_bits(total):
    p = torch.zeros(4, dtype=torch.bfloat16, requires_grad=True)
    opt = gw.Optimizer([p], [gw.sgd()])
    for weight in [1000] + [3] * 15:
        opt.backward(p.float().sum() * 1.07, weight, total=total)

    assert p.grad.tolist() == pytest.approx([1.07] * 4, rel=0.01)
