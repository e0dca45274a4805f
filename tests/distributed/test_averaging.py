"""`averaged()` under FSDP2, which stays gathered after a forward pass alone."""

import torch

import gradweld as gw
from tests.distributed.language import (
    assert_same_change,
    batch,
    make_model,
    recipe,
    summed_loss,
    train_alone,
    weights,
    whole,
)
from tests.distributed.layouts import in_layouts, spread


@in_layouts("fsdp", "hsdp", "fsdp_tensor_parallel")
def test_evaluation_sees_the_average_and_training_goes_on_from_the_live_weights(layout):
    split, reference, inputs = spread(layout), make_model(), batch(9)[0]
    opt = split.optimizer([recipe(), gw.ema(0.9)])
    reference_opt = gw.Optimizer(reference, [recipe(), gw.ema(0.9)], group="local")

    def assert_same_output():
        with torch.no_grad():
            torch.testing.assert_close(split.model(inputs), reference(inputs), rtol=0, atol=1e-12)

    for step in range(3):
        split.train(opt, [batch(step)])
        train_alone(reference, reference_opt, [batch(step)])
        live = weights(split.model)
        assert_same_output()
        with opt.averaged(), reference_opt.averaged():
            assert_same_output()
        assert_same_output()
        torch.testing.assert_close(weights(split.model), live, rtol=0, atol=0)

    assert_same_output()
    found, start = whole(opt.averaged_state_dict()), make_model().state_dict()
    assert_same_change(found, reference_opt.averaged_state_dict(), start)


@in_layouts("fsdp")
def test_a_forward_pass_before_building_or_stepping_hides_no_update(layout):
    split, reference, inputs = spread(layout), make_model(), batch(9)[0]
    with torch.no_grad():
        split.model(inputs)
    opt = split.optimizer(recipe())

    for step in range(2):
        split.backward(opt, batch(step))
        with torch.no_grad():
            split.model(inputs)
        opt.step()
        opt.zero_grad()

    train_alone(reference, gw.Optimizer(reference, recipe(), group="local"), map(batch, range(2)))
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@in_layouts("fsdp")
def test_fsdp2_is_found_from_the_parameters_alone(layout):
    split, reference, (inputs, targets) = spread(layout), make_model(), batch(0)
    chosen = [gw.sgd(0.01), gw.ema(0.5)]
    opt = gw.Optimizer(split.model.parameters(), chosen, average=False)
    reference_opt = gw.Optimizer(reference, chosen, average=False, group="local")
    share = split.share((inputs, targets))
    summed_loss(split.model(share[0]), share[1]).backward()
    summed_loss(reference(inputs), targets).backward()
    opt.step()
    reference_opt.step()

    with torch.no_grad():
        split.model(inputs)
        with opt.averaged(), reference_opt.averaged():
            torch.testing.assert_close(split.model(inputs), reference(inputs), rtol=0, atol=1e-12)
