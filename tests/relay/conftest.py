import pytest

from tests.relay.internet import internet
from tests.support import scratch


@pytest.fixture(scope="module")
def servers():
    with scratch() as folder, internet(folder) as made:
        yield made


@pytest.fixture
def net(servers):
    servers.requests.clear()
    servers.queries.clear()
    return servers


@pytest.fixture
def online(net, ruled):
    return lambda rules="", mandate=("fetch hosts=*:*",): ruled(net.rules + rules, mandate=mandate)
