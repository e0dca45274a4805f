"""What api.txt lists must go on working, and what is exported must be listed."""

from importlib.util import find_spec

import pytest

from tests.released import api


def is_installed(module):
    return module in api.CORE or find_spec(module.rpartition(".")[2]) is not None


@pytest.fixture(params=api.CORE + api.adapters())
def module(request):
    if not is_installed(request.param):
        pytest.skip("its host is not installed")
    return request.param


def test_all_that_was_released_still_works(module):
    now = api.current(module)

    problems = {
        name: api.breaks(old, now[name]) if name in now else "is gone"
        for name, old in api.listed(module).items()
    }

    assert problems
    assert {name: problem for name, problem in problems.items() if problem} == {}


def test_all_that_is_exported_is_listed(module):
    unlisted = api.current(module).keys() - api.listed(module).keys()

    assert not unlisted, "if these are meant to be public, run python -m tests.released.write"


def test_no_released_module_is_gone():
    lines = api.LISTING.read_text().splitlines()

    assert {line.split()[0] for line in lines if line[0] != "#"} == {*api.CORE, *api.adapters()}


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("function(a, b=1, *, c=2)", True),
        ("function(a, b=1, d=0, *, c=2, e=None)", True),
        ("function(a=0, b=1, c=2)", True),
        ("function(a, b=1)", False),
        ("function(a, d=0, b=1, *, c=2)", False),
        ("function(a, b=3, *, c=2)", False),
        ("function(a, *, b=1, c=2)", False),
        ("function(a, b=1, *, c=2, d)", False),
        ("function(x, b=1, *, c=2)", False),
        ("value", False),
    ],
)
def test_only_additions_with_defaults_are_allowed(new, allowed):
    assert (api.breaks("function(a, b=1, *, c=2)", new) is None) == allowed
