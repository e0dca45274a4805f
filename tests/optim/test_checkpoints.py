"""A drop-in's checkpoints hold, and bring back, what torch's do."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradweld as gw
from tests.models import assert_identical, make_net, through_disk, train
from tests.optim.pairs import assert_alike, both, build, listed, steps, weight, weights


def test_a_state_dict_from_before_the_first_step_starts_the_run_over(name):
    def run(cls):
        opt = build(cls)
        first = opt.state_dict()
        for _ in range(3):
            opt.load_state_dict(first)
            steps(opt, 2)
        return opt

    both(name, run)


@pytest.mark.parametrize(
    "make",
    [
        lambda params: gw.Optimizer(params, [gw.adamw(), gw.ema(0.9)]),
        lambda params: gw.optim.Adagrad(params, initial_accumulator_value=0.5),
    ],
    ids=["recipe", "Adagrad"],
)
def test_so_does_one_that_holds_state_already(make):
    opt = make(weights())
    first, kept = opt.state_dict(), copy.deepcopy(opt.state_dict())
    for _ in range(2):
        steps(opt, 2).load_state_dict(first)
    fresh = make(copy.deepcopy(listed(opt)))

    assert_identical(steps(opt, 2).state_dict(), steps(fresh, 2).state_dict())
    assert_identical(first, kept)


def test_a_first_state_dict_that_is_filled_and_loaded_costs_no_copy():
    saved = through_disk(steps(gw.Optimizer(weights(), [gw.adamw()]), 2).state_dict())
    opt = gw.Optimizer(weights(), [gw.adamw()])
    template = opt.state_dict()
    address = template["state"][0]["exp_avg"].data_ptr()
    for number, entries in saved["state"].items():
        for key, value in entries.items():
            template["state"][number][key].copy_(value)

    opt.load_state_dict(template | {"param_groups": saved["param_groups"]})

    assert steps(opt, 1).state[listed(opt)[0]]["exp_avg"].data_ptr() == address
    assert template["state"][0]["exp_avg"].data_ptr() == address


def test_a_later_state_dict_follows_the_run_with_its_count(name):
    def run(cls):
        opt = steps(build(cls), 2)
        shared = opt.state_dict()
        steps(opt, range(2, 5)).load_state_dict(shared)
        return steps(opt, [5])

    both(name, run)


def test_torchs_own_load_can_be_called_on_a_drop_in(name):
    def run(cls):
        opt = steps(build(cls), 2)
        saved = through_disk(opt.state_dict())
        torch.optim.Optimizer.load_state_dict(steps(opt, [2, 3]), saved)
        return steps(opt, [4])

    both(name, run)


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


@pytest.mark.parametrize("named", [False, True])
def test_a_checkpoint_that_leaves_such_tensors_out_loads(named):
    params = {f"p{i}": p for i, p in enumerate(weights())}
    codes = {"codes": nn.Parameter(torch.arange(4), requires_grad=False)} | params
    old = steps(gw.optim.Adam(params if named else params.values()), 2)
    new = gw.optim.Adam(codes if named else codes.values())

    new.load_state_dict(through_disk(old.state_dict()))

    assert_identical([new.state[p] for p in listed(old)], [old.state[p] for p in listed(old)])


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


@pytest.mark.parametrize("edit", [list.reverse, lambda params: params.append(params.pop(0))])
def test_names_move_with_their_tensors(edit):
    def run(cls):
        opt = steps(cls([(f"p{i}", weight((3, 3), i)) for i in range(3)]), 2)
        edit(opt.param_groups[0]["params"])
        steps(opt, [2]).load_state_dict(through_disk(opt.state_dict()))
        del opt.param_groups[0]["param_names"]
        return steps(opt, [3])

    both("Adam", run)


def test_a_run_on_another_optimizers_state_resumes_exactly():
    old = steps(gw.optim.Adam(weights(torch.bfloat16)), 10)
    unbroken = gw.optim.Adam(listed(old), lr=0.1)
    unbroken.state.update(old.state)
    resumed = gw.optim.Adam(copy.deepcopy(listed(steps(unbroken, 2))), lr=0.1)

    resumed.load_state_dict(through_disk(unbroken.state_dict()))

    assert resumed.report.updates == 2
    assert_identical(listed(steps(resumed, 3)), listed(steps(unbroken, 3)))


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


def test_a_key_that_is_no_parameter_may_hold_parameters():
    opt = steps(gw.optim.Adam(weights()), 1)
    opt.state["anchors"] = dict.fromkeys(listed(opt), 1.0)

    opt.load_state_dict(opt.state_dict())

    assert all(p in opt.state["anchors"] for p in listed(opt))


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("name", ["Adam", "ASGD", "Rprop"])
def test_torch_goes_on_from_a_skipped_first_step_as_from_none(name):
    opt = build(getattr(gw.optim, name))
    listed(opt)[0].grad = torch.full_like(listed(opt)[0], torch.inf)
    opt.step()
    resumed, fresh = (build(getattr(torch.optim, name)) for _ in range(2))

    resumed.load_state_dict(through_disk(opt.state_dict()))

    assert_alike(steps(resumed, 2), steps(fresh, 2))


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
