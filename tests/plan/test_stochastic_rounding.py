"""The statistics of stochastic rounding, and what its noise may depend on."""

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, make_net, randn, through_disk, train
from tests.plan.probes import Probe, decoded, written

COUNT = 2**18
# Five standard errors. For a mean that is 0.5% of a step, so a bias of 1% is another five away.
CORRELATION = 5 / COUNT**0.5
BIAS = CORRELATION / 2

# A representable value, and the step from it to the next one away from zero.
GAPS = {
    torch.bfloat16: {
        "normal": (1.5, 2.0**-7),
        "below a power of two": (2 - 2.0**-7, 2.0**-7),
        "large": (2.0**100, 2.0**93),
        "subnormal": (5 * 2.0**-133, 2.0**-133),
        "zero": (0.0, 2.0**-133),
    },
    torch.float16: {
        "normal": (1.5, 2.0**-10),
        "below a power of two": (2 - 2.0**-10, 2.0**-10),
        "large": (65472.0, 32.0),
        "subnormal": (5 * 2.0**-24, 2.0**-24),
        "last subnormal": (1023 * 2.0**-24, 2.0**-24),
        "zero": (0.0, 2.0**-24),
    },
}


def test_weights_are_rounded_without_bias(narrow, backend, device):
    probe = Probe(torch.zeros(COUNT, device=device), narrow, backend=backend)
    target = probe.opt.state[probe.weights["w"]]["become/target"]

    for place, (low, gap) in GAPS[narrow].items():
        for sign, share in [(1, 1 / 64), (-1, 0.25), (1, 0.5), (-1, 63 / 64)]:
            target.fill_(sign * (low + share * gap))
            probe.opt.step()
            ups = (sign * probe.weights["w"].detach().double() - low) / gap
            assert ((ups == 0) | (ups == 1)).all(), place
            assert abs(ups.mean() - share) < BIAS, (place, sign, share)


def test_a_thousandth_of_a_step_is_not_lost(narrow, backend, device):
    low, gap = GAPS[narrow]["normal"]
    values = torch.full((COUNT,), low + gap / 1024, device=device)

    ups = (written(values, narrow, backend=backend) > low).sum()

    assert abs(ups - 256) < 5 * 16


@pytest.mark.parametrize("sign", [1, -1])
def test_bf16_state_is_unbiased_however_the_weights_round(sign, backend, device):
    low, gap = GAPS[torch.bfloat16]["normal"]
    values = torch.full((COUNT,), sign * (low + gap / 4), device=device)
    keywords = {"rounding": "nearest", "state_dtype": torch.bfloat16, "backend": backend}

    (found,) = Probe(values, torch.bfloat16, **keywords).step()

    assert (found["weight"] == sign * low).all()
    for key in ("first", "second"):
        assert abs((found[key].double() - values).mean()) < BIAS * gap


@pytest.mark.parametrize("level", [1, -2, 20, -126])
def test_int8_state_is_unbiased(level, backend, device):
    low, high = (3 * (each / 127) ** 4 for each in (abs(level), abs(level) + 1))
    values = torch.full((COUNT // 63, 64), (0.7 * low + 0.3 * high) * level / abs(level))
    values[:, 0] = 3

    (found,) = Probe(
        values.to(device), torch.float32, state_dtype=torch.int8, backend=backend
    ).step()

    assert found["first"][:, 1:].abs().unique().tolist() == [abs(level), abs(level) + 1]
    assert abs((decoded(found, "first").cpu() - values)[:, 1:].mean()) < BIAS * (high - low)


def coins(rounded, low):
    return torch.where(rounded > low, 1.0, -1.0).cpu()


def correlations(a, b):
    """At every cyclic shift of one against the other."""
    return torch.fft.irfft(torch.fft.rfft(a) * torch.fft.rfft(b).conj()) / len(a)


def test_no_two_roundings_are_correlated(backend, device):
    low, gap = GAPS[torch.bfloat16]["normal"]
    values = torch.full((COUNT,), low + gap / 2, device=device)
    keywords = {"state_dtype": torch.bfloat16, "backend": backend}
    probe = Probe(values, torch.bfloat16, names=("a", "b"), **keywords)
    (a, b), (later, _) = probe.step(), probe.step()
    (reseeded,) = Probe(values, torch.bfloat16, names=("a",), seed=1, **keywords).step()
    draws = {
        "weight": a["weight"],
        "first moment": a["first"],
        "second moment": a["second"],
        "next step": later["weight"],
        "next step's moment": later["second"],
        "other parameter": b["weight"],
        "other seed": reseeded["weight"],
    }
    flips = [(name, coins(rounded, low)) for name, rounded in draws.items()]

    for i, (name, ours) in enumerate(flips):
        for other, theirs in flips[i:]:
            found = correlations(ours, theirs).abs()[int(name == other) :]
            assert found[:64].max() < CORRELATION, (name, other)
            # The largest of millions of estimates is itself over five standard errors.
            assert found.max() < 1.3 * CORRELATION, (name, other)


def test_an_elements_roundings_over_time_are_independent(narrow, backend, device):
    low, gap = GAPS[narrow]["normal"]
    probe = Probe(torch.full((1024,), low + gap / 2, device=device), narrow, backend=backend)

    flips = torch.stack([coins(probe.step()[0]["weight"], low) for _ in range(256)])

    for lag in range(1, 9):
        assert abs((flips * flips.roll(lag, 0)).mean()) < CORRELATION
    # A random walk: noise that was fixed, or that cycled, would spread by far more or far less.
    assert flips.sum(0).square().mean() / 256 == pytest.approx(1, abs=5 * (2 / 1024) ** 0.5)


def rounded_twice(device, dtype, shape=(9, 11, 5, 7), **keywords):
    values = randn(shape, 0, torch.float32, device)
    probe = Probe(values, dtype, state_dtype=torch.bfloat16, **keywords)
    return probe.step(), probe.step()


def test_the_noise_is_the_same_on_every_back_end_and_thread_count(narrow, compiled_backend, device):
    expected = rounded_twice(device, narrow, (301, 1001), backend="torch")

    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        found = rounded_twice(device, narrow, (301, 1001), backend=compiled_backend)
        assert_identical(found, expected)


LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "reversed": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "unaligned": lambda t: t.new_zeros(t.numel() + 1)[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_noise_does_not_depend_on_the_layout(layout, backend, device):
    found = rounded_twice(device, torch.bfloat16, lay_out=LAYOUTS[layout], backend=backend)

    assert_identical(found, rounded_twice(device, torch.bfloat16, backend="torch"))


def test_the_noise_follows_the_name_and_not_the_position(backend, device):
    _, (_, found) = rounded_twice(device, torch.bfloat16, names=("v", "w"), backend=backend)
    _, (alone,) = rounded_twice(device, torch.bfloat16, backend=backend)

    assert_identical(found, alone)


def test_the_noise_goes_on_after_a_resume_on_another_back_end(backend, device):
    values = randn((999,), 0, torch.float32, device)
    first, resumed = (Probe(values, torch.bfloat16, backend=each) for each in ("torch", backend))
    first.step()

    resumed.opt.load_state_dict(through_disk(first.opt.state_dict()))

    assert_identical(resumed.step(), first.step())


def test_the_global_generator_is_neither_read_nor_moved(state_dtype, backend, device):
    def run(global_seed):
        model = make_net(torch.bfloat16, device)
        before = torch.manual_seed(global_seed).get_state()
        recipe = [gw.adamw(lr=0.01)]
        train(model, gw.Optimizer(model, recipe, state_dtype=state_dtype, backend=backend), 2)
        assert torch.equal(torch.get_rng_state(), before)
        return model.state_dict()

    assert_identical(run(1), run(2))
