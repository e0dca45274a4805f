"""Models that are converted, compiled, unfrozen or of an odd kind, and torch's global modes."""

import copy
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    set_gradients,
    snapshot,
    train,
    twins,
    unchanged,
)
from tests.recipes import RECIPES


class Tagged(nn.Parameter):
    pass


def assert_follows_torch(run, backend="auto"):
    """`run(model, build)` trains the model with the optimizer that `build(parameters)` gives."""
    model, reference = twins()
    start = flat(model)
    run(model, lambda given: gw.Optimizer(given, [gw.adamw(lr=0.01)], backend=backend))
    run(reference, lambda given: torch.optim.AdamW(given, lr=0.01))
    assert_same_change(model, reference, start)


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def test_a_conversion_that_swaps_tensors(backend):
    def run(model, build):
        opt = build(model.parameters())
        train(model, opt, 2)
        with setting(torch.__future__.set_swap_module_params_on_conversion, True, False):
            model.to(memory_format=torch.channels_last)
            model.load_state_dict(make_net(seed=1).state_dict())
        train(model, opt, range(2, 4))

    assert_follows_torch(run, backend)


def overwrite(model):
    with setting(torch.__future__.set_overwrite_module_params_on_conversion, True, False):
        model.double()


@pytest.mark.parametrize("replace", [overwrite, lambda m: setattr(m, "head", make_net().head)])
def test_a_conversion_that_makes_new_parameters_is_refused(replace):
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw()])
    train(model, opt, 1)
    replace(model)

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match="no longer the tensor"):
        train(model, opt, 1)


def test_a_conversion_inside_a_window_gives_its_update(backend):
    model = make_net(torch.float32)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1)], backend=backend)
    train(model, opt, 1)
    opt.backward(loss_on(model, batch(1)), weight=8)
    model.double()
    expected = flat(model) - 0.1 * flat(p.grad for p in model.parameters())

    opt.step()

    torch.testing.assert_close(flat(model), expected, rtol=1e-12, atol=0)


def test_layers_are_unfrozen_one_by_one_and_frozen_again(backend):
    def run(model, build):
        model.requires_grad_(False)
        opt = build(model.parameters())
        for n, layer in enumerate(reversed(list(model.children()))):
            layer.requires_grad_(True)
            train(model, opt, range(n, n + 2))
        model.head.requires_grad_(False)
        train(model, opt, 2)

    assert_follows_torch(run, backend)


def test_a_group_added_inside_a_window_shares_its_weight():
    model, reference = twins()
    start = flat(model)
    opt = gw.Optimizer(model.head.parameters(), [gw.sgd(lr=0.1)])

    opt.backward(loss_on(model, batch(0)), weight=8)
    opt.add_param_group({"params": list(model.parameters())[:-2]})
    opt.step()
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), 1)

    assert_same_change(model, reference, start)


@pytest.mark.parametrize(
    "group",
    [
        lambda m: {"params": [m.head.bias]},
        lambda m: {"params": [nn.Parameter(m.head.weight.data[0])]},
        lambda m: {"params": [nn.Parameter(torch.ones(2, device="meta"))]},
        lambda m: {"params": [nn.Parameter(torch.ones(2))], "lr": -1.0},
    ],
    ids=["known", "overlapping", "meta", "a bad rate"],
)
def test_a_group_that_is_refused_leaves_the_optimizer_as_it_was(group):
    def run(model, build):
        opt = build(model.parameters())
        train(model, opt, 1)
        if isinstance(opt, gw.Optimizer):
            with unchanged(model, opt), pytest.raises(gw.RecipeError):
                opt.add_param_group(group(model))
        train(model, opt, range(1, 3))

    assert_follows_torch(run)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, device="meta"), "meta device"),
        (lambda: torch.ones(3, 3).to_sparse(), "not a dense tensor"),
        (lambda: TwoTensor(torch.ones(3), torch.ones(3)), "TwoTensor"),
        (lambda: torch.ones(1).expand(3), "itself"),
        (lambda: torch.ones(5).unfold(0, 3, 1), "itself"),
    ],
    ids=["meta", "sparse", "wrapper subclass", "expanded", "overlapping windows"],
)
def test_a_weight_that_cannot_be_trained_is_named(make, message):
    with pytest.raises(gw.RecipeError, match=f"odd .*{message}"):
        gw.Optimizer({"odd": nn.Parameter(make())}, [gw.sgd()])


def test_a_lazy_layer_is_named():
    with pytest.raises(gw.RecipeError, match="weight is lazy"):
        gw.Optimizer(nn.LazyLinear(3), [gw.sgd()])


@pytest.mark.parametrize("odd", [torch.int8, torch.bool, torch.complex64])
def test_a_frozen_weight_of_any_dtype_is_carried_along(odd):
    model = make_net()
    model.codes = nn.Parameter(torch.ones(3, dtype=odd), requires_grad=False)
    opt = gw.Optimizer(model, [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)])

    model.head.bias.sum().backward()
    opt.step()
    opt.load_state_dict(opt.state_dict())

    with opt.averaged():
        assert model.codes.equal(torch.ones(3, dtype=odd))
    assert opt.report.updates == 1


def test_subclasses_that_only_tag_a_weight(backend):
    def run(model, build):
        model.head.weight = Tagged(model.head.weight.data)
        train(model, build(model.parameters()), 3)

    assert_follows_torch(run, backend)


def test_weights_that_are_views_of_one_buffer(backend):
    def run(model, build):
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        opt = build(model.parameters())
        train(model, opt, 1)
        nn.utils.vector_to_parameters(vector, model.parameters())
        train(model, opt, range(1, 3))

    assert_follows_torch(run, backend)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sparse_embedding_beside_dense_layers_gives_the_dense_result(weighted, backend):
    def run(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 1)).double()
        recipe = [gw.clip_norm(0.1), gw.adamw(lr=0.1), gw.ema(0.5)]
        opt = gw.Optimizer(model, recipe, backend=backend)
        for step in range(3):
            # Repeated rows, within a micro-batch and across them.
            for tokens in ([step, 4, 4], [4, 8]):
                loss = model(torch.tensor(tokens)).square().mean()
                opt.backward(loss, len(tokens)) if weighted else loss.backward()
            opt.step()
            assert model[0].weight.grad.is_sparse == sparse
            opt.zero_grad(set_to_none=step != 1)
        return snapshot(model, opt)

    torch.testing.assert_close(run(True), run(False), rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("part", ["model", "step", "loop"])
def test_under_torch_compile(part):
    model, reference = twins()
    start = flat(model)
    compiled = torch.compile(model, backend="aot_eager") if part == "model" else model
    opt = gw.Optimizer(compiled, [gw.adamw(lr=0.01)])
    step = torch.compile(opt.step, backend="eager") if part == "step" else opt.step

    def iteration(data):
        opt.backward(loss_on(compiled, data), weight=8)
        step()
        opt.zero_grad()

    if part == "loop":
        iteration = torch.compile(iteration, backend="eager")
    for seed in range(3):
        iteration(batch(seed))
    train(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), 3)

    assert_same_change(model, reference, start)


MODES = {
    "default dtype": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": lambda: torch.device("meta"),
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "numpy raises": lambda: np.errstate(all="raise"),
}


@pytest.mark.parametrize("rule", [gw.muon, gw.adafactor], ids=["muon", "adafactor"])
@pytest.mark.parametrize("mode", MODES)
def test_a_global_mode_changes_no_bit(mode, rule, backend):
    # The transforms that do a part of their work in torch.
    recipe = [rule(on="weight"), gw.adamw(), gw.sparse(0.5, every=2), gw.ema(0.9)]

    def run(context):
        model = make_net(torch.float32).head
        with context():
            opt = gw.Optimizer(model, recipe, backend=backend)
            # So late in a run that Adam's beta ** step underflows, which numpy could raise for.
            opt.state[model.bias]["step"].fill_(10_000)
        for seed in range(2):
            set_gradients(model, seed)
            with context():
                opt.step()
        with context():
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
            average = opt.averaged_state_dict()
        opt.step()
        return snapshot(model, opt), average

    assert_identical(run(MODES[mode]), run(torch.enable_grad))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_alone_writes_nothing_of_the_original(duplicate, backend):
    model = make_net()
    opt = gw.Optimizer(model, RECIPES["clip_adamw_ema"](), backend=backend)
    train(model, opt, 2)

    with unchanged(model, opt):
        copied = duplicate(opt)
        parameters = copied.param_groups[0]["params"]
        set_gradients(parameters, 0)
        copied.step()
    set_gradients(model, 0)
    opt.step()

    assert_identical(snapshot(parameters, copied), snapshot(model, opt))


def test_replaced_weights_are_noticed_after_an_earlier_step_without_gradients():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(0.01)])
    opt.step()
    train(model, opt, 1)

    model.load_state_dict(make_net().state_dict(), assign=True)

    with pytest.raises(gw.RecipeError, match="no longer the tensor that the optimizer holds"):
        train(model, opt, 1)
