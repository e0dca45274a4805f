import gc
import os
import re
import zlib
from collections import Counter
from contextlib import ExitStack

import pytest
import torch

# The compiled back end of each device. On a CPU, tests/lower/triton also interprets Triton's.
COMPILED = {"cpu": "llvm", "cuda": "triton"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests with a `device` put the model")
    parser.addoption("--quick", action="store_true", help="one case of each short test")
    parser.addoption("--ptx", action="store_true", help="simulate Triton's compiled kernels")
    parser.addoption("--host-route", action="store_true", help="step as on CUDA, and never wait")
    parser.addoption("--cpu", help="compile llvm kernels for this CPU, such as x86-64")


def pytest_configure(config):
    if config.getoption("--ptx"):
        from tests.lower.triton.ptx import driver

        driver.install()
    elif torch.device(config.getoption("--device")).type == "cpu":
        # Triton reads this when it is first imported.
        os.environ["TRITON_INTERPRET"] = "1"
    if cpu := config.getoption("--cpu"):
        from gradweld.compiler.lower.llvm import jit

        target = jit.Target(jit.host().triple, cpu)
        jit.host = lambda: target


def pytest_generate_tests(metafunc):
    compiled = COMPILED[torch.device(metafunc.config.getoption("--device")).type]
    # `compiled_backend` is for tests that would otherwise compare torch's with itself.
    for name, backends in {"backend": ["torch", compiled], "compiled_backend": [compiled]}.items():
        if name in metafunc.fixturenames:
            on_device = "device" in metafunc.fixturenames
            metafunc.parametrize(
                name, [b if on_device or b == "torch" else "llvm" for b in backends]
            )


def pytest_ignore_collect(collection_path, config):
    """On a GPU, files without a test for it are not imported, so their packages are not needed."""
    if config.getoption("--device") != "cpu" and collection_path.name.startswith("test_"):
        return not re.search(r"[( ]device[,)]", collection_path.read_text()) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames]
    if config.getoption("--host-route"):
        items[:] = filter(_suits_host_route, items)
    for item in items:
        if item.get_closest_marker("slow_in_torch") and item.callspec.params["backend"] == "torch":
            item.add_marker("slow")
    _mark_variants(items)
    if config.getoption("--quick"):
        items[:] = _one_case_of_each(items)
    # The imported libraries would otherwise be searched for garbage again and again.
    gc.freeze()


def _mark_variants(items):
    """Of a `sampled` test's cases, `make test` runs every third."""
    counts = Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            if counts[item.function] % 3:
                item.add_marker("variant")
            counts[item.function] += 1


def _suits_host_route(item):
    """The tests for a GPU and those on several ranks, with the CPU's compiled kernels."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend == "torch" or "lower/triton" in item.nodeid or item.get_closest_marker("waits"):
        return False
    return not {"device", "worlds"}.isdisjoint(item.fixturenames)


def _one_case_of_each(items):
    cases = {}
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("lengthy")):
            cases.setdefault((item.path, item.originalname), []).append(item)
    # By a checksum of the name, so that not every test takes its first back end and dtype.
    return [each[zlib.crc32(name.encode()) % len(each)] for (_, name), each in cases.items()]


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=[torch.float32, torch.float64], ids=["fp32", "fp64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed_and_threads():
    """The models are tiny, so a second thread would only wait. A test may ask for more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _outcomes_at_once(request, monkeypatch):
    """On a GPU a warning or an error may come a step late, which only Triton's own tests expect."""
    if request.config.getoption("--device") == "cpu" or "lower/triton" in request.node.nodeid:
        return
    from gradweld.engine.step import Engine

    def step_and_wait(engine, *args, step=Engine.step, **kwargs):
        step(engine, *args, **kwargs)
        engine.outcomes.settle()

    monkeypatch.setattr(Engine, "step", step_and_wait)


@pytest.fixture(autouse=True)
def _host_route(request):
    with ExitStack() as stack:
        if request.config.getoption("--host-route"):
            from tests import host_route

            stack.enter_context(host_route.enabled(prompt=True))
        yield


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def narrow(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.int8], ids=["bf16", "int8"])
def state_dtype(request):
    return request.param


@pytest.fixture(scope="session")
def worlds():
    """By size. Each starts when it is first used."""
    from tests.distributed.worlds import World

    worlds = {size: World(size) for size in (2, 4)}
    yield worlds
    for world in worlds.values():
        world.stop()
