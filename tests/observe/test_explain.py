"""`explain()`, and through it the number of passes that the planner needs."""

import itertools
import random
import re

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.engine.text.names import folded, spans
from tests.models import make_net, unchanged
from tests.recipes import RECIPES


def explained(recipe, dtype=torch.float32, **options):
    return gw.Optimizer(make_net(dtype), recipe, **options).explain()


def cost(text):
    found = re.search(r"(\d+) pass(?:es)?, (\S+) bytes moved and (\S+) bytes of state", text)
    return tuple(map(float, found.groups()))


@pytest.mark.parametrize(
    ("recipe", "nonfinite", "passes_moved_state"),
    [
        ([gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], "skip", (2, 40, 12)),
        ([gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], "ignore", (2, 40, 12)),
        ([gw.adamw()], "skip", (2, 32, 8)),
        ([gw.adamw()], "ignore", (1, 28, 8)),
        ([gw.scale_grad(2.0), gw.clip_value(1.0), gw.sgd()], "ignore", (1, 12, 0)),
        ([gw.scale_grad(2.0), gw.clip_norm(1.0), gw.sgd(momentum=0.9)], "skip", (2, 24, 4)),
    ],
    ids=str,
)
def test_passes_and_bytes_for_each_parameter(recipe, nonfinite, passes_moved_state):
    assert cost(explained(recipe, nonfinite=nonfinite)) == passes_moved_state


def test_fp64_moves_twice_the_bytes():
    assert cost(explained(RECIPES["clip_adamw_ema"](), torch.float64)) == (2, 80, 24)


@pytest.mark.parametrize(("asked", "used"), [("auto", "llvm"), ("torch", "torch")])
def test_it_names_the_back_end(asked, used):
    assert re.search(rf"back end +{used}\n", explained([gw.sgd()], backend=asked))


def test_it_tells_which_parameter_got_which_transforms_and_values():
    sections = explained(RECIPES["selective"]()).split("\n\n")

    def about(name):
        (section,) = (section for section in sections if name in section)
        return section

    assert "Frozen" in about("conv.bias")
    assert re.search(
        r"clip_norm\(max_norm=0.5\)\s+sgd\(lr=0.05, momentum=0.9", about("conv.weight")
    )
    assert "weight_decay=0.1" in about("hidden.weight")
    assert "ema(decay=0.9)" in about("hidden.weight")
    assert "lr_scale=0.5" in about("head.bias")
    assert "weight_decay=0)" in about("norm.bias")
    assert "clip_norm" not in about("norm.bias")


@pytest.mark.parametrize("name", RECIPES)
def test_any_recipe_can_be_explained_without_a_change(name):
    model = make_net()
    opt = gw.Optimizer(model, RECIPES[name]())

    with unchanged(model, opt):
        text = opt.explain()

    assert all(name in text for name, _ in model.named_parameters())
    assert max(map(len, text.splitlines())) <= 80
    titles = [line.partition(":")[0] for line in text.splitlines() if line.startswith("Group")]
    assert len(set(titles)) == len(titles)


def transformer():
    """The names of 40 blocks, of which every other one has experts."""
    names = ["embed.weight"]
    for i in range(40):
        mlps = [f"experts.{e}" for e in range(4)] if i % 2 else ["mlp"]
        layers = ["attn.qkv", "attn.out", "norm1", "norm2"]
        names += [f"blocks.{i}.{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
        names += [f"blocks.{i}.{mlp}.w{w}.weight" for mlp in mlps for w in (1, 2)]
    shapes = {name: (4,) if "norm" in name or "bias" in name else (4, 4) for name in names}
    return {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}


def expanded(pattern):
    def numbers(text):
        text = re.sub(r"(\d+)-(\d+)", lambda m: f"{m[1]},{int(m[1]) + 1},...,{m[2]}", text)
        for a, b, last, alone in re.findall(r"(\d+),(\d+),\.\.\.,(\d+)|(\d+)", text):
            yield from [alone] if alone else map(str, range(int(a), int(last) + 1, int(b) - int(a)))

    pieces = re.split(r"\{(.*?)\}", pattern)
    choices = [list(numbers(piece)) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*choices)]


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ([3], "3"),
        ([0, 1, 3], "{0,1,3}"),
        ([0, 2, 3, 4], "{0,2-4}"),
        ([1, *range(5, 40, 2)], "{1,5,7,...,39}"),
    ],
)
def test_spans(numbers, text):
    assert spans(numbers) == text


@pytest.mark.parametrize("share", [0.1, 0.5, 0.95, 1])
def test_folded_names_stand_for_exactly_those_given(share):
    everyone = [*transformer(), *(f"layer_{i:02}.3d" for i in range(12)), "#0", "#1", "#10"]
    names = random.Random(0).sample(everyone, round(share * len(everyone)))

    patterns = folded(names)

    assert sorted(name for pattern in patterns for name in expanded(pattern)) == sorted(names)
    assert all(len(expanded(pattern)) == count for pattern, count in patterns.items())


def test_a_large_model_fits_a_screen_and_a_notebook_shows_it_as_text():
    recipe = [gw.clip_norm(1.0), gw.adamw(), gw.override(weight_decay=0.0, on=gw.vectors)]
    text = gw.Optimizer(transformer(), recipe).explain()

    assert len(text.splitlines()) <= 30
    assert "blocks.{1,3,...,39}.experts.{0-3}.w{1,2}.weight" in text
    assert repr(text) == str(text)


def test_groups_that_differ_only_in_values_take_a_line_each():
    rates = [gw.override(lr_scale=i + 2.0, on=f"blocks.{i}.*") for i in range(40)]
    text = gw.Optimizer(transformer(), [gw.adamw(), rates]).explain()

    assert text.count("pass 2") == text.count("  state") == 1
    assert "Groups {1-40}: 520 tensors" in text
    assert re.search(r"group 2 +lr_scale=3 +on those in blocks.1\n", text)
    assert len(text.splitlines()) <= 70


def test_precision_is_shown_when_it_matters():
    assert not re.search("rounding|state_dtype", explained([gw.adamw()]))
    assert "rounding='exact'" in explained([gw.adamw()], torch.bfloat16, rounding="exact")
    text = explained([gw.adamw()], state_dtype=torch.int8)
    assert all(s in text for s in ("state_dtype=torch.int8", "avg (int8)", "avg (bfloat16)"))


def test_the_calls_that_only_accumulate_have_their_own_cost():
    text = explained([gw.accumulate(4), gw.adamw()], nonfinite="ignore")

    assert "3 of every 4 calls only accumulate: 1 pass, 12 bytes moved" in text


def test_each_tensor_off_the_fast_path_is_listed_with_the_reason():
    names = [f"{a}{b}" for a in "abcdefg" for b in "uvwxyz"]
    model = {name: nn.Parameter(torch.ones(4, 8)[:, ::2]) for name in names}
    text = gw.Optimizer(model | {"fine": nn.Parameter(torch.ones(4))}, [gw.sgd()]).explain()

    _, section = text.split("Off the fast path: 42 tensors")
    assert "is strided" in section
    assert re.findall(r"\w+", section.partition("names")[2]) == names
