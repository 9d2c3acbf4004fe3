"""Signed checkpoints, stored rules, and the ends that a crash leaves out."""

import os
import signal

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.protocol.log import chain
from tests import support
from tests.people import OWNER
from tests.support import host, ok, records


def rechained(lines):
    """As anyone who can write the file could."""
    return chain.extend(chain.START, [line[: line.rindex(b',"seq":')] for line in lines])[0]


@pytest.fixture(scope="module")
def signed():
    """The lines of a log with three checkpoints, and its key."""
    with support.scratch() as folder:
        (ws := folder / "ws").mkdir()
        with support.daemon(folder / "socket", "--log", folder / "log"), Client.connect(folder / "socket") as cage:
            box = cage.sandbox(ws)
            for name in ("first", "second"):
                box.run(["touch", name])
                key = cage.log(sign=True).key
        lines = (folder / "log").read_bytes().splitlines(keepends=True)
        yield lines, key


def is_checkpoint(line):
    return b'"log.checkpoint"' in line


def up_to_the_first_checkpoint(lines):
    return lines[: next(number for number, line in enumerate(lines) if is_checkpoint(line)) + 1]


def aged(lines):
    return rechained([line.replace(b'"time":"20', b'"time":"19') for line in lines])


FORGERIES = {
    "is not the one that the daemon signed": lambda lines: rechained([x.replace(b"first", b"other") for x in lines]),
    "no checkpoint vouches": lambda lines: rechained([x for x in lines if not is_checkpoint(x)]),
    "was not signed with that key": lambda lines: rechained([x.replace(b'"head":"', b'"head":"1') for x in lines]),
    "from elsewhere names, is not there": up_to_the_first_checkpoint,
    "nothing signs 1 record": lambda lines: rechained([*lines, *aged(lines[:1])]),
}


@pytest.mark.parametrize("finding", FORGERIES)
def test_the_key_finds_a_log_that_was_cut_or_rewritten_where_the_chain_alone_does_not(signed, cli, top, log, finding):
    lines, key = signed
    (top / "key.txt").write_bytes(b"\xef\xbb\xbf%b\r\n" % key.encode())
    (top / "kept").write_bytes(b"".join(filter(is_checkpoint, lines)))
    words = "log", "verify", log, "--key", top / "key.txt", "--checkpoints", top / "kept"
    log.write_bytes(b"".join(lines))
    assert f"signed: up to record {len(lines) - 1}, by " in cli(*words).stdout
    log.write_bytes(b"".join(FORGERIES[finding](lines)))
    assert cli("log", "verify", log).returncode == 0
    found = cli(*words if "elsewhere" in finding else words[:5])
    assert (found.returncode, finding in found.stdout) == (1, True)


def test_a_daemon_does_not_make_a_forged_log_whole_by_signing_on(service, cli, ws):
    served = service()
    env = {"INTENTCAGE_SOCKET": str(served.socket)}
    box = served.root.sandbox(ws)
    box.run(["touch", "first"])
    assert "It agrees with 1 checkpoint from elsewhere" in cli("log", "verify", env=env).stdout
    box.run(["touch", "second"])
    lines = served.log.read_bytes().splitlines(keepends=True)
    served.log.write_bytes(b"".join(rechained([line for line in lines if b"second" not in line])))
    box.run(["true"])
    assert cli("log", "verify", served.log).returncode == 0
    assert "the log was cut or rewritten" in cli("log", "verify", env=env).stdout


def test_checkpoints_go_on_over_a_rotation_and_a_restart_with_one_key(top, ws, log, cli):
    keys = set()
    for number in (2, 1, None):
        with support.daemon(top / "socket", "--log", log), Client.connect(top / "socket") as cage:
            cage.sandbox(ws).close()
            keys.add(cli("log", "key", env={"INTENTCAGE_SOCKET": str(top / "socket")}).stdout.strip())
        if number:
            host(top, f"[ ! -e {log}.1 ] || {{ mv {log}.1 {log}.2; gzip {log}.2; }}; mv {log} {log}.1")
    (key,) = keys
    assert "signed: up to record 8, by 3 checkpoints" in cli("log", "verify", "--key", key, *top.glob("log.*")).stdout
    assert cli("log", "verify", "--key", key, log).returncode == 0


def test_no_lease_reaches_the_key(service, ws, top, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(ws / "state"))
    os.chown(ws, 0, -1)  # a daemon starts only with its state in folders of root's
    daemon = service()
    os.chown(ws, OWNER, -1)
    box = daemon.root.sandbox(ws, mandate=["read-secret paths=**"])
    assert len((ws / "state/audit/signing/key").read_bytes()) == 32
    support.host(ws, f"cp state/audit/signing/key copy; chown -R {OWNER} state copy")
    ok(box.run(["cat", "copy"]))
    result = box.run(["cat", "state/audit/signing/key"], intents=["read-secret paths=**", "edit paths=**"])
    assert (result.stdout, result.denials[0].rule) == (b"", "forbid.intentcage")


def test_the_next_daemon_ends_the_leases_of_a_dead_one_and_not_those_of_a_live_one(top, ws, log, cli):
    with Client.embedded(log=log) as living, living.sandbox(ws) as alive:
        alive.declare("build")
        with support.daemon(top / "socket", "--log", log) as daemon:
            box = Client.connect(top / "socket").sandbox(ws, session="crashed")
            box.declare("commit").revoke()
            box.spawn(["sleep", "60"], intents=["edit paths=a"])
            os.kill(daemon.pid, signal.SIGKILL)
            daemon.wait()
        for _ in range(2):
            Client.embedded(log=log).close()
        ends = [(x["intent"], x["command"], x["session"], x["reason"]) for x in records(log, "lease.ended")]
        assert [end[:3] for end in ends] == [("commit", None, "crashed"), ("edit", "c1", "crashed")]
        assert "the daemon died" in ends[1][3]
        assert [record["sandbox"] for record in records(log, "sandbox.ended")] == [box.id]
    assert cli("log", "verify", log).returncode == 0


def test_the_rules_behind_each_logged_digest_can_be_shown(service, cli):
    served = service('[forbid.first]\nwrite = ["a"]')
    env = {"INTENTCAGE_SOCKET": str(served.socket)}
    old = served.root.rules()
    served.reload('[forbid.second]\nwrite = ["b"]')
    new = served.records("rules.reloaded")[0]["rules"]
    assert cli("rules", "show", old.digest[:15], env=env).stdout == old.text
    assert "forbid.first no longer forbids changing a" in cli("rules", "diff", old.digest, new, env=env).stdout
    assert "[forbid.second]" in served.user(OWNER).stored_rules(new).text
    with pytest.raises(IntentcageError, match="only an operator"):
        served.user(OWNER).stored_rules(old.digest)
    for digest, cause in (("sha256:" + "0" * 20, "no rules are stored"), ("sha256:../key", "is not a digest")):
        assert cause in cli("rules", "show", digest, env=env).stderr
