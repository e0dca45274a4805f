"""A torch optimizer class as a rule, against the class itself."""

import copy
import pickle

import pytest
import torch

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    loss_on,
    make_net,
    split,
    through_disk,
    train,
    twins,
    unchanged,
)


class Normalised(torch.optim.Optimizer):
    """It looks at all its parameters at once, and keeps a count in its groups."""

    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, {"lr": lr, "calls": 0, **options})

    @torch.no_grad()
    def step(self):
        present = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.cat([p.grad.flatten() for p in present]).norm()
        for group in self.param_groups:
            group["calls"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * p.grad / norm / group["calls"] ** group["power"]


class Wilful(torch.optim.Optimizer):
    """It changes its own values, counts outside any parameter's state, and decays idle weights."""

    def __init__(self, params, lr=0.1, p=0.5, shape=torch.tanh):
        super().__init__(params, {"lr": lr, "p": p * 2})
        self.shape = shape

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["p"] *= 0.9
            for p in group["params"]:
                p.mul_(0.99)
                if p.grad is not None:
                    p -= group["lr"] * group["p"] * self.shape(p.grad) / self.state["calls"]


CLASSES = {
    "wilful": (Wilful, {"shape": torch.sin}),
    "SGD": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    "AdamW": (torch.optim.AdamW, {"betas": [0.8, 0.9], "amsgrad": True}),
    "Adagrad": (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
    "Adafactor": (torch.optim.Adafactor, {}),
    "own": (Normalised, {"power": 0.5}),
}


@pytest.fixture(params=CLASSES)
def given(request):
    return CLASSES[request.param]


def test_it_gets_the_true_clipped_gradient_and_the_schedule(given, backend):
    kind, options = given
    model, reference = twins()
    start = flat(model)
    recipe = [
        gw.clip_norm(0.5),
        gw.torch_optimizer(kind, lr=lambda n: 0.02 * n, **options),
        gw.override(lr_scale=0.5, on=gw.vectors),
    ]
    opt = gw.Optimizer(model, recipe, loss_scale=64, backend=backend)
    groups = [[p for p in reference.parameters() if (p.ndim > 1) == wide] for wide in (True, False)]
    theirs = kind([{"params": params} for params in groups], **options)

    for step in range(5):
        for part in split(batch(step), [3, 5]):
            opt.backward(loss_on(model, part), weight=len(part[0]))
        loss_on(reference, batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        theirs.param_groups[0]["lr"], theirs.param_groups[1]["lr"] = 0.02 * step, 0.01 * step
        for each in opt, theirs:
            each.step()
            each.zero_grad()

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("how", ["load", "load into a used one", "pickle", "copy"])
def test_it_resumes_exactly(given, how):
    def build():
        model = make_net(torch.bfloat16)
        return model, gw.Optimizer(model, [gw.torch_optimizer(given[0], lr=0.02, **given[1])])

    unbroken, (model, opt) = build(), build()
    train(*unbroken, 3)
    if how.startswith("load"):
        train(model, opt, 5 * (how != "load"))
        model.load_state_dict(unbroken[0].state_dict())
        opt.load_state_dict(through_disk(unbroken[1].state_dict()))
    else:
        model, opt = (
            pickle.loads(pickle.dumps(unbroken)) if how == "pickle" else copy.deepcopy(unbroken)
        )

    for each in unbroken, (model, opt):
        train(*each, range(3, 6))

    assert_identical(model.state_dict(), unbroken[0].state_dict())


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize(("factor", "weight"), [(torch.nan, 1), (1, 0)], ids=["NaN", "no weight"])
def test_a_step_without_an_update_does_not_reach_it(factor, weight):
    model = make_net()
    opt = gw.Optimizer(model, [gw.torch_optimizer(torch.optim.Adam), gw.max_norm(1.0)])
    train(model, opt, 1)
    opt.backward(loss_on(model, batch(1)) * factor, weight=weight)

    with unchanged(model, opt):
        opt.step()


def test_a_parameter_without_a_gradient_sits_the_step_out():
    model, reference = twins()
    start = flat(model)
    opts = (
        gw.Optimizer(model, [gw.torch_optimizer(torch.optim.Adam, lr=0.01)]),
        torch.optim.Adam(reference.parameters(), lr=0.01),
    )
    for each, opt in zip((model, reference), opts, strict=True):
        for step in range(4):
            each.conv.requires_grad_(step % 2 == 1)
            train(each, opt, [step])

    assert_same_change(model, reference, start)


def test_overrides_of_any_type_leave_it_one_optimizer():
    model, reference = twins()
    start = flat(model)
    recipe = [gw.torch_optimizer(Normalised, power=0.5), gw.override(power=0, on="head.*")]
    rest = [p for name, p in reference.named_parameters() if "head" not in name]
    groups = [{"params": rest}, {"params": reference.head.parameters(), "power": 0}]

    train(model, gw.Optimizer(model, recipe), 3)
    train(reference, Normalised(groups, power=0.5), 3)

    assert_same_change(model, reference, start)


def test_it_never_writes_to_a_parameter_that_takes_no_part():
    model = make_net()
    opt = gw.Optimizer(model, [gw.torch_optimizer(Wilful)])
    train(model, opt, 1)
    model.conv.requires_grad_(False)
    before = flat(model.conv)

    train(model, opt, 2)

    assert flat(model.conv).equal(before)


def test_what_would_change_a_classs_meaning_is_refused():
    model = make_net()
    with pytest.raises(gw.RecipeError, match="may look at all its parameters"):
        gw.Optimizer(model, [gw.torch_optimizer(Wilful)], update_in_backward=True)
    opt = gw.Optimizer(model, [gw.torch_optimizer(torch.optim.SparseAdam, lr=lambda n: 0.1 * n)])
    with pytest.raises(gw.RecipeError, match="Give the warm-up a start="):
        train(model, opt, 1)


def test_explain_counts_the_classs_state():
    model = make_net(torch.float32)
    opt = gw.Optimizer(model, [gw.torch_optimizer(torch.optim.Adam)])

    train(model, opt, 1)

    assert "torch_state: 8 bytes" in opt.explain()


def test_from_a_config():
    config = [
        {"torch_optimizer": {"optimizer": "torch.optim.NAdam", "lr": "1e-2", "on": "head.*"}},
        {"torch_optimizer": {"optimizer": "own", "power": 1}},
    ]

    recipe = gw.from_config(config, transforms={"own": Normalised})

    assert list(map(repr, recipe)) == ["NAdam(lr=0.01, on='head.*')", "Normalised(power=1)"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gw.torch_optimizer(torch.optim.Adam, beta=0.9), "no argument 'beta'.*'betas'"),
        (lambda: gw.torch_optimizer(gw.adam), "takes a class"),
        (lambda: gw.from_config({"torch_optimizer": "Adamm"}), "unknown class.*'Adam'"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(gw.RecipeError, match=message):
        make()


def test_a_checkpoint_of_another_class_is_refused():
    model = make_net()
    first, second = (
        gw.Optimizer(model, [gw.torch_optimizer(kind)])
        for kind in (torch.optim.Adam, torch.optim.SGD)
    )

    with pytest.raises(gw.CheckpointError, match="saved by Adam, where this recipe has SGD"):
        second.load_state_dict(first.state_dict())
