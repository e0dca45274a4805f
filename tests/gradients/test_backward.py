"""The arguments that `opt.backward` shares with torch's, and backward passes that fail."""

import gc
import weakref

import pytest
import torch

import gradweld as gw
from tests.gradients.parts import Dies, Parts, error, rows, sgd
from tests.gradients.test_windows import CLEARINGS
from tests.models import assert_identical, flat

pytestmark = pytest.mark.filterwarnings(r"ignore:Using backward\(\) with create_graph=True")


@pytest.fixture
def parts():
    """With one optimizer for the whole model."""
    parts = Parts(None)
    parts.first = sgd("gradweld", parts.model, loss_scale=1024)
    return parts


def test_retain_graph(parts):
    errors = (parts.model(rows(0)) - rows(0).sin()).square()
    parts.first.backward(errors[:3].mean(), weight=3, retain_graph=True)
    parts.first.backward(errors[3:].mean(), weight=5)
    parts.first.step()

    parts.assert_stepped_on(rows(0))
    parts.first.zero_grad()
    with pytest.raises(RuntimeError, match="second time"):
        parts.first.backward(errors.mean())


@pytest.mark.parametrize("given_as", [list, iter, lambda tensors: next(tensors)])
def test_inputs(parts, given_as):
    for data in rows(0).split([3, 5]):
        inputs = given_as(parts.decoder.parameters())
        parts.first.backward(error(parts.model, data), weight=len(data), inputs=inputs)
    parts.first.step()

    error(parts.twin, rows(0)).backward(inputs=given_as(parts.twin[1].parameters()))
    sgd("torch", parts.twin).step()
    parts.assert_like_twin(1)
    assert_identical(flat(parts.encoder), parts.starts[0])


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_step_after_create_graph(parts, unscale, set_to_none):
    for seed in range(2):
        for data in rows(seed).split([3, 5]):
            parts.first.backward(error(parts.model, data), len(data), create_graph=True)
        assert all(p.grad.requires_grad for p in parts.model.parameters())
        if unscale:
            parts.first.unscale()
        parts.first.step()
        parts.first.zero_grad(set_to_none)

    parts.assert_stepped_on(rows(0), rows(1))


def test_after_unscale_the_graph_leads_to_the_true_gradient(parts):
    def hessian_times_ones(model):
        tensors = list(model.parameters())
        return flat(torch.autograd.grad(sum(p.grad.sum() for p in tensors), tensors))

    for data in rows(0).split([3, 5]):
        parts.first.backward(error(parts.model, data), len(data), create_graph=True)
    parts.first.unscale()
    error(parts.twin, rows(0)).backward(create_graph=True)

    actual, expected = hessian_times_ones(parts.model), hessian_times_ones(parts.twin)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-14)
    parts.first.step()
    parts.assert_stepped_on(rows(0))


def test_a_penalty_on_the_gradient_of_the_weights(parts):
    def penalised(model, loss):
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    for seed in range(2):
        parts.first.backward(penalised(parts.model, error(parts.model, rows(seed))), weight=8)
        parts.first.step()
        parts.model.zero_grad()
        parts.step_twin(penalised(parts.twin, error(parts.twin, rows(seed))))

    parts.assert_like_twin()


def die_halfway(parts, by_host):
    loss = error(lambda data: parts.decoder(Dies.apply(parts.encoder(data))), rows(9))
    with pytest.raises(torch.OutOfMemoryError):
        parts.first.scale(loss).backward() if by_host else parts.first.backward(loss, weight=4096)


AFTERWARDS = {
    "step": lambda parts: parts.first.step(),
    "unscale": lambda parts: parts.first.unscale(),
    "backward": lambda parts: parts.backward(rows(1)),
    "add_weight": lambda parts: parts.first.add_weight(8),
}


@pytest.mark.parametrize("action", AFTERWARDS)
@pytest.mark.parametrize("by_host", [False, True])
@pytest.mark.parametrize("before", ["nothing", "a step", "a micro-batch"])
@pytest.mark.parametrize("loss_scale", [None, 1024])
def test_a_partial_gradient_is_refused(parts, loss_scale, before, by_host, action):
    parts.first = sgd("gradweld", parts.model, loss_scale=loss_scale)
    if before != "nothing":
        parts.backward(rows(0))
    if before == "a step":
        parts.first.step()
        parts.first.zero_grad(set_to_none=False)
    die_halfway(parts, by_host)

    parts.assert_refused(lambda: AFTERWARDS[action](parts), "failed.*zero_grad")


@pytest.mark.parametrize("clear", [name for name in CLEARINGS if "data" not in name])
@pytest.mark.parametrize("by_host", [False, True])
def test_the_window_can_be_cleared_and_done_again(parts, by_host, clear):
    parts.backward(rows(8))
    die_halfway(parts, by_host)
    CLEARINGS[clear](parts.first, parts.model)
    parts.backward(rows(0), [3, 5])
    parts.first.step()

    parts.assert_stepped_on(rows(0))


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_pass_that_fails_before_any_gradient_is_left_out(parts, earlier):
    small, large = rows(0).split([3, 5])
    for data in [small][:earlier]:
        parts.backward(data)
    with pytest.raises(torch.OutOfMemoryError):
        parts.first.backward(Dies.apply(error(parts.model, rows(9))), weight=4096)
    for data in [small, large][earlier:]:
        parts.backward(data)
    parts.first.step()

    parts.assert_stepped_on(rows(0))


@pytest.mark.parametrize("by_host", [False, True])
def test_a_failed_pass_keeps_no_activation_alive(by_host):
    parts = Parts("torch")
    data = rows(0)
    saved = weakref.ref(data.untyped_storage())
    loss = parts.decoder(Dies.apply(parts.encoder(data))).sum()
    with pytest.raises(torch.OutOfMemoryError):
        parts.first.scale(loss).backward() if by_host else parts.first.backward(loss, weight=8)

    assert saved() is not None
    del data, loss
    gc.collect()
    assert saved() is None


def test_a_compiled_function_may_make_all_the_calls(parts):
    @torch.compile(backend="eager")
    def train(data):
        parts.first.backward(error(parts.model, data), weight=8)
        parts.first.unscale()
        parts.first.step()
        parts.first.zero_grad()

    for seed in range(2):
        train(rows(seed))

    parts.assert_stepped_on(rows(0), rows(1))


def test_a_loss_must_be_one_number(parts):
    with pytest.raises(gw.RecipeError, match="one number"):
        parts.first.backward(parts.model(rows(0)), retain_graph=True)


def test_a_tensor_hook_sees_each_passs_share():
    parts, seen = Parts(None), []
    parts.encoder[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    parts.backward(rows(0), [3, 5])

    for found, data, share in zip(seen, rows(0).split([3, 5]), [1, 5 / 8], strict=True):
        (wanted,) = torch.autograd.grad(error(parts.twin, data), parts.twin[0][0].weight)
        torch.testing.assert_close(found, share * wanted)
