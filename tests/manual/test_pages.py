"""The README and the pages under docs/: their examples run, and their links lead somewhere."""

import re
import runpy
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradweld as gw
from tests.gradients.parts import RATE, layers, rows, sgd
from tests.integrations.task import reset_accelerate
from tests.integrations.test_finetune_example import save_tiny_gpt2
from tests.models import assert_identical, assert_same_change, flat

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"

FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
RUN = "python"
# These need several processes, or names that the page leaves to the reader.
COMPILE = ('python title="torchrun"', 'python title="fragment"')


class Block(NamedTuple):
    label: str
    # Padded with the lines before it, so that a traceback points into the page.
    code: str


def python_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2])
        for found in FENCE.finditer(text)
        if found[1].startswith("py") and "signature" not in found[1]
    ]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """That of a script, run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    yield vars(module)
    reset_accelerate()


@pytest.mark.filterwarnings("error:::page", "ignore:::lightning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page) and page != TUTORIAL], ids=name_of
)
def test_the_examples_run_from_top_to_bottom(page, namespace):
    for label, code in python_blocks(page):
        assert label in (RUN, *COMPILE)
        compiled = compile(code, str(page), "exec")
        if label == RUN:
            exec(compiled, namespace)


@pytest.mark.lengthy
def test_the_tutorial_learns_in_fewer_steps_with_a_tiny_model_for_distilgpt2(namespace, tmp_path):
    save_tiny_gpt2(tmp_path / "distilbert" / "distilgpt2")
    for _, code in python_blocks(TUTORIAL):
        exec(compile(code.replace("steps = 200", "steps = 10"), str(TUTORIAL), "exec"), namespace)
        if "at the end" in code:
            assert namespace["held_out_loss"]() < 4

    assert namespace["after"] < namespace["before"]
    assert (tmp_path / "finetuned" / "adapter" / "adapter_model.safetensors").exists()


def test_the_manual_is_short():
    outside = (page for page in PAGES if "reference" not in page.relative_to(ROOT).parts)

    assert sum(len(page.read_text(encoding="utf-8").split()) for page in outside) <= 25_000


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    relative = [link for link in links if not re.match(r"[a-z]+:", link)]
    assert [link for link in relative if not leads_somewhere(page, link)] == []


@pytest.fixture
def examples(namespace):
    """What docs/guides/gradients.md defines."""
    for _, code in python_blocks(ROOT / "docs/guides/gradients.md"):
        exec(code, namespace)
    return types.SimpleNamespace(**namespace)


def whole_batch(seed):
    return rows(seed, 20), rows(100 + seed, 20)


def ragged(seed):
    return list(zip(*(tensor.split([3, 12, 5]) for tensor in whole_batch(seed)), strict=True))


def descend(model, loss):
    tensors = list(model.parameters())
    with torch.no_grad():
        for tensor, gradient in zip(tensors, torch.autograd.grad(loss, tensors), strict=True):
            tensor -= RATE * gradient


def squared_slope(model, x):
    slope = torch.func.grad(lambda inputs: model(inputs).sum())(x)
    return slope.square().sum() / len(x)


def test_the_sam_example_gives_plain_torchs_result(examples):
    model, twin = layers(0), layers(0)
    opt = sgd("gradweld", model, loss_scale=1024)
    for seed in range(3):
        examples.sam_step(model, opt, ragged(seed), rho=0.5)

        x, y = whole_batch(seed)
        named = dict(twin.named_parameters())
        slopes = torch.autograd.grad(F.mse_loss(twin(x), y), list(named.values()))
        length = flat(slopes).norm()
        uphill = {k: p + 0.5 * g / length for (k, p), g in zip(named.items(), slopes, strict=True)}
        descend(twin, F.mse_loss(torch.func.functional_call(twin, uphill, x), y))

    assert_same_change(model, twin, flat(layers(0)))


def test_the_sam_example_skips_an_overflow(examples):
    model = layers(0)
    opt = sgd("gradweld", model, loss_scale="dynamic")
    examples.sam_step(model, opt, [(rows(0), rows(1) * torch.inf)])

    assert opt.report.skipped
    assert_identical(flat(model), flat(layers(0)))


def test_the_penalty_example_gives_plain_torchs_result(examples):
    model, twin = layers(0), layers(0)
    opt = sgd("gradweld", model, loss_scale=1024)
    for seed in range(3):
        examples.penalised_step(model, opt, ragged(seed))
        x, y = whole_batch(seed)
        descend(twin, F.mse_loss(twin(x), y) + 5 * squared_slope(twin, x))

    assert_same_change(model, twin, flat(layers(0)))


def test_the_gan_example_gives_plain_torchs_result(examples):
    nets, (generator, critic) = (layers(0), layers(1)), (layers(0), layers(1))
    opts = sgd("gradweld", nets[0], loss_scale=64), sgd("gradweld", nets[1], loss_scale=1024)
    for seed in range(3):
        examples.gan_step(*nets, *opts, ragged(seed))

        noise, real = whole_batch(seed)
        loss = F.softplus(critic(generator(noise))).mean() + F.softplus(-critic(real)).mean()
        descend(critic, loss + 5 * squared_slope(critic, real))
        descend(generator, F.softplus(-critic(generator(noise))).mean())

    assert_same_change(nets[0], generator, flat(layers(0)))
    assert_same_change(nets[1], critic, flat(layers(1)))


def test_a_seed_for_each_stage_lets_rounding_errors_cancel():
    """The advice of docs/reference/memory.md. Each update is an eighth of the weights' spacing."""

    def error_after(seeds, steps):
        weights = nn.Parameter(torch.full((4096,), 1.75, dtype=torch.bfloat16))
        weights.grad = torch.ones_like(weights)
        for seed in seeds:
            opt = gw.Optimizer([weights], [gw.sgd(lr=2**-10)], seed=seed)
            for _ in range(steps):
                opt.step()
        return (
            (weights.double() - (1.75 - len(seeds) * steps * 2**-10)).square().mean().sqrt().item()
        )

    unbroken = error_after([0], steps=100)
    assert error_after(range(25), steps=4) == pytest.approx(unbroken, rel=0.1)
    # 25 equal errors are 5 times as large as 25 independent ones.
    assert error_after([0] * 25, steps=4) == pytest.approx(5 * unbroken, rel=0.1)


def test_the_script_behind_the_plot_draws_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["monitor.py", "--steps", "10"])

    runpy.run_path(str(ROOT / "examples" / "monitor.py"), run_name="__main__")

    assert re.match(r"[1-9] updates and [1-9] skips", capsys.readouterr().out)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
