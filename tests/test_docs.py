"""The README and the pages under docs/: their examples run, and their links lead somewhere."""

import re
import runpy
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.integrations.task import reset_accelerate

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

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
        if found[1].startswith("py")
    ]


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
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_from_top_to_bottom(page, namespace):
    for label, code in python_blocks(page):
        assert label in (RUN, *COMPILE)
        compiled = compile(code, str(page), "exec")
        if label == RUN:
            exec(compiled, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    relative = [link for link in links if not re.match(r"[a-z]+:", link)]
    assert [link for link in relative if not leads_somewhere(page, link)] == []


def test_the_script_behind_the_plot_draws_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["monitor.py", "--steps", "10"])

    runpy.run_path(str(ROOT / "examples" / "monitor.py"), run_name="__main__")

    assert re.match(r"[1-9] updates and [1-9] skips", capsys.readouterr().out)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
