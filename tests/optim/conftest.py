import pytest


@pytest.fixture(params=["SGD", "AdamW"])
def name(request):
    """One drop-in whose state in torch counts no steps, and one whose state does."""
    return request.param
