"""A drop-in and torch's optimizer side by side, and the comparison of the two."""

import torch
from torch import nn

import gradweld as gw
from tests.models import randn

NAMES = sorted(gw.optim.__all__)
# Those that take any dense tensor.
GENERAL = [name for name in NAMES if name not in ("Muon", "SparseAdam")]
SHAPES = [(4, 3), (2, 5), (3, 3), (6, 2)]


def classes(name):
    return getattr(gw.optim, name), getattr(torch.optim, name)


def weight(shape, seed, dtype=torch.float64):
    return nn.Parameter(values(shape, seed, dtype))


def values(shape, seed, dtype=torch.float64):
    if dtype.is_complex:
        return torch.view_as_complex(randn((*shape, 2), seed, dtype.to_real()))
    return randn(shape, seed, dtype)


def weights(dtype=torch.float64, shapes=SHAPES):
    return [weight(shape, 100 + i, dtype) for i, shape in enumerate(shapes)]


def listed(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def step(opt, seed, idle=()):
    """One step on seeded gradients. The parameters at the places in `idle` have none."""
    sparse = type(opt).__name__ == "SparseAdam"
    for place, p in enumerate(listed(opt)):
        p.grad = None
        if p.requires_grad and place not in idle:
            gradient = values(p.shape, 1000 * (seed + 1) + place, p.dtype)
            p.grad = (gradient * (gradient > -0.5)).to_sparse() if sparse else gradient
    opt.step()


def build(cls, params=None, **options):
    momentum = {"momentum": 0.9} if cls.__name__ == "SGD" else {}
    return cls(weights() if params is None else params, **{"lr": 0.01, **momentum, **options})


def steps(opt, seeds):
    for seed in range(seeds) if isinstance(seeds, int) else seeds:
        step(opt, seed)
    return opt


def tolerance(opt):
    # torch keeps these rules' scalars in fp32, and the two sides round them at different points.
    if type(opt).__name__ in ("ASGD", "NAdam"):
        return 1e-6
    return 1e-10 if listed(opt)[0].dtype in (torch.float64, torch.complex128) else 2e-5


def assert_alike(ours, theirs):
    """Weights, groups and state. Ours may have more keys."""
    close = {"rtol": tolerance(theirs), "atol": tolerance(theirs), "check_dtype": False}
    assert len(ours.param_groups) == len(theirs.param_groups)
    for group, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in expected.keys() - {"gradweld", "gradweld_rule", "differentiable"}:
            if key == "params":
                torch.testing.assert_close(group[key], expected[key], **close)
            else:
                assert _plain(group[key]) == _plain(expected[key]), key
    for p, q in zip(listed(ours), listed(theirs), strict=True):
        state, expected = ours.state.get(p, {}), theirs.state.get(q, {})
        counts_steps = type(theirs).__name__ not in ("SGD", "Muon")
        for key, value in expected.items():
            if value is not None and (key != "step" or counts_steps):
                actual, value = torch.as_tensor(state[key]), torch.as_tensor(value)
                torch.testing.assert_close(actual, value, **close, msg=lambda m, k=key: f"{k}: {m}")
        if counts_steps and "step" not in expected:
            assert state.get("step") == (0 if "sum" in state else None)


def both(name, run):
    """Runs `run(cls)`, which gives an optimizer, with either class, and compares the two."""
    ours, theirs = (run(cls) for cls in classes(name))
    assert_alike(ours, theirs)
    return ours, theirs


def _plain(value):
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) else value
