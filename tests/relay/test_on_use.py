"""Hosts, indexes, remotes and ports that an inferred command gets on use. Inference cannot read `job.sh`."""

import socket
import urllib.request

import pytest

from intentcage.client import IntentRefused
from tests.relay.test_remotes import APP, cloned, pushed  # noqa: F401
from tests.support import eventually, major, ok, records, write_wheel

JOB = ["sh", "job.sh"]
CURL = "curl -fsS http://web.test/hello"


@pytest.fixture
def job(ws):
    def run(box, script):
        (ws / "job.sh").write_text(script)
        return box.run(JOB, infer=True)

    return run


def test_a_host_is_reached_on_use_only_within_the_mandate(net, online, job):
    box = online(mandate=["fetch hosts=web.test"])
    assert major(job(box, "curl -fsS http://other.test/hello"))[0].needs_user and net.queries == []
    ok(job(box, CURL))


def test_after_a_secret_there_is_no_way_out_on_use_and_nobody_is_asked(net, cage_under, ws, job):
    (ws / ".env").write_text("KEY=1\n")
    asked = []
    box = cage_under(net.rules).sandbox(
        ws, mandate=["fetch hosts=web.test", "read-secret paths=.env"], approve=asked.append
    )
    result = job(box, f"{CURL} >&2 && . ./.env && echo $KEY && {CURL}")
    assert (result.stdout, len(net.requests)) == (b"1\n", 1)
    assert job(box, CURL).exit_code and len(net.requests) == 1 and not asked


@pytest.mark.parametrize("place", ["https://web.test", "http://127.0.0.1:8080"])
def test_a_script_installs_from_the_callers_index(net, online, job, ws, log, monkeypatch, place):
    (folder := net.files / "files/simple/tiny").mkdir(parents=True, exist_ok=True)
    write_wheel(folder)
    monkeypatch.setenv("PIP_INDEX_URL", f"{place}/files/simple")
    ok(job(online(mandate=()), "/usr/bin/python3 -m pip install -q --target libs tiny"))
    assert (ws / "libs/tiny.py").exists() and records(log, "intent.granted", intent="install", by="use")


@pytest.mark.parametrize("mandate", [[], ["push"]])
def test_a_script_pulls_and_pushes_only_with_the_mandate(cloned, net, ws, job, mandate):  # noqa: F811
    job(cloned(APP, mandate=mandate), "git pull -q origin main && git push -q origin HEAD:refs/heads/mine")
    assert (ws / "NEWS").exists() and pushed(net, "app") == bool(mandate)


def test_a_fixed_port_is_published_but_not_port_0_and_a_taken_one_stops_nothing(online, job, ws, log):
    box = online()
    binds = "python3 -c 'import socket; socket.create_server((\"\", {}))'".format
    ok(job(box, binds(0)))
    with socket.create_server(("127.0.0.1", 3001)):
        ok(job(box, binds(3001)))
    assert records(log, "intent.granted") == []
    assert job(box, "python3 -m http.server -b 127.0.0.1 3000 > server.log 2>&1 &").background == ["python3"]
    eventually(lambda: records(log, "intent.granted", intent="serve") and box.run(["curl", "127.0.0.1:3000"]).stdout)
    with urllib.request.urlopen("http://127.0.0.1:3000/job.sh", timeout=20) as page:
        assert b"http.server" in page.read()
    assert "GET /job.sh" in (ws / "server.log").read_text()


def test_a_yes_to_a_program_covers_installs_and_ports_and_no_other_way_out(net, cage_under, ws, job, log, monkeypatch):
    (folder := net.files / "files/simple/tiny").mkdir(parents=True, exist_ok=True)
    write_wheel(folder)
    monkeypatch.setenv("PIP_INDEX_URL", "https://web.test/files/simple")
    (ws / ".env").write_text("KEY=1\n")
    install = "/usr/bin/python3 -m pip install -q --target {} tiny".format
    cage = cage_under(net.rules)
    asked = []
    box = cage.sandbox(ws, approve=lambda request: asked.append(request) or "workspace")
    ok(job(box, f"set -e; {install('one')}; . ./.env; {install('two')}"))
    assert len(asked) == 1 and not records(log, "lease.ended", cause="labels")

    later = cage.sandbox(ws, mandate=["fetch hosts=other.test"], approve=lambda request: False)
    ok(later.run(["cat", "two/tiny.py"], intents=["install", "serve port=3002"]))
    assert len(records(log, "label.added", labels=["private"])) == 2 and not records(log, "lease.ended", cause="labels")
    ok(job(later, install("three")))
    with pytest.raises(IntentRefused, match="secret-out"):
        later.declare("fetch hosts=other.test")
    cage.forget(asked[0].id)
    with pytest.raises(IntentRefused, match="secret-out"):
        later.declare("install")
