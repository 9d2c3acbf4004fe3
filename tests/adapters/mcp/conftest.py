import os

import pytest

from tests.support import INTENTCAGE


@pytest.fixture(scope="session")
def connect():
    """Gives the official client, which starts a program. With `socket`, that is `intentcage mcp`."""
    from mcp import Client, StdioServerParameters

    def make(arguments, cwd, socket=None, **keywords):
        command, *rest = map(str, [*INTENTCAGE, "mcp", *arguments] if socket else arguments)
        env = {**os.environ, "INTENTCAGE_SOCKET": str(socket)}
        return Client(StdioServerParameters(command=command, args=rest, cwd=cwd, env=env), **keywords)

    return make
