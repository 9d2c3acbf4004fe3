"""Records say what was done, how much was sent, in which session, and by which line of the rules."""

import pytest

from intentcage.adapters.runner import Runner
from intentcage.client import IntentcageError, IntentRefused
from tests.relay.internet import internet
from tests.support import eventually, host, major, ok, py, records, sh

STEPS = """
import contextlib, os
open("first", "w").close()
os.mkdir("d"); open("d/new", "w").close(); open("emptied", "w").close(); open("opened", "a").close()
os.truncate("cut", 1); os.chmod("mode", 0o600); os.link("linked", "twin"); os.rename("old", "moved"); os.unlink("gone")
os.access("opened", os.W_OK)
with contextlib.suppress(OSError): os.rmdir("d")
"""


@pytest.mark.parametrize("loop", ["native", "python"])
def test_each_write_says_what_it_did(ruled, ws, log, monkeypatch, loop):
    monkeypatch.setenv("INTENTCAGE_LOOP", loop)
    host(ws, "for name in emptied opened cut mode linked old gone; do echo text > $name; done")
    ok(ruled("").run(py(STEPS), intents=["edit paths=**"]))
    said = [" ".join(filter(None, (x["effect"], x["target"], x["moved_from"]))) for x in records(log, "call")]
    assert ", ".join(said).replace(f"{ws}/", "") == (
        "made first, made d, made d/new, changed emptied, opened opened, changed cut, metadata mode, linked linked, "
        "made twin, moved_away old, moved moved old, removed gone, nothing opened, nothing d"
    )
    changes = {x["path"]: (x["kind"], x["moved_from"]) for x in records(log, "command.ended")[0]["changes"]}
    assert (changes["moved"], changes["gone"], "opened" in changes) == (("moved", "old"), ("removed", None), False)


@pytest.mark.root
def test_a_connections_end_has_its_bytes_also_when_its_lease_cuts_it(ruled, ws, top, log):
    (ws / "data").write_bytes(bytes(3_000_000))
    with internet(top) as net:
        box = ruled(net.rules, mandate=["fetch hosts=web.test:*"])
        echo = "import socket; s = socket.create_connection(('web.test', 7)); s.recv(3); s.send(b'12345'); s.recv(5)"
        for argv in (py(echo), ["curl", "-sd", "x", "http://web.test/zeros/2097152", "-o", "/dev/null"]):
            ok(box.run(argv, intents=["fetch hosts=web.test:*"]))
        ok(box.run(["curl", "-sH", "Expect:", "-T", "data", "https://web.test/"], intents=["fetch hosts=web.test"]))
        dripping = box.spawn(["curl", "-sN", "http://web.test/drip"], intents=["fetch hosts=web.test"])
        dripping.stdout.readline()
        dripping.leases[0].revoke()
        echoed, download, upload, cut = records(log, "connection.ended")
    assert (echoed["target"], echoed["intent"], echoed["sent"], echoed["received"]) == ("web.test:7", "fetch", 5, 8)
    assert download["sent"] < 1000 and 2097152 < download["received"] < 2097152 + 1000
    assert 3_000_000 < upload["sent"] < 3_030_000 and upload["received"] < 10_000
    assert (cut["command"], cut["received"] >= 5000) == ("c4", True)


def test_every_record_of_a_session_has_its_name_and_so_has_ps(service, cli, ws):
    served = service()
    env = {"INTENTCAGE_SOCKET": str(served.socket)}
    for name, session in (("one", "fix"), ("two", "fix"), ("three", "other")):
        assert cli("run", "--sandbox", name, "--session", session, "--", "touch", "a", env=env).returncode == 1
    assert {record["session"] for record in served.records(None) if record["sandbox"]} == {"fix", "other"}
    assert [line.split()[-2] for line in cli("ps", "--session", "fix", env=env).stdout.splitlines()] == [
        "SESSION",
        "fix",
        "fix",
    ]
    with pytest.raises(IntentcageError, match="belongs to the session fix"):
        served.root.sandbox(ws, name="one", session="other")


def test_an_adapter_has_a_session_by_itself(cage, ws, log):
    for _ in range(2):
        with Runner(ws, cage=cage, log=log) as runner:
            runner.run("echo new >> a")
        assert [step.changes[0].path for step in cage.changes(workspace=ws, session=runner.session)] == ["a"]
    assert len({record["session"] for record in records(log)}) == 2


TEAM = """version = 1
[forbid.tokens]
# "**/*.token" is not here
read = [
  "vault",
  '**/*.token',
]
write = ["LICENSE"]

[intent.notes]
read = ["docs"]
write = ["notes/**"]
"""


def test_a_denial_a_refusal_and_explain_name_the_file_the_line_and_the_pattern(service, cli, ws, top):
    (top / "team.toml").write_text(TEAM)
    (ws / "a.token").touch()
    served = service('include = ["team.toml"]')
    box = served.root.sandbox(ws)
    hints = [denial.hint for denial in major(box.run(sh("cat a.token; touch LICENSE")))]
    assert "It matches **/*.token, at team.toml:6." in hints[0] and "It matches LICENSE, at team.toml:8." in hints[1]
    assert eventually(lambda: served.records("call", rule_at="team.toml:6", pattern="**/*.token"))
    with pytest.raises(IntentRefused, match=r"max_ttl of 1m \(team\.toml:10\)"):
        box.declare("notes ttl=1h")
    for rules in ([], ["--rules", served.rules]):
        for question, told in (
            ("read a.token", "6, where **/*.token"),
            ("-i notes write notes/a", "12, where notes/**"),
        ):
            said = cli("rules", "explain", *rules, *question.split(), env={"INTENTCAGE_SOCKET": str(served.socket)})
            assert f"at      team.toml:{told} matches" in said.stdout


@pytest.mark.parametrize("skip", ["", '[history]\nskip = ["**"]'])
def test_many_new_outputs_are_counted_and_all_else_is_named(ruled, cli, ws, log, skip):
    host(ws, "mkdir build src; touch build/changed build/remade build/replaced")
    script = """for n in $(seq 300); do for top in build src; do mkdir $top/$n; : > $top/$n/a; done; done
    echo > build/changed; rm build/remade; : > build/remade; mv build/300/a build/replaced
    mv build/299/a build/299/b; mv build/changed build/298/source; mv build/298/a build/298/source"""
    ok(ruled(skip).run(sh(script), intents=["edit paths=build,src"]))
    calls = records(log, "call")
    counted = [each for each in calls if each["folder"]]
    assert {each["folder"] for each in counted} == {f"{ws}/build"} and len(counted) < 40
    assert sum(each["count"] for each in counted) == 500 + 4
    named = [f"{each['effect']} {each['target']}".replace(f"{ws}/", "") for each in calls if not each["folder"]]
    assert sum(each.startswith("made src/") for each in named) == 600
    assert [each for each in named if " build/" in each][99:] == [
        "made build/50/a",
        "changed build/changed",
        "removed build/remade",
        "made build/remade",
        "moved build/replaced",
        "moved_away build/changed",
        "moved build/298/source",
        "moved build/298/source",
    ]
    assert f"in {ws}/build)" in cli("log", log, "--path", f"{ws}/build/200/a").stdout
    assert f"in {ws}/build)" not in cli("log", log, "--path", f"{ws}/src/200/a").stdout


def test_a_commands_line_counts_its_changes_to_what_the_history_skips(ruled, cli, ws, log):
    host(ws, "mkdir -p .venv/lib; touch .venv/lib/old .venv/lib/gone; mkdir -p docs/a; touch docs/a/b")
    script = "cd .venv/lib; echo > old; rm gone; : > new.tmp; mv new.tmp new; : > ../../source; rm -r ../../docs"
    ok(ruled("").run(sh(script), intents=["edit paths=**"]))
    assert "status 0; removed docs, made source, .venv/ (3 paths)\n" in cli("log", log).stdout


def test_counted_outputs_replay_alike_and_teach_their_whole_folder(ruled, cli, ws, log):
    host(ws, "mkdir -p build/first build/later")
    script = "for n in $(seq 100); do : > build/first/$n; done; : > build/later/a"
    ok(ruled("").run(sh(script), intents=["edit paths=build"]))
    assert [each["target"] for each in records(log, "call") if each["folder"]] == [f"{ws}/build/later/a"]
    assert 'write = ["build/**"]' in cli("rules", "learn", log).stdout
    assert "0 of 102 decisions would change" in cli("rules", "replay", log, "--rules", "built-in:default").stdout
