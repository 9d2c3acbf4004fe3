"""The installed service under a real systemd. These stop, break and remove it, so they run only in the lane's guest."""

import contextlib
import http.server
import json
import os
import pwd
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.protocol.framing import DEFAULT_SOCKET
from tests import census, support
from tests.support import alive, host, ok, py, records, sh

assert Path("/etc/systemd/system/lane.service").exists(), "run these with scripts/test-vm"

RULES = Path("/etc/intentcage/rules.toml")
LOG = Path("/var/log/intentcage/decisions.jsonl")
CGROUP = Path("/sys/fs/cgroup/system.slice/intentcage.service")


def eventually(check):
    """Each check starts a program, and the guest has one processor."""
    return support.eventually(lambda: check() or time.sleep(1), 180)


def show(name):
    return host("/", f"systemctl show intentcage.service --value -p {name}").strip()


def run(user, script, cwd=None):
    entry = pwd.getpwnam(user)
    ids = {"user": user, "group": entry.pw_gid, "extra_groups": os.getgrouplist(user, entry.pw_gid)}
    env = {"PATH": f"{support.SYSTEM_PATH}:/usr/sbin", "HOME": entry.pw_dir, "LANG": "C.UTF-8"}
    os.makedirs(project := f"{entry.pw_dir}/project", exist_ok=True)
    os.chown(project, entry.pw_uid, entry.pw_gid)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(sh(script), cwd=cwd or project, env=env, **ids, **streams)


def passes(user, script, cwd=None):
    done = run(user, script, cwd)
    assert done.returncode == 0, done.stdout
    return done.stdout


def journal(*matches):
    lines = host("/", f"journalctl --sync; journalctl -q -o json --all {' '.join(matches)}").splitlines()
    return [json.loads(line) for line in lines]


def messages():
    return [entry["MESSAGE"] for entry in journal("-u intentcage.service")]


def daemon():
    return Client.connect(DEFAULT_SOCKET)


@contextlib.contextmanager
def rules(text):
    """Only writes them. The test says when they take effect."""
    before = RULES.read_text()
    RULES.write_text(before + text)
    try:
        yield
    finally:
        RULES.write_text(before)
        host("/", "systemctl reset-failed 'intentcage.*'; systemctl start intentcage")
        with daemon() as cage:
            cage.reload()


@pytest.fixture
def cage():
    with daemon() as client:
        yield client


@pytest.fixture
def box(cage, ws):
    with cage.sandbox(ws) as sandbox:
        yield sandbox


def first_process(cage, box):
    return next(state for state in cage.sandboxes() if state.id == box.id).commands[0].pid


def test_the_first_connection_starts_the_daemon_and_a_stop_ends_sandboxes_in_good_order(box):
    box.spawn(["sleep", "900"], intents=["edit paths=a"])
    host("/", "systemctl stop intentcage.service")
    assert (show("ActiveState"), show("Result"), CGROUP.exists()) == ("inactive", "success", False)
    assert records(LOG, "lease.ended", sandbox=box.id) and records(LOG, "sandbox.ended", sandbox=box.id)
    with socket.socket(socket.AF_UNIX) as first:  # under emulation, a start can outlast a Client's patience
        first.connect(DEFAULT_SOCKET)
        first.sendall(b'{"method": "org.varlink.service.GetInfo"}\0')
        assert b"io.intentcage" in first.recv(4096)
    assert show("ActiveState") == "active"


def test_with_broken_rules_it_never_becomes_ready_and_a_client_embeds_no_daemon_instead():
    with rules("colour = 1\n"):
        assert run("root", "systemctl restart intentcage").returncode
        assert any("rules.toml" in message and "colour" in message for message in messages())
        refused = run("member", "intentcage run -- echo hello")
        assert (refused.returncode, refused.stdout.count("\n")) == (125, 1), refused.stdout
    assert passes("member", "intentcage run -- echo hello") == "hello\n"


def test_only_members_connect_and_only_operators_oversee_and_read_the_log(box):
    refused = run("stranger", "intentcage run -- true")
    assert refused.returncode == 125 and "Permission denied" in refused.stdout
    assert box.id not in passes("member", "intentcage ps")
    assert box.id in passes("watcher", "intentcage ps")
    assert run("member", f"cat {LOG}").returncode and box.id in passes("watcher", f"cat {LOG}")
    assert run("watcher", f"echo >> {LOG}").returncode and run("watcher", f"mv {LOG} {LOG}.old").returncode


def test_an_operator_follows_a_denial_to_its_rule_and_revokes_the_leases(box, ws):
    (ws / ".env").write_text("secret")
    holder = box.spawn(sh("exec 3>out; echo open; read x; echo late >&3"), intents=["edit paths=out"])
    assert holder.stdout.readline() == b"open\n"
    follow = ["runuser", "-u", "watcher", "--", "intentcage", "log", "-f", "--verdict", "deny", "--sandbox", box.id]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as following:
        try:
            (denial,) = support.major(box.run(["cat", ".env"]))
            assert denial.rule in next(line for line in following.stdout if ".env" in line)
        finally:
            following.terminate()
    passes("watcher", f"intentcage revoke {box.id}")
    assert holder.communicate(b"\n").exit_code and (ws / "out").read_text() == ""


def test_a_reload_takes_good_rules_and_keeps_the_old_ones_if_they_are_broken(box):
    pid, new = show("MainPID"), '[intent.notes]\nwrite = ["notes"]\n'
    with pytest.raises(IntentcageError, match="notes"):
        box.declare("notes")
    with rules(new):
        passes("root", "systemctl reload intentcage")
        ok(box.run(["touch", "notes"], intents=["notes"]))
        RULES.write_text(RULES.read_text() + "flavour = 1\n")
        assert run("root", "systemctl reload intentcage").returncode
        assert any("flavour" in message for message in messages())
        os.kill(int(pid), signal.SIGHUP)
        eventually(lambda: any("cannot reload" in message for message in messages()))
        ok(box.run(["rm", "notes"], intents=["notes"]))
    assert (show("MainPID"), show("ActiveState")) == (pid, "active")


def test_the_hash_chain_runs_on_across_rotations_and_a_restart(ws):
    for between in ("true", "systemctl restart intentcage"):
        with daemon() as cage, cage.sandbox(ws) as box:
            box.run(["touch", "a"])
        assert records(LOG, "call", sandbox=box.id)
        host("/", f"logrotate --force /etc/logrotate.d/intentcage; {between}")
    with daemon() as cage:
        cage.sandbox(ws).close()
    assert records(LOG, "sandbox.ended") and not records(LOG, sandbox=box.id)
    assert "intact" in passes("watcher", f"intentcage log verify {LOG}*")
    assert run("watcher", f"intentcage log verify {LOG}.2.gz {LOG}").returncode == 1


def test_a_denial_is_in_the_journal_with_its_fields(box, ws):
    box.run(["touch", "new\nPRIORITY=0"])
    entry, *_ = eventually(lambda: journal(f"INTENTCAGE_SANDBOX={box.id}", "INTENTCAGE_VERDICT=deny"))
    assert entry["INTENTCAGE_TARGET"].startswith(f"{ws}/new")
    assert (entry["INTENTCAGE_ACCESS"], entry["PRIORITY"]) == ("write", "4")
    assert entry["_SYSTEMD_UNIT"] == "intentcage.service"


@pytest.mark.parametrize(("number", "why"), [(signal.SIGKILL, "signal"), (signal.SIGSTOP, "watchdog")])
def test_a_daemon_that_is_killed_or_hangs_is_replaced_and_nothing_of_it_is_left(cage, ws, number, why):
    box = cage.sandbox(ws)
    box.spawn(["sleep", "900"], intents=["edit paths=a"])
    command, pid, mounts = first_process(cage, box), show("MainPID"), Path("/proc/1/mountinfo").read_text()
    assert box.id in Path(f"/proc/{command}/cgroup").read_text()
    os.kill(int(pid) if number == signal.SIGKILL else support.daemon_of(int(pid)), number)
    eventually(lambda: not alive(command))
    eventually(lambda: show("MainPID") != pid and show("ActiveState") == "active")
    assert f"Failed with result '{why}'" in [message for message in messages() if "Failed with" in message][-1]
    assert not list(CGROUP.rglob(box.id)) and Path("/proc/1/mountinfo").read_text() == mounts
    assert passes("member", "intentcage run -- echo hello") == "hello\n"


def test_a_daemon_that_runs_feeds_its_watchdog():
    pid, seen = show("MainPID"), set()
    eventually(lambda: seen.add(show("WatchdogTimestampMonotonic")) or len(seen) > 2)
    assert show("MainPID") == pid


def test_a_sandbox_is_frozen_in_the_units_own_cgroup(cage, box):
    command = box.spawn(["cat"])
    (group,) = CGROUP.rglob(f"{box.id}/work")
    passes("watcher", f"intentcage freeze {box.id}")
    assert "frozen 1" in (group / "cgroup.events").read_text()
    cage.thaw(box.id)
    assert "frozen 0" in (group / "cgroup.events").read_text()
    assert command.communicate(b"on").stdout == b"on"


def test_a_sandbox_that_runs_out_of_memory_does_not_stop_the_service(cage, ws):
    pid = show("MainPID")
    with rules('[sandbox]\nmemory = "64MiB"\n'):
        cage.reload()
        with cage.sandbox(ws) as box:
            ok(box.run(py("b'x' * (1 << 20)")))
            assert box.run(py("b'x' * (128 << 20)")).exit_code == 137
    assert (show("MainPID"), show("ActiveState")) == (pid, "active")


def test_the_hardening_binds_the_daemon():
    pid = show("MainPID")
    status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    sys_module, sys_rawio, sys_boot, sys_time, mknod = 16, 17, 22, 25, 27
    assert not any(int(status["CapBnd"], 16) >> bit & 1 for bit in (sys_module, sys_rawio, sys_boot, sys_time, mknod))
    for path in (RULES, "/opt/intentcage/pyvenv.cfg", "/usr/lib/os-release", "/proc/sys/kernel/core_pattern"):
        passes("root", f"true >> {path}")
        assert "Read-only" in run("root", f"nsenter -m -t {pid} sh -c 'true >> {path}'").stdout
    passes("root", "true < /dev/vda")
    joined = f"echo 0 > {CGROUP}/daemon/cgroup.procs && true < /dev/vda"
    assert "/dev/vda: Operation not permitted" in run("root", joined).stdout


def test_only_the_monitor_is_roots_while_a_member_works():
    with support.scratch("/home/member") as folder:
        host(folder, "chown member: .")
        script = "intentcage run -i 'edit paths=a' -- sh -c 'touch a; cat'"
        as_member = ["runuser", "-u", "member", "--", *sh(script)]
        with subprocess.Popen(as_member, cwd=folder, stdin=subprocess.PIPE) as working:
            eventually((folder / "a").exists)
            owners = census.owners(census.family(monitor := int(show("MainPID"))))
            working.communicate()
    assert [pid for pid, uid in owners.items() if uid == 0] == [monitor] and len(owners) > 6
    assert owners[support.daemon_of(monitor)] == pwd.getpwnam("intentcage-daemon").pw_uid


def test_a_sandbox_gets_nothing_of_systemds_and_its_forbidden_calls_are_still_logged(box):
    assert not {"NOTIFY_SOCKET", "LISTEN_FDS", "WATCHDOG_USEC"} & set(ok(box.run(sh("env | cut -d= -f1"))).split())
    assert ok(box.run(sh("ls /proc/$$/fd"))).split() == ["0", "1", "2"]
    assert "sethostname" in [denial.target for denial in box.run(["hostname", "other"]).denials]


@pytest.mark.parametrize("parent", ["/home/member", "/tmp", "/media"])
def test_a_workspace_can_lie_wherever_users_keep_files_also_on_a_later_mount(parent):
    with support.scratch(parent) as folder, contextlib.ExitStack() as stack:
        if parent == "/media":
            later = stack.enter_context(support.scratch("/var/tmp"))  # on Linux 6.1 a tmpfs cannot be idmapped
            host("/", f"mount --bind {later} {folder}")
            stack.callback(host, "/", f"umount --lazy {folder}")
        host(folder, "chown member: .")
        passes("member", "intentcage run -i 'edit paths=a' -- sh -c 'echo hi > a; ! touch b'", folder)
        assert (os.listdir(folder), (folder / "a").owner()) == (["a"], "member")


def test_a_lease_reaches_a_server_and_publishes_a_port(cage, ws):
    served = http.server.HTTPServer(("127.0.0.1", 80), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=served.handle_request, daemon=True).start()
    curl = ["curl", "-sS", "http://host.internal/pyproject.toml"]
    with served, rules('[intent.web]\nconnect = ["host.internal:80"]\npublish = ["3000"]\n'):
        cage.reload()
        with cage.sandbox(ws) as box:
            assert box.run(curl).exit_code
            assert "intentcage" in ok(box.run(curl, intents=["web"]))
            source = "import socket; s = socket.create_server(('', 3000)); print(flush=True); s.accept()[0].send(b'hi'); input()"
            box.spawn(py(source), intents=["web"]).stdout.readline()
            with socket.create_connection(("127.0.0.1", 3000)) as connection:
                assert connection.recv(2) == b"hi"


def test_staged_work_lies_in_the_state_folder_and_survives_a_restart():
    with support.scratch("/home/member") as folder:
        (shared := folder / "shared").mkdir()
        host(shared, "echo old > changed; touch gone; chown -R member: ..; chmod g+s .")
        script = "cd shared; echo new > changed; rm gone; test -g ."
        passes("member", f"intentcage run --stage -i 'edit paths=**' -- sh -ec '{script}'", folder)
        assert (sorted(os.listdir(shared)), (shared / "changed").read_text()) == (["changed", "gone"], "old\n")
        assert "new\n" in [path.read_text() for path in Path("/var/lib/intentcage").rglob("changed")]
        host("/", "systemctl restart intentcage")
        assert "+new" in passes("member", "intentcage diff", folder)
        passes("member", "intentcage apply", folder)
        assert (os.listdir(shared), (shared / "changed").read_text()) == (["changed"], "new\n")


def test_the_doctor_finds_that_it_works():
    assert "landlock" in passes("root", "intentcage doctor").lower()


def test_a_second_install_disturbs_nothing_and_an_uninstall_keeps_the_operators_files():
    pid = show("MainPID")
    RULES.write_text(edited := RULES.read_text() + "# ours\n")
    host("/src", "systemd/install")
    assert show("MainPID") == pid
    host("/src", "cp -al /opt/intentcage /opt/kept; systemd/install --uninstall")
    try:
        assert not alive(int(pid)) and show("LoadState") == "not-found"
        assert not any(map(os.path.lexists, ("/opt/intentcage", "/usr/local/bin/intentcage", DEFAULT_SOCKET)))
        assert RULES.read_text() == edited and LOG.exists()
    finally:
        host("/src", "mv /opt/kept /opt/intentcage; systemd/install")  # pytest runs from there
    assert passes("member", "intentcage run -- echo hello") == "hello\n"
