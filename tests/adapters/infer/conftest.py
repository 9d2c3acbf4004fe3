import json

import pytest

from intentcage.adapters.infer import infer
from intentcage.adapters.infer.optional import OptionalIntent
from intentcage.client import Client
from intentcage.inference import reading
from tests import support

FILES = "a.txt b.txt c.log .hidden.log src/m.py src/n.py src/deep/o.py src/deep/p.pyc docs/q.md"
PLAIN = """version = 1
forbid.secrets = { read = ["**/.env", "**/private*"] }

[intent]
edit = { params.paths = { within = ["**"] }, write = ["{paths}"] }
fetch = { params.hosts = { within = ["*:*"] }, connect = ["{hosts}"], mandate = true }
build = { write = ["**/*.o"] }
install = { write = ["**/node_modules/**"], connect = ["{indexes}"] }
commit = { write = ["{git}/**"] }
pull = { remotes = "pull" }
push = { remotes = "push", mandate = true }
"""


@pytest.fixture(scope="session")
def rules(cage):
    return cage.rules()


@pytest.fixture
def project(ws):
    for name in FILES.split():
        (ws / name).parent.mkdir(parents=True, exist_ok=True)
        (ws / name).write_text(f"old {name}\n")
    (ws / "link").symlink_to("docs/q.md")
    return ws


@pytest.fixture
def inferred(rules, project):
    """What is inferred, in the words of the command line."""

    def words(command, **keywords):
        return "; ".join(map(str, infer(command, **{"rules": rules, "workspace": str(project), **keywords})))

    return words


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves Python's start for each row of a table."""
    monkeypatch.setattr("intentcage.adapters.infer.read_apart", reading.read)


@pytest.fixture
def put(ws):
    """Writes files. A dict is written as JSON, and a text with a `#!` can be run."""

    def write(files):
        for name, content in files.items():
            (ws / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (ws / name).write_text(text)
            (ws / name).chmod(0o755 if text.startswith("#!") else 0o644)

    return write


@pytest.fixture(scope="session")
def plain_rules():
    """Their intents cover next to nothing, so that every path that a tool needs shows."""
    with support.scratch() as folder:
        (folder / "rules.toml").write_text(PLAIN)
        with Client.embedded(folder / "rules.toml") as client:
            return client.rules()


@pytest.fixture
def needs(plain_rules, ws, in_this_process):
    """The names of the intents, with `?` after an optional one, and in the place of `edit` its paths."""

    def words(command, **keywords):
        found = set()
        for intent in infer(command, rules=plain_rules, workspace=str(ws), **keywords):
            name = intent.name + ("?" if isinstance(intent, OptionalIntent) else "")
            found |= {value for values in intent.params.values() for value in values} or {name.upper()}
        return found

    return words
