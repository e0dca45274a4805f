import os

import pytest

from tests.integrations.task import reset_accelerate

# TRL reports each trainer to the Hub, unless it is told not to. The ranks inherit this.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    reset_accelerate()
