"""What callers, schedulers and wrappers do to an optimizer gives torch's result in a drop-in."""

import collections
import copy
import fractions
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

import gradweld as gw
from tests.models import assert_identical, make_net, through_disk, train
from tests.optim import pairs
from tests.optim.pairs import assert_alike, both, listed, step, weight, weights


@pytest.fixture(params=["SGD", "AdamW"])
def name(request):
    return request.param


def build(cls, params=None, **options):
    momentum = {"momentum": 0.9} if cls.__name__ == "SGD" else {}
    return cls(weights() if params is None else params, **{"lr": 0.01, **momentum, **options})


def steps(opt, seeds):
    for seed in range(seeds) if isinstance(seeds, int) else seeds:
        step(opt, seed)
    return opt


def layers():
    return [{"params": [p], "lr_scale": 0.5**depth} for depth, p in enumerate(weights())]


def decay_by_layer(opt):
    """The loop of MAE and timm, with a warm-up from 0."""
    for seed, rate in enumerate([0.0, 0.01, 0.02, 0.015]):
        for group in opt.param_groups:
            group["lr"] = rate * group["lr_scale"]
        step(opt, seed)
    return opt


def test_layer_wise_decay_is_applied_once_and_without_a_warning(name):
    both(name, lambda cls: decay_by_layer(build(cls, layers())))


def test_a_recipe_warns_once_that_it_would_apply_layer_wise_decay_twice():
    with pytest.warns(UserWarning, match="multiplies by lr_scale again") as caught:
        decay_by_layer(gw.Optimizer(layers(), [gw.adamw()]))

    assert len(caught) == 1


@pytest.mark.parametrize("groups", [layers, lambda: layers()[1:2]], ids=["several", "one"])
def test_a_drop_in_warns_once_of_an_lr_scale_that_nobody_applies(name, groups):
    with pytest.warns(UserWarning, match="ignores that key") as caught:
        both(name, lambda cls: steps(build(cls, groups()), 3))

    assert len(caught) == 1


def test_a_recipes_checkpoint_that_relies_on_lr_scale_gets_the_warning():
    saved = steps(gw.Optimizer(layers(), [gw.adamw()]), 1).state_dict()
    opt = gw.optim.AdamW([{"params": [p]} for p in weights()])
    opt.load_state_dict(saved)

    with pytest.warns(UserWarning, match="ignores that key"):
        step(opt, 1)


def test_a_state_dict_from_before_the_first_step_starts_the_run_over(name):
    def run(cls):
        opt = build(cls)
        first = opt.state_dict()
        for _ in range(3):
            opt.load_state_dict(first)
            steps(opt, 2)
        return opt

    both(name, run)


def test_so_does_that_of_a_recipe():
    recipe = [gw.adamw(), gw.ema(0.9)]
    opt = gw.Optimizer(weights(), recipe)
    first = opt.state_dict()
    steps(opt, 2).load_state_dict(first)
    fresh = gw.Optimizer(copy.deepcopy(listed(opt)), recipe)

    assert_identical(steps(opt, 2).state_dict(), steps(fresh, 2).state_dict())


def test_a_first_state_dict_that_is_gone_costs_no_copy():
    opt = gw.optim.Adam(weights())
    through_disk(opt.state_dict())
    before = opt.state[listed(opt)[0]]["exp_avg"]

    assert steps(opt, 1).state[listed(opt)[0]]["exp_avg"] is before


def test_a_later_state_dict_follows_the_run_with_its_count(name):
    def run(cls):
        opt = steps(build(cls), 2)
        shared = opt.state_dict()
        steps(opt, range(2, 5)).load_state_dict(shared)
        return steps(opt, [5])

    both(name, run)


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


def test_groups_change_in_the_middle_of_a_weighted_window():
    def run(cls):
        opt = cls(weights(), lr=0.1)
        loss = sum(p.square().sum() for p in listed(opt))
        opt.backward(loss, weight=8) if cls is gw.optim.SGD else loss.backward()
        del opt.param_groups[0]["params"][0]
        opt.step()
        return opt

    both("SGD", run)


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
    prepared = opt.inner._engine.table.cache.executors

    assert prepared
    assert steps(opt, 4).inner._engine.table.cache.executors is prepared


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


def test_torchs_own_load_can_be_called_on_a_drop_in(name):
    def run(cls):
        opt = steps(build(cls), 2)
        saved = through_disk(opt.state_dict())
        torch.optim.Optimizer.load_state_dict(steps(opt, [2, 3]), saved)
        return steps(opt, [4])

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


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_torch_starts_the_state_of_an_unused_checkpoint_from_its_own_rate(name):
    def run(cls):
        opt = getattr(torch.optim, name)(weights())
        opt.load_state_dict(cls(weights()).state_dict())
        opt.param_groups[0]["lr"] = 0.3
        return steps(opt, 2)

    both(name, run)


@pytest.mark.parametrize("options", [{}, {"dampening": 0.5}], ids=str)
def test_sgd_resumes_through_a_distributed_checkpoint(options):
    def run(cls):
        model = make_net()
        train(model, opt := build(cls, model.parameters(), **options), 2)
        saved = copy.deepcopy(get_optimizer_state_dict(model, opt))
        opt = build(cls, model.parameters(), **options)
        template = get_optimizer_state_dict(model, opt)["state"]
        assert all("momentum_buffer" in template[key] for key in saved["state"])
        set_optimizer_state_dict(model, opt, saved)
        train(model, opt, range(2, 4))
        return opt

    both("SGD", run)


def test_a_scheduler_that_ends_just_below_zero_runs(name):
    def run(make):
        opt = make(weights())
        scheduler = lr_scheduler.LinearLR(opt, 0.9, 0.0, 30)
        for seed in range(32):
            step(opt, seed)
            scheduler.step()
        assert -1e-16 < opt.param_groups[0]["lr"] < 0
        return opt

    expected = listed(run(lambda params: torch.optim.SGD(params, lr=0.1)))

    for make in gw.optim.SGD, lambda params, lr: gw.Optimizer(params, [gw.sgd(lr=lr)]):
        torch.testing.assert_close(listed(run(lambda p, make=make: make(p, lr=0.1))), expected)


def test_a_recipe_still_refuses_a_negative_rate():
    opt = gw.Optimizer(weights(), [gw.sgd()])
    opt.param_groups[0]["lr"] = -1e-9

    with pytest.raises(gw.RecipeError, match="lr must be"):
        step(opt, 0)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("SGD", {"lr": -0.01, "momentum": -0.3, "weight_decay": -0.1}),
        ("SGD", {"nesterov": True, "momentum": 0}),
        ("SGD", {"nesterov": True, "momentum": 0.5, "dampening": 0.2}),
        ("SGD", {"nesterov": None, "maximize": 1}),
        ("RMSprop", {"momentum": -0.5}),
        ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.3}),
        ("Adagrad", {"initial_accumulator_value": 5.0}),
    ],
    ids=str,
)
def test_a_groups_values_are_taken_as_torch_takes_them(name, values):
    both(name, lambda cls: steps(build(cls, [{"params": weights(), **values}]), 3))


def test_adamw_refuses_to_couple_its_decay():
    opt = gw.optim.AdamW(weights(), weight_decay=0.1)
    opt.param_groups[0]["decoupled_weight_decay"] = False

    with pytest.raises(gw.RecipeError, match=r"Use gw\.optim\.Adam"):
        step(opt, 0)


@pytest.mark.parametrize("names", [("Adam", "AdamW"), ("AdamW", "Adam")], ids=str)
def test_adam_and_adamw_load_each_others_checkpoints(names):
    def run(library):
        writer, reader = (getattr(library, name) for name in names)
        first = steps(writer(weights(), weight_decay=0.2), 2)
        second = reader(listed(first), weight_decay=0.2)
        with warnings.catch_warnings(action="ignore"):
            second.load_state_dict(through_disk(first.state_dict()))
        return steps(second, [2, 3])

    assert_alike(run(gw.optim), run(torch.optim))


def test_the_callers_dicts_are_the_groups_and_defaults_fill_new_ones(name):
    def run(cls):
        a, b, c, _ = weights()
        opt = build(cls, groups := [{"params": a}, {"params": iter([b])}])
        opt.defaults["lr"] = 0.05
        opt.add_param_group(added := {"params": [c]})
        steps(opt, 1)
        groups[0]["lr"], added["weight_decay"] = 0.1, 0.3
        return steps(opt, [1])

    both(name, run)


def test_empty_groups_and_tensors_that_cannot_be_trained_keep_their_places(name):
    def run(cls):
        opt = build(cls, [{"params": []}])
        steps(opt, 1).add_param_group({"params": []})
        codes = nn.Parameter(torch.arange(4), requires_grad=False)
        opt.add_param_group({"params": [codes, *weights()]})
        return steps(opt, 2)

    ours, theirs = both(name, run)
    saved = through_disk(ours.state_dict())
    ours.load_state_dict(through_disk(theirs.state_dict()))
    theirs.load_state_dict(saved)

    assert_alike(steps(ours, [2]), steps(theirs, [2]))


@pytest.mark.parametrize("named", [False, True])
def test_a_checkpoint_that_leaves_such_tensors_out_loads(named):
    params = {f"p{i}": p for i, p in enumerate(weights())}
    codes = {"codes": nn.Parameter(torch.arange(4), requires_grad=False)} | params
    old = steps(gw.optim.Adam(params if named else params.values()), 2)
    new = gw.optim.Adam(codes if named else codes.values())

    new.load_state_dict(through_disk(old.state_dict()))

    assert_identical([new.state[p] for p in listed(old)], [old.state[p] for p in listed(old)])


def test_a_schedule_given_as_the_rate_reaches_later_groups():
    a, b, *_ = weights()
    opt = steps(gw.optim.SGD([{"params": [a]}], lr=lambda n: 0.1 / (n + 1)), 2)
    opt.add_param_group({"params": [b]})
    opt.param_groups[0]["params"].append(weight((2,), 0))

    assert [group["lr"] for group in steps(opt, 2).param_groups] == [0.025, 0.025]


def named_weights(prefix="p"):
    return [(f"{prefix}{i}", p) for i, p in enumerate(weights())]


def test_saved_names_are_kept_by_an_optimizer_without_any(name):
    def run(cls):
        opt = build(cls)
        opt.load_state_dict(steps(build(cls, named_weights()), 1).state_dict())
        assert opt.state_dict()["param_groups"][0]["param_names"] == ["p0", "p1", "p2", "p3"]
        return steps(opt, [1])

    both(name, run)


def test_a_checkpoint_with_other_names_loads_by_position(name):
    def run(cls):
        opt = build(cls, named_weights("new"))
        opt.load_state_dict(steps(build(cls, named_weights("old")), 1).state_dict())
        return steps(opt, [1])

    both(name, run)


def test_two_parameters_may_have_one_name(name):
    def run(cls):
        def named():
            return [("module.weight", p) for p in weights()]

        opt = build(cls, named())
        opt.load_state_dict(through_disk(steps(build(cls, named()), 1).state_dict()))
        return steps(opt, [1])

    both(name, run)


def test_a_parameter_listed_twice_gets_a_warning_and_one_update():
    a, b, *_ = weights()
    with pytest.warns(UserWarning, match="a parameter group with duplicate parameters") as caught:
        ours, theirs = gw.optim.Adam([a, b, a]), torch.optim.Adam(copy.deepcopy([a, b, a]))
    once = torch.optim.Adam(copy.deepcopy([a, b]))
    for opt in ours, once:
        for p in listed(opt):
            p.grad = p.detach().cos()
        opt.step()
    theirs.load_state_dict(through_disk(ours.state_dict()))
    ours.load_state_dict(through_disk(theirs.state_dict()))

    assert caught[0].filename == __file__
    torch.testing.assert_close([a, b], listed(once))
    torch.testing.assert_close(ours.state[a]["exp_avg"], once.state[listed(once)[0]]["exp_avg"])


def test_a_tensor_that_retains_its_gradient_can_be_trained():
    both("SGD", lambda cls: steps(cls([_retaining()], lr=0.1), 2))


def _retaining():
    tensor = weight((3,), 0) * 2
    tensor.retain_grad()
    return tensor


@pytest.mark.parametrize(
    "values",
    [
        {"lr": np.float32(0.25), "betas": np.array([0.5, 0.75]), "amsgrad": np.True_},
        {"lr": np.array(0.25), "betas": OmegaConf.create([0.5, 0.75]), "amsgrad": np.int64(1)},
        {"lr": fractions.Fraction(1, 4), "betas": collections.deque([0.5, 0.75]), "amsgrad": 1},
        {"lr": 0.25, "betas": torch.tensor([0.5, 0.75]), "amsgrad": torch.tensor(True)},
    ],
    ids=["numpy", "config", "fraction", "tensor"],
)
@pytest.mark.parametrize("where", ["constructor", "group", "edit", "recipe"])
def test_values_of_other_types_work_and_are_saved_as_plain_ones(values, where):
    extra = {"note": OmegaConf.create({"tags": ["a"]}), "best": np.float64(1.5)}
    group = collections.OrderedDict(params=weights(), **extra, **values if where == "group" else {})
    if where == "recipe":
        opt = gw.Optimizer([types.MappingProxyType(group)], [gw.adam(**values)])
    else:
        opt = gw.optim.Adam([group], **values if where == "constructor" else {})
    if where == "edit":
        opt.param_groups[0].update(values)
    expected = torch.optim.Adam(weights(), lr=0.25, betas=(0.5, 0.75), amsgrad=True)

    saved = through_disk(steps(opt, 2).state_dict())
    opt.load_state_dict(types.MappingProxyType(saved))

    torch.testing.assert_close(listed(steps(opt, [2])), listed(steps(expected, 3)))
    assert {key: saved["param_groups"][0][key] for key in extra} == {
        "note": {"tags": ["a"]},
        "best": 1.5,
    }


def test_an_array_in_a_group_may_change_in_place():
    opt, expected = gw.optim.SGD(weights()), torch.optim.SGD(weights(), lr=0.1)
    opt.param_groups[0]["lr"] = rate = np.array(0.1)
    for each in opt, expected:
        steps(each, 1)
    rate[...] = expected.param_groups[0]["lr"] = 0.3

    torch.testing.assert_close(listed(steps(opt, [1])), listed(steps(expected, [1])))


def test_stats_without_a_monitor_is_no_attribute_and_says_why():
    opt = gw.optim.SGD(weights())

    assert not hasattr(opt, "stats")
    with pytest.raises(gw.RecipeError, match="no monitor"):
        _ = opt.stats


@pytest.mark.parametrize("edit", [list.reverse, lambda params: params.append(params.pop(0))])
def test_names_move_with_their_tensors(edit):
    def run(cls):
        opt = steps(cls([(f"p{i}", weight((3, 3), i)) for i in range(3)]), 2)
        edit(opt.param_groups[0]["params"])
        steps(opt, [2]).load_state_dict(through_disk(opt.state_dict()))
        del opt.param_groups[0]["param_names"]
        return steps(opt, [3])

    both("Adam", run)


@pytest.mark.parametrize("scales", [(0.0, 1.0), (0.1,), (0.1, 0.1)], ids=str)
def test_an_lr_scale_that_a_torch_scheduler_ignores_gets_the_warning(scales):
    opt = gw.optim.SGD(
        [{"params": p, "lr_scale": s} for p, s in zip(weights(), scales, strict=False)]
    )
    lr_scheduler.LinearLR(opt)

    with pytest.warns(UserWarning, match="ignores that key"):
        step(opt, 0)


def test_a_run_on_another_optimizers_state_resumes_exactly():
    old = steps(gw.optim.Adam(weights(torch.bfloat16)), 10)
    unbroken = gw.optim.Adam(listed(old), lr=0.1)
    unbroken.state.update(old.state)
    resumed = gw.optim.Adam(copy.deepcopy(listed(steps(unbroken, 2))), lr=0.1)

    resumed.load_state_dict(through_disk(unbroken.state_dict()))

    assert resumed.report.updates == 2
    assert_identical(listed(steps(resumed, 3)), listed(steps(unbroken, 3)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_shares_its_state_with_a_wrapper_that_was_copied_too(name, duplicate):
    def run(cls):
        opt = steps(build(cls), 2)
        opt, state = duplicate((opt, opt.state))
        steps(opt, [2])
        del state[listed(opt)[0]]
        return steps(opt, [3])

    both(name, run)


def test_a_subclass_sees_each_group_of_the_constructor(name):
    def run(cls):
        class Halving(cls):
            def add_param_group(self, group):
                super().add_param_group(group)
                self.param_groups[-1]["lr"] = self.defaults["lr"] / 2 ** len(self.param_groups)

        Halving.__name__ = name
        a, b, c, _ = weights()
        opt = build(Halving, iter([{"params": a}, {"params": iter([b])}]))
        opt.add_param_group({"params": c})
        return steps(opt, 2)

    both(name, run)


def test_a_parameter_listed_twice_goes_through_a_distributed_checkpoint():
    model = make_net()
    with pytest.warns(UserWarning, match="duplicate"):
        opt = gw.optim.Adam([model.head.bias, *model.parameters()])
    train(model, opt, 1)

    saved = get_optimizer_state_dict(model, opt)["state"]

    for name, p in model.named_parameters():
        assert saved[name]["exp_avg"].equal(opt.state[p]["exp_avg"])


@pytest.mark.filterwarnings("ignore:.*(torch.distributed is|TypedStorage)")
def test_a_flattened_checkpoint_without_constants_loads_in_part(tmp_path):
    model, flat = make_net(), StateDictOptions(flatten_optimizer_state_dict=True)
    train(model, old := gw.optim.Adam(model.parameters()), 2)
    dcp.save(get_optimizer_state_dict(model, old, options=flat), checkpoint_id=tmp_path)
    model.head.codes = nn.Parameter(torch.arange(4), requires_grad=False)
    opt = gw.optim.Adam(model.parameters())

    saved = get_optimizer_state_dict(model, opt, options=flat)
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, opt, saved, options=flat)

    assert_identical([opt.state[p] for p in listed(old)], [old.state[p] for p in listed(old)])


def test_a_checkpoint_that_leaves_out_a_group_of_constants_loads():
    old = steps(gw.optim.Adam(weights()), 2)
    opt = gw.optim.Adam([{"params": [torch.arange(3)]}, {"params": listed(old)}])

    opt.load_state_dict(through_disk(old.state_dict()))

    assert_identical([opt.state[p] for p in listed(old)], [old.state[p] for p in listed(old)])


def test_groups_that_another_optimizer_has_filled():
    def run(cls):
        groups = [{"params": weights()}]
        (gw.optim if cls is gw.optim.AdamW else torch.optim).Adam(groups, lr=0.5)
        return steps(cls(groups), 2)

    ours, _ = both("AdamW", run)

    with pytest.warns(UserWarning, match="those of another optimizer"):
        gw.Optimizer(ours.param_groups, [gw.sgd(lr=0.01)])


def test_a_key_that_is_no_parameter_may_hold_parameters():
    opt = steps(gw.optim.Adam(weights()), 1)
    opt.state["anchors"] = dict.fromkeys(listed(opt), 1.0)

    opt.load_state_dict(opt.state_dict())

    assert all(p in opt.state["anchors"] for p in listed(opt))


@pytest.mark.parametrize("name", sorted(set(pairs.NAMES) - {"AdamW"}))
def test_the_defaults_build_another_optimizer(name):
    ours, theirs = pairs.classes(name)
    defaults = ours(weights(), lr=0.3).defaults

    assert ours(weights(), **defaults).defaults == theirs(weights(), **defaults).defaults


@pytest.mark.filterwarnings("ignore:step skipped")
def test_a_skipped_first_step_leaves_no_state_for_torch_to_misread():
    opt = gw.optim.Rprop(weights())
    listed(opt)[0].grad = torch.full_like(listed(opt)[0], torch.inf)
    opt.step()

    assert not any(opt.state_dict()["state"].values())


def test_a_refused_group_can_be_mended_and_given_again():
    a, b, *_ = weights()
    groups = [{"params": iter([a]), "capturable": True}]
    with pytest.raises(gw.RecipeError, match="capturable"):
        gw.optim.Adam(groups, lr=0.5)
    del groups[0]["capturable"]
    opt, group = gw.optim.Adam(groups, lr=0.1), {"params": iter([b]), "betas": (1.0, 0.9)}
    with pytest.raises(gw.RecipeError, match="betas"):
        opt.add_param_group(group)

    opt.add_param_group(group | {"betas": (0.5, 0.9)})

    assert [(len(g["params"]), g["lr"]) for g in opt.param_groups] == [(1, 0.1), (1, 0.1)]


def test_state_that_is_deleted_from_a_checkpoint_starts_afresh(name):
    def run(cls):
        opt = steps(build(cls), 2)
        saved = through_disk(opt.state_dict())
        del saved["state"][1]
        opt.load_state_dict(saved)
        return steps(opt, [2, 3])

    both(name, run)


def test_a_checkpoint_loads_before_a_lazy_module_has_its_shape():
    def run(cls):
        first = nn.Linear(3, 2).double()
        first.load_state_dict({"weight": weight((2, 3), 0), "bias": weight((2,), 1)})
        saved = through_disk(steps(cls(first.parameters()), 2).state_dict())
        model = nn.LazyLinear(2).double()
        opt = cls(model.parameters())
        opt.load_state_dict(saved)
        model.load_state_dict(first.state_dict())
        return steps(opt, [2])

    both("Adam", run)
