"""A pytest plugin that stands in for conftest.py, to run the core tests as a plain user in the guest."""

import os

import pytest

from intentcage.client import Client
from intentcage.protocol.framing import DEFAULT_SOCKET
from tests.conftest import box, cage_under, log, ruled, top, ws  # noqa: F401
from tests.daemon.stores.stage.conftest import stage_of, staged  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--through-service", action="store_true", help="use the installed service, and embed no daemon")


def pytest_sessionstart():
    assert os.geteuid() != 0


def pytest_collection_modifyitems(config, items):
    """The service has the operator's rules, so a test that brings its own cannot run on it."""
    if config.option.through_service:
        config.hook.pytest_deselected(items=[item for item in items if "cage_under" in item.fixturenames])
        items[:] = [item for item in items if "cage_under" not in item.fixturenames]


@pytest.fixture(scope="session")
def cage(pytestconfig):
    with Client.connect(DEFAULT_SOCKET) if pytestconfig.option.through_service else Client.embedded() as client:
        yield client
