"""What the kernel enforces, broker or no broker."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.kernel.credentials import acting_as
from tests import census, support
from tests.support import alive, eventually, host, ok, py, records, sh


def broker_of(log):
    """The one process outside the sandbox that has its id."""
    uid = records(log, "sandbox.started")[0]["host_id"]
    (pid,) = host("/", f"pgrep -U {uid} -x intentcage-brok").split()
    return int(pid)


@pytest.mark.parametrize("kind", ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"])
def test_a_command_has_another_namespace_than_the_host(box, kind):
    assert ok(box.run(["readlink", f"/proc/self/ns/{kind}"])).strip() != os.readlink(f"/proc/self/ns/{kind}")


@pytest.mark.root
def test_a_command_has_an_id_of_its_own_and_its_files_belong_to_the_workspaces_owner(box, ws, log):
    command = box.spawn(sh("touch new; stat -c %u . new; id -u; read x"), intents=["edit paths=new"])
    (started,) = records(log, "sandbox.started", idmapped=True)
    assert {int(command.stdout.readline()) for _ in range(3)} == {started["host_id"]} != {0}
    assert os.stat(f"/proc/{records(log, 'command.started')[0]['pid']}").st_uid == started["host_id"]
    assert ((ws / "new").stat().st_uid, (ws / "new").stat().st_gid) == (0, 0)


def test_an_independent_witness_sees_no_capabilities_and_no_new_privs(box):
    source = """
import prctl
sets = (prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable, prctl.capbset)
print(any(getattr(each, name) for each in sets for name in prctl.ALL_CAP_NAMES), prctl.get_no_new_privs())
"""
    assert host("/", f"{sys.executable} -c '{source}'") == "True 0\n"
    assert ok(box.run([sys.executable, "-c", source])) == "False 1\n"


def test_every_host_tree_is_mounted_read_only(box):
    lines = [
        line.split() for line in ok(box.run(["cat", "/proc/self/mountinfo"], intents=["edit paths=**"])).splitlines()
    ]
    writable = {fields[4] for fields in lines if "rw" in fields[5].split(",")}
    home = os.path.expanduser("~")
    private = {"/tmp", "/var/tmp", "/dev/shm", home, f"{home}/.cache", "/proc", "/dev/pts", "/run/intentcage/cache"}
    assert writable == private


def test_the_tree_holds_little(box):
    assert (
        ok(box.run(["ls", "/dev"])).split()
        == "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero".split()
    )
    assert ok(box.run(sh('find /home -mindepth 1 -path "$HOME" -prune -o -print'))) == ""
    shown = ok(box.run(sh("echo /sys/* /sys/*/*")))
    assert shown == "/sys/devices /sys/fs /sys/devices/system /sys/fs/cgroup\n"
    assert ok(box.run(sh("cat /proc/kallsyms /proc/timer_list /proc/cmdline"))) == ""
    assert ok(box.run(sh("ls /proc | grep -c '^[0-9]'"))) <= "4\n"
    assert box.run(["cat", "/etc/shadow"]).exit_code


def test_a_command_starts_clean(cage, ws, monkeypatch):
    monkeypatch.setenv("API_KEY", "hidden")
    with cage.sandbox(ws) as box:
        assert "hidden" not in ok(box.run(["env"]))
        assert "API_KEY=given" in ok(box.run(["env"], env={"API_KEY": "given"}))
        assert ok(box.run(sh("ls /proc/$$/fd"))).split() == ["0", "1", "2"]
        assert set(ok(box.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])).split()[1::2]) == {"0" * 16}


@pytest.mark.root
def test_no_secret_of_a_controllers_is_in_the_memory_of_pid_1(box, log):
    command = box.spawn(["cat"], env={"KEY": "an-unusual-secret"})
    pid = records(log, "command.started")[0]["pid"]

    def has_secret(pid):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            spans = [
                line.split()[0].split("-")
                for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
                if " rw" in line
            ]
            return any(
                b"an-unusual-secret" in os.pread(memory.fileno(), int(b, 16) - int(a, 16), int(a, 16)) for a, b in spans
            )

    assert has_secret(pid)
    assert not has_secret(int(host("/", f"ps -o ppid= {pid}")))
    command.kill()


def test_the_private_tmpfs_is_private_and_limited(ruled):
    box = ruled('[sandbox]\ndisk = "8MiB"')
    ok(box.run(sh("head -c 5000000 /dev/zero > /tmp/intentcage-private")))
    assert not os.path.exists("/tmp/intentcage-private")
    assert b"No space left" in box.run(sh("head -c 5000000 /dev/zero > ~/more")).stderr


def test_a_busy_command_is_throttled_to_its_cpus(ruled):
    throttled = "cat /sys/fs/cgroup/cpu/cpu.stat /sys/fs/cgroup/cpu.stat 2>&- | grep nr_throttled"
    work = [*py("import os, time\nwhile time.process_time() < 0.2: pass\nos.system(os.sys.argv[1])"), throttled]
    assert int(ok(ruled("[sandbox]\ncpus = 0.1").run(work)).split()[1]) > 0
    assert int(ok(ruled("[sandbox]\ncpus = 8").run(work)).split()[1]) == 0


def test_landlock_alone_refuses_a_write_that_the_broker_let_continue(box):
    """Opening a device is continued. A second thread swaps in a file of /tmp, whose mount is writable."""
    source = """
import ctypes, os, stat, sys, threading
libc, path, seen = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(b"/dev/null"), set()
open("/tmp/file", "w").close(); sys.setswitchinterval(1e-5)
def flip():
    while True:
        for text in (b"/tmp/file", b"/dev/null"): ctypes.memmove(path, text, 9)
threading.Thread(target=flip, daemon=True).start()
for _ in range(200_000):
    fd = libc.open(path, os.O_WRONLY)
    if fd >= 0: os.close(fd)
    elif ctypes.get_errno() == 13: sys.exit(0)
sys.exit(1)
"""
    result = box.run(py(source))
    assert (result.exit_code, result.denials) == (0, [])


@pytest.mark.root
def test_the_broker_has_no_privilege_and_sees_no_host_tree(box, log):
    ok(box.run(["true"]))
    status = dict(line.split(":\t") for line in Path(f"/proc/{broker_of(log)}/status").read_text().splitlines())
    assert (int(status["CapPrm"], 16), int(status["CapBnd"], 16), status["Seccomp"], status["NoNewPrivs"]) == (
        0,
        0,
        "2",
        "1",
    )
    assert sorted(os.listdir(f"/proc/{broker_of(log)}/root")) == ["proc", "signposts"]
    assert os.readlink(f"/proc/{broker_of(log)}/ns/net") != os.readlink("/proc/self/ns/net")


@pytest.mark.root
def test_the_sandbox_dies_with_its_broker(box, log):
    command = box.spawn(["cat"], intents=["edit paths=a"])
    os.kill(broker_of(log), signal.SIGKILL)
    result = command.wait()
    assert (result.exit_code, result.killed) == (137, "the sandbox's broker has died")
    assert eventually(lambda: records(log, "sandbox.ended")) and records(log, "lease.ended")
    with pytest.raises(IntentcageError, match="broker has died"):
        box.run(["true"])


@pytest.mark.parametrize(("way", "last"), [("plain", b"EBADF\n"), ("mapped", b""), ("parked_in_a_socket", b"")])
@pytest.mark.root
def test_holders_are_cut_off_even_while_the_broker_hangs(box, ws, log, way, last):
    (ws / "out").write_bytes(bytes(8))
    command = box.spawn(support.program("hold", way, "out"), intents=["edit paths=out"])
    command.stdout.readline()
    command.leases[0].renew(1)
    os.kill(broker := broker_of(log), signal.SIGSTOP)
    assert command.stdout.readline() == last
    assert not records(log, "lease.ended")
    os.kill(broker, signal.SIGCONT)
    assert eventually(lambda: records(log, "lease.ended"))


@pytest.mark.root
def test_commands_die_with_the_daemon_and_the_next_one_clears_up(top, ws, log):
    def cgroups(pid):
        return host("/", f"find /sys/fs/cgroup -type d -name 'intentcage-*-{pid}-*' 2>&- || true")

    with support.daemon(top / "socket", "--log", log) as daemon, Client.connect(top / "socket") as cage:
        command = cage.sandbox(ws).spawn(["sleep", "60"])
        pids = [
            records(log, "command.started")[0]["pid"],
            broker_of(log),
            daemon.inner,
            *support.children(daemon.inner),
        ]
        daemon.kill()
        eventually(lambda: not any(map(alive, pids)))
        with pytest.raises(IntentcageError, match="daemon"):
            command.wait()
    assert cgroups(daemon.pid)
    eventually(lambda: not host("/", f"pgrep -U {records(log)[0]['host_id']} -r R,S,D || true"))
    with support.daemon(top / "socket", "--log", log) as second:
        assert not cgroups(daemon.pid)
    assert not cgroups(second.pid) and not (top / "socket").exists()


def forked(daemon, name):
    launcher = support.children(daemon.inner)[0]
    return [pid for pid, each in census.names(support.children(launcher)).items() if each == name]


def test_a_daemon_keeps_nothing_of_a_sandbox_that_has_ended(top, ws, log):
    def use(cage):
        with cage.sandbox(ws) as box, open(os.devnull, "w") as null:
            box.declare(f"descriptor fd={null.fileno()}")
            box.run(sh("echo > a; sleep 60 3>a &"), intents=["edit paths=a", "commit"])
            box.run(["true"], terminal=True)
            with pytest.raises(IntentcageError):
                box.run(["true"], cwd="absent", intents=["edit paths=a"])

    def held(pid):
        links = host("/", f"find /proc/{pid}/fd -type l -printf '%l\\n' || true").splitlines()
        kinds = sorted(re.sub(r"\d+", "", link) for link in links if not link.startswith("socket:"))
        return kinds, len(support.children(support.children(pid)[0]))

    with support.daemon(top / "socket", "--log", log) as daemon, Client.connect(top / "socket") as cage:
        cage.sandbox(ws).close()
        eventually(lambda: len(forked(daemon, "intentcage-idle")) == 3)  # they come after the spare hull
        before = eventually(lambda: (found := held(daemon.inner))[0].count("anon_inode:[pidfd]") >= 5 and found)
        assert before[1] == 5 and "/dev/pts" in before[0]
        for _ in range(3):
            use(cage)
        eventually(lambda: held(daemon.inner) == before)


@pytest.mark.root
def test_a_spare_hull_serves_the_next_sandbox_unless_it_has_died_or_has_other_ids(top, ws, log):
    def spare():
        eventually(lambda: "/dev/pts" in host("/", f"ls -l /proc/{daemon.inner}/fd || true"))
        return eventually(lambda: forked(daemon, "intentcage-init")) + eventually(
            lambda: forked(daemon, "intentcage-brok")
        )

    def serves(pids):
        with cage.sandbox(ws) as box:
            ok(box.run(sh("echo > a && ! mkdir /new 2>/dev/null"), intents=["edit paths=a"]))
            return all(map(support.alive, pids))

    with support.daemon(top / "socket", "--log", log, "--group", 0) as daemon, Client.connect(top / "socket") as cage:
        cage.sandbox(ws).close()
        pids = spare()
        assert serves(pids) and not any(map(support.alive, pids))
        os.kill((pids := spare())[0], signal.SIGKILL)
        eventually(lambda: not support.alive(pids[0]))
        assert not serves(pids)
        pids = spare()
        support.give_to_nobody(ws)
        with acting_as(support.NOBODY, 0, [61000]), Client.connect(top / "socket") as cage:
            assert not serves(pids)


def test_a_launcher_that_has_died_is_replaced(top, ws, log):
    with support.daemon(top / "socket", "--log", log) as daemon, Client.connect(top / "socket") as cage:
        first = cage.sandbox(ws)
        os.kill(support.children(daemon.inner)[0], signal.SIGKILL)
        ok(cage.sandbox(ws).run(["true"]))
        ok(first.run(["true"]))
