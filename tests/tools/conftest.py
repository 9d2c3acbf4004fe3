import pytest

from tests.support import scratch
from tests.tools import world


@pytest.fixture(scope="module")
def servers():
    with scratch() as folder, world.indexes(folder) as made:
        yield made


@pytest.fixture
def dev(servers, top, ws, monkeypatch, cage_under):
    return world.Developer(servers, top, ws, monkeypatch, cage_under)
