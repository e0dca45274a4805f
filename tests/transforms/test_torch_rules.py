"""The rules that torch.optim also has: its results, its options and its checkpoints."""

import pytest
import torch

import gradweld as gw
from tests.models import (
    assert_same_change,
    flat,
    make_net,
    make_parameters,
    set_gradients,
    through_disk,
    train,
    twins,
)
from tests.transforms.references import Together

RULES = {
    "rmsprop": (gw.rmsprop, torch.optim.RMSprop),
    "adagrad": (gw.adagrad, torch.optim.Adagrad),
    "adadelta": (gw.adadelta, torch.optim.Adadelta),
    "adamax": (gw.adamax, torch.optim.Adamax),
    "adafactor": (gw.adafactor, torch.optim.Adafactor),
}
CASES = [
    *((name, {}) for name in RULES),
    *((name, {"lr": 0.05, "weight_decay": 0.3, "maximize": True}) for name in RULES),
    ("rmsprop", {"alpha": 0.7, "eps": 0.1, "momentum": 0.8}),
    ("rmsprop", {"alpha": 0.9, "centered": True}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
    ("adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 2.0, "eps": 0.1}),
    ("adadelta", {"rho": 0.6, "eps": 1e-2}),
    ("adamax", {"lr": 0.02, "betas": (0.5, 0.7), "eps": 0.1}),
    ("adafactor", {"lr": 0.5, "beta2_decay": -0.3, "d": 1.1}),
    ("adafactor", {"eps": (1.2, 1.0)}),
]
SHAPES = [(), (1,), (37,), (5, 9), (9, 1), (2, 3, 4), (4, 2, 3, 3)]


def make_weights(dtype=torch.float64, device="cpu"):
    """Small weights, so that in fp32 their rounding is well below a step at the default rate."""
    weights = make_parameters(SHAPES, dtype, device)
    for p in weights.values():
        p.detach().div_(16)
    return weights


def drive(weights, opt, steps):
    for step in steps:
        set_gradients(weights, step)
        opt.step()


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@pytest.mark.slow_in_torch
def test_options_and_defaults_are_torchs(name, options, backend, dtype, device):
    rule, torch_rule = RULES[name]
    weights, reference = make_weights(dtype, device), make_weights(dtype, device)
    start = flat(weights)

    drive(weights, gw.Optimizer(weights, [rule(**options)], backend=backend), range(12))
    drive(reference, torch_rule(reference.values(), **options), range(12))

    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("name", RULES)
def test_a_parameter_counts_only_the_steps_that_it_took(name, backend, device):
    rule, torch_rule = RULES[name]
    options = {"lr_decay": 0.5} if name == "adagrad" else {}
    model, reference = twins(device=device)
    start = flat(model)

    for net, opt in [
        (model, gw.Optimizer(model, [rule(**options)], backend=backend)),
        (reference, torch_rule(reference.parameters(), **options)),
    ]:
        train(net, opt, 2, before_step=net.hidden.zero_grad)
        train(net, opt, range(2, 5))

    assert_same_change(model, reference, start)


@pytest.mark.parametrize(("name", "options"), CASES[len(RULES) :], ids=str)
@pytest.mark.parametrize("first", ["torch", "gradweld"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_moves_between_the_two_and_back(name, options, first, steps):
    rule, torch_rule = RULES[name]
    weights, reference = make_weights(), make_weights()
    start = flat(weights)
    makers = [
        lambda: torch_rule(weights.values(), **options),
        lambda: gw.Optimizer(weights, [rule(**options)]),
    ]
    one, other = makers if first == "torch" else reversed(makers)

    opt = one()
    drive(weights, opt, range(steps))
    for make, leg in [(other, range(steps, 6)), (one, range(6, 9))]:
        saved, opt = through_disk(opt.state_dict()), make()
        opt.load_state_dict(saved)
        drive(weights, opt, leg)
    drive(reference, torch_rule(reference.values(), **options), range(9))

    assert_same_change(weights, reference, start)


def test_adafactor_keeps_a_row_and_a_column_for_a_matrix():
    weights = make_parameters([(50, 70)])
    opt = gw.Optimizer(weights, [gw.adafactor()])
    drive(weights, opt, [0])

    assert sum(value.numel() for value in opt.state[weights["p0"]].values()) == 50 + 70 + 1


def test_several_rules_with_one_checkpoint_are_several_optimizers(backend, device):
    def build(model):
        recipe = [
            gw.muon(lr=0.02, precision="bfloat16", on="hidden.weight"),
            gw.adafactor(on="conv.*"),
            gw.rmsprop(momentum=0.5, on="head.*"),
            gw.adagrad(lr_decay=0.1),
        ]
        return gw.Optimizer(model, recipe, backend=backend)

    model, reference = twins(device=device)
    start = flat(model)
    opt = build(model)
    train(model, opt, 3)
    resumed = make_net(device=device, seed=1)
    resumed_opt = build(resumed)
    resumed.load_state_dict(model.state_dict())
    resumed_opt.load_state_dict(through_disk(opt.state_dict()))

    train(resumed, resumed_opt, range(3, 6))
    torch_opts = Together(
        torch.optim.Muon([reference.hidden.weight], lr=0.02),
        torch.optim.Adafactor(reference.conv.parameters()),
        torch.optim.RMSprop(reference.head.parameters(), momentum=0.5),
        torch.optim.Adagrad([reference.hidden.bias, *reference.norm.parameters()], lr_decay=0.1),
    )
    train(reference, torch_opts, 6)

    assert_same_change(resumed, reference, start)


@pytest.mark.parametrize("name", ["rmsprop", "adagrad", "adamax"])
def test_the_checkpoint_of_another_rule_is_refused(name):
    weights = make_weights()
    theirs = torch.optim.Adadelta(weights.values())
    drive(weights, theirs, [0])
    opt = gw.Optimizer(weights, [RULES[name][0]()])

    with pytest.raises(gw.CheckpointError):
        opt.load_state_dict(theirs.state_dict())
