import contextlib
import os
import re
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from intentcage.client import Client
from tests import people, support

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["PATH"] = f"{support.BIN}:{support.SYSTEM_PATH}:/usr/sbin:/sbin"
os.environ["LANG"] = "C.UTF-8"
for name in [name for name in os.environ if re.match(r"(?i)INTENTCAGE_SOCKET|PIP_|npm_config_|\w+_proxy$", name)]:
    del os.environ[name]
os.environ["INTENTCAGE_KERNEL"] = ":".join(map(str, (support.ROOT / ".tools/kernel").glob("*.deb")))
os.environ["INTENTCAGE_ACCELERATOR"] = "tcg"
os.umask(0o022)

# What scripts/test leaves to scripts/test-more: frameworks, Ray, guests and images, other projects' tools, long trials.
MORE = (
    "tests/adapters/ray/",
    "tests/adapters/test_agents.py",
    "tests/adapters/test_smolagents.py",
    "tests/adapters/test_suites.py",
    "tests/adapters/mcp/",
    "tests/agents/",
    "tests/cli/log/test_report.py",
    "tests/container/",
    "tests/daemon/stores/history/test_model.py",
    "tests/daemon/stores/history/test_turns.py",
    "tests/faults/",
    "tests/rootless/test_systems.py",
    "tests/stories/",
    "tests/systemd/",
    "tests/systems/",
    "tests/work/test_cpython.py",
    "tests/work/test_everyday.py",
    "tests/work/test_recorded.py",
)


# Fixtures that act as other users, mount, or make test hosts. A test that uses one is marked `root`.
FOR_ROOT = {"service", "plain", "unconfined", "servers", "far"}


def pytest_sessionstart(session):
    if os.geteuid() != 0 and "not root" not in session.config.option.markexpr:
        pytest.exit(
            "Some tests act as other users, so they need root. To leave them out: -m 'not more and not root'", 2
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/work/", "tests/systems/")))
    for item in items:
        if item.nodeid.startswith(MORE):
            item.add_marker("more")
        if FOR_ROOT.intersection(item.fixturenames):
            item.add_marker("root")


@pytest.fixture(scope="session", autouse=True)
def state():
    """Where every daemon of the tests keeps staged work."""
    with support.scratch() as folder:
        os.environ["INTENTCAGE_STATE"] = str(folder)
        yield folder


@pytest.fixture
def top():
    """Holds the workspace, and what lies outside it."""
    with support.scratch() as folder:
        yield folder


@pytest.fixture
def ws(top):
    (top / "ws").mkdir()
    return top / "ws"


@pytest.fixture
def log(top):
    return top / "log.jsonl"


@pytest.fixture(scope="session")
def cage():
    with Client.embedded() as client:
        yield client


@pytest.fixture
def box(cage, ws, log):
    with cage.sandbox(ws, log=log) as sandbox:
        yield sandbox


@pytest.fixture
def cage_under(top, log):
    """Gives a client under rules that extend the built-in ones."""
    with contextlib.ExitStack() as stack:

        def make(text, extends='extends = "default"'):
            (top / "rules.toml").write_text(f"version = 1\n{extends}\n{text}")
            return stack.enter_context(Client.embedded(top / "rules.toml", log))

        yield make


@pytest.fixture
def ruled(cage_under, ws):
    return lambda *rules, mandate=(), **keywords: cage_under(*rules, **keywords).sandbox(ws, mandate=mandate)


@pytest.fixture(scope="session")
def served():
    """A daemon on a socket, which the unprivileged user may use too, if it is root's."""
    group = () if os.geteuid() else ("--group", support.NOBODY)
    with support.scratch() as folder:
        with support.daemon(folder / "socket", "--log", folder / "log", *group):
            yield folder / "socket"


@pytest.fixture
def cli(ws, served):
    def run(*arguments, env=(), **keywords):
        keywords = {"cwd": ws, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **keywords}
        if "input" not in keywords:
            keywords.setdefault("stdin", subprocess.DEVNULL)
        environment = {**os.environ, "INTENTCAGE_SOCKET": str(served), **dict(env)}
        return subprocess.run([*support.INTENTCAGE, *map(str, arguments)], env=environment, **keywords)

    return run


@pytest.fixture
def service(top, ws):
    """Gives a daemon of the test's own, for the users of tests/people.py."""
    with people.services(top, ws) as make:
        yield make
