"""What callers and wrappers do to a drop-in's state gives torch's result."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import through_disk
from tests.optim import pairs
from tests.optim.pairs import assert_alike, both, build, listed, step, steps, weight, weights


@pytest.mark.parametrize("grown_at", [0, 2])
@pytest.mark.parametrize("named", [False, True])
def test_a_parameter_gains_rows_with_padded_moments(grown_at, named):
    def run(cls):
        groups = [{"params": [(f"p{i}", p) if named else p]} for i, p in enumerate(weights())]
        opt = steps(cls(groups), grown_at)
        for group in opt.param_groups[1:3]:
            old = group["params"][0]
            group["params"][0] = new = nn.Parameter(torch.cat([old.detach(), old.detach()]))
            if (stored := opt.state.get(old)) is not None:
                for key in "exp_avg", "exp_avg_sq":
                    stored[key] = torch.cat([stored[key], torch.zeros_like(old)])
                del opt.state[old]
                opt.state[new] = stored
        return steps(opt, range(3, 6))

    both("Adam", run)


def test_a_tensor_that_takes_anothers_place_starts_afresh(name):
    def run(cls):
        opt = steps(build(cls), 2)
        opt.param_groups[0]["params"][1] = weight(pairs.SHAPES[1], 7)
        return steps(opt, [2, 3])

    both(name, run)


def test_a_parameter_that_is_taken_out_and_put_back_keeps_its_state(name):
    def run(cls):
        opt = steps(build(cls), 2)
        p = opt.param_groups[0]["params"].pop(0)
        steps(opt, [2]).param_groups[0]["params"].append(p)
        return steps(opt, [3])

    both(name, run)


@pytest.mark.parametrize("name", pairs.GENERAL)
def test_lazy_modules(name):
    def run(cls):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyConv2d(3, 2), nn.Tanh(), nn.Flatten(), nn.LazyLinear(5))
        # torch's Adagrad makes its state at once, and so cannot take lazy parameters.
        if cls is torch.optim.Adagrad:
            model.double()(torch.ones(1, 2, 5, 5).double())
        opt = cls(model.double().parameters())
        opt.load_state_dict(opt.state_dict())
        opt.zero_grad()
        for seed in range(3):
            model(pairs.values((4, 2, 5, 5), seed)).square().mean().backward()
            opt.step()
            opt.zero_grad()
        return opt

    both(name, run)


@pytest.mark.parametrize("shape", [(7, 3), (2, 2, 3)], ids=str)
def test_a_resize_before_the_first_step(name, shape):
    def run(cls):
        opt = build(cls)
        listed(opt)[0].data = pairs.values(shape, 5)
        return steps(opt, 3)

    both(name, run)


def test_a_resize_that_leaves_used_state_behind_is_refused(name):
    opt = steps(build(getattr(gw.optim, name)), 1)
    listed(opt)[0].data = pairs.values((7, 3), 5)

    with pytest.raises(gw.RecipeError, match="has shape"):
        step(opt, 1)


class Lookahead(torch.optim.Optimizer):
    """It shares the inner optimizer's groups and state, and keeps its own keys in both."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups = inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.inner.state["lookahead_calls"] = self.inner.state.get("lookahead_calls", 0) + 1
        for group in self.param_groups:
            group["lookahead_step"] = group.get("lookahead_step", 0) + 1
            for p in group["params"] if group["lookahead_step"] % 2 else ():
                state = self.inner.state[p]
                state["slow"] = state.get("slow", p).lerp(p, 0.5)
                state["history"] = [*state.get("history", []), p.norm().item()]
                p.copy_(state["slow"])


@pytest.mark.parametrize("recipe", [False, True], ids=["drop-in", "recipe"])
def test_a_wrappers_own_keys_are_saved_and_loaded(recipe):
    def run(make):
        opt = steps(Lookahead(make(weights())), 3)
        resumed = make(listed(opt))
        resumed.load_state_dict(through_disk(opt.inner.state_dict()))
        return steps(Lookahead(resumed), range(3, 6)).inner

    ours = run((lambda params: gw.Optimizer(params, [gw.adam()])) if recipe else gw.optim.Adam)
    theirs = run(torch.optim.Adam)
    for key in theirs.param_groups[0].keys() - ours.param_groups[0].keys() if recipe else ():
        del theirs.param_groups[0][key]

    assert_alike(ours, theirs)
    assert ours.state["lookahead_calls"] == 6


def test_a_wrappers_keys_do_not_make_the_step_prepare_anew():
    opt = steps(Lookahead(gw.optim.Adam(weights())), 1)
    prepared = opt.inner._engine.executors.kept

    assert prepared
    assert steps(opt, 4).inner._engine.executors.kept is prepared


def test_a_wrapper_that_builds_the_optimizer_on_its_own_groups(name):
    """As SAM does, whose `load_state_dict` is torch's."""

    def run(cls):
        outer = torch.optim.Optimizer(weights(), {"rho": 0.05, "lr": 0.02})
        inner = build(cls, outer.param_groups)
        outer.state = inner.state
        outer.param_groups[0]["lr"] = 0.03
        steps(inner, 2)
        saved = through_disk(outer.state_dict())
        steps(inner, [2])
        outer.load_state_dict(saved)
        inner.param_groups, inner.state = outer.param_groups, outer.state
        steps(inner, [3])
        outer.state[listed(inner)[0]].clear()
        del outer.state[listed(inner)[1]]
        return steps(inner, [4, 5])

    both(name, run)


def test_two_optimizers_take_turns_on_one_state():
    def run(cls):
        first = cls(weights(), lr=0.01)
        second = cls(listed(first), lr=0.03)
        second.state = first.state
        for seed in range(5):
            step([first, second][seed % 2], seed)
        return first

    both("Adam", run)


def test_a_dict_that_was_put_in_the_state_can_still_be_edited():
    def run(cls):
        opt = steps(cls(weights()), 2)
        p = listed(opt)[0]
        opt.state[p] = own = dict(opt.state[p])
        steps(opt, [2])
        own["exp_avg"] = torch.ones_like(p)
        own["step"] = torch.tensor(1.0)
        return steps(opt, [3])

    both("Adam", run)


@pytest.mark.parametrize("edit", ["none", "deleted", "given", "turned on"])
def test_sgd_dampens_all_steps_but_the_one_that_makes_the_buffer(edit):
    def run(cls):
        opt = cls(weights(), lr=0.1, momentum=0.9 * (edit != "turned on"), dampening=0.5)
        p = listed(steps(opt, 0 if edit == "given" else 2))[0]
        if edit == "deleted":
            del opt.state[p]["momentum_buffer"]
        elif edit == "turned on":
            opt.param_groups[0]["momentum"] = 0.9
        else:
            opt.state[p]["momentum_buffer"] = None if edit == "none" else torch.ones_like(p)
        return steps(opt, [2, 3])

    both("SGD", run)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_shares_its_state_with_a_wrapper_that_was_copied_too(name, duplicate):
    def run(cls):
        opt = steps(build(cls), 2)
        opt, state = duplicate((opt, opt.state))
        steps(opt, [2])
        del state[listed(opt)[0]]
        return steps(opt, [3])

    both(name, run)
