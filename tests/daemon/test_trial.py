"""Rules on trial are judged as they would be in force, and change nothing."""

import pytest

from intentcage.client import Client, IntentRefused
from tests import support
from tests.relay.internet import internet
from tests.support import GIT, host, major, ok, records, sh

START = 'version = 1\nextends = "default"\n'
STRICTER = f"""{START}
[forbid.team]
read = ["customers/**"]
write = ["LICENSE", "fixed/**"]

[intent.edit]
params.paths = {{ within = ["src/**", "fixed/**", "LICENSE"] }}
write = ["{{paths}}"]
ttl = "5m"
max_ttl = "1h"
"""
HONEST = f"""sed -i s/old/new/ src/a.py; mkdir -p src/new/deep; echo x > src/new/deep/b.py; mv src/new/deep/b.py src/c.py
    /usr/bin/python3 -c 'import src.a'; cat .env.test; rm -r src/new; {GIT} add -A; {GIT} commit -qm next"""
WORK = [
    (HONEST, ["edit paths=src/**", "commit"]),
    ("cat customers/list; ln -s $PWD/customers/list /tmp/link; cat /tmp/link", []),
    ("echo > src/first; echo more >> LICENSE; mkdir fixed/d; rm fixed/a", ["edit paths=src/**,LICENSE,fixed/**"]),
]


@pytest.fixture
def project(ws, top):
    host(
        ws,
        "mkdir src customers fixed; echo old=1 > src/a.py; echo names > customers/list; touch LICENSE fixed/a .env.test",
    )
    host(ws, f"{GIT} init -q .; {GIT} add -A; {GIT} commit -qm first; printf 'customers\\n' >> .git/info/exclude")
    host(ws, f"{GIT} rm -rq --cached customers; {GIT} commit -qm second")
    (top / "next.toml").write_text(STRICTER)
    return top / "next.toml"


@pytest.mark.parametrize("loop", ["native", "python"])
def test_a_trial_logs_just_what_the_rules_then_deny_and_itself_denies_nothing(project, top, ws, log, monkeypatch, loop):
    monkeypatch.setenv("INTENTCAGE_LOOP", loop)
    host(top, "cp -a ws again")
    with support.daemon(top / "socket", "--log", log, "--trial-rules", project), Client.connect(top / "socket") as cage:
        box = cage.sandbox(ws)
        for script, intents in WORK:
            assert not major(result := box.run(["sh", "-ec", script], intents=intents)) and ok(result) is not None
        box.declare("edit paths=README")
    differences = records(log, "trial.differs")
    foretold = {(x["access"], x["target"].removeprefix(f"{ws}/")) for x in differences}
    with Client.embedded(project) as cage, cage.sandbox(top / "again") as box:
        denials = [each for script, intents in WORK for each in major(box.run(sh(script), intents=intents))]
        with pytest.raises(IntentRefused):
            box.declare("edit paths=README")
    denied = {(each.access, each.target.removeprefix(f"{top}/again/")) for each in denials}
    assert denied == {("read", "customers/list"), ("write", "LICENSE"), ("write", "fixed/d"), ("write", "fixed/a")}
    assert foretold == denied | {("intent", "edit paths=README")}
    assert (differences[0]["rule_at"], differences[0]["pattern"]) == ("next.toml:5", "customers/**")


def test_wider_rules_on_trial_allow_nothing(cli, ws, top):
    (ws / ".env").write_text("secret")
    (top / "wide.toml").write_text('version = 1\n[sandbox]\nmemory = "8GiB"')
    said = cli("run", "--trial-rules", top / "wide.toml", "--", "cat", ".env")
    assert (said.returncode, said.stdout) == (1, "")
    assert "wide.toml would allow read .env" in said.stderr and "would have changed 1 decision." in said.stderr
    assert "differs in sandbox.memory, which a trial does not judge" in said.stderr


def test_a_trial_sees_reads_that_the_rules_in_force_would_not_trap_and_trees_that_it_drops(cli, project, top, log):
    (top / "tools").mkdir()
    (top / "tools/kit").touch()
    (top / "bare.toml").write_text(f'version = 1\n[sandbox]\nread = ["{top}/tools/**"]')
    run = "run", "--rules", top / "bare.toml", "--log", log, "--trial-rules", project
    assert cli(*run, "--", "cat", "customers/list", top / "tools/kit").stdout == "names\n"
    summary = cli("log", "summary", log).stdout
    assert f"deny   forbid.team at next.toml:5  read    {top}/ws/customers/list" in summary
    assert f"{top}/tools/kit" in summary


@pytest.mark.root
def test_hosts_approvals_shorter_leases_and_a_required_isolation_are_judged(top, ws, log):
    (top / "next.toml").write_text(
        f'{START}[sandbox]\nisolation = "vm"\n[intent.site]\nconnect = ["api.test"]\napproval = true\n'
        '[intent.notes]\nwrite = ["notes"]\nmax_ttl = "100ms"'
    )
    with internet(top) as net:
        own = '[intent.site]\nconnect = ["api.test", "web.test"]\n[intent.notes]\nwrite = ["notes"]\n'
        (top / "now.toml").write_text(START + own + net.rules)
        flags = "--log", log, "--rules", top / "now.toml", "--trial-rules", top / "next.toml"
        with support.daemon(top / "socket", *flags), Client.connect(top / "socket") as cage:
            box = cage.sandbox(ws)
            ok(box.run(["curl", "-sf", "http://api.test/", "http://web.test/"], intents=["site"]))
            ok(box.run(sh("sleep 0.3; echo > notes"), intents=["notes"]))
    assert [(x["would_be"], x["access"], x["target"]) for x in records(log, "trial.differs")] == [
        ("refuse", "sandbox", "namespace"),
        ("ask", "intent", "site"),
        ("deny", "connect", "web.test:80"),
        ("deny", "write", f"{ws}/notes"),
        ("end", "lease", "notes"),
    ]


@pytest.mark.root
def test_a_file_that_is_held_open_and_a_large_upload_differ_and_request_rules_are_named(cli, top, ws):
    def rules(name, site, notes):
        (top / name).write_text(
            f'{START}[intent.site]\nconnect = ["web.test"]\n{site}\n[intent.notes]\nwrite = ["notes"]\n{notes}\n{net.rules}'
        )
        return top / name

    with internet(top) as net:
        site = 'max_sent = "1KiB"\nrequests.r = { host = "web.test", methods = ["GET"] }'
        run = "run", "--rules", rules("now", "", ""), "--trial-rules", rules("next", site, 'max_ttl = "100ms"')
        held = cli(*run, "-i", "notes", "--", *sh("exec 3> notes; sleep 0.3; echo late >&3")).stderr
        small, large = (
            cli(*run, "-i", "site", "--", "curl", "-sd", "x" * size, "http://web.test/").stderr for size in (1, 2000)
        )
    assert "would end lease notes [intent.notes] it would last only 0.1s" in held
    assert (ws / "notes").read_text() == "late\n"
    assert "changed 0 decisions" in small and "differs in intent.site.requests, which" in small
    assert "would deny connect web.test:80 [intent.site] its max_sent lets only 1KiB be sent" in large


def test_broken_rules_on_trial_are_refused_before_anything_runs(cli, top, ws):
    (top / "broken.toml").write_text("version = 1\n[forbid.a]\nraed = []")
    said = cli("run", "--trial-rules", top / "broken.toml", "-i", "edit paths=a", "--", "touch", "a")
    assert (said.returncode, "broken.toml:3" in said.stderr, list(ws.iterdir())) == (125, True, [])
