import pytest

from intentcage.adapters.infer import infer

FILES = "a.txt b.txt c.log .hidden.log src/m.py src/n.py src/deep/o.py src/deep/p.pyc docs/q.md"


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
