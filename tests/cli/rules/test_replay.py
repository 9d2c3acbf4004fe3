"""intentcage rules replay, on the log of real work."""

import contextlib
import socket
import subprocess

import pytest

from intentcage.client import Client, IntentRefused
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
