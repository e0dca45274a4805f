"""Random things are done to a drop-in and to torch's optimizer alike, with a step after each."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from tests.models import through_disk
from tests.optim import pairs
from tests.optim.pairs import assert_alike, listed, values, weight

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))]
ACTIONS = []

# Values that any group which has the key may be given.
CHOICES = {
    "lr": [0.0, 1e-3, 0.02, -1e-3],
    "weight_decay": [0, 0.1],
    "eps": [1e-3, 1e-6],
    "betas": [(0.5, 0.9), [0.0, 0.99]],
    "momentum": [0, 0.5, 0.9],
    "dampening": [0, 0.3],
    "nesterov": [True, False],
    "maximize": [True, False],
    "rho": [0.5],
    "alpha": [0.6],
    "lr_decay": [0.1],
    "lambd": [0.01],
    "t0": [2],
    "momentum_decay": [0.1],
    "etas": [(0.3, 1.5)],
    "d": [2.0],
    "ns_steps": [2],
}


class Side:
    """One of the two runs. Both draw the same random numbers."""

    def __init__(self, name, kinds, seed):
        self.name, self.kinds, self.random = name, kinds, random.Random(seed)
        self.options = {"momentum": 0.9} if name in ("SGD", "RMSprop") and seed % 3 else {}
        self.options |= {"dampening": 0.5} if name == "SGD" and seed % 3 == 1 else {}
        self.options |= {"amsgrad": True} if name in ("Adam", "AdamW") and seed % 2 else {}
        self.options |= {"centered": True} if name == "RMSprop" and seed % 2 else {}
        groups = [{"params": [self.weight() for _ in range(size)]} for size in (3, 1)]
        self.opt = kinds[0](groups, lr=0.01, **self.options)
        self.scheduler = self.saved = None
        self.lookahead = False

    def weight(self, shape=None):
        shapes = pairs.SHAPES + [(5,), (2, 3, 2), ()] * (self.name in pairs.GENERAL)
        shape = shape or self.random.choice(shapes[: -1 if self.name == "Adafactor" else None])
        return weight(shape, self.random.randrange(10**6))

    def group(self):
        return self.random.choice(self.opt.param_groups)

    def parameter(self):
        return self.random.choice(listed(self.opt))

    def step(self, number):
        idle = {place for place in range(len(listed(self.opt))) if self.random.random() < 0.2}
        pairs.step(self.opt, number, idle)
        if self.scheduler is not None:
            self.scheduler.step()
        for p in listed(self.opt) if self.lookahead else ():
            # torch takes state that is not empty for one that it has filled.
            if p.grad is not None:
                slow = self.opt.state[p].setdefault("slow", p.detach().clone())
                p.data.copy_(slow.lerp_(p.data, 0.5))

    def rebuilt(self, kind):
        groups = [{"params": list(group["params"])} for group in self.opt.param_groups]
        return kind(groups, lr=0.01, **self.options)


def action(function):
    ACTIONS.append(function)
    return function


@action
def nothing(side):
    pass


@action
def edit_a_value(side):
    group = side.group()
    keys = [
        key for key in CHOICES if key in pairs.classes(side.name)[1]([weight((2, 2), 0)]).defaults
    ]
    key = side.random.choice(keys)
    value = side.random.choice(CHOICES[key])
    if side.name == "Adafactor" and key == "eps":
        value = None, value
    # torch's RMSprop makes its momentum buffer only on the first step.
    if not (side.name == "RMSprop" and key == "momentum" and not (value and group[key])):
        group[key] = value


@action
def add_keys_that_torch_ignores(side):
    side.group().update(name="body", lr_scale=side.random.choice([0.5, None]))
    side.opt.state["calls"] = {"count": side.random.randrange(9)}


@action
def add_a_group(side):
    params = [side.weight() for _ in range(side.random.randrange(3))]
    side.opt.add_param_group({"params": params, "lr": 0.005})
    side.scheduler = side.saved = None


@action
def append_a_parameter(side):
    side.group()["params"].append(side.weight())
    side.saved = None


@action
def remove_a_parameter(side):
    if len(params := side.group()["params"]) > 1:
        side.opt.state.pop(params.pop(side.random.randrange(len(params))), None)
        side.saved = None


@action
def move_a_parameter(side):
    if len(params := side.group()["params"]) > 1:
        side.group()["params"].insert(0, params.pop())
        side.saved = None


@action
def replace_the_groups(side):
    side.opt.param_groups = [dict(group) for group in reversed(side.opt.param_groups)]
    side.scheduler = side.saved = None


@action
def add_rows(side):
    """As in Gaussian splatting."""
    params = side.group()["params"]
    if params and params[0].ndim and side.name != "Adafactor":
        old = params[0]
        params[0] = torch.nn.Parameter(torch.cat([old.detach(), old.detach()[:1] + 1]))
        if (state := side.opt.state.pop(old, None)) is not None:
            for key, value in state.items():
                if getattr(value, "shape", None) == old.shape:
                    state[key] = torch.cat([value, value[:1]])
            side.opt.state[params[0]] = state
        side.saved = None


@action
def scale_the_state(side):
    in_place = side.random.random() < 0.5
    state = side.opt.state.get(side.parameter(), {})
    for key in ("exp_avg", "momentum_buffer", "acc_delta", "sum", "prev", "row_var"):
        if state.get(key) is not None:
            state[key] = state[key].mul_(0.5) if in_place else state[key] * 0.5


@action
def forget_state(side):
    how, p = side.random.randrange(4), side.parameter()
    # torch's Adagrad fails to load a state that was emptied.
    if side.name == "Adagrad":
        return
    if how == 0:
        side.opt.state.pop(p, None)
    elif how == 1:
        side.opt.state[p] = {}
    elif how == 2:
        side.opt.state[p].clear()
    else:
        side.opt.state = type(torch.optim.SGD([p]).state)(dict)


@action
def freeze_or_thaw(side):
    p = side.parameter()
    p.requires_grad_(not p.requires_grad)


@action
def write_a_weight(side):
    p = side.parameter()
    p.data = values(p.shape, side.random.randrange(99))


@action
def start_a_scheduler(side):
    make = side.random.choice(
        [
            lambda opt: lr_scheduler.ExponentialLR(opt, 0.8),
            lambda opt: lr_scheduler.LinearLR(opt, 0.9, 0.0, 3),
            lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 3),
            lambda opt: lr_scheduler.CyclicLR(
                opt, 1e-3, 1e-2, 2, cycle_momentum=side.name in ("SGD", "Adam", "NAdam", "Muon")
            ),
        ]
    )
    side.scheduler = make(side.opt)


@action
def wrap_in_lookahead(side):
    side.lookahead = not side.lookahead


@action
def save(side):
    side.saved = through_disk(side.opt.state_dict())


@action
def go_back(side):
    if side.saved is not None:
        side.opt.load_state_dict(copy.deepcopy(side.saved))
        side.scheduler = None


@action
def resume(side):
    saved = through_disk(side.opt.state_dict())
    side.opt, side.scheduler = side.rebuilt(side.kinds[0]), None
    side.opt.load_state_dict(saved)


@action
def pass_through_torch(side):
    other = side.rebuilt(side.kinds[1])
    other.load_state_dict(through_disk(side.opt.state_dict()))
    pairs.step(other, 99, idle=[0])
    side.opt.load_state_dict(through_disk(other.state_dict()))


@action
def continue_in_a_copy(side):
    duplicate = side.random.choice([copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
    side.opt, side.scheduler = duplicate(side.opt), None


@pytest.mark.sampled
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", pairs.NAMES)
def test_the_two_stay_alike(name, seed):
    ours, theirs = pairs.classes(name)
    seed += 1000 * pairs.NAMES.index(name)
    sides = Side(name, (ours, theirs), seed), Side(name, (theirs, theirs), seed)
    done = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(the checkpoint's values|lr_scheduler)")
        for number in range(20):
            for side in sides:
                (act := side.random.choice(ACTIONS))(side)
                side.step(number)
            done.append(act.__name__)
            try:
                assert_alike(sides[0].opt, sides[1].opt)
                assert sides[0].opt.state.get("calls") == sides[1].opt.state.get("calls")
            except (AssertionError, KeyError) as error:
                error.add_note(f"after {', '.join(done)}")
                raise
