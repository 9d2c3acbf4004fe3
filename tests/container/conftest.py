import os

import pytest

from tests import support
from tests.container import runc
from tests.rootless.plain import PlainUser


@pytest.fixture(scope="session")
def image():
    with support.scratch() as folder:
        yield PlainUser(folder)


@pytest.fixture
def contained(image, ws):
    """Runs a script in a container whose workspace is `owner`'s. No script may bring out a traceback."""

    def run(script, owner=runc.OWNER, **keywords):
        os.chown(ws, owner, owner)
        done = runc.run(image, ws, script, **keywords)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
