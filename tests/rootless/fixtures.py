"""The suite's fixtures without its demand for root: pytest --noconftest -p tests.rootless.fixtures"""

import os

from tests import support
from tests.conftest import *  # noqa: F403

del pytest_sessionstart  # noqa: F821


def _alive(pid, alive=support.alive):
    """A plain user's daemon reports the pids of its own namespace, so look in the /proc of each that we started."""
    daemons = [daemon for child in support.children(os.getpid()) for daemon in support.children(child)]
    assert daemons
    return any(alive(f"{daemon}/root/proc/{pid}") for daemon in daemons)


support.alive = _alive
