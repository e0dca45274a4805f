"""A recipe with an override for each parameter builds in linear time."""

import itertools
import operator
import re
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradweld as gw
from gradweld.recipe.matching import Matcher
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import ByName
from tests.generated.budget import examples


def lines_to_build(count, selector):
    """The lines of Python that building and the first step run. Unlike time, this is steady."""
    parameters = {f"layers.{i}.weight": torch.ones(2, requires_grad=True) for i in range(count)}
    overrides = [gw.override(lr=1 / (i + 1), on=selector(n)) for i, n in enumerate(parameters)]
    for p in parameters.values():
        p.grad = torch.ones(2)
    lines, outer = 0, sys.gettrace()

    def count_line(*_):
        nonlocal lines
        lines += 1
        return count_line

    sys.settrace(count_line)
    try:
        opt = gw.Optimizer(parameters, [gw.adamw(), overrides])
        opt.step()
    finally:
        sys.settrace(outer)
    assert len(opt.param_groups) == count
    return lines


SELECTORS = {
    "name": str,
    "list": lambda name: [name],
    "glob": lambda name: f"*{name[3:-3]}*",
    "regex": lambda name: re.compile(name + "(_orig)?"),
    "combined": lambda name: gw.vectors & name,
}


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", SELECTORS)
def test_the_work_grows_with_the_number_of_overrides(kind):
    # The first build also compiles.
    lines_to_build(2, SELECTORS[kind])

    assert lines_to_build(1000, SELECTORS[kind]) < 11 * lines_to_build(100, SELECTORS[kind])


NAMES = ["".join(each) for size in (1, 2, 3) for each in itertools.product("ab1.", repeat=size)]
_PARTS = [*"ab1.*+?^$|", r"\.", r"\d", r"\x61", "[ab]", "(a)", "(?#)", "{0}", "{1,2}", "(?i)"]


def _regex(parts):
    try:
        return re.compile("".join(parts))
    except re.error:
        return "a"


_PATTERNS = st.text("ab1.*?[]!", max_size=5) | st.lists(st.sampled_from(_PARTS), max_size=5).map(
    _regex
)
_SELECTORS = st.recursive(
    _PATTERNS.map(gw.select) | st.sampled_from([gw.vectors, gw.matrices]),
    lambda inner: (
        st.builds(operator.and_, inner, inner)
        | st.builds(operator.or_, inner, inner)
        | inner.map(operator.invert)
    ),
    max_leaves=3,
)


@examples(100)
@given(st.lists(_SELECTORS, min_size=1, max_size=6))
def test_looking_selectors_up_finds_what_trying_them_all_does(selectors):
    matcher = Matcher(selectors)

    for name in NAMES:
        parameter, used = (
            Parameter(torch.ones(1), name, [name], aliases=["ba.1"] * (name == "b")),
            set(),
        )
        found = matcher.matching(parameter, used)

        assert found == tuple(i for i, each in enumerate(selectors) if each.matches(parameter))
        assert used == {
            (i, leaf.pattern)
            for i, each in enumerate(selectors)
            for leaf in each.leaves()
            if isinstance(leaf, ByName) and leaf.matches(parameter)
        }
