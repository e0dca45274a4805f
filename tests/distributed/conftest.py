import pytest

from tests.distributed.worlds import World


@pytest.fixture(scope="session")
def worlds():
    """By size. Each starts when it is first used."""
    worlds = {size: World(size) for size in (2, 4)}
    yield worlds
    for world in worlds.values():
        world.stop()
