"""intentcage rules replay, on the log of real work."""

import contextlib
import json
import socket
import subprocess

import pytest

from intentcage.client import Client, Intent, IntentRefused
from tests import support
from tests.support import GIT, host, ok, py, sh

HEAD = 'version = 1\nextends = "default"\n'


@pytest.fixture(scope="module")
def replay():
    with support.scratch() as top, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        old = f'[intent.db]\nconnect = ["host.internal:{port}"]\n'
        (top / "old.toml").write_text(HEAD + old)
        host(top, "mkdir ws; cd ws; echo a > a.txt; echo > .env")
        with Client.embedded(top / "old.toml", top / "log") as cage, cage.sandbox(top / "ws") as box:
            ok(box.run(sh("sed -i s/a/b/ a.txt; mkdir -p d/e; echo > d/e/f"), intents=["edit paths=a.txt,d/e/f"]))
            ok(box.run(sh(f"{GIT} init -q; {GIT} add a.txt; {GIT} commit -qm a"), intents=["commit"]))
            box.run(
                sh("for n in 1 2 3 4 5 6 7 8 9; do true > out.txt; done; cat .env; unshare -U true"), intents=["build"]
            )
            ok(box.run(py(f"import socket; socket.create_connection(('host.internal', {port}))"), intents=["db"]))
            with box.declare("edit paths=late") as lease:
                lease.renew(600)
                ok(box.run(sh("echo > late")))
            with contextlib.suppress(IntentRefused):
                box.declare("edit paths=/srv/x")

        def run(text, old=old):
            (top / "new.toml").write_text(HEAD + old + text)
            words = ["rules", "replay", top / "log", "--rules", top / "new.toml"]
            done = subprocess.run([*support.INTENTCAGE, *words], capture_output=True, text=True)
            assert not done.stderr
            return done.returncode, done.stdout

        yield run


def test_the_same_rules_change_nothing_and_it_says_what_the_log_cannot_tell(replay):
    status, shown = replay("")
    assert status == 0 and shown.startswith("0 of ") and not shown.startswith("0 of 0"), shown
    assert "The log cannot tell:\n  whether a new forbid" in shown


def test_it_lists_calls_and_grants_that_would_change_in_both_directions(replay):
    status, shown = replay(
        """
        forbid.text.write = ["d/**"]
        intent.build.write = ["out.txt"]
        intent.commit = { write = ["{git}"], approval = true, max_ttl = "30m" }
        intent.edit = { params.paths.within = ["**", "/srv/**"], write = ["{paths}"], max_ttl = "5m" }
        """,
        old="",
    )
    assert status == 1
    for told in (
        "allow -> deny: forbid.text forbids it\n  write d\n  write d/e\n  write d/e/f\n",
        "deny -> allow: a lease covers it (intent.build)\n  write out.txt (9 times)\n",
        "grant -> ask: a person must approve it (intent.commit)\n  intent commit\n",
        "grant -> refuse: the rules have no intent 'db'",
        "would be refused, or over by then (floor)\n  connect host.internal:",
        "max_ttl of 5m (intent.edit)\n  renew edit\n",
        "refuse -> grant: the rules grant it (intent.edit)\n  intent edit paths=/srv/x\n",
    ):
        assert told in shown
    assert "a.txt" not in shown and ".env" not in shown and ".git" not in shown


def test_a_shorter_lease_would_be_over(replay):
    assert "over by then (floor)\n  write .git\n" in replay('[intent.commit]\nwrite = ["{git}"]\nttl = 0.000001')[1]


NARROW = """
intent.leak.labels = ["private", "untrusted"]
combination.both = { labels = ["private", "untrusted"], then = "refuse" }
intent.asked.approval = true
"""
WIDE = """
intent.deploy.write = ["out"]
intent.leak = { labels = ["private", "untrusted"], approval = true }
intent.asked.approval = true
"""


def replayed(cli, top, log, rules):
    (top / "new.toml").write_text(HEAD + rules)
    done = cli("rules", "replay", log, "--rules", top / "new.toml")
    assert not done.stderr
    return done.returncode, done.stdout


def test_what_the_rules_refused_is_decided_again_and_what_a_person_or_a_limit_refused_is_not(cli, top, ws, log):
    (top / "old.toml").write_text(HEAD + NARROW)
    with Client.embedded(top / "old.toml", log) as cage, cage.sandbox(ws) as box:
        for intent in ("deploy", "leak", "asked", Intent("build", why="x" * 9000)):
            with pytest.raises(IntentRefused):
                box.declare(intent)
    assert [each["by_rules"] for each in support.records(log, "intent.refused")] == [True, True, False, False]
    assert replayed(cli, top, log, NARROW)[0] == 0
    status, shown = replayed(cli, top, log, WIDE)
    assert status == 1 and "2 of 2 decisions would change" in shown
    assert "refuse -> grant: the rules grant it (intent.deploy)\n  intent deploy\n" in shown
    assert "refuse -> ask: a person must approve it (intent.leak)\n  intent leak\n" in shown


def test_a_log_of_the_first_release_shows_its_widenings(cli, top, ws, log):
    def refused(intent, rule, reason, **params):
        asked = {"intent": intent, "params": params, "why": "", "by": "controller", "command": None}
        return {"event": "intent.refused", "rule": rule, "reason": reason} | asked

    started = {"workspace": str(ws), "rules": "", "host_id": 70000, "idmapped": True, "trees": [], "warnings": []}
    call = {
        "command": "c1",
        "pid": 2,
        "syscall": "openat",
        "access": "write",
        "lease": None,
        "intent": None,
        "why": None,
    }
    stored = [
        {"event": "sandbox.started"} | started,
        refused("deploy", "none", "the rules have no intent 'deploy'. "),
        refused("edit", "intent.edit", "paths='/srv/x' is not within the workspace", paths=["/srv/x"]),
        refused("build", "budget.leases", "the sandbox has had 3 of its 3 leases"),
        {"event": "call", "target": f"{ws}/a", "verdict": "deny", "reason": "no lease covers it", "rule": "floor"}
        | call,
    ]
    common = {"v": 1, "time": "2026-01-01T00:00:00Z", "sandbox": "0123456789ab", "uid": 0}
    log.write_text("".join(json.dumps(common | {"seq": n} | each) + "\n" for n, each in enumerate(stored, 1)))
    shown = replayed(cli, top, log, WIDE + 'intent.edit = { params.paths.within = ["/srv/**"], write = ["{paths}"] }')[
        1
    ]
    assert "  intent deploy\n" in shown and "  intent edit paths=/srv/x\n" in shown
    assert "2 of 3 decisions would change" in shown
