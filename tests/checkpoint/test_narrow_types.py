"""Saving and loading 16-bit weights and narrow state."""

import itertools

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, make_net, through_disk, unchanged
from tests.plan.probes import decoded, detours, drive
from tests.recipes import RECIPES

STATE_TYPES = [None, torch.bfloat16, torch.int8]


def build(recipe, state_dtype, backend, device, dtype=torch.bfloat16, seed=0):
    model = make_net(dtype, device, seed)
    return model, gw.Optimizer(model, RECIPES[recipe](), state_dtype=state_dtype, backend=backend)


def assert_resumes(*arguments):
    model, opt = build(*arguments)
    drive(model, opt, 4)
    saved = through_disk({"model": model.state_dict(), "opt": opt.state_dict()})
    resumed, resumed_opt = build(*arguments, seed=1)

    resumed.load_state_dict(saved["model"])
    resumed_opt.load_state_dict(saved["opt"])

    assert_identical(resumed_opt.state_dict(), opt.state_dict())
    drive(model, opt, range(4, 6))
    drive(resumed, resumed_opt, range(4, 6))
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(resumed_opt.state_dict(), opt.state_dict())
    assert all(p.isfinite().all() for p in model.parameters())
    return resumed_opt.state[resumed.head.weight]


@pytest.mark.sampled
@detours
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_in_torch
def test_a_resumed_run_is_the_unbroken_run(recipe, backend, device):
    # The model's vectors are short, so this covers bf16 state too.
    assert_resumes(recipe, torch.int8, backend, device)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "kept"),
    [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None, torch.float32),
        (torch.float16, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.int8, torch.int8),
    ],
    ids=str,
)
def test_moments_keep_their_type_and_bits_whatever_the_weights_are(
    dtype, state_dtype, kept, backend, device
):
    state = assert_resumes("adamw", state_dtype, backend, device, dtype)

    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == kept


def assert_converted(found, source):
    assert {k for k in found if ":" not in k} == {k for k in source if ":" not in k}
    for key in (key for key in found if ":" not in key):
        value, wanted = decoded(found, key), decoded(source, key)
        assert (f"{key}:scale" in found) == (found[key].dtype is torch.int8)
        if found[key].dtype == source[key].dtype:
            assert_identical(found[key], source[key])
        elif found[key].dtype is torch.int8:
            scales = decoded(found | {key: torch.full_like(found[key], 127)}, key)
            level = 127 * wanted.sign() * (wanted.abs() / scales) ** 0.25
            # The nearest in value, which near zero is not quite the nearest in level.
            assert ((found[key] - level).abs() <= torch.where(level.abs() < 1, 1, 0.75)).all()
        else:
            rtol = 1e-6 + (2**-8 if found[key].dtype is torch.bfloat16 else 0)
            torch.testing.assert_close(value, wanted, rtol=rtol, atol=0)


@pytest.mark.sampled
# A torch optimizer keeps its state in types of its own.
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "torch_optimizer"])
def test_a_checkpoint_converts_between_all_state_types(recipe, device):
    runs = {each: build(recipe, each, "auto", device, torch.float32) for each in STATE_TYPES}
    for run in runs.values():
        drive(*run, 4)
    saved = {each: through_disk(opt.state_dict()) for each, (_, opt) in runs.items()}

    for source, target in itertools.permutations(STATE_TYPES, 2):
        model, opt = runs[target]
        opt.load_state_dict(saved[source])
        for number, state in opt.state_dict()["state"].items():
            own = saved[target]["state"][number]
            assert {k: t.dtype for k, t in state.items()} == {k: t.dtype for k, t in own.items()}
            assert_converted(state, saved[source]["state"][number])
        drive(model, opt, [4])
        assert all(p.isfinite().all() for p in model.parameters())


def test_torchs_bf16_moments_load_into_any_state_type(device):
    model = make_net(torch.bfloat16, device)
    theirs = torch.optim.AdamW(model.parameters(), lr=0.01)
    drive(model, theirs, 2)

    for state_dtype in STATE_TYPES:
        ours, opt = build("adamw", state_dtype, "torch", device)
        opt.load_state_dict(theirs.state_dict())
        assert_converted(opt.state[ours.head.weight], theirs.state[model.head.weight])


@pytest.mark.parametrize("target", STATE_TYPES, ids=str)
@pytest.mark.parametrize("damage", ["no scales", "short scales", "cast codes"])
def test_damaged_int8_state_is_refused(damage, target, device):
    source, source_opt = build("adamw", torch.int8, "torch", device)
    drive(source, source_opt, 1)
    saved = through_disk(source_opt.state_dict())
    state = saved["state"][0]
    if damage == "no scales":
        del state["exp_avg:scale"]
    elif damage == "short scales":
        state["exp_avg:scale"] = state["exp_avg:scale"][1:]
    else:
        state.update({key: value.float() for key, value in state.items()})
    model, opt = build("adamw", target, "torch", device)

    with unchanged(model, opt), pytest.raises(gw.CheckpointError, match=r"conv\.weight"):
        opt.load_state_dict(saved)
