"""A checkpoint says what made it, so that a load goes on with that run or names the difference."""

import copy
import cProfile
import json
import pickle
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import gradweld as gw
from gradweld.params.checkpoint import names, vectors
from tests.checkpoint.ways import WAYS, carry
from tests.models import assert_identical, assert_same_change, flat, make_net, set_gradients, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
every_way = pytest.mark.parametrize("way", WAYS)
# Where a whole dict has keys that the optimizer lacks, torch itself raises a KeyError for one.
with_more = pytest.mark.parametrize("way", [way for way in WAYS if way != "whole"])
by_name = pytest.mark.parametrize("way", ["nested", "flat"])


def started(recipe, steps=0, model=None, **options):
    model = make_net() if model is None else copy.deepcopy(model)
    opt = recipe(model) if callable(recipe) else gw.Optimizer(model, recipe, **options)
    train(model, opt, steps)
    return model, opt


def assert_go_on_alike(*runs):
    for run in runs:
        train(*run, range(10, 13))
    assert_identical(*(flat(model) for model, _ in runs))


def muon(**values):
    return [gw.muon(lr=0.02, on="hidden.weight", **values), gw.adamw()]


@with_more
@pytest.mark.parametrize("option", [{"summed": True}, {"cautious_decay": True}], ids=str)
def test_a_saved_value_replaces_a_default_that_no_group_shows(option, way):
    source = started(muon(**option), 2)
    target = started(muon(), model=source[0])

    with pytest.warns(UserWarning, match=f"{next(iter(option))} is True, not False"):
        carry(way, source, target)

    assert_go_on_alike(source, target)


@pytest.mark.parametrize("way", ["file", "whole"])
def test_a_saved_default_replaces_the_recipes_value(way):
    source = started(muon(), 2)
    target = started(muon(normuon=0.9), model=source[0])

    with pytest.warns(UserWarning, match="normuon is None, not 0.9"):
        carry(way, source, target)

    assert_go_on_alike(source, target)


@with_more
def test_state_that_nobody_asked_for_is_named(way):
    source = started([gw.adamw(), gw.ema(0.9), gw.ema(0.99, name="slow", on="head.*")], 2)
    target = started([gw.adamw(), gw.ema(0.9)], model=source[0])

    with pytest.raises(gw.CheckpointError, match=r"slow/ema of head\.weight has no place here"):
        carry(way, source, target)
    carry(way, source, target, strict=False)

    assert_go_on_alike(source, target)


def test_state_that_a_whole_dict_lacks_is_not_taken_from_the_new_optimizer():
    source, target = started([gw.adamw()], 2), started([gw.adamw(), gw.ema(0.9)])

    with pytest.raises(gw.CheckpointError, match=r"ema of conv\.weight is missing"):
        carry("whole", source, target)


@every_way
def test_other_transforms_and_keywords_are_named(way):
    source = started([gw.clip_norm(1.0), gw.adamw()], 1, seed=1)
    target = started([gw.clip_norm(2.0), gw.adamw()], seed=2)

    with pytest.warns(UserWarning, match=r"max_norm=1\).*max_norm=2\).*seed was 1, and here is 2"):
        carry(way, source, target)


def test_a_flat_checkpoint_does_not_give_a_parameter_another_groups_values():
    source = started([gw.adamw(), gw.override(weight_decay=0.5, on=gw.vectors)], 1)

    with pytest.raises(gw.CheckpointError, match=r"conv\.weight was saved in another group"):
        carry("flat", source, started([gw.adamw()]))


@by_name
@pytest.mark.parametrize("values", [{}, {"lr": 0.1}], ids=["same group", "own group"])
def test_an_unfreeze_that_was_not_repeated_is_named(values, way):
    recipe = [gw.freeze("conv.*"), gw.adamw()]
    source = started(recipe)
    source[1].unfreeze("conv.*", **values)
    train(*source, 2)
    target = started(recipe, model=source[0])

    with pytest.raises(gw.CheckpointError, match=r"trained conv\.weight.*opt\.unfreeze"):
        carry(way, source, target)
    target[1].unfreeze("conv.*", **values)
    carry(way, source, target)

    assert_go_on_alike(source, target)


KINDS = pytest.mark.parametrize(
    "recipe", [[gw.adamw()], lambda m: gw.optim.AdamW(m.parameters())], ids=["recipe", "drop-in"]
)


@by_name
@KINDS
def test_state_that_torch_drops_for_want_of_requires_grad_is_named(recipe, way):
    source = started(recipe, 2)
    source[0].conv.requires_grad_(False)
    target = started(recipe, model=source[0])

    with pytest.raises(gw.CheckpointError, match=r"conv\.weight was saved.*requires_grad is off"):
        carry(way, source, target)
    target[0].conv.requires_grad_(True)
    carry(way, source, target)

    source[0].conv.requires_grad_(True)
    assert_go_on_alike(source, target)


@by_name
@KINDS
def test_a_layer_that_is_released_just_before_the_save(recipe, way):
    frozen = make_net()
    frozen.conv.requires_grad_(False)
    source = started(recipe, 2, frozen)
    source[0].conv.requires_grad_(True)
    target = started(recipe, model=source[0])

    carry(way, source, target)

    assert_go_on_alike(source, target)


def test_a_new_drop_ins_own_dict_is_refused_as_a_template():
    source, target = (started(lambda m: gw.optim.AdamW(m.parameters()), n) for n in (2, 0))

    with pytest.raises(gw.CheckpointError, match="Use get_state_dict"):
        carry("own dict", source, target)


def test_a_drop_in_takes_a_recipes_lr_scale_into_its_rate():
    source = started([gw.adamw(lr=0.1), gw.override(lr_scale=0.25, on="head.*")], 2)
    model = copy.deepcopy(source[0])
    *rest, weight, bias = model.parameters()
    target = model, gw.optim.AdamW([{"params": rest}, {"params": [weight, bias]}], lr=0.1)
    start = flat(model)

    carry("file", source, target)

    for run in source, target:
        train(*run, 2)
    assert_same_change(model, source[0], start)


def test_a_schedule_does_not_start_over_after_torchs_sgd():
    theirs = started(lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), 2)
    ours = started([gw.sgd(lr=lambda n: 0.1 / (n + 1), momentum=0.9)])

    with pytest.raises(gw.CheckpointError, match="schedule would start over"):
        carry("file", theirs, ours)


@pytest.mark.parametrize("cut", range(1, 6))
def test_a_cycled_momentum_beside_a_rule_with_betas(cut):
    def build(model=None):
        model, opt = started([gw.sgd(momentum=0.9, on="head.*"), gw.adamw()], model=model)
        return model, opt, torch.optim.lr_scheduler.CyclicLR(opt, 1e-3, 0.1, 2)

    *source, scheduler = build()
    train(*source, cut, after_step=scheduler.step)
    *target, other = build(source[0])
    carry("file", source, target)
    other.load_state_dict(scheduler.state_dict())

    assert_go_on_alike(source, target)


class Counting(torch.optim.Optimizer):
    """Keeps one count in an attribute, and one in an object that only its state dict shows."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.calls, self.hidden = 0, bytearray(1)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.hidden[0] += 2
        for p in self.param_groups[0]["params"]:
            p -= p.grad * self.param_groups[0]["lr"] / (self.calls + self.hidden[0])

    def state_dict(self):
        return super().state_dict() | {"hidden": self.hidden[0]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.hidden[0] = state["hidden"]


class TestATorchOptimizersState:
    ADAM = (gw.torch_optimizer(torch.optim.Adam),)

    @every_way
    def test_it_includes_what_the_class_keeps_elsewhere(self, way):
        source = started([gw.torch_optimizer(Counting)], 2)
        target = started([gw.torch_optimizer(Counting)], model=source[0])

        carry(way, source, target)

        assert_go_on_alike(source, target)

    def test_another_shape_is_refused(self):
        wider = make_net()
        wider.head = nn.Linear(19, 7).double()

        with pytest.raises(gw.CheckpointError, match=r"head\.weight was saved with shape \(5, 19"):
            carry("file", started(self.ADAM, 1), started(self.ADAM, model=wider))

    @pytest.mark.parametrize("value", [None, 3, ({}, {})])
    def test_damage_is_refused(self, value):
        def damage(saved):
            saved["state"][0]["torch_state"] = value

        with pytest.raises(gw.CheckpointError, match=r"conv\.weight is missing or damaged"):
            carry("file", started(self.ADAM, 1), started(self.ADAM), damage)

    def test_another_class_starts_afresh(self):
        source = started([gw.torch_optimizer(torch.optim.AdamW)], 2)
        target, fresh = (started(self.ADAM, model=source[0]) for _ in range(2))

        carry("file", source, target, strict=False)

        assert_go_on_alike(target, fresh)

    def test_a_signal_handler_finds_it_in_step_with_the_weights(self):
        class Signalling(torch.optim.Adam):
            def step(self):
                super().step()
                signal.raise_signal(signal.SIGTERM)

        def note(*_):
            ((state, *_),) = [opt.state_dict()["state"][0]["torch_state"]]
            seen.append((opt.report.updates, int(state["step"])))

        seen, (model, opt) = [], started([gw.torch_optimizer(Signalling)])
        before = signal.signal(signal.SIGTERM, note)
        try:
            train(model, opt, 2)
        finally:
            signal.signal(signal.SIGTERM, before)

        assert seen == [(1, 1), (2, 2)]


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"kinds": [], "names": 3, "values": {}}'])
def test_a_damaged_origin_is_refused(text):
    def damage(saved):
        saved["param_groups"][0]["gradweld_rule"]["int8"][0] = text

    with pytest.raises(gw.CheckpointError, match="damaged"):
        carry("file", started([gw.sgd()], 1), started([gw.sgd()]), damage)


@given(st.dictionaries(st.text("ab.019", max_size=6), st.integers(0, 2)))
def test_folded_names_unfold(numbers):
    assert names.unfolded(json.loads(json.dumps(names.folded(numbers)))) == numbers


def test_a_flat_checkpoint_grows_only_with_the_tensors():
    def size(layers):
        model = nn.Sequential(*(nn.Linear(16, 2) for _ in range(layers)))
        opt = gw.Optimizer(model, [gw.muon(normuon=0.9), gw.adamw()], state_dtype=torch.int8)
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        saved = get_optimizer_state_dict(model, opt, options=options)
        return sum(len(pickle.dumps(v)) for k, v in saved.items() if k.startswith("param_groups"))

    assert size(100) < 10.2 * size(10)


class TestTheDefaultSeed:
    def stages(self, count, steps, **options):
        weight = nn.Parameter(torch.full((4096,), 1.5, dtype=torch.bfloat16))
        weight.grad = torch.ones_like(weight)
        for _ in range(count):
            opt = gw.Optimizer([weight], [gw.sgd(lr=1e-3)], **options)
            for _ in range(steps):
                opt.step()
        return weight.detach().float() - (1.5 - 1e-3 * count * steps)

    def test_rounding_errors_cancel_over_stages(self):
        assert self.stages(30, 4).norm() < 1.1 * self.stages(1, 120).norm()
        assert self.stages(30, 4, seed=0).norm() > 3 * self.stages(1, 120).norm()

    def test_a_rerun_agrees(self):
        assert_identical(self.stages(3, 4), self.stages(3, 4))

    @pytest.mark.parametrize("way", [*WAYS, "pickle"])
    def test_a_resume_agrees(self, way):
        source = started([gw.sgd(lr=1e-3)], 2, make_net(torch.bfloat16))
        target = started([gw.sgd(lr=1e-3)], model=source[0])
        set_gradients(target[0], 0)
        target[1].step()
        target[0].load_state_dict(source[0].state_dict())
        target[1].zero_grad()

        if way == "pickle":
            target = pickle.loads(pickle.dumps(source))
        else:
            carry(way, source, target)

        assert_go_on_alike(source, target)


@pytest.mark.parametrize("is_old", [False, True])
def test_an_int8_vector_resumes_exactly(is_old, monkeypatch):
    def build():
        model = nn.RMSNorm(4096)
        return model, gw.Optimizer(model, [gw.adamw()], state_dtype=torch.int8)

    def step(model, opt, seed):
        set_gradients(model, seed)
        opt.step()

    source, target = build(), build()
    step(*source, 0)
    target[0].load_state_dict(source[0].state_dict())
    if is_old:
        # Format 1 saved the codes.
        kept, widen = source[0].weight, vectors.widen
        monkeypatch.setattr(
            vectors, "widen", lambda p, *a, **k: p.tensor is kept or widen(p, *a, **k)
        )

    carry("flat", source, target)

    for run in source, target:
        step(*run, 1)
    assert_identical(target[1].state_dict()["state"], source[1].state_dict()["state"])


def test_saving_and_loading_make_as_many_calls_for_each_of_many_tensors():
    def calls(count):
        weights = {f"{i}.weight": nn.Parameter(torch.zeros(2, 16)) for i in range(count)}
        opt = gw.Optimizer(weights, [gw.muon(normuon=0.9)], state_dtype=torch.int8)
        with cProfile.Profile() as profile:
            opt.load_state_dict(opt.state_dict())
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(500) < 10 * calls(50)


@pytest.mark.parametrize("way", ["nested", "flat", "whole"])
def test_an_optimizer_of_a_submodule_resumes_under_the_whole_models_names(way):
    source = started([gw.adamw(), gw.override(lr=0.1, on=gw.vectors), gw.ema(0.9)], 2)
    target = started(source[1]._engine.table.recipe.entries, model=source[0])

    carry(way, *((nn.ModuleDict({"part": model}), opt) for model, opt in (source, target)))

    assert_go_on_alike(source, target)


@by_name
def test_an_optimizer_without_names_notices_that_the_saved_run_trained_more(way):
    source = started([gw.adamw()], 2)
    target = started(lambda model: gw.Optimizer(model.hidden.parameters(), [gw.adamw()]))

    with pytest.raises(gw.CheckpointError, match=r"conv\.weight is in the checkpoint"):
        carry(way, source, target)


def test_a_recipe_loads_a_drop_ins_parameter_that_has_had_no_gradient():
    model = make_net()
    model.spare = nn.Linear(2, 2)
    source = started(lambda model: gw.optim.AdamW(model.parameters(), weight_decay=0), 2, model)
    target = started([gw.adamw(weight_decay=0)], model=source[0])

    carry("file", source, target)

    assert_go_on_alike(source, target)
