"""The generated pages of the reference."""

import inspect
import re
from importlib import import_module

import pytest

from tests.manual import reference
from tests.recipe import public

pytestmark = pytest.mark.skipif(
    not all(map(public.is_installed, public.ADAPTERS)), reason="needs all the trainers"
)


def test_they_are_up_to_date():
    stored = {path.name: path.read_text("utf-8") for path in reference.FOLDER.iterdir()}

    assert stored == reference.pages(), f"run {reference.COMMAND}"


@pytest.mark.parametrize("module", public.CORE + public.ADAPTERS)
def test_every_public_name_has_one_entry(module):
    module = import_module(module)
    headings = re.findall(r"(?m)^#+ `(.*)`$", "".join(reference.pages().values()))

    for name in (name for name in module.__all__ if not inspect.ismodule(getattr(module, name))):
        title = name if module.__name__ in public.ADAPTERS else reference.title_of(module, name)
        assert headings.count(title) == 1, title


def test_an_entry_has_its_defaults_and_its_formula():
    entry = reference.pages()["rules.md"].partition("## `gw.adamw`")[2].partition("## ")[0]

    assert "gw.adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01," in entry
    assert "p ← p - lr * (d + weight_decay * p)" in entry
