"""Running one trajectory, and comparing all that it records."""

import json
import warnings
from functools import partial
from pathlib import Path

import torch

import gradweld as gw
from tests.replay import graphcore, modern, neon, staged
from tests.replay.config import Config, Unsupported

BACKENDS = ("torch", "llvm")
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}

_SYSTEMS = {
    "graphcore": graphcore.translate,
    "neon": neon.translate,
    "neonfork": neon.translate,
    "optax": staged.optax,
    "tensorpack": staged.tensorpack,
    **dict.fromkeys(modern.SYSTEMS, modern.translate),
}


class Mismatch(AssertionError):
    pass


def problem_in(path):
    """Why the file fails, in one line, or None if it passes on every back end."""
    try:
        record = json.loads(Path(path).read_text())
        for backend in BACKENDS:
            replay(record, translate(record), backend)
    # One bad file must not hide the results of the others.
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def translate(record):
    if record["system"] not in _SYSTEMS:
        raise Unsupported(f"system {record['system']!r}")
    config = Config(record["config"])
    translation = _SYSTEMS[record["system"]](config, record)
    if unread := config.unread():
        raise Unsupported(f"config keys {', '.join(unread)}")
    return translation


def replay(record, translation, backend):
    """Raises `Mismatch` at the first value that differs from the record."""
    dtype = torch.float64 if translation.float64 else torch.float32
    tensor, compare = partial(torch.tensor, dtype=dtype), partial(_compare, TOLERANCE[dtype])
    weights = {name: torch.nn.Parameter(tensor(x)) for name, x in record["params"].items()}
    opt = gw.Optimizer(weights, translation.recipe, backend=backend, **translation.options)
    keys = _recorded(record)
    for call, grads in enumerate(record["grads"]):
        where = f"{backend} back end, call {call + 1}"
        for name, weight in weights.items():
            weight.grad = None if grads[name] is None else tensor(grads[name])
        if translation.rates is not None:
            for group in opt.param_groups:
                group["lr"] = translation.rates[call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "step skipped")
            opt.step()
        if "learning_rates" in record:
            for group in opt.param_groups:
                compare(group["lr"], record["learning_rates"][call], f"{where}, learning_rates")
        for key in keys:
            actual, wanted = _READERS[key](opt, weights), record[key][call]
            if not isinstance(wanted, dict):
                # One number for the whole rule, which the state of each parameter shows.
                wanted = dict.fromkeys(weights, wanted)
            if actual.keys() != wanted.keys():
                raise Mismatch(f"{where}, {key}: it has {list(wanted)}, not {list(actual)}")
            for name in (name for name in wanted if name not in translation.ignored):
                compare(actual[name], wanted[name], f"{where}, {key} of {name}")


def _averaged(opt, weights):
    with opt.averaged():
        return {name: weight.detach().clone() for name, weight in weights.items()}


def _state(key):
    return lambda opt, weights: {name: opt.state[w][key] for name, w in weights.items()}


_READERS = {
    "expected": lambda opt, weights: weights,
    "expected_d": _state("d"),
    "expected_ema": _averaged,
    "expected_eval": _averaged,
    "expected_mask": _state("mask"),
    "expected_momentum": _state("momentum_buffer"),
}


def _recorded(record):
    """The keys to compare. A file must not pass because some of it was never looked at."""
    keys = ["expected", *(key for key in record if key.startswith("expected_"))]
    if unknown := [key for key in keys if key not in _READERS]:
        raise Unsupported(", ".join(unknown))
    calls = len(record["grads"])
    for key in [*keys, *record.keys() & {"learning_rates"}]:
        if not calls or len(record[key]) != calls:
            raise Mismatch(f"{key} has {len(record[key])} entries for {calls} calls")
    return keys


def _compare(tolerance, actual, wanted, what):
    actual = torch.as_tensor(actual).detach().double()
    wanted = torch.tensor(wanted, dtype=torch.float64)
    if actual.shape != wanted.shape:
        raise Mismatch(f"{what}: the shape is {tuple(actual.shape)}, not {tuple(wanted.shape)}")
    if not torch.allclose(actual, wanted, rtol=tolerance, atol=tolerance):
        raise Mismatch(f"{what}: off by up to {(actual - wanted).abs().max():.3g}")
