"""`from_config`, through the loaders that people use."""

import json
import re
import subprocess
import sys
import time
import tomllib

import pytest
import torch
import yaml
from torch import nn

import gradweld as gw
from gradweld import schedules
from gradweld.recipe.transform import Definition
from tests.models import assert_identical, flat, make_net, train, twins
from tests.recipes import unit_momentum

YAML = """
- freeze: conv.bias
- clip_norm: {max_norm: 5e-1, on: matrices, per: Global}
- SGD: {LR: 5e-2, momentum: "0.9", nesterov: "true", on: {class: Conv2d}}
- - AdamW:
      lr: {warmup_cosine: {peak: 3e-2, warmup: 2, total: 1e1, start: 1e-3}}
      betas: [{piecewise: {values: [9e-1, 5e-1], at: [2]}}, 0.95]
  - override: {weight_decay: 0, on: {and: [vectors, {not: "norm.*"}]}}
- override: {lr_scale: {step: [1, 2, 5e-1]}, on: {regex: 'head\\..*'}}
- max_norm: 0.4
"""
TOML = """
[recipe]
freeze = "conv.bias"
clip_norm = {max_norm = 0.5, on = "matrices"}
sgd = {lr = 5e-2, momentum = 0.9, nesterov = true, on = {class = "nn.Conv2d"}}
[recipe.adamw]
lr.warmup_cosine = {peak = 3e-2, warmup = 2, total = 10, start = 1e-3}
betas = [{piecewise = {values = [0.9, 0.5], at = [2]}}, 0.95]
[[recipe.override]]
weight_decay = 0
on = {and = "vectors", not = "norm.*"}
[[recipe.override]]
lr_scale.step = {value = 1, every = 2, factor = 0.5}
on = "head.*"
[recipe.max_norm]
limit = 0.4
"""


def by_hand():
    return [
        gw.freeze("conv.bias"),
        gw.clip_norm(0.5, on=gw.matrices),
        gw.sgd(lr=0.05, momentum=0.9, nesterov=True, on=nn.Conv2d),
        gw.adamw(
            lr=schedules.warmup_cosine(3e-2, 2, 10, start=1e-3),
            betas=(schedules.piecewise([0.9, 0.5], [2]), 0.95),
        ),
        gw.override(weight_decay=0, on=gw.vectors & ~gw.select("norm.*")),
        gw.override(lr_scale=schedules.step(1, 2, 0.5), on="head.*"),
        gw.max_norm(0.4),
    ]


def interpolated():
    recipe = YAML.replace("3e-2", '"${base.lr}"').replace("conv.bias", "${base.layer}.bias")
    base = {"lr": 3e-2, "layer": "conv"}
    create = pytest.importorskip("omegaconf").OmegaConf.create
    return create({"base": base, "recipe": create(recipe)}).recipe


LOADERS = {
    "yaml": lambda: yaml.safe_load(YAML),
    "json": lambda: json.loads(json.dumps(yaml.safe_load(YAML))),
    "toml": lambda: tomllib.loads(TOML)["recipe"],
    "omegaconf": interpolated,
}


def built(text, **options):
    return gw.from_config(yaml.safe_load(text), **options)


@pytest.mark.parametrize("loader", LOADERS)
def test_it_updates_as_the_recipe_written_by_hand(loader, backend, device):
    model, twin = twins(device=device)

    train(model, gw.Optimizer(model, gw.from_config(LOADERS[loader]()), backend=backend), 5)
    train(twin, gw.Optimizer(twin, by_hand(), backend=backend), 5)

    assert_identical(flat(model), flat(twin))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("adamw", gw.adamw()),
        ("adamw:", gw.adamw()),
        ("adamw: {}", gw.adamw()),
        ("adamw: None", gw.adamw()),
        ("monitor: true", gw.monitor()),
        ("adamw: 3e-4", gw.adamw(3e-4)),
        ("adamw: {on: none}", gw.adamw()),
        ("gw.ScheduleFreeAdamW: {Weight-Decay: 1E-1}", gw.schedule_free_adamw(weight_decay=0.1)),
        ("adam: {amsgrad: 'False', maximize: 'yes'}", gw.adam(maximize=True)),
        ("adafactor: {eps: [none, 1e-2]}", gw.adafactor(eps=(None, 0.01))),
        ("accumulate: 1e4", gw.accumulate(10_000)),
        ("accumulate: 1.0e+4", gw.accumulate(10_000)),
        ("accumulate: '10_000'", gw.accumulate(10_000)),
        ("clip_norm: inf", gw.clip_norm(float("inf"))),
        ("clip_norm: {step: [1, 1e2]}", gw.clip_norm(gw.schedules.step(1, 100))),
        ("muon: {adjust_lr_fn: None, stacked: 'true'}", gw.muon(stacked=True)),
        ("view: {rows: 3e0}", gw.view(rows=3)),
        ("muon: {adjust_lr_fn: Match_RMS_AdamW}", gw.muon(adjust_lr_fn="match_rms_adamw")),
        ("sparse: {density: 1e-1, method: SET, until: 1e3}", gw.sparse(0.1, "set", until=1000)),
        ("adamw:\n  betas: (0.9, 0.95)", gw.adamw(betas=(0.9, 0.95))),
        ("adamw:\n  betas: 0.9, 0.95", gw.adamw(betas=(0.9, 0.95))),
        ("adamw: {betas: (0.9,0.95), eps: 1e-6}", gw.adamw(betas=(0.9, 0.95), eps=1e-6)),
        ("ademamix: {betas: (0.9, 0.9, 0.99)}", gw.ademamix(betas=(0.9, 0.9, 0.99))),
        ("adafactor:\n  eps: (None, 1e-2,)", gw.adafactor(eps=(None, 0.01))),
        (
            "muon: {coefficients: [(3, -4.5, 2), (2, -1.5, 5e-1)]}",
            gw.muon(coefficients=[(3, -4.5, 2), (2, -1.5, 0.5)]),
        ),
        ("sgd: {milestones: {value: 1, at: (30, 60)}}", gw.sgd(schedules.milestones(1, [30, 60]))),
        ("sgd: {polynomial: [0.1, 500, 2]}", gw.sgd(schedules.polynomial(0.1, 500, 2))),
        ("sgd: {inverse_time: [0.1, 0.5]}", gw.sgd(schedules.inverse_time(0.1, 0.5))),
        (
            "sgd: {warmup_cosine: [1, 100, 5000, 0, 0.1]}",
            gw.sgd(schedules.warmup_cosine(1, 100, 5000, end=0.1)),
        ),
        ("sgd: {warmup_cosine: [1, 100, 500]}", gw.sgd(schedules.warmup_cosine(1, 100, 500))),
        ("tf_adam: 1e-2", gw.compat.tf_adam(0.01)),
        ("compat.neon_sgd: 1e-2", gw.compat.neon_sgd(0.01)),
        ("freeze: [Embed.*, head.*]", gw.freeze(["Embed.*", "head.*"])),
        ("freeze: {on: a, stop_gradient: 'true'}", gw.freeze("a", stop_gradient=True)),
        ("freeze: {glob: vectors}", gw.freeze("vectors")),
        ("freeze: {regex: '\\D+'}", gw.freeze(re.compile(r"\D+"))),
    ],
    ids=str,
)
def test_what_people_write(text, expected):
    assert repr(built(text)) == repr([expected])


def test_every_transform_is_known_by_its_name():
    for module in (gw, gw.compat):
        for name in (n for n in module.__all__ if isinstance(getattr(module, n), Definition)):
            with pytest.raises(gw.RecipeError, match=rf"config\.{name}: unknown argument"):
                gw.from_config({name: {"?": 1}})


def test_pairs_keep_their_names():
    (rule,) = built("fast_weights: {lr: 1e-1, pairs: {Fast: '1e3'}}")

    assert rule.arguments["pairs"] == {"Fast": "1e3"}


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("Vectors", "conv.bias hidden.bias norm.weight norm.bias head.bias"),
        ("' matrices '", "conv.weight hidden.weight head.weight"),
        ("{class: [layernorm, _ConvNd]}", "conv.weight conv.bias norm.weight norm.bias"),
        ("{class: torch.nn.Linear, not: vectors}", "hidden.weight head.weight"),
        ("{or: [head.bias, {regex: 'c.*t'}]}", "conv.weight head.bias"),
        ("{and: [[conv.*, head.*], matrices]}", "conv.weight head.weight"),
        ("{not: [conv.*, h*]}", "norm.weight norm.bias"),
    ],
)
def test_selectors(selector, names):
    opt = gw.Optimizer(make_net(), built(f"[sgd: {{on: {selector}}}, adam]"))

    assert opt.param_groups[0]["param_names"] == names.split()


def test_a_misspelt_class_is_refused_even_beside_a_right_one():
    with pytest.raises(gw.RecipeError, match=r"no LayerNrom owns .* are 'LayerNorm'"):
        gw.Optimizer(make_net(), built("[sgd, freeze: {class: [Conv2d, LayerNrom]}]"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sgd, [adamww]]", "config[1][0]: unknown transform 'adamww'. The nearest are 'adamw'"),
        ("[adamw: {beta: 1}]", "config[0].adamw: unknown argument 'beta'. The nearest are 'betas'"),
        ("override: {lr_scal: 1}", "config.override: unknown argument 'lr_scal'. The nearest are"),
        ("clip_norm: {max_norm: 1, per: globl}", "per: unknown choice 'globl'. The nearest are 'g"),
        ("sgd: {lr: {cosine: 1}}", "sgd.lr: unknown schedule 'cosine'. The nearest are 'warmup_c"),
        ("sgd: {lr: {step: {valu: 1}}}", "lr.step: unknown argument 'valu'. The nearest are 'val"),
        ("sgd: {lr: {step: {value: 1}}}", "config.sgd.lr.step: it needs every"),
        ("sgd: {lr: {step: [fast, 1]}}", "value must be finite numbers"),
        ("sgd: {lr: {step: null, value: 1}}", "config.sgd.lr: a schedule is one name"),
        ("sgd: {on: {regexp: a}}", "sgd.on: unknown kind of selector 'regexp'. The nearest are 'r"),
        ("sgd: {on: {regex: '('}}", "config.sgd.on.regex: missing )"),
        ("sgd: {on: []}", "config.sgd.on: it is empty"),
        ("override: {weight_decay: 0, on: }", "config.override.on: it is empty"),
        ("freeze: {not: }", "config.freeze.on.not: it is empty"),
        ("sgd: {on: {regex: 'a{99999999999999999999}'}}", "on.regex: the repetition number"),
        ("sgd: {warmup_cosine: [1, 0.1, 100]}", "warmup_cosine.warmup: it counts updates"),
        ("sgd: {warmup_stable_decay: [1, 5, 100, 0.2]}", "decay.decay: it counts updates"),
        ("sgd: {milestones: [1, [0.5, 0.75]]}", "For 0.5 of 10_000 updates, write 5000"),
        ("sgd: {inverse_time: [1, 2, 3, 4]}", "it takes only value, decay, per_epoch"),
        ("sgd: {on: 3}", "config.sgd.on: on= takes a glob"),
        ("sgd: {lr: 1, LR: 2}", "config.sgd: lr is given twice"),
        ("[sgd: {lr: fast}]", "config[0].sgd: sgd: lr must be a number; got 'fast'"),
        ("accumulate: 2.5", "k must be a whole number"),
        ("ema: false", "config.ema: ema: decay must be a number"),
        ("clip_norm", "config.clip_norm: clip_norm: missing a required argument"),
        ("freeze", "config.freeze: it needs a selector"),
        ("- adamw:\n  lr: 1e-3", "config[0]: 'lr' is an argument of adamw, but stands beside it"),
        ("", "config: expected a transform's name"),
        # Strings are never imported or evaluated.
        ("sgd: {lr: 1/10}", "lr must be a number; got '1/10'"),
        ("_target_: torch.optim.SGD", "unknown transform '_target_'"),
        ("Optimizer", "unknown transform 'Optimizer'"),
        ("monitor: {to: print}", "to= takes a SummaryWriter or a function"),
    ],
)
def test_a_mistake_is_located(text, message):
    with pytest.raises(gw.RecipeError, match=re.escape(message)):
        built(text)


@pytest.mark.parametrize(
    "text",
    [
        "sgd: {warmup_cosine: [3e-4, 100, 200,000]}",
        "sgd: {warmup_cosine: [3e-4, 100, 200,500]}",
        "sgd: {warmup_cosine: [3e-4, 1,500, 20000]}",
        "sgd: {warmup_cosine: [3e-4, 10, 12,090]}",
        "sgd: {warmup_stable_decay: [3e-4, 100, 200,000, 50]}",
        "sgd: {step: [0.1, 1,000]}",
        "sgd: {warmup_cosine: {peak: 3e-4, warmup: 100, total: 200,000}}",
        "sgd: {milestones: {value: 1, at: [60,000, 80,000]}}",
        "sgd: {milestones: {value: 1, at: [500, 1,500]}}",
        "sgd: {milestones: {value: 1, at: '(60,000, 80,000)'}}",
        "sgd: {lr: 0,001}",
        "sgd:\n  lr: 0,001",
        "{clip_norm: 1,5, sgd: }",
        "accumulate: 1,000",
        "view: {rows: [4,096, 1,024, 1,024]}",
        "torch_optimizer: {optimizer: SGD, lr: 0,1}",
    ],
)
def test_a_comma_within_a_number_is_named(text):
    with pytest.raises(gw.RecipeError, match="a number with a comma in it"):
        built(text)


def nested(times, wrap, inner):
    for _ in range(times):
        inner = wrap(inner)
    return inner


def deep_by_aliases():
    """No path is long when it is first walked."""
    links = [[]]
    for _ in range(3000):
        links.append([links[-1]])
    return links


TOO_MUCH = {
    "cycle": (lambda: yaml.safe_load("&a [sgd, *a]"), "contains itself"),
    "selector cycle": (lambda: yaml.safe_load("freeze: &a {not: *a}"), "contains itself"),
    "deep": (lambda: nested(3000, lambda x: [x], "sgd"), "64 levels"),
    "deep by aliases": (deep_by_aliases, "64 levels"),
    "deep text": (lambda: {"sgd": "(" * 500 + "1, 2" + ")" * 500}, "must be a number"),
    "deep regex": (lambda: {"freeze": {"regex": "(" * 5000 + ")" * 5000}}, "recursion"),
    "doubling": (lambda: nested(40, lambda x: [x, x], []), "1,000,000 values"),
    "long": (lambda: ["sgd"] * 2_000_000, "1,000,000 values"),
    "repeated text": (lambda: {"freeze": ["x" * 10**6] * 10**5}, "20,000,000 characters"),
    "long name": (lambda: {"adam" * 10**6: None}, "unknown transform"),
    "long number": (lambda: {"override": {"lr": 10**5000}}, "above 2"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused_quickly_and_briefly(name):
    make, message = TOO_MUCH[name]
    config, start = make(), time.thread_time()

    with pytest.raises(gw.RecipeError, match=message) as caught:
        gw.from_config(config)

    assert time.thread_time() - start < 2
    assert len(str(caught.value)) < 500


def test_an_entry_for_each_of_thousands_of_parameters():
    shared = {"step": [1.0, 10]}
    config = [{"override": {"lr_scale": shared, "on": f"layer{i}.weight"}} for i in range(3000)]

    recipe = gw.from_config(nested(50, lambda x: [x], config))

    assert len(recipe) == 3000
    assert repr(recipe[-1]) == repr(
        gw.override("layer2999.weight", lr_scale=schedules.step(1.0, 10))
    )


def test_an_intersection_of_thousands():
    config = [{"sgd": {"on": {"and": ["head.*", *["matrices"] * 3000]}}}, "adam"]

    opt = gw.Optimizer(make_net(), gw.from_config(config))

    assert opt.param_groups[0]["param_names"] == ["head.weight"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("int8", torch.int8), ("torch.bfloat16", torch.bfloat16), ("bf16", torch.bfloat16)],
)
def test_a_file_names_the_type_of_the_state(name, dtype):
    layer = nn.Linear(128, 128)
    opt = gw.Optimizer(layer, [gw.adamw()], state_dtype=name)
    layer(torch.ones(128)).sum().backward()

    opt.step()

    assert opt.state[layer.weight]["exp_avg"].dtype is dtype


def test_the_users_own_transforms():
    @gw.gradient
    def shift(g, p, s, mode="none"):
        return g

    own = {"Mine": unit_momentum, "shift": shift}
    recipe = built("[shift: {mode: 'off'}, mine: 1e-1, override: {Beta: 5e-1}]", transforms=own)

    assert repr(recipe) == repr([shift("off"), unit_momentum(0.1), gw.override(beta=0.5)])
    with pytest.raises(gw.RecipeError, match="not yet called"):
        built("mine", transforms={"mine": unit_momentum(0.1)})


def test_importing_gradweld_loads_no_optional_package():
    code = "import sys, gradweld; gradweld.from_config('sgd'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"omegaconf", "matplotlib", "tensorboard"} & set(loaded)


def test_until_takes_another_schedule():
    (rule,) = built("- sgd: {lr: {until: {schedule: {step: [1.0, 2, 0.5]}, total: 4}}}")

    assert [rule.arguments["lr"](n) for n in (0, 2, 4, 100)] == [1, 0.5, 0.25, 0.25]
