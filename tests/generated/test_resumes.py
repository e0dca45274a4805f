"""Any recipe, saved in any way, goes on as the unbroken run, or the load names the difference.

A case follows from its number alone. `GRADWELD_CAMPAIGN=50` runs 50 times as many.
"""

import copy
import pickle
import random
import warnings
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import gradweld as gw
from tests.checkpoint.ways import DISTRIBUTED, WAYS, carry
from tests.distributed import language
from tests.distributed.layouts import LAYOUTS, Layout, spread
from tests.distributed.worlds import shares_worlds
from tests.generated.budget import numbers
from tests.models import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

BEFORE, AFTER = range(3), range(3, 6)
HIDDEN = ["*.up.weight", "*.down.weight"]
# With a wide eps, since another layout rounds otherwise and Adam would magnify that.
RULES = {
    **{name: {"eps": 1e-3} for name in ("adam", "adamw", "adamax", "nadam", "radam", "rmsprop")},
    **{name: {"eps": 1e-3} for name in ("ademamix", "lamb", "prodigy", "schedule_free_adamw")},
    **{name: {} for name in ("adadelta", "adagrad", "asgd", "rprop", "lion", "rowwise_adagrad")},
    "sgd": {"lr": 0.1, "momentum": 0.9},
    "lars": {"lr": 0.5},
    "adafactor": {"eps": (1e-7, 1e-3)},
    "muon": {"lr": 0.02, "precision": "float64", "normuon": 0.9, "eps": 0.1},
    "soap": {"eps": 1e-2, "start": 2, "every": 2},
    "shampoo": {"eps": 1e-3, "relative_eps": 1e-2, "start": 2, "every": 2},
    "galore": {"eps": 1e-2, "rank": 2, "every": 2},
    "torch_optimizer": {"optimizer": torch.optim.Adamax, "eps": 1e-3, "gather": True},
    "dion2": {"lr": 0.02, "precision": "float64", "eps": 0.1},
    "graft": {"direction": gw.sgd(momentum=0.5), "size": gw.adamw(eps=1e-3)},
    "whitened": {"inner": gw.adamw(eps=1e-3), "whiten_every": 2},
}
ON_MATRICES = "muon", "soap", "shampoo", "galore", "dion2", "whitened"


@dataclass(frozen=True)
class Case:
    rule: str
    clip: float | None
    accumulates: bool
    rows: int
    decay: float
    average: str | None
    has_teacher: bool
    # None, "frozen" for good, or "unfrozen" before the save.
    freezing: str | None
    dtype: torch.dtype
    state_dtype: torch.dtype | None
    # It has a skip and updates, each with state.
    composes: bool

    @classmethod
    def draw(cls, chance, number, narrow=True):
        return cls(
            list(RULES)[number % len(RULES)],
            chance.choice([None, 0.05]),
            chance.random() < 0.25,
            chance.choice([1, 2]),
            chance.choice([0.0, 0.1]),
            chance.choice([None, "ema", "ema", "power_ema"]),
            chance.random() < 0.3,
            chance.choice([None, None, "frozen", "unfrozen"]),
            chance.choice([torch.float64, torch.bfloat16][: 1 + narrow]),
            chance.choice([None, torch.bfloat16, torch.int8][: 1 + 2 * narrow]),
            number % 3 == 1,
        )

    def recipe(self, teacher):
        name = {"name": "own"} if self.rule == "schedule_free_adamw" else {}
        return [
            [gw.freeze("second.norm.*")] * bool(self.freezing),
            [gw.skip_spikes(2, 4)] * self.composes,
            [gw.accumulate(2)] * self.accumulates,
            [gw.clip_norm(self.clip)] if self.clip else [],
            gw.view(rows=self.rows, on=HIDDEN),
            getattr(gw, self.rule)(**RULES[self.rule], on=HIDDEN),
            gw.adamw(lr=lambda n: 0.02 / (n + 1), eps=1e-3),
            gw.override(weight_decay=self.decay, on="head.bias"),
            [gw.hyperball(on="head.weight"), gw.lookahead(2, momentum=0.5)] * self.composes,
            [getattr(gw, self.average)(0.2, into=teacher, **name)] if self.average else [],
        ]


class Run:
    def __init__(self, case, layout=None):
        self.case, build = case, lambda: language.make_model(case.dtype)
        local = {"group": "local"}
        self.split = spread(layout, case.dtype) if layout else Layout(build(), keywords=local)
        self.teacher = build() if case.has_teacher and not layout else None
        self.opt = self.split.optimizer(case.recipe(self.teacher), state_dtype=case.state_dtype)

    @property
    def pair(self):
        return self.split.model, self.opt

    def unfreeze(self):
        if self.case.freezing == "unfrozen" and self.opt._engine.table.frozen:
            self.opt.unfreeze("second.norm.*")
        return self

    def train(self, steps):
        self.split.train(self.opt, map(language.batch, steps))
        return self

    def outcome(self):
        found = {"weights": language.weights(self.split.model), "updates": self.opt.report.updates}
        if self.case.average:
            with self.opt.averaged(self.opt._engine.table.recipe.average_names[-1]):
                found["averaged"] = language.weights(self.split.model)
        if self.teacher is not None:
            found["teacher"] = self.teacher.state_dict()
        return found


def changed(case, chance):
    """Each of these makes another run, unless it does not apply to the recipe."""
    return replace(
        case,
        **chance.choice(
            [
                {"rule": chance.choice(list(RULES))},
                {"clip": 0.1},
                {"accumulates": not case.accumulates},
                {"rows": 3 - case.rows},
                {"decay": 0.5},
                {"composes": not case.composes},
                {"average": chance.choice([None, "ema", "power_ema"])},
                {"freezing": chance.choice([None, "frozen"])},
            ]
        ),
    )


def damaging(chance):
    how, pick = chance.randrange(5), chance.random()

    def damage(saved):
        entries = [(entry, key) for entry in saved["state"].values() for key in entry]
        entry, key = entries[int(pick * len(entries))]
        group = saved["param_groups"][int(pick * len(saved["param_groups"]))]
        if how == 0:
            del entry[key]
        elif how == 1:
            entry.clear()
        elif how == 2:
            entry[key] = torch.zeros(7, 7)
        elif how == 3:
            group["gradweld"]["updates"] = -1
        else:
            group["gradweld_rule"]["int8"][0] = group["gradweld_rule"]["int8"][0][:-9]

    return damage


def resumed(source, case, way, **how):
    target = Run(case)
    target.split.model.load_state_dict(source.split.model.state_dict())
    if way in DISTRIBUTED:
        target.unfreeze()
    carry(way, source.pair, target.pair, **how)
    return target


@pytest.mark.parametrize("number", numbers(len(RULES)))
def test_in_one_process(number):
    chance = random.Random(number)
    case = Case.draw(chance, number)
    source = Run(case).unfreeze().train(BEFORE)
    runs = [resumed(source, case, way) for way in chance.sample(WAYS, 2)]
    runs.append(copy.deepcopy(source))
    # The recipe's schedule is a lambda, so only the rest goes through a pickle.
    runs[-1].opt.load_state_dict(pickle.loads(pickle.dumps(source.opt.state_dict())))

    for other, how in (changed(case, chance), {}), (case, {"damage": damaging(chance)}):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "torch.distributed is")
            try:
                run = resumed(source, other, way := chance.choice(WAYS), **how)
            except gw.CheckpointError:
                continue
            except (dcp.CheckpointException, KeyError, RuntimeError, ValueError):
                # torch's own errors, for a key or a size that the two sides do not share.
                assert way in DISTRIBUTED
                continue
        if not any("the recipe is not that of" in str(each.message) for each in said):
            run.case = case
            runs.append(run)

    wanted = source.train(AFTER).outcome()
    for run in runs:
        assert_identical(run.train(AFTER).outcome(), wanted)


def leg(case, layout, folder, is_flat, is_first):
    run, options = (
        Run(case, layout).unfreeze(),
        StateDictOptions(flatten_optimizer_state_dict=is_flat),
    )
    if is_first:
        run.train(BEFORE)
    state = dict(zip("mo", get_state_dict(*run.pair, options=options), strict=True))
    if is_first:
        dcp.save(state, checkpoint_id=folder)
        return
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        *run.pair, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )

    found = run.train(AFTER).outcome()
    unbroken = Run(replace(case, has_teacher=False)).unfreeze().train([*BEFORE, *AFTER]).outcome()
    assert found["updates"] == unbroken.pop("updates")
    start = language.make_model().state_dict()
    tolerance = 1e-6 if case.rule in ON_MATRICES else 1e-10
    for key, wanted in unbroken.items():
        language.assert_same_change(found[key], wanted, start, tolerance)


@pytest.mark.sampled
@shares_worlds
@pytest.mark.parametrize("number", numbers(len(RULES)))
def test_into_another_layout(number, worlds, tmp_path):
    chance = random.Random(number)
    case = replace(Case.draw(chance, number, narrow=False), has_teacher=False)
    layouts = chance.sample([None, "ddp", "fsdp", "tensor_parallel", "1f1b", "gpipe_two_calls"], 2)
    is_pipeline = not {"1f1b", "gpipe_two_calls"}.isdisjoint(layouts)
    if is_pipeline and case.freezing == "unfrozen":
        # A pipeline's stages agree on their parameters once.
        case = replace(case, freezing="frozen")
    is_flat = is_pipeline or chance.random() < 0.5

    for layout, is_first in zip(layouts, (True, False), strict=True):
        arguments = case, layout, tmp_path, is_flat, is_first
        worlds[LAYOUTS[layout][0]].run(leg, *arguments) if layout else leg(*arguments)


def test_every_rule_is_drawn():
    rules = {n for n in gw.__all__ if getattr(getattr(gw, n), "stage", None) == gw.adamw.stage}

    # These need sparse gradients and pairs of parameters.
    assert rules - RULES.keys() == {"sparse_adam", "fast_weights", "polora"}
