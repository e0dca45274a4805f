"""Loading into a new optimizer fills the state that it has, unless other code holds that."""

import copy

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, flat, make_net, through_disk, train


def build(**options):
    model = make_net(torch.float32)
    return model, gw.Optimizer(model, [gw.adamw(0.01), gw.ema(0.9)], **options)


def addresses(opt):
    """Not through `opt.state`, which would count as handing the tensors out."""
    states = (param.state for param in opt._engine.table.params)
    return [value.data_ptr() for state in states for value in state.values() if value.ndim]


def trained(**options):
    model, opt = build(**options)
    train(model, opt, 3)
    return model, opt


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8])
def test_a_load_allocates_no_second_state_and_resumes_exactly(state_dtype):
    unbroken, first = trained(state_dtype=state_dtype)
    saved = through_disk(first.state_dict())
    kept = copy.deepcopy(saved)
    model, opt = build(state_dtype=state_dtype)
    before = addresses(opt)

    model.load_state_dict(unbroken.state_dict())
    opt.load_state_dict(saved)

    assert addresses(opt) == before
    train(model, opt, range(3, 6))
    train(unbroken, first, range(3, 6))
    assert_identical(flat(model), flat(unbroken))
    assert_identical(saved, kept)


def test_a_state_dict_taken_before_a_load_keeps_its_values():
    model, opt = trained()
    other = through_disk(opt.state_dict())
    train(model, opt, range(3, 5))
    earlier = opt.state_dict()
    kept = copy.deepcopy(earlier)

    opt.load_state_dict(other)

    assert_identical(earlier, kept)


def test_a_load_that_fails_at_its_last_tensor_has_filled_none():
    saved = through_disk(trained()[1].state_dict())
    saved["state"][7]["exp_avg_sq"] = torch.ones(2)
    (model, opt), (twin, untouched) = build(), build()
    train(model, opt, 1)
    train(twin, untouched, 1)

    with pytest.raises(gw.CheckpointError, match=r"head\.bias"):
        opt.load_state_dict(saved)

    assert_identical(opt.state_dict(), untouched.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_cannot_be_copied_is_found_before_any_is_filled():
    saved = trained()[1].state_dict()
    moment = saved["state"][2]["exp_avg"]
    saved["state"][2]["exp_avg"] = torch.quantize_per_tensor(moment, 0.1, 0, torch.qint8)
    (_, opt), (_, untouched) = build(), build()

    with pytest.raises(RuntimeError, match=r"(?i)quantized"):
        opt.load_state_dict(saved)

    assert_identical(opt.state_dict(), untouched.state_dict())
