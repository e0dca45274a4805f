from importlib.util import find_spec

import pytest

from gradweld.engine.gradients.strays import Strays

# Importing Triton here would come before the choice between interpreting and compiling.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--ptx"):
        metafunc.fixturenames.append("thread_order")
        metafunc.parametrize("thread_order", ["forward", "reverse"], indirect=True)


@pytest.fixture
def thread_order(request, monkeypatch):
    from tests.lower.triton.ptx.driver import Launcher

    monkeypatch.setattr(Launcher, "in_reverse", request.param == "reverse")


@pytest.fixture(autouse=True)
def _no_look_at_gradients(monkeypatch):
    """The window reads a few values of a gradient on the CPU, which here stands for a device."""
    monkeypatch.setattr(Strays, "_starts_nonzero", lambda _: False)
