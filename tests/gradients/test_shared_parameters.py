"""Parameters that one optimizer freezes or updates in the backward pass, and another trains."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradweld as gw
from tests.gradients.parts import RATE, Parts, error, layers, rows, sgd
from tests.models import assert_identical, assert_same_change, flat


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


@pytest.mark.parametrize("new", ["gradweld", "in backward"])
def test_only_the_newer_optimizer_updates_in_the_backward_pass(new):
    parts = Parts(None)
    old = gw.Optimizer(parts.model, [gw.sgd(lr=1.0)], update_in_backward=True)
    scheduler = torch.optim.lr_scheduler.StepLR(old, 10)
    del old
    options = {"update_in_backward": True} if new == "in backward" else {}
    opt = sgd("gradweld", parts.model, **options)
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


@pytest.mark.parametrize("kind", ["gradweld", "drop-in"])
def test_the_older_optimizer_takes_its_parameters_back_if_it_is_still_in_use(kind):
    parts = Parts(None)
    opt = sgd("gradweld", parts.model, update_in_backward=True)
    sgd(kind, parts.decoder)
    for seed in range(3):
        opt.backward(error(parts.model, rows(seed)), weight=8)
        assert all(p.grad is None for p in parts.decoder.parameters()) == (seed > 0)
        opt.step()

    parts.assert_stepped_on(rows(0), rows(1), rows(2))


def test_an_older_optimizer_beside_one_of_torchs_is_refused_in_the_second_pass():
    parts = Parts(None)
    old = sgd("gradweld", parts.model, update_in_backward=True)
    error(parts.model, rows(0)).backward()
    sgd("torch", parts.model).step()

    parts.assert_refused(error(parts.model, rows(1)).backward, "delete this one")
    assert old.report.updates == 0


@pytest.mark.parametrize("weight", [None, 8])
def test_a_weight_inside_and_outside_a_reentrant_checkpoint_is_updated_once(weight):
    def loss(model, data):
        inside = checkpoint(model[1], model[0](data), use_reentrant=True)
        return error(lambda _: model[1](inside), data)

    parts = Parts(None)
    opt = sgd("gradweld", parts.model, update_in_backward=True)
    for seed in range(3):
        value = loss(parts.model, rows(seed))
        value.backward() if weight is None else opt.backward(value, weight)
        # The first pass has shown which weights get only one gradient.
        assert all(p.grad is None for p in parts.encoder.parameters()) == (seed > 0)
        opt.step()
        parts.step_twin(loss(parts.twin, rows(seed)))

    parts.assert_like_twin()
