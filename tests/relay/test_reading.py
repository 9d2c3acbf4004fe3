"""A host that the task names may be read, and not sent to."""

import pytest

from intentcage.client import Client, IntentRefused
from tests.daemon.leases.test_approvals import saying
from tests.support import GIT, host, major, ok, sh

FETCH = "fetch hosts=web.test"
TASK = "Read https://web.test/docs."
AS_GIT = "-H 'Content-Type: application/x-git-upload-pack-request'"


@pytest.fixture
def cage(net, top):
    (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{net.rules}')
    with Client.embedded(top / "rules.toml") as client:
        yield client


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_it_is_read_and_only_the_user_can_allow_more(cage, net, ws, scheme):
    url = f"{scheme}://web.test"
    sending = [
        f"-d source {url}/a",
        f"-X PUT {url}/a",
        f"-X GET -d source {url}/a",
        f"-H 'X-HTTP-Method-Override: POST' {url}/a",
        f"-d source {url}/a/git-upload-pack",
        f"{AS_GIT} -d 0000 {url}/a/git-upload-pack/b",
        f"{AS_GIT} -d 0000 {url}/a?/git-upload-pack",
        f"{AS_GIT} -d '0011source = 1234' {url}/a/git-upload-pack",
    ]
    box = cage.sandbox(ws, task=TASK)
    assert ok(box.run(sh(f"curl -fsS {url}/docs?a=1; curl -sI {url}/ >/dev/null"), intents=[FETCH])) == "hello\n"
    for words in [*sending, f"-H 'Host: api.test' {url}/"]:
        assert box.run(sh(f"curl -fs {words}"), intents=[FETCH]).exit_code, words
    assert not [body for *_, body in net.requests if body]

    (denial,) = major(box.run(sh(f"curl -fs {sending[0]}"), intents=[FETCH]))
    assert denial.needs_user and denial.intent.params["access"] == ["write"]
    with pytest.raises(IntentRefused, match="mandate"):
        box.declare(denial.intent)
    asking = cage.sandbox(ws, task=TASK, approve=saying(True))
    ok(asking.run(sh(f"curl -fs {sending[0]}"), intents=[FETCH, denial.intent]))
    allowed = cage.sandbox(ws, task=TASK, mandate=[FETCH])
    for words in sending:
        ok(allowed.run(sh(f"curl -fs {words}"), intents=[FETCH]))


@pytest.mark.parametrize("version", [0, 2])
def test_it_is_cloned_from_and_not_pushed_to(cage, net, ws, version):
    """With so many branches git compresses its request."""
    name = f"git/many-{version}.git"
    commits = f"for n in $(seq 40); do {GIT} commit -q --allow-empty -m $n; git branch b$n; done"
    host(net.files, f"git init -q {name}; cd {name}; {commits}")
    git = f"git -c protocol.version={version}"
    clones = f"{git} clone -q https://api.test/{name} a; {git} clone -q --depth 1 https://api.test/{name} b"
    push = "git -C a push -q origin HEAD:refs/heads/new"
    box = cage.sandbox(ws, task=f"See https://api.test/{name}")
    ok(box.run(sh(f"set -e; cd /tmp; {clones}"), intents=["fetch hosts=api.test"]))
    assert any(headers["Content-Encoding"] == "gzip" for _, _, headers, _ in net.requests)
    assert box.run(sh(f"cd /tmp; {push}"), intents=["fetch hosts=api.test"]).exit_code
    box = cage.sandbox(ws, mandate=["fetch hosts=api.test"])
    ok(box.run(sh(f"cd /tmp; {clones}; {push}"), intents=["fetch hosts=api.test"]))


def test_an_access_that_there_is_not_is_refused(cage, ws):
    with pytest.raises(IntentRefused, match="access must be read or write"):
        cage.sandbox(ws).declare(f"{FETCH} access=post")
