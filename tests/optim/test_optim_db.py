"""The drop-ins on the inputs, error inputs and schedulers of torch's own tests."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing._internal import common_optimizers

import gradweld as gw
from tests.models import through_disk
from tests.optim import pairs
from tests.optim.pairs import assert_alike, both, step, weights

INFOS = {info.name: info for info in common_optimizers.optim_db if info.name != "LBFGS"}


def inputs(info):
    """Each set of keywords, with each way in which torch can run it but `differentiable`."""
    everything = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs
    return [each.kwargs for each in everything("cpu", torch.float32, info, skip=["differentiable"])]


def plain_inputs(info):
    return [each.kwargs for each in info.optim_inputs_func("cpu")]


def cases(source):
    return [
        pytest.param(name, kwargs, id=f"{name}-{i}")
        for name, info in INFOS.items()
        for i, kwargs in enumerate(source(info))
    ]


def build(cls, kwargs, params=None):
    params = weights() if params is None else params
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
    real = params[0].dtype.to_real()

    def own(value):
        # torch computes with a tensor's value in the tensor's own precision.
        if isinstance(value, tuple):
            return tuple(map(own, value))
        return value.to(real, copy=True) if isinstance(value, torch.Tensor) else value

    return cls(groups, **{key: own(value) for key, value in kwargs.items()})


def test_every_class_but_lbfgs_is_there():
    assert sorted(INFOS) == pairs.NAMES


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "kwargs"), cases(inputs))
def test_results_state_and_groups(name, kwargs):
    try:
        step(build(getattr(torch.optim, name), kwargs, weights(torch.float32)), 0)
    except (RuntimeError, ValueError):
        # torch has no such combination, as with a tensor lr under foreach. Compare with its loop.
        theirs = kwargs | dict.fromkeys(kwargs.keys() & {"foreach", "fused"}, False)
    else:
        theirs = kwargs
    ours = build(getattr(gw.optim, name), kwargs, weights(torch.float32))
    expected = build(getattr(torch.optim, name), theirs, weights(torch.float32))
    for group in ours.param_groups:
        group |= {key: theirs[key] for key in theirs.keys() & {"foreach", "fused"}}

    for seed in range(7):
        for opt in ours, expected:
            # torch's fused SGD fails if only some parameters have a momentum buffer.
            idle = {seed % 5, 3 if seed < 3 else None}
            step(opt, seed, idle=() if name == "SGD" and kwargs["fused"] else idle)
        assert_alike(ours, expected)


@pytest.mark.parametrize(("name", "kwargs"), cases(plain_inputs))
def test_the_defaults_are_torchs(name, kwargs):
    ours, theirs = (build(cls, kwargs) for cls in pairs.classes(name))

    assert {key: ours.defaults[key] for key in theirs.defaults} == theirs.defaults


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("name", "kwargs"), cases(lambda info: plain_inputs(info) * info.supports_complex)
)
def test_complex_parameters(name, kwargs, dtype):
    def run(cls):
        opt = build(cls, kwargs, weights(dtype)[:3] + weights(dtype.to_real())[3:])
        for seed in range(4):
            step(opt, seed)
        return opt

    both(name, run)


@pytest.mark.sampled
@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("to_ours", [True, False], ids=["from torch", "to torch"])
@pytest.mark.parametrize(("name", "kwargs"), cases(plain_inputs))
def test_checkpoints_go_both_ways(name, kwargs, to_ours, saved_at):
    ours, theirs = pairs.classes(name)
    writer, reader = (theirs, ours) if to_ours else (ours, theirs)
    unbroken, first = build(theirs, kwargs), build(writer, kwargs)
    for seed in range(saved_at):
        step(unbroken, seed, idle=[1])
        step(first, seed, idle=[1])

    second = build(reader, kwargs, pairs.listed(first))
    second.load_state_dict(through_disk(first.state_dict()))
    for seed in range(saved_at, saved_at + 3):
        step(unbroken, seed)
        step(second, seed)

    assert_alike(second, unbroken)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))],
    ids=["copy", "pickle"],
)
@pytest.mark.parametrize(("name", "kwargs"), cases(lambda info: plain_inputs(info)[-2:]))
def test_a_copy_goes_on_by_itself(name, kwargs, duplicate):
    def run(cls):
        original = build(cls, kwargs)
        step(original, 0)
        opt = duplicate(original)
        step(original, 1)
        opt.param_groups[0]["params"].pop()
        step(opt, 2)
        assert type(opt) is cls
        return opt

    both(name, run)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "makers"), cases(lambda info: [*info.scheduler_inputs, info.metadata_for_sparse[1]])
)
def test_schedulers(name, makers):
    def run(cls):
        opt = build(cls, {})
        schedulers = [make(opt) for make in makers]
        for seed in range(25):
            step(opt, seed)
            for scheduler in schedulers:
                scheduler.step(*[1.0] * isinstance(scheduler, ReduceLROnPlateau))
        return opt

    both(name, run)


@pytest.mark.parametrize("name", [n for n, info in INFOS.items() if info.supports_sparse])
def test_sparse_gradients(name):
    def run(cls):
        opt = build(cls, INFOS[name].metadata_for_sparse[0])
        for seed in range(4):
            for place, p in enumerate(pairs.listed(opt)):
                rows = torch.tensor([[seed % 2, 1, 1]])
                entries = pairs.values((3, p.shape[1]), 10 * seed + place)
                with torch.sparse.check_sparse_tensor_invariants():
                    p.grad = torch.sparse_coo_tensor(rows, entries, p.shape)
            opt.step()
        for state in opt.state.values():
            state |= {k: v.to_dense() for k, v in state.items() if getattr(v, "is_sparse", False)}
        return opt

    both(name, run)


@pytest.mark.parametrize("name", INFOS)
def test_hooks_and_closures(name):
    def run(cls):
        opt, calls = build(cls, {}), []
        opt.register_step_pre_hook(lambda o, args, kwargs: calls.append(("pre", len(args))))
        opt.register_step_post_hook(lambda o, args, kwargs: calls.append("post"))
        opt.register_state_dict_pre_hook(lambda o: calls.append("saving"))
        opt.register_state_dict_post_hook(lambda o, saved: saved | {"note": 1})
        opt.register_load_state_dict_pre_hook(lambda o, saved: calls.append(saved.pop("note")))
        opt.register_load_state_dict_pre_hook(lambda o, saved: calls.append("first"), prepend=True)
        opt.register_load_state_dict_post_hook(lambda o: calls.append("loaded"))
        step(opt, 0)
        with torch.no_grad():
            calls.append(opt.step(torch.is_grad_enabled))
        opt.load_state_dict(saved := opt.state_dict())
        opt.calls = [*calls, "note" in saved]
        return opt

    ours, theirs = both(name, run)

    assert ours.calls == theirs.calls


def errors(info):
    return info.optim_error_inputs_func(device="cpu", dtype=torch.float32)


# torch rejects these, and gradweld has always run them.
ACCEPTED = {
    "lr as Tensor doesn't work with foreach & not capturable",
    "betas must be either both floats or both Tensors",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
}


@pytest.mark.parametrize(("name", "error"), cases(errors))
def test_error_inputs(name, error):
    given = error.optimizer_error_input
    params = weights(torch.float32) if given.params is None else given.params

    def attempt():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            opt = getattr(gw.optim, name)(params, **given.kwargs)
            if error.error_on is common_optimizers.OptimizerErrorEnum.STEP_ERROR:
                opt.step()

    if given.desc in ACCEPTED:
        attempt()
    else:
        with pytest.raises(UserWarning if error.error_type is UserWarning else gw.RecipeError):
            attempt()
