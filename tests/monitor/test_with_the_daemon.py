"""The real daemon under its monitor: what runs as root, and what the daemon still does without root's rights."""

import contextlib
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.daemon.stores.storage import Storage
from intentcage.kernel.credentials import acting_as
from intentcage.monitor.ids import DAEMON_ID
from intentcage.monitor.requests import STORES
from tests import census, support
from tests.people import CLIENTS, OWNER, STRANGER, As
from tests.support import ROOT, host, ok, sh

_LOADED = """
import json, sys, intentcage.monitor.main
print(json.dumps({name: getattr(module, "__file__", None) for name, module in sys.modules.items()}))
"""


def test_the_monitor_has_at_most_2000_lines_and_loads_no_policy_no_trio_and_no_pickle():
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", _LOADED]))
    ours = {name: file for name, file in loaded.items() if name.startswith("intentcage.")}
    lines = sum(len(host("/", f"cat {file}").splitlines()) for file in ours.values())
    assert 1000 < lines <= 2000
    assert {name.split(".")[1] for name in ours} == {"monitor", "kernel"}
    assert {f"intentcage.monitor.{path.stem}" for path in ROOT.glob("monitor/[a-z]*.py")} <= ours.keys()
    others = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert not {"pickle", "_pickle", "trio"} & loaded.keys()
    assert {name for name in others if not name.startswith("_")} - {"typing_extensions"} == {"intentcage", "msgspec"}
    late = [path for path in ours.values() if re.search(r"(?m)^ +(from \S+ )?import ", host("/", f"cat {path}"))]
    assert late == []  # or the count would leave them out


def test_it_shows_the_daemon_every_store_that_there_is():
    folders = Storage({"INTENTCAGE_STATE": "/state"}, None)._folders
    assert sorted(folders) == [b"/state/" + store for store in STORES]


@contextlib.contextmanager
def started(way, top):
    """The monitor's pid, and a client."""
    if way == "embedded":
        before = set(support.children(os.getpid()))
        with Client.embedded() as cage:
            (monitor,) = set(support.children(os.getpid())) - before
            yield monitor, cage
        return
    more = ("--group", CLIENTS, "--user", 61050) if way == "for a group" else ()
    with support.daemon(top / "socket", "--log", top / "log", *more) as process:
        cage = (As(OWNER, Client) if more else Client).connect(top / "socket")
        with contextlib.closing(cage):
            yield process.pid, cage


@pytest.mark.parametrize("way", ["embedded", "for root", "for a group"])
@pytest.mark.root
def test_one_process_is_roots_while_sandboxes_work(way, top, ws):
    os.chown(ws, *((OWNER, CLIENTS) if way == "for a group" else (0, 0)))
    intents = ["edit paths=a", "fetch hosts=web.test"]
    with started(way, top) as (monitor, cage):
        box = cage.sandbox(ws, mandate=intents)
        ok(box.run(["true"], infer=True))
        command = box.spawn(sh("echo hi > a; cat"), intents=intents)
        command.stdin.write(b"\n")
        command.stdout.readline()
        family = census.family(monitor)
        names = set(census.names(family).values())
        assert names >= {"cat", *(f"intentcage-{role}" for role in ("init", "brok", "keep", "rela"))}
        for pid in set(family) - {monitor}:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                for task in os.listdir(f"/proc/{pid}/task"):
                    with open(f"/proc/{pid}/task/{task}/status") as status:
                        assert "0" not in " ".join(re.findall(r"(?m)^(?:Uid|Gid|Groups):(.*)", status.read())).split()
                assert not os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user")
        owners = census.owners([monitor, support.daemon_of(monitor)])
        assert list(owners.values()) == [0, 61050 if way == "for a group" else DAEMON_ID]
        assert len(os.listdir(f"/proc/{monitor}/task")) == 1
        ok(command.communicate())
    assert (ws / "a").stat().st_uid == ws.stat().st_uid


def test_a_named_sandbox_gets_leases_after_its_caller_has_gone(service, ws):
    daemon = service()
    (first := daemon.user(OWNER)).sandbox(ws, name="lasting")
    first.close()
    ok(daemon.user(OWNER).attach("lasting").run(["touch", "a"], intents=["edit paths=a"]))
    assert (ws / "a").stat().st_uid == OWNER


@pytest.mark.root
def test_rules_that_only_root_can_read_are_read_again_with_what_is_new_in_their_folder(top, ws):
    host(top, "mkdir -m 700 closed closed/rules.d; ln -s closed link")
    (rules := top / "link/rules.toml").write_text('version = 1\nextends = "default"\ninclude = ["rules.d"]\n')
    rules.chmod(0o600)
    flags = "--rules", rules, "--log", top / "closed/log", "--group", CLIENTS
    with support.daemon(top / "socket", *flags), Client.connect(top / "socket") as cage, cage.sandbox(ws) as box:
        (top / "closed/rules.d/notes.toml").write_text('version = 1\n[intent.notes]\nwrite = ["notes"]\n')
        cage.reload()
        ok(box.run(["touch", "notes"], intents=["notes"]))
        (top / "closed/more.toml").touch()
        rules.write_text(rules.read_text().replace('"rules.d"', '"rules.d", "more.toml"'))
        with pytest.raises(IntentcageError, match="more.toml.*restart"):
            cage.reload()


def test_a_reload_refuses_a_program_that_the_monitor_would_not_run(service):
    daemon = service()
    table = '[notify.desk]\nprogram = ["/bin/true"]\n'
    daemon.reload(table)
    with pytest.raises(IntentcageError, match="notify.desk.*restart"):
        daemon.reload(f'{table}user = "caller"\n')


@pytest.mark.parametrize("real", ["", f"{OWNER}"])
def test_with_no_idmapped_mounts_a_sandbox_runs_only_as_a_user_whose_id_the_daemon_was_given(
    service, top, monkeypatch, real
):
    monkeypatch.setenv("INTENTCAGE_REAL_IDS", real)
    host(top, f"mkdir plain; mount -t ramfs -o mode=755 none plain; chown {OWNER}:{CLIENTS} plain")
    try:
        cage = service().user(OWNER)
        if real:
            assert ok(cage.sandbox(top / "plain").run(sh("touch a; id -u"), intents=["edit paths=a"])) == f"{OWNER}\n"
            assert (top / "plain/a").stat().st_uid == OWNER
        else:
            with pytest.raises(IntentcageError, match="INTENTCAGE_REAL_IDS"):
                cage.sandbox(top / "plain")
    finally:
        host(top, "umount --lazy plain")


@pytest.mark.root
def test_a_state_folder_with_no_idmapped_mounts_keeps_the_history(top, ws, monkeypatch):
    host(top, "mkdir plain; mount -t ramfs -o mode=700 none plain; mkdir -pm 700 plain/history/0; echo old > ws/a")
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "plain"))
    try:
        with Client.embedded() as cage, cage.sandbox(ws) as box:
            result = box.run(sh("echo new > a"), intents=["edit paths=a"])
            assert (ws / "a").read_text() == "new\n"
            result.undo()
        assert (ws / "a").read_text() == "old\n"
    finally:
        host(top, "umount --lazy plain")


def test_the_monitor_does_with_the_capabilities_that_its_unit_leaves_it(service, ws, monkeypatch):
    unit = (ROOT / "systemd/intentcage.service").read_text()
    kept = ",".join(f"+{name.lower()}" for name in re.findall(r"\bCAP_(\w+)", unit))
    limited = ["setpriv", "--no-new-privs", "--bounding-set", f"-all,{kept}", *support.INTENTCAGE]
    monkeypatch.setattr(support, "INTENTCAGE", limited)
    host(ws, f"mkdir old; touch old/a; chown -R {OWNER}:{CLIENTS} .")
    box = service().user(OWNER).sandbox(ws, stage=True)
    ok(box.run(support.py("import os; os.rename('old', 'new')"), intents=["edit paths=**"]))
    box.close()
    As(OWNER, box.stage).apply()
    assert host(ws, "find * -type f") == "new/a\n"


def acl(*entries):
    """A version, and then entries of a tag, rights and an id."""
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


OWN, GROUP, MASK, OTHER = (1, 7, -1), (4, 0, -1), (16, 7, -1), (32, 0, -1)
SHARED = acl(OWN, (2, 5, STRANGER), GROUP, (8, 5, CLIENTS), MASK, OTHER)


@pytest.mark.parametrize("handed_on", [True, False])
def test_an_undo_puts_back_a_file_whose_group_and_acl_are_strangers(service, ws, handed_on):
    cage = service().user(OWNER)
    host(ws, f"echo old > a; chown {OWNER}:{STRANGER} a")
    os.setxattr(ws / "a", "system.posix_acl_access", SHARED)
    if handed_on:
        os.setxattr(ws, "system.posix_acl_default", SHARED)
    ok(cage.sandbox(ws).run(["rm", "a"], intents=["edit paths=a"]))
    assert cage.undo(workspace=ws).left_alone == [] and (ws / "a").read_text() == "old\n"
    expected = SHARED if handed_on else acl(OWN, GROUP, (8, 5, CLIENTS), MASK, OTHER)
    assert os.getxattr(ws / "a", "system.posix_acl_access") == expected


def test_a_stage_is_resumed_and_applied_in_a_teams_folder_with_a_strangers_group_and_acl(service, top):
    cage = service().user(OWNER)
    host(top, f"mkdir -p team/ws; echo old > team/ws/a; chown -R {OWNER}:{STRANGER} team; chown 0:{CLIENTS} team")
    host(top, "chmod 770 team; chmod g+s team/ws")
    os.setxattr(ws := top / "team/ws", "system.posix_acl_access", SHARED)
    for script in ("echo new > a", "cp a b"):
        (box := cage.sandbox(ws, stage=True)).run(sh(script), intents=["edit paths=**"])
        box.close()
    assert As(OWNER, box.stage).apply() == ["a", "b"]
    assert host(ws, "cat a b; stat -c %u:%g a b") == f"new\nnew\n{OWNER}:{STRANGER}\n{OWNER}:{STRANGER}\n"
    assert os.getxattr(ws, "system.posix_acl_access") == SHARED


def test_what_is_written_through_a_group_counts_against_the_limit(service, ws):
    cage = service('[sandbox]\nwritten = "4MiB"').user(OWNER)
    host(ws, f"chown {STRANGER}:{CLIENTS} .; chmod 2770 .")
    result = cage.sandbox(ws).run(sh("head -c 64M /dev/zero > a; sleep 60"), intents=["edit paths=a"])
    assert "sandbox.written" in result.killed


def test_a_receivers_script_in_a_closed_home_stays_out_of_reach_after_a_reload(service, ws):
    host(ws, "touch notify.sh other.sh; chmod 666 *; chmod 700 .")
    daemon = service(f'[notify.desk]\nprogram = ["/bin/sh", "{ws}/notify.sh"]\n')
    daemon.root.reload()
    box = daemon.user(OWNER).sandbox(ws)
    result = box.run(sh("echo true > other.sh && echo true > notify.sh"), intents=["edit paths=**"])
    assert ([each.rule for each in result.denials], (ws / "other.sh").read_text()) == (["forbid.intentcage"], "true\n")


def test_a_home_that_the_daemon_cannot_read_is_not_taken_for_an_empty_one(service, top, ws, monkeypatch):
    host(top, f"mkdir home; mount -t ramfs -o mode=755 none home; chown {OWNER} home")
    monkeypatch.setenv("HOME", str(top / "home"))
    try:
        cage = service().user(OWNER)
        cage.sandbox(ws).close()
        (top / "home").chmod(0o700)
        with pytest.raises(IntentcageError, match="cannot read your settings.*INTENTCAGE_REAL_IDS"):
            cage.sandbox(ws)
    finally:
        host(top, "umount --lazy home")


def test_a_call_is_finished_although_its_caller_has_hung_up_at_once(service, ws):
    daemon = service()
    ok(daemon.user(OWNER).sandbox(ws).run(["touch", "a"], intents=["edit paths=a"]))
    call = {"method": "io.intentcage.history.Undo", "oneway": True, "parameters": {"selector": {"workspace": str(ws)}}}
    os.kill(daemon.process.inner, signal.SIGSTOP)
    try:
        with acting_as(OWNER, CLIENTS, []), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(daemon.socket))
            connection.sendall(json.dumps(call).encode() + b"\0")
    finally:
        os.kill(daemon.process.inner, signal.SIGCONT)
    support.eventually(lambda: not (ws / "a").exists())
