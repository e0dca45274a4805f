import pytest
import torch

# The device type that each back end needs; None is any.
BACKENDS = {"torch": None, "llvm": "cpu"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests with a `device` put the model")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


def usable(backend, device):
    if BACKENDS[backend] not in (None, device.type):
        pytest.skip(f"the {backend} back end does not run on {device.type}")
    return backend


@pytest.fixture(params=BACKENDS)
def backend(request, device):
    return usable(request.param, device)


@pytest.fixture(params=[name for name in BACKENDS if name != "torch"])
def compiled_backend(request, device):
    """For tests that would otherwise compare the torch back end with itself."""
    return usable(request.param, device)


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
