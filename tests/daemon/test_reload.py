"""New rules for a running daemon and its live sandboxes."""

import signal

import pytest

from intentcage.client import IntentcageError, IntentRefused
from tests.people import OPERATOR, OWNER, REVIEWER, REVIEWERS
from tests.support import alive, eventually, ok, py, sh

NOTES = '[intent.notes]\nwrite = ["notes"]\nttl = "1h"\n'


def started(box, script, **options):
    command = box.spawn(sh(f"{script}; echo; exec cat"), **options)
    assert command.stdout.readline() == b"\n"
    return command


def test_broken_rules_leave_the_old_ones_in_force(service, ws):
    daemon = service(NOTES)
    box, digest = daemon.root.sandbox(ws), daemon.root.rules().digest
    box.declare("notes")
    for broken in ("[intent.notes]\nwrit = []", '[network]\nauthorities = ["/nothing"]'):
        with pytest.raises(IntentcageError, match=r"old rules stay in force: .*(rules.toml:4|/nothing)"):
            daemon.reload(broken)
    ok(box.run(["touch", "notes"]))
    daemon.root.sandbox(ws).declare("notes")
    assert [(r["rules"], bool(r["error"])) for r in daemon.records("rules.reloaded")] == [(digest, True)] * 2


def test_sighup_reloads_and_only_an_operator_may_ask_for_it(service, ws):
    daemon = service()
    box = daemon.root.sandbox(ws)
    daemon.write(NOTES)
    with pytest.raises(IntentcageError, match="only an operator"):
        daemon.user(OWNER).reload()
    with pytest.raises(IntentRefused):
        box.declare("notes")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.records("sandbox.rules"))
    ok(box.run(["touch", "notes"], intents=["notes"]))
    assert daemon.user(OPERATOR).reload().leases_ended == 0


def test_leases_that_the_new_rules_would_refuse_end_and_the_others_stay(service, ws):
    changes = {
        "removed": None,
        "narrowed": 'write = ["other"]',
        "approved": 'write = ["approved"]\napproval = true',
        "shortened": 'write = ["shortened"]\nmax_ttl = "0.001s"',
        "widened": 'write = ["widened", "more"]\nttl = "1h"',
        "same": 'write = ["same"]\nttl = "1h"',
    }
    daemon = service("".join(f'[intent.{name}]\nwrite = ["{name}"]\nttl = "1h"\n' for name in changes))
    box = daemon.root.sandbox(ws)
    leases = {name: box.declare(name) for name in changes}
    holder = started(box, "exec 3> narrowed")
    assert (
        daemon.reload("".join(f"[intent.{name}]\n{rule}\n" for name, rule in changes.items() if rule)).leases_ended == 3
    )
    assert [name for name in (*changes, "more") if not box.run(["touch", name]).denials] == ["widened", "same"]
    ends = {name: lease.revoke() for name, lease in leases.items()}
    assert [end.cause for end in ends.values()] == ["rules_changed"] * 3 + ["deadline"] + ["revoked"] * 2
    assert [each.fate for each in ends["narrowed"].holders] == ["severed"]
    assert ok(holder.communicate("alive")) == "alive"


def test_a_new_forbid_reaches_running_commands_and_ends_those_that_have_its_file_open(service, ws):
    for name in ("a.token", "b.txt", "c.cfg"):
        (ws / name).write_text("x")
        (ws / name).chmod(0o666)
    daemon = service()
    box = daemon.root.sandbox(ws)
    box.declare("edit paths=**")
    mapping = "import ctypes, os, sys; fd = os.open('a.token', 0); ctypes.CDLL(None).mmap(None, 1, 1, 1, fd, 0); os.close(fd); print(flush=True); input()"
    holders = [started(box, "exec 3< a.token"), started(box, "exec 3>> c.cfg"), box.spawn(py(mapping))]
    holders[-1].stdout.readline()
    background = int(ok(box.run(sh("exec 3< a.token; sleep 99 >/dev/null 2>&1 & echo $!"))))
    shell = box.spawn(sh("exec 3< b.txt 4< c.cfg 5> /tmp/own.token; echo; exec sh"))
    shell.stdout.readline()
    daemon.reload('[forbid.tokens]\nread = ["/**/*.token"]\nwrite = ["*.cfg"]')
    assert [holder.wait().killed for holder in holders] == [
        f"the rules changed, and it has {name} open, which forbid.tokens now forbids"
        for name in ("a.token", "c.cfg", "a.token")
    ]
    assert "forbid.tokens" in daemon.records("command.killed")[0]["reason"]
    assert box.run(["test", "-e", f"/proc/{background}/cwd"]).exit_code == 1
    result = shell.communicate("cat b.txt a.token")
    assert (result.stdout, result.denials[0].rule) == (b"x", "forbid.tokens")


@pytest.mark.parametrize(
    ("rule", "reason", "denied"),
    [
        ('[forbid.a]\nread = ["a"]', "no trap on reading", ["cat", "a"]),
        ('[sandbox]\nwithout = ["processes"]', "no longer has", sh("true & wait")),
    ],
)
def test_a_running_command_that_the_new_rules_cannot_reach_is_ended(service, ws, rule, reason, denied):
    (ws / "a").touch()
    daemon = service("version = 1")
    box = daemon.root.sandbox(ws)
    running = started(box, "true")
    ok(box.run(denied))
    daemon.reload(f"version = 1\n{NOTES}")
    pid = daemon.records("command.started")[0]["pid"]
    assert alive(pid)
    daemon.reload(f"version = 1\n{rule}")
    assert not alive(pid)
    assert reason in running.wait().killed
    assert reason in daemon.records("command.ended", command=running.id)[0]["killed"]
    assert box.run(denied).denials


def test_a_tree_that_leaves_the_floor_ends_the_sandboxes_that_show_it(service, top, ws):
    (top / "tools").mkdir()
    daemon = service(f'[sandbox]\nread = ["{top}/tools"]')
    ok(daemon.root.sandbox(ws).run(["ls", top / "tools"]))
    assert daemon.reload("").sandboxes_ended == 1
    assert "cannot be taken out of a floor" in daemon.records("sandbox.ended")[0]["reason"]
    assert daemon.root.sandbox(ws).run(["ls", top / "tools"]).exit_code


def test_each_caller_gets_the_rules_of_its_user_or_group_also_after_a_reload(service, top, ws):
    (top / "reviewers.toml").write_text("version = 1\n" + NOTES)
    choice = '[callers.reviewers]\nrules = "reviewers.toml"\n'
    daemon = service(choice + f'groups = ["{REVIEWERS}"]')
    owner, reviewer = daemon.user(OWNER), daemon.user(REVIEWER)
    assert [intent.name for intent in reviewer.rules().intents] == ["notes"]
    lease = owner.sandbox(ws).declare("edit paths=a")
    with pytest.raises(IntentRefused):
        reviewer.sandbox(ws).declare("edit paths=a")
    daemon.reload(choice + f'users = ["{OWNER}"]')
    assert lease.revoke().cause == "rules_changed"
    reviewer.sandbox(ws).declare("edit paths=a")
