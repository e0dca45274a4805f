import pytest

from tests.integrations.task import reset_accelerate


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    reset_accelerate()
